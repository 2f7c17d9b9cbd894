"""Construct a Dataset ahead of `lightgbm.train`, to look at its labels and bins."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightgbm import Dataset
from lightgbm.basic import LightGBMError

from checkrail.core.io.files import reading

_BINARY_FILE = b"______LightGBM_Binary_File_Token______"


def is_binary_file(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(len(_BINARY_FILE)) == _BINARY_FILE


def is_constructed(dataset: Dataset) -> bool:
    try:
        dataset.num_data()
    except LightGBMError:
        return False
    return True


def construct(dataset: Dataset, params: Mapping[str, Any]) -> Dataset:
    """Bin it as `lightgbm.train` is about to, so that it is not binned again there."""
    plain = {key: "none" if callable(value) else value for key, value in params.items()}
    if loads_initial_scores(dataset):
        plain["num_threads"], dataset.free_raw_data = 1, False
    return dataset._update_params(plain).construct()


def loads_initial_scores(dataset: Dataset) -> bool:
    """LightGBM 4.7's threads share one buffer while they read a multiclass `.init`, and crash."""
    return isinstance(dataset.data, (str, Path)) and Path(f"{dataset.data}.init").exists()
