"""Class labels, checked and counted a block at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from checkrail.core.codes import LABEL_CLASS
from checkrail.core.findings import quoted
from checkrail.core.integers import partition

_ROWS_PER_BLOCK = 2**16


def blocks(rows: int, size: int = _ROWS_PER_BLOCK) -> Iterator[slice]:
    """Slices of at most `size` rows that cover every row once."""
    return (slice(part.start, part.stop) for part in partition(rows, max(1, -(-rows // size))))


def check_labels(labels: np.ndarray, classes: int, first_row: int = 0) -> None:
    if labels.min() >= 0 and labels.max() < classes and (labels == np.floor(labels)).all():
        return
    row = int(np.argmin((labels >= 0) & (labels < classes) & (labels == np.floor(labels))))
    raise LABEL_CLASS.refusal(
        place=f"row {first_row + row}",
        problem=f"Its label {quoted(labels[row])} is not one of the classes 0 to {classes - 1}.",
        remedy="Number the classes from 0, and set num_class if there are more than two.",
        value=labels[row],
    )


def class_totals(
    labels: np.ndarray, weights: np.ndarray | None, classes: int
) -> NDArray[np.float64]:
    """The total weight of each class's rows."""
    totals = np.zeros(classes)
    for rows in blocks(len(labels)):
        check_labels(labels[rows], classes, rows.start)
        own_weights = None if weights is None else weights[rows]
        totals += np.bincount(labels[rows].astype(np.intp), own_weights, classes)
    return totals
