"""What the GPU rules need to know of a constructed Dataset, whose raw data may be gone."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

import numpy as np
from lightgbm import Dataset

from checkrail.lightgbm.checks.cuda_rules import BinnedTable, Feature
from checkrail.lightgbm.inputs import private
from checkrail.lightgbm.inputs.binning import feature_infos

_SAMPLED_VALUES = 2**20
# LightGBM leaves out the bin of zero, unless another holds this share of the rows.
_DOMINANT_SHARE = 0.7


def describe(dataset: Dataset) -> BinnedTable:
    """Shares are estimated from a sample of the rows."""
    names, rows, infos = dataset.get_feature_name(), dataset.num_data(), feature_infos(dataset)
    used = [n for n, info in enumerate(infos) if info != "none"]
    if not used:
        return BinnedTable(rows, [], 0, 0)
    count = min(rows, max(100, _SAMPLED_VALUES // len(names)))
    chosen = np.random.default_rng(0).choice(rows, count, replace=False)
    subset = dataset.subset(chosen.tolist())
    columns, sample = _bins(subset, used)
    # The bins are made, and the probes have no names to look these up by.
    subset.categorical_feature = "auto"
    probes = np.repeat([[0.0], [np.nan]], len(names), axis=1)
    zero_bins, missing_bins = _bins(subset.create_valid(probes, params=subset.params), used)[1]

    features, stored = [], np.zeros(count, np.int64)
    for column, values, zero, missing in zip(used, sample.T, zero_bins, missing_bins, strict=True):
        counts, info = np.bincount(values), infos[column]
        left_out = zero
        if counts.max() >= _DOMINANT_SHARE * count:
            left_out = counts.argmax()
        stored += values != left_out
        largest_category, negative_with_nan = None, False
        if info.startswith("["):
            least = float(info[1:].split(":")[0])
            negative_with_nan = least < 0 and missing != zero
        else:
            largest_category = max(map(int, info.split(":")))
        features.append(
            Feature(
                names[column],
                bins=dataset.feature_num_bin(column),
                largest_category=largest_category,
                omits_first_bin=bool(left_out == 0),
                density=float(np.mean(values != left_out)),
                negative_with_nan=negative_with_nan,
            )
        )
    return BinnedTable(rows, features, columns, int(stored.max()))


def _bins(dataset: Dataset, used: list[int]) -> tuple[int, np.ndarray]:
    """The number of columns after bundling, and the bins of these features, as [row, feature]."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bins.txt")
        private.write_bins(dataset, path)
        text = path.read_text(encoding="utf-8")
    lines = text.splitlines()[-dataset.num_data() :]
    (columns,) = re.findall(r"^num_groups: (\d+)$", text, re.MULTILINE)
    return int(columns), np.loadtxt(lines, np.int64, delimiter=",", usecols=used, ndmin=2)
