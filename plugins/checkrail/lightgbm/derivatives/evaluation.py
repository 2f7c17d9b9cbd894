"""One evaluation of an objective: its inputs, its outputs, and the checks on each chunk."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from checkrail.core.codes import BAD_CALL
from checkrail.core.findings import quoted
from checkrail.lightgbm import codes
from checkrail.lightgbm.derivatives.fobj import Fobj, Rows, check_flattening
from checkrail.lightgbm.inputs.labels import check_labels
from checkrail.lightgbm.losses import Array

if TYPE_CHECKING:
    from lightgbm import Dataset

Floats = NDArray[np.float32]
Precision = type[np.float32] | type[np.float64]
RowFunction = Callable[..., tuple[Array, Array]]
GroupSizes = NDArray[np.int64]
Chunk = tuple[slice, GroupSizes | None]
"""Rows, and the sizes of their ranking groups or None."""


@dataclass
class Evaluation:
    function: RowFunction | Fobj
    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None
    classes: int | None
    gradient: Floats
    hessian: Floats
    dataset: Dataset | None = None
    """The Dataset of all rows, where there is one."""

    precision: Precision = np.float32
    """The type of the arrays that a function of scores and labels gets."""

    has_positive_hessian: bool = False
    """Whether any Hessian so far is above zero."""

    def on_cpu(self, rows: slice, groups: GroupSizes | None) -> None:
        with np.errstate(all="ignore"):
            if isinstance(self.function, Fobj):
                self.store(rows, *self._evaluate_fobj(self.function, rows, groups))
                return
            # Copies, so that a function which works in place cannot harm LightGBM's arrays.
            scores = self.scores[rows].astype(self.precision, order="F")
            labels = self.labels_of(rows).astype(self.precision)
            self.store(rows, *self.evaluate(rows, scores, labels, groups))

    def labels_of(self, rows: slice) -> np.ndarray:
        if self.classes is not None:
            check_labels(self.labels[rows], self.classes, rows.start)
        return self.labels[rows]

    def evaluate(
        self, rows: slice, scores: Array, labels: Array, groups: GroupSizes | None
    ) -> tuple[Array, Array]:
        function: RowFunction = self.function
        try:
            if groups is None:
                result = function(scores, labels)
            else:
                result = function(scores, labels, groups)
        except AttributeError as cause:
            if cause.obj is not labels or not hasattr(Rows(self.labels), cause.name or ""):
                raise
            raise BAD_CALL.refusal(
                place="the objective",
                problem="It expects a Dataset, but is given the labels.",
                remedy="For fobj(preds, dataset), call ChunkedObjective.from_fobj.",
            ) from cause
        remedy = "Return both in the shape of the scores, neither transposed nor flattened."
        return _checked_pair(result, rows, [tuple(scores.shape)], remedy=remedy)

    def _evaluate_fobj(
        self, function: Fobj, rows: slice, groups: GroupSizes | None
    ) -> tuple[Array, Array]:
        scores, dataset = self.scores[rows].astype(np.float64, order="F"), self.dataset
        if dataset is None or len(scores) < len(self.scores):
            weights = None if self.weights is None else self.weights[rows].copy()
            dataset = Rows(self.labels[rows].copy(), weights, groups)
        shapes = [scores.shape, (scores.size,), (scores.size, 1)]
        remedy = "Return both in the shape of the scores, or flattened class by class."
        gradient, hessian = _checked_pair(
            function.fobj(scores, dataset), rows, shapes, remedy=remedy
        )
        if rows.start == 0:
            check_flattening(gradient, self.labels[rows], scores.size // len(scores))
        return (
            np.reshape(np.asarray(gradient), scores.shape, order="F"),
            np.reshape(np.asarray(hessian), scores.shape, order="F"),
        )

    def store(self, rows: slice, gradient: ArrayLike, hessian: ArrayLike) -> None:
        """Write a chunk's results, apply the weights unless the function has, and check them."""
        is_weighted = isinstance(self.function, Fobj) and self.function.weighs is not False
        for name, target, values in (
            ("gradient", self.gradient[rows], gradient),
            ("Hessian", self.hessian[rows], hessian),
        ):
            target[...] = values
            if self.weights is not None and not is_weighted:
                np.multiply(target.T, self.weights[rows], out=target.T)
            if not np.isfinite(target).all():
                self._refuse(name, target, rows.start)
        self.note_hessian(rows)

    def note_hessian(self, rows: slice) -> None:
        if not self.has_positive_hessian and self.hessian[rows].max() > 0:
            self.has_positive_hessian = True

    def _refuse(self, name: str, values: Floats, first_row: int) -> None:
        local = int(np.argmin(np.isfinite(values).reshape(len(values), -1).all(1)))
        row = first_row + local
        inputs = f"scores {self.scores[row].tolist()!s:.120} and label {self.labels[row]}"
        if self.weights is not None:
            inputs += f" and weight {self.weights[row]}"
        raise codes.OBJECTIVE_NOT_FINITE.refusal(
            place=f"row {row}",
            problem=f"Its {name} {quoted(values[local].tolist())} has NaN or infinity, "
            f"from {inputs}.",
            remedy="Check that row's data, and guard the objective's logarithms and divisions.",
            value=values[local].tolist(),
        )


def _checked_pair(
    result: object, rows: slice, allowed: list[tuple[int, ...]], *, remedy: str
) -> tuple[Array, Array]:
    shapes: object = type(result).__name__
    if isinstance(result, (tuple, list)) and len(result) == 2:
        gradient, hessian = result
        found = [tuple(np.shape(gradient)), tuple(np.shape(hessian))]
        if all(shape in allowed for shape in found):
            return gradient, hessian
        shapes = found
    raise codes.OBJECTIVE_SHAPE.refusal(
        place=f"the objective, for rows {rows.start} to {rows.stop - 1}",
        problem=f"It returned {quoted(shapes)}, "
        f"and not a gradient and a Hessian shaped {allowed[0]}.",
        remedy=remedy,
        value=shapes,
    )
