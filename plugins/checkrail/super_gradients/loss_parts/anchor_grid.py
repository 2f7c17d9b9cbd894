"""The anchor grid as arithmetic: which anchors lie in or near a box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from checkrail.super_gradients import codes

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Level:
    """Anchors at every `(x, y)`, numbered row by row from `first`."""

    first: int
    xs: np.ndarray
    ys: np.ndarray

    @property
    def anchors(self) -> slice:
        return slice(self.first, self.first + len(self.xs) * len(self.ys))

    def around(self, centres: np.ndarray, side: int) -> tuple[Integers, Integers]:
        """The square of `side` by `side` anchors that is nearest to each centre.

        Returns each square's first anchor, and the offsets from there to all of its anchors.
        """
        left, columns = _nearest(self.xs, centres[:, 0], side)
        top, rows = _nearest(self.ys, centres[:, 1], side)
        pitch = len(self.xs)
        return self.first + top * pitch + left, (rows[:, None] * pitch + columns).ravel()


@dataclass(frozen=True)
class Windows:
    """The anchors strictly inside each box: one rectangle on each level. Shapes: [box, level]."""

    first: Integers
    columns: Integers
    rows: Integers
    pitch: Integers

    @cached_property
    def counts(self) -> Integers:
        return (self.columns * self.rows).sum(1)

    def runs(self, boxes: Integers) -> tuple[Integers, Integers, Integers]:
        """For each row of their rectangles: which of `boxes`, the first anchor, and the length."""
        owner = np.repeat(np.arange(len(boxes)), self.rows[boxes].sum(1))
        rows = self.rows[boxes].ravel()
        row = np.arange(rows.sum()) - np.repeat(np.cumsum(rows) - rows, rows)
        pitch = np.repeat(np.tile(self.pitch, len(boxes)), rows)
        starts = np.repeat(self.first[boxes].ravel(), rows) + row * pitch
        return owner, starts, np.repeat(self.columns[boxes].ravel(), rows)


class Grid:
    """The anchors of all levels. `size` is the image's width and height."""

    def __init__(self, points: np.ndarray, counts: Sequence[int], stride: float) -> None:
        """`stride` is that of the first level."""
        self.points = points
        starts = np.cumsum([0, *counts])
        self.levels = [_level(points, int(starts[i]), n) for i, n in enumerate(counts)]
        self.size = len(self.levels[0].xs) * stride, len(self.levels[0].ys) * stride

    def inside(self, corners: np.ndarray) -> Windows:
        first, columns, rows = [], [], []
        for level in self.levels:
            left = np.searchsorted(level.xs, corners[:, 0], side="right")
            top = np.searchsorted(level.ys, corners[:, 1], side="right")
            width = np.maximum(np.searchsorted(level.xs, corners[:, 2]) - left, 0)
            height = np.maximum(np.searchsorted(level.ys, corners[:, 3]) - top, 0)
            first.append(level.first + top * len(level.xs) + left)
            columns.append(width)
            rows.append(height * (width > 0))
        pitch = np.array([len(level.xs) for level in self.levels])
        return Windows(np.stack(first, 1), np.stack(columns, 1), np.stack(rows, 1), pitch)


def _level(points: np.ndarray, first: int, count: int) -> Level:
    own = points[first : first + count]
    width = int((own[:, 1] == own[0, 1]).sum())
    xs, ys = own[:width, 0], own[::width, 1]
    in_order = (np.diff(xs) > 0).all() and (np.diff(ys) > 0).all()
    if not in_order or not np.array_equal(own, np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)):
        raise codes.IRREGULAR_ANCHORS.refusal(
            place=f"anchor points {first} to {first + count - 1}",
            problem=f"They start with {own[:3].tolist()}, and are not a regular grid.",
            remedy="Use a YOLO-NAS or PP-YOLOE head, with float16, not bfloat16, above 1024 px.",
            value=own[:3].tolist(),
        )
    return Level(first, xs, ys)


def _nearest(axis: np.ndarray, centres: np.ndarray, side: int) -> tuple[Integers, Integers]:
    side = min(side, len(axis))
    start = np.clip(np.searchsorted(axis, centres) - side // 2, 0, len(axis) - side)
    return start, np.arange(side)
