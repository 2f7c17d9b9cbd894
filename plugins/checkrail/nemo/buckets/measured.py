"""Solve for the largest batch of each bin, from the memory of a few small ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from checkrail.core.console.progress import progress
from checkrail.nemo.data.lengths import Doubles

Shape = tuple[float, int]
"""Seconds and tokens."""

# Below this much audio in a batch, a weight's gradient rather than the rows may make the peak.
_LEAST_SECONDS = 16
_MOST_PAIRS = 16
_MEASURED_IF_SLOW = 8


class Step(Protocol):
    on_gpu: bool
    is_slow: bool
    fused: int | None
    """The rows that a transducer's joint takes at a time, if it is fused with its loss."""

    def peaks(
        self, size: int, seconds: float, tokens: int, fused: int | None = None
    ) -> list[float]: ...


def batch_sizes(step: Step, shapes: Sequence[Shape], room: float) -> tuple[list[int], int]:
    """The most rows whose step takes at most `room` bytes, and how many bins were measured."""
    chosen = _spread(shapes, _MEASURED_IF_SLOW if step.is_slow else len(shapes))
    rows = {}
    with progress("Measuring bins", len(chosen), "bin") as bar:
        for shape in chosen:
            rows[shape] = _solve(step, shape, room)
            bar.update()
    others = [shape for shape in shapes if shape not in rows]
    if others:
        rows |= dict(zip(others, _interpolated(rows, others), strict=True))
    return [math.floor(rows[shape]) for shape in shapes], len(chosen)


def _solve(step: Step, shape: Shape, room: float) -> float:
    """Each pass takes `base + per_row * rows + per_fused * min(rows, fused)` bytes."""
    few = 2 * min(math.ceil(_LEAST_SECONDS / shape[0] / 2), _MOST_PAIRS)
    fused = step.fused or 1
    low, high = min(fused, 2), min(fused, 4)
    small, large = (np.array(step.peaks(size, *shape, low)) for size in (few, 2 * few))
    wide = np.array(step.peaks(2 * few, *shape, high)) if high > low else large
    size = 2.0 * few
    if np.isfinite([small, large, wide]).all():
        per_row = np.maximum(large - small, 1) / few
        per_fused = np.maximum(wide - large, 0) / max(high - low, 1)
        free = room - (small - few * per_row - low * per_fused)
        size = np.maximum(free / (per_row + per_fused), (free - fused * per_fused) / per_row).min()
    # On a CPU, only a step that costs no more than those above.
    if step.on_gpu or size <= 2 * few:
        while size >= 1 and max(step.peaks(int(size), *shape)) > room:
            size = min(int(size) - 1, size * 0.97)
    return max(float(size), 0)


def _spread(shapes: Sequence[Shape], count: int) -> list[Shape]:
    """The costliest first, and then always the one that is least like those before it."""
    known = sorted(set(shapes), key=lambda shape: -shape[0] * (shape[1] + 1))
    points = np.sqrt(np.array(known) / np.max(known, axis=0).clip(1))
    distance, chosen = np.full(len(known), np.inf), []
    for _ in range(min(count, len(known))):
        chosen.append(known[number := int(distance.argmax())])
        distance = np.minimum(distance, np.hypot(*(points - points[number]).T))
    return chosen


def _interpolated(rows: dict[Shape, float], others: list[Shape]) -> list[float]:
    """A row's share of the memory is a quadratic in its seconds and tokens, with no negative term.

    The fit is raised until it is below no measurement.
    """
    from scipy.optimize import nnls

    def terms(shapes: list[Shape]) -> Doubles:
        seconds, tokens = np.array(shapes).T
        return np.c_[seconds**0, seconds, tokens, seconds**2, seconds * tokens, tokens**2]

    scaled = terms(list(rows)) * np.maximum(list(rows.values()), 0.5)[:, None]
    weights = nnls(scaled, np.ones(len(rows)))[0]
    return ((scaled @ weights).min() / (terms(others) @ weights)).tolist()
