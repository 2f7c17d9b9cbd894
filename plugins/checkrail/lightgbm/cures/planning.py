"""Which columns a GPU would fail on, and how to recode them. It is decided before any binning."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from checkrail.lightgbm import codes
from checkrail.lightgbm.cures.matrix import Matrix
from checkrail.lightgbm.inputs.parameters import is_on, number
from checkrail.lightgbm.models.recodings import CODES, Categories, Ranks, as_read

# OpenCL may take one bin more than a feature has, beside that of missing values.
_MOST_CATEGORIES = 254
# Each part is a whole column of the copy.
MOST_PARTS = 32
# Enough for LightGBM to choose its 255 bins among.
_MOST_EDGES = 8191
_SAMPLE_ROWS = 200_000


def recodings_for(
    matrix: Matrix,
    labels: np.ndarray,
    categorical: Collection[int],
    params: Mapping[str, Any],
    rules: Collection[str],
) -> dict[int, Categories | Ranks]:
    """`rules` are the codes of those that apply to this run."""
    found: dict[int, Categories | Ranks | None] = {
        column: _for_categories(matrix.column(column), labels, params, rules)
        for column in categorical
    }
    keeps_nan = is_on(params, "use_missing", True) and not is_on(params, "zero_as_missing")
    if codes.CUDA_MISSING_VALUES.name in rules and keeps_nan:
        # A minimum is NaN if any value is, and takes no array of the data's size.
        has_nan = np.isnan(np.min([block.min(0, initial=0) for block in matrix.blocks], 0))
        for column in set(np.flatnonzero(has_nan).tolist()) - set(categorical):
            found[column] = _for_numbers(matrix.column(column))
    return {column: recoding for column, recoding in sorted(found.items()) if recoding is not None}


def _for_categories(
    values: np.ndarray, labels: np.ndarray, params: Mapping[str, Any], rules: Collection[str]
) -> Categories | None:
    is_known = (values > -1) & (values < 2**31)
    known = np.trunc(values[is_known]).astype(np.int64)
    categories, which, counts = np.unique(known, return_inverse=True, return_counts=True)
    means = np.bincount(which, labels[is_known]) / counts
    by_count = np.argsort(-counts, kind="stable")
    categories, counts, means = categories[by_count], counts[by_count], means[by_count]
    # LightGBM bins a category that has min_data_in_bin rows in its sample.
    share = min(1, number(params, "bin_construct_sample_cnt", _SAMPLE_ROWS) / len(values))
    least = number(params, "min_data_in_bin", 3)
    expected = counts * share
    if share == 1:
        may_be_binned, is_binned = expected >= least, expected >= least
    else:
        # Its sample is random, so leave a margin on both sides.
        may_be_binned, is_binned = expected >= least / 3, expected >= 10 * least
    # Past max_bin, it leaves out the last 1% of the rows.
    is_early = np.arange(len(counts)) < number(params, "max_bin", 255) - 2
    is_binned &= is_early | (np.cumsum(counts) < 0.95 * len(known))

    kept = np.flatnonzero(may_be_binned)
    if len(kept) > _MOST_CATEGORIES:
        would_fail = codes.CUDA_TOO_MANY_BINS.name in rules or codes.GPU_TOO_MANY_BINS.name in rules
    else:
        may_be_largest = categories[categories >= categories[is_binned].max(initial=1)]
        is_multiple = bool((may_be_largest % 32 == 0).any())
        would_fail = codes.CUDA_CATEGORY_BITSET.name in rules and is_multiple
    if not would_fail:
        return None
    if len(kept) > MOST_PARTS * len(CODES):
        kept = np.flatnonzero(expected >= least)
    if not 0 < len(kept) <= MOST_PARTS * len(CODES):
        return None
    # A split groups categories whose gradients are alike, so sort them into parts by mean label.
    kept = categories[kept[np.argsort(means[kept], kind="stable")]]
    parts = [kept[start : start + len(CODES)] for start in range(0, len(kept), len(CODES))]
    return Categories([np.sort(part) for part in parts])


def _for_numbers(values: np.ndarray) -> Ranks | None:
    values = as_read(values[~np.isnan(values)])
    if not (values < 0).any():
        return None
    info = f"[{float(values.min())!r}:{float(values.max())!r}]"
    if len(values) > _SAMPLE_ROWS:
        values = np.random.default_rng(0).choice(values, _SAMPLE_ROWS, replace=False)
    ordered = np.sort(values.astype(np.float64).clip(-1e300, 1e300))
    distinct = np.unique(ordered)
    below = np.arange(len(distinct) - 1)
    if len(below) > _MOST_EDGES:
        quantiles = ordered[np.linspace(0, len(ordered) - 1, _MOST_EDGES).astype(int)]
        # An edge on each side of a common value keeps it apart.
        places = np.searchsorted(distinct, quantiles)
        below = np.intersect1d(below, [places - 1, places])
    return Ranks((distinct[below] + distinct[below + 1]) / 2, info)
