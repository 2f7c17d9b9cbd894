"""One evaluation of an objective: its inputs, its outputs, and the checks on each chunk."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.errors import BadValueError
from checkrail.core.findings import error
from checkrail.lightgbm.derivatives.labels import check_labels

Floats = NDArray[np.float32]
RowFunction = Callable[..., tuple[Any, Any]]
GroupSizes = NDArray[np.int64]
Chunk = tuple[slice, GroupSizes | None]
"""Rows, and the sizes of their ranking groups or None."""


@dataclass
class Evaluation:
    function: RowFunction
    scores: NDArray[Any]
    labels: NDArray[Any]
    weights: NDArray[Any] | None
    classes: int | None
    gradient: Floats
    hessian: Floats
    has_nonzero_hessian: bool = False
    """Whether any Hessian so far is other than zero."""

    def on_cpu(self, rows: slice, groups: GroupSizes | None) -> None:
        with np.errstate(all="ignore"):
            # Copies, so that a function which works in place cannot harm LightGBM's arrays.
            scores = self.scores[rows].astype(np.float32, order="F")
            labels = self.labels_of(rows).astype(np.float32)
            self.store(rows, *self.evaluate(rows, scores, labels, groups))

    def labels_of(self, rows: slice) -> NDArray[Any]:
        if self.classes is not None:
            check_labels(self.labels[rows], self.classes, rows.start)
        return self.labels[rows]

    def evaluate(
        self, rows: slice, scores: Any, labels: Any, groups: GroupSizes | None
    ) -> tuple[Any, Any]:
        wanted = tuple(scores.shape)
        result = self.function(scores, labels, *([] if groups is None else [groups]))
        is_pair = isinstance(result, (tuple, list)) and len(result) == 2
        shapes = [tuple(np.shape(part)) for part in result] if is_pair else type(result).__name__
        if shapes != [wanted, wanted]:
            place = f"the objective, for rows {rows.start} to {rows.stop - 1}"
            problem = f"did not return a gradient and a Hessian shaped {wanted}"
            remedy = "Return both in the shape of the scores, neither transposed nor flattened."
            raise BadValueError(error("objective-shape", place, shapes, problem, remedy))
        return result

    def store(self, rows: slice, gradient: Any, hessian: Any) -> None:
        for name, target, values in (
            ("gradient", self.gradient[rows], gradient),
            ("Hessian", self.hessian[rows], hessian),
        ):
            target[...] = values
            if self.weights is not None:
                np.multiply(target.T, self.weights[rows], out=target.T)
            if not np.isfinite(target).all():
                self._refuse(name, target, rows.start)
        if not self.has_nonzero_hessian and self.hessian[rows].any():
            self.has_nonzero_hessian = True

    def _refuse(self, name: str, values: Floats, first_row: int) -> None:
        local = int(np.argmin(np.isfinite(values).reshape(len(values), -1).all(1)))
        row = first_row + local
        inputs = f"scores {self.scores[row].tolist()!s:.120} and label {self.labels[row]}"
        if self.weights is not None:
            inputs += f" and weight {self.weights[row]}"
        problem = f"has NaN or infinity in its {name}, from {inputs}"
        remedy = "Check that row's data, and guard the objective's logarithms and divisions."
        raise BadValueError(
            error("objective-not-finite", f"row {row}", values[local].tolist(), problem, remedy)
        )
