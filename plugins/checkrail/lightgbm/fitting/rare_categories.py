"""`max_categories`: train with all but the most frequent categories as missing values.

LightGBM sends an unseen category the same way as a missing one, so the model needs no mapping.
"""

from __future__ import annotations

import copy
import logging

import numpy as np
from lightgbm import Dataset

from checkrail.core.codes import BAD_OPTION
from checkrail.core.findings import quoted
from checkrail.lightgbm import codes
from checkrail.lightgbm.fitting.setup import Setup
from checkrail.lightgbm.inputs.binning import is_constructed
from checkrail.lightgbm.inputs.frames import Features, column_names
from checkrail.lightgbm.inputs.parameters import as_list, main_names

logger = logging.getLogger(__name__)


def limit_categories(dataset: Dataset, setup: Setup) -> Dataset:
    """A Dataset on a copy of the data, or the same one if no limit is set."""
    most = setup.own.get("max_categories")
    if most is None:
        return dataset
    data = dataset.data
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
        rare_rows = _rare_rows(_codes(limited.data, column), most, name)
        _set_missing(limited.data, column, rare_rows)
    return limited


def _codes(data: Features, column: int) -> np.ndarray:
    if not hasattr(data, "iloc"):
        return np.concatenate([block[:, column] for block in _blocks(data)])
    series = data.iloc[:, column]
    if series.dtype.name == "category":
        series = series.cat.codes
    return series.to_numpy(np.float64, na_value=np.nan)


def _set_missing(data: Features, column: int, rows: np.ndarray) -> None:
    if hasattr(data, "iloc"):
        data.isetitem(column, data.iloc[:, column].mask(rows))
        return
    ends = np.cumsum([len(block) for block in _blocks(data)])
    for block, own in zip(_blocks(data), np.split(rows, ends[:-1]), strict=True):
        block[own, column] = np.nan


def _blocks(data: Features) -> list[np.ndarray]:
    return data if isinstance(data, list) else [data]


def categorical_columns(dataset: Dataset, setup: Setup) -> dict[int, str]:
    """Their names by their numbers, however they were declared."""
    if dataset.feature_name == "auto":
        names = column_names(dataset.data)
    else:
        names = [str(name).replace(" ", "_") for name in dataset.feature_name]
    columns = []
    for entry in as_list(_declared_categorical(dataset, setup)):
        entry = entry.removeprefix("name:").replace(" ", "_")
        if entry in names:
            columns.append(names.index(entry))
        elif entry.isdecimal():
            columns.append(int(entry))
    width = np.shape(_blocks(dataset.data)[0])[-1]
    beyond = [column for column in columns if column >= width]
    if beyond:
        raise BAD_OPTION.refusal(
            place="categorical_feature",
            problem=f"{quoted(beyond)} is not among the {width:,} columns.",
            remedy="Number the features from 0.",
            value=beyond,
        )
    return {column: names[column] if names else str(column) for column in columns}


def _declared_categorical(dataset: Dataset, setup: Setup) -> object:
    """The Dataset's own argument, or else a frame's category columns, or else the parameter."""
    if dataset.categorical_feature != "auto":
        return dataset.categorical_feature
    if hasattr(dataset.data, "iloc"):
        # LightGBM takes ordered categories as numbers.
        kinds = enumerate(dataset.data.dtypes)
        typed = [column for column, kind in kinds if kind.name == "category" and not kind.ordered]
        if typed:
            return typed
    given = {**(dataset.params or {}), **setup.params}
    params = {main_names().get(key): value for key, value in given.items()}
    return params.get("categorical_feature")


def _rare_rows(values: np.ndarray, most: int, name: str) -> np.ndarray:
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
