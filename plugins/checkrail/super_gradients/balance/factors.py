"""Repeat factors from class frequencies, and an epoch's draws from those.

A *rarity* is a repeat factor before the exponent and the cap are applied.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from checkrail.super_gradients.balance.counts import ClassCounts, Floats

MODES = ("image", "instance", "irfs")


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
            # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/datasets/samplers/class_balanced_sampler.py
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
    """The rarity of the commonest kind of image.

    Images with no boxes are never repeated, but here they count as a class. One stray empty image
    then cannot set the scale, and a dataset that is mostly background still does.
    """
    least = float(rarities[counts.image].min(initial=rarities.max()))
    empty = np.count_nonzero(np.bincount(counts.image, minlength=counts.images) == 0)
    if empty:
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
