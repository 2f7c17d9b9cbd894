"""How many boxes of each class each image has, and the table that shows it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from checkrail.core.findings import printable
from checkrail.core.integers import checked_cast

_IMAGES_PER_BLOCK = 4096
_TABLE_ROWS = 30
_LONGEST_NAME = 23

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ClassCounts:
    """Three parallel arrays, with one entry for each pair of an image and a class in it."""

    images: int
    classes: int
    image: NDArray[np.int32]
    label: NDArray[np.int32]
    boxes: NDArray[np.int32]

    @classmethod
    def of(cls, boxes_by_image: Iterable[np.ndarray], column: int, classes: int) -> ClassCounts:
        """From a table of boxes for each image, whose class is in `column`."""
        remaining = iter(boxes_by_image)
        images = 0
        parts = [np.empty((3, 0), np.int32)]
        while block := list(islice(remaining, _IMAGES_PER_BLOCK)):
            parts.append(_count_pairs(block, column, first_image=images))
            images += len(block)
        image, label, boxes = np.concatenate(parts, axis=1)
        classes = max(classes, int(label.max(initial=-1)) + 1)
        return cls(images, classes, image, label, boxes)

    @cached_property
    def images_per_class(self) -> Floats:
        return np.bincount(self.label, minlength=self.classes).astype(np.float64)

    @cached_property
    def boxes_per_class(self) -> Floats:
        return np.bincount(self.label, self.boxes, self.classes).astype(np.float64)

    def boxes_drawn(self, repeats: Floats) -> Floats:
        """The boxes of each class in an epoch that holds each image `repeats` times."""
        weights = repeats[self.image]
        weights *= self.boxes
        return np.bincount(self.label, weights, self.classes).astype(np.float64)


def _count_pairs(tables: list[np.ndarray], column: int, first_image: int) -> NDArray[np.int32]:
    """Three rows: the image, the class, and how many boxes that pair has."""
    sizes = np.fromiter(map(len, tables), np.int64, len(tables))
    if not sizes.any():
        return np.empty((3, 0), np.int32)
    what = f"classes of images {first_image} to {first_image + len(tables) - 1}"
    if not sizes.all():
        tables = list(compress(tables, sizes))
    labels = checked_cast(_joined(tables)[:, column].copy(), np.uint32, what=what)

    # Each box becomes one integer, with its image in the upper half and its class in the lower.
    # These are nearly in order already, which a stable sort makes use of.
    pairs = np.repeat(np.arange(len(sizes), dtype=np.int64) << 32, sizes)
    pairs |= labels
    pairs.sort(kind="stable")
    changes = np.flatnonzero(np.concatenate([[True], pairs[1:] != pairs[:-1], [True]]))
    distinct = pairs[changes[:-1]]
    rows = (distinct >> 32) + first_image, distinct & 0xFFFFFFFF, np.diff(changes)
    checked_cast([row.max() for row in rows], np.int32, what=what)
    return np.array(rows, np.int32)


def _joined(tables: list[np.ndarray]) -> np.ndarray:
    """For thousands of small tables, joining bytes is several times faster than concatenating."""
    dtype, columns = tables[0].dtype, tables[0].shape[1]
    dtypes = list(map(attrgetter("dtype"), tables))
    if dtype.hasobject or dtypes.count(dtype) < len(tables):
        return np.concatenate(tables)
    return np.frombuffer(b"".join(map(np.ndarray.tobytes, tables)), dtype).reshape(-1, columns)


def balance_table(counts: ClassCounts, names: Sequence[str], repeats: Floats | None = None) -> str:
    """Images and boxes by class, commonest first, and each class's share after repeating."""
    images, boxes = counts.images_per_class, counts.boxes_per_class
    if repeats is None:
        shares = {"share": _shares(boxes)}
    else:
        shares = {"before": _shares(boxes), "after": _shares(counts.boxes_drawn(repeats))}

    def row(label: int) -> list[str]:
        name = names[label] if label < len(names) else label
        cells = [printable(str(name))[:_LONGEST_NAME], f"{images[label]:,.0f}"]
        cells.append(f"{boxes[label]:,.0f}")
        return cells + [f"{column[label]:.2%}" for column in shares.values()]

    order = np.argsort(-boxes, kind="stable").tolist()
    if len(order) <= _TABLE_ROWS:
        rows = [row(label) for label in order]
    else:
        half = _TABLE_ROWS // 2
        gap = [f"... {len(order) - _TABLE_ROWS:,} more classes"]
        rows = [*map(row, order[:half]), gap, *map(row, order[-half:])]
    headers = ["class", "images", "boxes", *shares]
    alignment = ["left"] + ["right"] * (len(headers) - 1)
    return tabulate(rows, headers, "plain", colalign=alignment, disable_numparse=True)


def _shares(boxes: Floats) -> Floats:
    return boxes / max(float(boxes.sum()), 1)
