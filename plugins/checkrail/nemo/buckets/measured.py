"""Solve for the largest batch of each bin, from the memory of a few small ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from checkrail.core.console.progress import progress
from checkrail.nemo import codes
from checkrail.nemo.data.lengths import Doubles

Shape = tuple[float, int]
"""Seconds and tokens."""

# Below this much audio in a batch, a weight's gradient rather than the rows may make the peak.
_LEAST_SECONDS = 16
_MOST_PAIRS = 16
_MEASURED_ON_CPU = 24
_MEASURED_IF_SLOW = 8
# The fit has come out up to 1.3% above a solved size.
_TRUSTED_SHARE = 0.98


class Step(Protocol):
    on_gpu: bool
    is_slow: bool
    fused: int | None
    """The rows that a transducer's joint takes at a time, if it is fused with its loss."""

    def peaks(
        self, size: int, seconds: float, tokens: int, fused: int | None = None
    ) -> list[float]: ...


class _Solved(NamedTuple):
    size: float
    costs: Doubles
    """For each pass of the step, the four numbers of bytes that `_most_rows` takes."""


def batch_sizes(
    step: Step, shapes: Sequence[Shape], room: float, *, fits_here: bool = True
) -> tuple[list[int], int]:
    """The most rows whose step takes at most `room` bytes, and how many bins were measured.

    Unless `fits_here`, the card is smaller than that, so no step can confirm a size.
    """
    if step.on_gpu:
        count = len(shapes)
    elif step.is_slow:
        count = _MEASURED_IF_SLOW
    else:
        count = _MEASURED_ON_CPU
    chosen = _spread(shapes, count)
    solved = {}
    with progress("Measuring bins", len(chosen), "bin") as bar:
        for shape in chosen:
            solved[shape] = _solve(step, shape, room, fits_here)
            bar.update()
    others = [shape for shape in shapes if shape not in solved]
    sizes = {}
    if others:
        sizes = _interpolated(solved, others, step.fused or 1, room)
    # A size below 1 fails the command, so measure any that was only interpolated.
    if all(each.size >= 1 for each in solved.values()):
        for shape, size in sizes.items():
            if size < 1:
                solved[shape] = _solve(step, shape, room, fits_here)
    sizes |= {shape: each.size for shape, each in solved.items()}
    return [math.floor(sizes[shape]) for shape in shapes], len(solved)


def _solve(step: Step, shape: Shape, room: float, fits_here: bool) -> _Solved:
    """Take the four costs of `_most_rows` from the differences between up to four small steps."""
    few = 2 * min(math.ceil(_LEAST_SECONDS / shape[0] / 2), _MOST_PAIRS)
    fused = step.fused or 1
    low, high = min(fused, 2), min(fused, 4)
    small, large = (np.array(step.peaks(size, *shape, low)) for size in (few, 2 * few))
    # Only a fused joint needs these two: with more rows in each part, and with a short last part.
    wide, odd = large, None
    if high > low:
        wide = np.array(step.peaks(2 * few, *shape, high))
    if high == 4:
        odd = np.array(step.peaks(2 * few + 1, *shape, high))
    size, costs = 2.0 * few, np.full((4, len(small)), np.inf)
    if np.isfinite(np.stack([small, large, wide])).all():
        per_row = np.maximum(large - small, 1) / few
        per_fused = np.maximum(wide - large, 0) / max(high - low, 1)
        in_joint = np.zeros(len(wide))
        if odd is not None:
            in_joint = (wide + per_row - odd).clip(0)
        base = small - few * per_row - low * per_fused
        costs = np.array([base, per_row, per_fused, in_joint])
        size = _most_rows(costs, fused, room)
    elif not fits_here:
        raise codes.MODEL_MEMORY.refusal(
            place=f"the bin {list(shape)}",
            problem=f"This card cannot hold the {2 * few} rows that show what a larger one holds.",
            remedy="Measure on that card, or on a CPU by setting CUDA_VISIBLE_DEVICES to nothing.",
        )
    # Confirm the size with a real step. On a CPU that is slow, so only a small one is confirmed.
    if fits_here and (step.on_gpu or size <= 2 * few):
        while size >= 1 and max(step.peaks(int(size), *shape)) > room:
            size = min(int(size) - 1, size * 0.97)
    return _Solved(max(float(size), 0), costs)


def _most_rows(costs: Doubles, fused: int, room: float) -> float:
    """A pass takes `base`, `per_row` for each row, and `per_fused` for each that is in the joint.

    If the joint's last part is short, the peak may come with the part before it. The last rows
    have then not yet taken `in_joint`, their share of `per_row` that the joint keeps.
    """
    base, per_row, per_fused, in_joint = costs
    free, in_joint = room - base, np.minimum(in_joint, 0.99 * per_row)
    whole = max(((free - fused * per_fused) / per_row).min() // fused, 0) * fused
    at_last_part = (free + whole * per_fused) / (per_row + per_fused)
    at_whole_part = (free - fused * per_fused - whole * in_joint) / (per_row - in_joint)
    if whole == 0:
        return float(at_last_part.min())
    return float(min(at_last_part.min(), at_whole_part.min()))


def _spread(shapes: Sequence[Shape], count: int) -> list[Shape]:
    """The costliest first, and then always the one that is least like those before it."""
    known = sorted(set(shapes), key=lambda shape: -shape[0] * (shape[1] + 1))
    points = np.sqrt(np.array(known) / np.max(known, axis=0).clip(1))
    distance, chosen = np.full(len(known), np.inf), []
    for _ in range(min(count, len(known))):
        number = int(distance.argmax())
        chosen.append(known[number])
        distance = np.minimum(distance, np.hypot(*(points - points[number]).T))
    return chosen


def _interpolated(
    solved: dict[Shape, _Solved], others: list[Shape], fused: int, room: float
) -> dict[Shape, float]:
    """Each cost is a quadratic in a bin's seconds and tokens, with no negative term.

    The sizes that follow are lowered until they are above no measured one.
    """
    from scipy.optimize import lsq_linear

    shapes = np.array([*solved, *others])
    seconds, tokens = (shapes / shapes.max(axis=0).clip(1)).T
    terms = np.c_[seconds**0, seconds, tokens, seconds**2, seconds * tokens, tokens**2]
    costs, count = np.array([each.costs for each in solved.values()]), len(solved)
    # An error counts by its share of what one row of that bin takes.
    one_row = costs[:, 1:3].sum(axis=1).max(axis=1, keepdims=True)
    scaled = terms[:count] * one_row.mean() / one_row
    shares = (costs.reshape(count, -1) / one_row).T
    weights = np.array([lsq_linear(scaled, each, (0, np.inf), "bvls").x for each in shares])
    fitted = (terms @ weights.T * one_row.mean()).clip(1).reshape(len(terms), 4, -1)
    sizes = np.array([_most_rows(each, fused, room) for each in fitted]).clip(0.5)
    known = np.array([each.size for each in solved.values()]).clip(0.5)
    lowered = sizes[count:] * _TRUSTED_SHARE * (known / sizes[:count]).min()
    return dict(zip(others, lowered.tolist(), strict=True))
