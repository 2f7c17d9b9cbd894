"""Construct a Dataset ahead of `lightgbm.train`, to look at its labels and bins."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lightgbm import Dataset
from lightgbm.basic import LightGBMError


def is_constructed(dataset: Dataset) -> bool:
    try:
        dataset.num_data()
    except LightGBMError:
        return False
    return True


def construct(dataset: Dataset, params: Mapping[str, Any]) -> Dataset:
    """Bin it as `lightgbm.train` is about to, so that it is not binned again there."""
    plain = {key: "none" if callable(value) else value for key, value in params.items()}
    return dataset._update_params(plain).construct()
