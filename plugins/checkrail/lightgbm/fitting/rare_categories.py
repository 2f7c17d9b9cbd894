"""`max_categories`: train with all but the most frequent categories as missing values.

LightGBM sends an unseen category the same way as a missing one, so the model needs no mapping.
"""

from __future__ import annotations

import copy
import logging
from typing import Any

import numpy as np
from lightgbm import Dataset

from checkrail.core.codes import BAD_OPTION
from checkrail.core.findings import quoted
from checkrail.lightgbm import codes
from checkrail.lightgbm.fitting.setup import Setup
from checkrail.lightgbm.inputs.binning import is_constructed
from checkrail.lightgbm.inputs.frames import column_names
from checkrail.lightgbm.inputs.parameters import as_list, main_names

logger = logging.getLogger(__name__)


def limit_categories(dataset: Dataset, setup: Setup) -> Dataset:
    """A Dataset on a copy of the data, or the same one if no limit is set."""
    if (most := setup.own.get("max_categories")) is None:
        return dataset
    data: Any = dataset.data
    is_frame, blocks = hasattr(data, "iloc"), _blocks(data)
    if is_constructed(dataset) or not (is_frame or all(isinstance(b, np.ndarray) for b in blocks)):
        raise BAD_OPTION.refusal(
            place="max_categories",
            problem=f"A limit of {most:,} needs a Dataset of a NumPy array or a pandas frame, "
            "not yet constructed.",
            remedy="Make the Dataset again from such data.",
            value=most,
        )
    limited = copy.copy(dataset)
    limited.params = dict(dataset.params or {})
    if is_frame:
        limited.data = data.copy(deep=False)
    else:
        blocks = [block.astype(np.promote_types(block.dtype, np.float32)) for block in blocks]
        limited.data = blocks if isinstance(data, list) else blocks[0]
    for column, name in categorical_columns(dataset, setup).items():
        _set_missing(limited.data, column, _rare(_codes(limited.data, column), most, name))
    return limited


def _codes(data: Any, column: int) -> Any:
    if not hasattr(data, "iloc"):
        return np.concatenate([block[:, column] for block in _blocks(data)])
    series = data.iloc[:, column]
    codes = series.cat.codes if series.dtype.name == "category" else series
    return codes.to_numpy(np.float64, na_value=np.nan)


def _set_missing(data: Any, column: int, rows: Any) -> None:
    if hasattr(data, "iloc"):
        data.isetitem(column, data.iloc[:, column].mask(rows))
        return
    ends = np.cumsum([len(block) for block in _blocks(data)])
    for block, own in zip(_blocks(data), np.split(rows, ends[:-1]), strict=True):
        block[own, column] = np.nan


def _blocks(data: Any) -> list[Any]:
    return data if isinstance(data, list) else [data]


def categorical_columns(dataset: Dataset, setup: Setup) -> dict[int, str]:
    """Their names by their numbers, however they were declared."""
    data: Any = dataset.data
    names: Any = dataset.feature_name
    names = (
        column_names(data) if names == "auto" else [str(name).replace(" ", "_") for name in names]
    )
    given: Any = dataset.categorical_feature
    if given == "auto":
        params = {
            main_names().get(k): v for k, v in {**(dataset.params or {}), **setup.params}.items()
        }
        # LightGBM takes ordered categories as numbers.
        kinds = data.dtypes if hasattr(data, "iloc") else ()
        typed = [n for n, kind in enumerate(kinds) if kind.name == "category" and not kind.ordered]
        given = typed or params.get("categorical_feature")
    entries = [entry.removeprefix("name:").replace(" ", "_") for entry in as_list(given)]
    columns = [
        names.index(e) if e in names else int(e) for e in entries if e in names or e.isdecimal()
    ]
    width = np.shape(_blocks(data)[0])[-1]
    if beyond := [column for column in columns if column >= width]:
        raise BAD_OPTION.refusal(
            place="categorical_feature",
            problem=f"{quoted(beyond)} is not among the {width:,} columns.",
            remedy="Number the features from 0.",
            value=beyond,
        )
    return {column: names[column] if names else str(column) for column in columns}


def _rare(values: Any, most: int, name: str) -> Any:
    known = values >= 0
    categories, counts = np.unique(np.trunc(values[known]), return_counts=True)
    kept = categories[np.argsort(-counts, kind="stable")[:most]]
    rare = known & ~np.isin(np.trunc(values), kept)
    if rare.any():
        finding = codes.RARE_CATEGORIES(
            place=f"feature {name}",
            problem=f"It keeps {most:,} of {len(categories):,} categories, "
            f"so {rare.sum():,} rows train as missing.",
            remedy="max_categories asks for this.",
            value=rare.sum(),
        )
        logger.warning("%s", finding)
    return rare
