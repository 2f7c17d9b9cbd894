"""Run an objective that was written for LightGBM, `fobj(preds, dataset)`, on some of the rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.lightgbm import codes

_FIELDS = ("label", "weight", "group")


@dataclass
class Rows:
    """Stands in for a Dataset that holds only these rows."""

    label: NDArray[Any]
    weight: NDArray[Any] | None = None
    group: NDArray[Any] | None = None

    def get_label(self) -> NDArray[Any]:
        return self.label

    def get_weight(self) -> NDArray[Any] | None:
        return self.weight

    def get_group(self) -> NDArray[Any] | None:
        return self.group

    def get_field(self, name: str) -> NDArray[Any] | None:
        if name == "group" and self.group is not None:
            return np.concatenate([[0], np.cumsum(self.group)])
        return getattr(self, name)

    def num_data(self) -> int:
        return len(self.label)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a chunk of a Dataset has only {', '.join(_FIELDS)}, and no {name}")


class Fobj:
    """Marks a function as LightGBM's kind, which applies the weights itself. Users pickle this."""

    def __init__(self, fobj: Callable[[Any, Any], tuple[Any, Any]]) -> None:
        self.fobj = fobj


def check_flattening(gradient: Any, labels: NDArray[Any], outputs: int) -> None:
    """LightGBM reads a flat result class by class, and NumPy flattens row by row.

    A classifier's gradient is lowest at the true class, which tells the two orders apart.
    """
    if outputs == 1 or np.shape(gradient) != (len(labels) * outputs,) or len(labels) < 8:
        return
    sample = slice(None, None, max(1, len(labels) // 1000))

    def agreement(order: Any) -> float:
        values = np.reshape(np.asarray(gradient), (-1, outputs), order=order)[sample]
        # A row of weight zero says nothing.
        telling = values.any(1)
        return float((values.argmin(1) == labels[sample])[telling].sum() / max(telling.sum(), 1))

    if agreement("C") > 0.99 and agreement("F") < 0.9:
        raise codes.OBJECTIVE_ORDER.refusal(
            place="the objective's result",
            problem="It is flattened row by row, but LightGBM reads it class by class, "
            "and would learn nothing.",
            remedy="Return both results shaped [rows, classes], or flatten them with order='F'.",
        )
