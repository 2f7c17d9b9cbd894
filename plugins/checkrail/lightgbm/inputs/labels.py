"""Class labels, checked and counted a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from checkrail.core.codes import LABEL_CLASS
from checkrail.core.findings import quoted
from checkrail.core.integers import partition

_ROWS_PER_BLOCK = 2**16


def blocks(rows: int, size: int = _ROWS_PER_BLOCK) -> Iterator[slice]:
    """Slices of at most `size` rows that cover every row once."""
    count = max(1, math.ceil(rows / size))
    return (slice(part.start, part.stop) for part in partition(rows, count))


def first_bad_label(labels: np.ndarray, classes: int) -> int | None:
    """The first row whose label is none of the classes 0 to `classes - 1`, if there is one."""
    is_whole = labels == np.floor(labels)
    if labels.min() >= 0 and labels.max() < classes and is_whole.all():
        return None
    return int(np.argmin((labels >= 0) & (labels < classes) & is_whole))


def check_labels(labels: np.ndarray, classes: int, first_row: int = 0) -> None:
    row = first_bad_label(labels, classes)
    if row is None:
        return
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
