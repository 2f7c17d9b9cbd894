"""`max_categories`: train with all but the most frequent categories as missing values.

LightGBM sends an unseen category the same way as a missing one, so the model needs no mapping.
"""

from __future__ import annotations

import copy
import logging
from typing import Any

import numpy as np
from lightgbm import Dataset

from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, error, info
from checkrail.lightgbm.fitting.binning import is_constructed
from checkrail.lightgbm.fitting.parameters import listed, main_names
from checkrail.lightgbm.fitting.setup import Setup

logger = logging.getLogger(__name__)


def limit_categories(dataset: Dataset, setup: Setup) -> Dataset:
    """A Dataset on a copy of the data, or the same one if no limit is set."""
    if (most := setup.own.get("max_categories")) is None:
        return dataset
    data: Any = dataset.data
    is_frame, blocks = hasattr(data, "iloc"), data if isinstance(data, list) else [data]
    if is_constructed(dataset) or not (is_frame or all(isinstance(b, np.ndarray) for b in blocks)):
        problem = "needs a Dataset of a NumPy array or a pandas frame, not yet constructed"
        remedy = "Make the Dataset again from such data."
        raise BadValueError(error("bad-option", "max_categories", most, problem, remedy))
    limited = copy.copy(dataset)
    limited.params = dict(dataset.params or {})
    if is_frame:
        limited.data = frame = data.copy(deep=False)
    else:
        blocks = [block.astype(np.promote_types(block.dtype, np.float32)) for block in blocks]
        limited.data = blocks if isinstance(data, list) else blocks[0]
    for column, name in _categorical(dataset, setup).items():
        if is_frame:
            series = frame.iloc[:, column]
            codes = series.cat.codes if series.dtype.name == "category" else series
            rare = _rare(codes.to_numpy(np.float64, na_value=np.nan), most, name)
            frame.isetitem(column, series.mask(rare))
        else:
            rare = _rare(np.concatenate([block[:, column] for block in blocks]), most, name)
            ends = np.cumsum([len(block) for block in blocks])
            for block, own in zip(blocks, np.split(rare, ends[:-1]), strict=True):
                block[own, column] = np.nan
    return limited


def _categorical(dataset: Dataset, setup: Setup) -> dict[int, str]:
    data: Any = dataset.data
    names: Any = dataset.feature_name
    if names == "auto":
        names = list(getattr(data, "columns", ()))
    names = list(map(str, names))
    given: Any = dataset.categorical_feature
    if given == "auto":
        params = {
            main_names().get(k): v for k, v in {**(dataset.params or {}), **setup.params}.items()
        }
        typed = [n for n, kind in enumerate(getattr(data, "dtypes", ())) if kind.name == "category"]
        given = params.get("categorical_feature") or typed
    entries = [entry.removeprefix("name:") for entry in listed(given)]
    columns = [
        names.index(e) if e in names else int(e) for e in entries if e in names or e.isdecimal()
    ]
    return {column: names[column] if names else str(column) for column in columns}


def _rare(values: Any, most: int, name: str) -> Any:
    known = values >= 0
    categories, counts = np.unique(np.trunc(values[known]), return_counts=True)
    kept = categories[np.argsort(-counts, kind="stable")[:most]]
    rare = known & ~np.isin(np.trunc(values), kept)
    if rare.any():
        problem = (
            f"keeps {most} of {len(categories):,} categories, so {VALUE} rows train as missing"
        )
        remedy = "max_categories asks for this."
        logger.warning(
            "%s", info("rare-categories", f"feature {name}", rare.sum(), problem, remedy)
        )
    return rare
