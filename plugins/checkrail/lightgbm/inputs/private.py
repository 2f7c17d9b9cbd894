"""Every private part of LightGBM that is called, and what its public API lacks.

The estimators also override `_process_params`, which has to be done in their own class.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightgbm import Dataset
from lightgbm.basic import _ConfigAliases, _data_from_pandas

from checkrail.lightgbm.inputs.frames import CategoryLists


def aliases() -> dict[str, list[str]]:
    """Each parameter's spellings, in order of precedence. Only the manual lists them in public."""
    return _ConfigAliases._get_all_param_aliases()


def give_params(dataset: Dataset, params: Mapping[str, Any]) -> Dataset:
    """`lightgbm.train` does this before it bins. `Dataset.construct` takes no parameters."""
    return dataset._update_params(dict(params))


def forget_bins(shallow_copy: Dataset) -> None:
    """A shallow copy of a Dataset shares its native handle, and would free it when deleted."""
    shallow_copy._handle = None


def write_bins(dataset: Dataset, path: Path) -> None:
    """Nothing public tells which bin a row is in, or how features were bundled."""
    dataset._dump_text(path)


def frame_values(
    frame: object, categories: CategoryLists | None
) -> tuple[np.ndarray, CategoryLists | None]:
    """A pandas frame's numbers as LightGBM sees them, and the categories behind its codes."""
    values, _, _, categories = _data_from_pandas(frame, "auto", "auto", categories)
    return values, categories
