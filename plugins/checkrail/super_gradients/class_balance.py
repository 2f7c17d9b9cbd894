"""Repeat factors from class frequencies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, islice
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.findings import printable
from checkrail.core.integers import checked_cast

MODES = ("image", "instance", "irfs")
MAX_CLASSES = 1_000_000

_IMAGES_PER_BLOCK = 4096
_TABLE_ROWS = 30

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ClassCounts:
    """How many boxes of which class each image has, with one entry for each pair that occurs."""

    images: int
    classes: int
    image: NDArray[np.int32]
    label: NDArray[np.int32]
    boxes: NDArray[np.int32]

    @classmethod
    def of(cls, boxes_by_image: Iterable[NDArray[Any]], column: int, classes: int) -> ClassCounts:
        """From a table of boxes for each image, whose class is in `column`."""
        remaining, images = iter(boxes_by_image), 0
        parts = [np.empty((3, 0), np.int32)]
        while block := list(islice(remaining, _IMAGES_PER_BLOCK)):
            sizes = np.fromiter(map(len, block), np.int64, len(block))
            if sizes.any():
                what = f"classes of images {images} to {images + len(block) - 1}"
                table = _joined(block if sizes.all() else list(compress(block, sizes)))
                labels = checked_cast(table[:, column].copy(), np.uint32, what=what)
                # A pair is one integer: the image within the block above the class. They are
                # nearly in order already, which a stable sort makes use of.
                pairs = np.repeat(np.arange(len(block), dtype=np.int64) << 32, sizes)
                pairs |= labels
                pairs.sort(kind="stable")
                edges = np.flatnonzero(np.concatenate([[True], pairs[1:] != pairs[:-1], [True]]))
                distinct = pairs[edges[:-1]]
                columns = (distinct >> 32) + images, distinct & 0xFFFFFFFF, np.diff(edges)
                checked_cast([column.max() for column in columns], np.int32, what=what)
                parts.append(np.array(columns, np.int32))
            images += len(block)
        image, label, count = np.concatenate(parts, axis=1)
        return cls(images, max(classes, int(label.max(initial=-1)) + 1), image, label, count)

    @cached_property
    def images_per_class(self) -> Floats:
        return np.bincount(self.label, minlength=self.classes).astype(np.float64)

    @cached_property
    def boxes_per_class(self) -> Floats:
        return np.bincount(self.label, self.boxes, self.classes).astype(np.float64)

    def boxes_drawn(self, repeats: Floats) -> Floats:
        weights = repeats[self.image]
        weights *= self.boxes
        return np.bincount(self.label, weights, self.classes).astype(np.float64)


def _joined(tables: list[NDArray[Any]]) -> NDArray[Any]:
    """For thousands of small tables, joining bytes is several times faster than concatenating."""
    dtype, columns = tables[0].dtype, tables[0].shape[1]
    if dtype.hasobject or list(map(attrgetter("dtype"), tables)).count(dtype) < len(tables):
        return np.concatenate(tables)
    return np.frombuffer(b"".join(map(np.ndarray.tobytes, tables)), dtype).reshape(-1, columns)


def class_rarities(counts: ClassCounts, mode: str, threshold: float | None) -> Floats:
    """`max(1, threshold / frequency)`, or 1 for a class that is absent."""
    boxes = counts.boxes_per_class
    frequency = counts.images_per_class / counts.images
    if mode == "instance":
        frequency = boxes / counts.images
    elif mode == "irfs":
        frequency = np.sqrt(frequency * boxes / max(boxes.sum(), 1))
    rarities, present = np.ones(counts.classes), frequency > 0
    if present.any():
        if threshold is None:
            # Stock takes absent classes too, so the median can be 0 and nothing is repeated.
            threshold = float(np.median(frequency[present]))
        rarities[present] = np.maximum(threshold / frequency[present], 1)
    return rarities


def image_rarities(counts: ClassCounts, by_class: Floats) -> Floats:
    """Each image is as rare as the rarest of its classes."""
    rarities = np.ones(counts.images)
    rare = (by_class > 1)[counts.label]
    if rare.any():
        image = counts.image[rare]
        starts = np.flatnonzero(np.diff(image, prepend=-1))
        rarities[image[starts]] = np.maximum.reduceat(by_class[counts.label[rare]], starts)
    return rarities


def least_rarity(counts: ClassCounts, rarities: Floats, threshold: float | None) -> float:
    """That of the commonest kind of image.

    Images with no boxes are never repeated, but here they count as a class. One stray empty image
    then cannot set the scale, and a dataset that is mostly background still does.
    """
    least = float(rarities[counts.image].min(initial=rarities.max()))
    if empty := np.count_nonzero(np.bincount(counts.image, minlength=counts.images) == 0):
        least = min(least, max((threshold or 0) * counts.images / empty, 1))
    return least


def uncapped_factors(rarities: Floats, aggressiveness: float, least: float, cap: float) -> Floats:
    """`rarities ** aggressiveness`, which may be infinite.

    If one passes the cap, they are taken relative to the `least` rarity. A high threshold would
    otherwise put them all at the cap, which lengthens the epoch and balances nothing.
    """
    with np.errstate(over="ignore"):
        if rarities.max() ** aggressiveness > cap:
            rarities = np.maximum(rarities / least, 1)
        return rarities**aggressiveness


def shortest_full_epoch(factors: Floats) -> int:
    """The fewest draws, in proportion to `factors`, that show every image."""
    return round(float(factors.sum() / factors.min()))


def expected_draws(factors: Floats, total: int) -> Floats:
    """Draws in proportion to `factors`, `total` in all."""
    if total < shortest_full_epoch(factors):
        return factors * (total / factors.sum())
    # A total that was rounded down must not cost an image its one draw. So hold the k smallest at
    # one, and scale the rest. The right k gives the smallest scale.
    ordered = np.sort(factors)
    scales = (total - np.arange(len(factors))) / np.cumsum(ordered[::-1])[::-1]
    return np.maximum(factors * scales.min(), 1)


def draw(expected: Floats, total: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """How often each image comes up: its expectation rounded up or down, `total` in all."""
    counts = np.floor(expected).astype(np.int64)
    left = total - int(counts.sum())
    order = rng.permutation(len(expected))
    # Evenly spaced points along the fractional parts fix the total without biasing any image.
    ends = np.cumsum((expected - counts)[order])
    chosen = np.searchsorted(ends, np.arange(left) + rng.random(), side="right")
    return counts + np.bincount(order[np.minimum(chosen, len(order) - 1)], minlength=len(order))


def balance_table(counts: ClassCounts, names: Sequence[str], repeats: Floats | None = None) -> str:
    """Images and boxes by class, commonest first, and each class's share after repeating."""
    images, boxes = counts.images_per_class, counts.boxes_per_class
    shares = {"share": boxes}
    if repeats is not None:
        shares = {"before": boxes, "after": counts.boxes_drawn(repeats)}
    lines = [f"{'class':<24}{'images':>10}{'boxes':>11}" + "".join(f"{s:>9}" for s in shares)]
    order, half = np.argsort(-boxes, kind="stable").tolist(), _TABLE_ROWS // 2
    for c in order if len(order) <= _TABLE_ROWS else order[:half] + order[-half:]:
        name = printable(str(names[c] if c < len(names) else c))[:23]
        parts = "".join(f"{column[c] / max(column.sum(), 1):>9.2%}" for column in shares.values())
        lines.append(f"{name:<24}{images[c]:>10,.0f}{boxes[c]:>11,.0f}{parts}")
    if len(order) > _TABLE_ROWS:
        lines.insert(1 + half, f"... {len(order) - _TABLE_ROWS:,} more classes")
    return "\n".join(lines)
