"""Give each new leaf the value that minimises the loss, as LightGBM does for its own L1.

Only gradients are used. LightGBM's own scores keep the values that the leaves had before, so the
true ones are kept here, and written into the arrays that LightGBM hands to objectives and metrics.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from lightgbm import Booster, Dataset
from numpy.typing import NDArray

from checkrail.lightgbm.chunked import ChunkedObjective
from checkrail.lightgbm.fitting.probing import Probe
from checkrail.lightgbm.models.links import Doubles

# A leaf's value is solved on about so many of its rows, which are others in each round.
_ROWS_PER_LEAF = 1000
_DOUBLINGS, _HALVINGS = 40, 10
_BUCKETS = 2**13


class ForSplits:
    """The objective with a Hessian of 1, as LightGBM's own L1 has, that differs a little by row.

    No two leaves then get the same value, so the step in a row's score tells its leaf.
    """

    def __init__(self, objective: ChunkedObjective) -> None:
        self._objective = objective
        self._ones: dict[int, NDArray[np.float32]] = {}

    def __call__(self, scores: Doubles, dataset: Dataset) -> tuple[Any, Any]:
        gradient, hessian = self._objective(scores, dataset)
        rows, weights = len(scores), dataset.get_weight()
        if rows not in self._ones:
            self._ones[rows] = np.random.default_rng(0).uniform(0.999, 1.001, rows).astype("f4")
        hessian.T[...] = self._ones[rows] if weights is None else self._ones[rows] * weights
        return gradient, hessian


class LeafFitter:
    """Make it before the booster's first round, and call `catch_up` after each."""

    def __init__(self, booster: Booster, objective: ChunkedObjective, largest_step: float) -> None:
        self._booster, self._largest_step = booster, largest_step
        self._outputs, self._trees = booster.num_model_per_iteration(), booster.num_trees()
        data = self._data = booster.train_set
        self._objective = Probe(objective, data, self._outputs).objective
        self._stale = [scores.copy(order="F") for scores in self._score_arrays()]
        self._true = [scores.copy(order="F") for scores in self._stale]
        self._labels, self._weights = data.get_label(), data.get_weight()
        self._samples = data.get_group() is None and self._objective.is_row_wise(
            self._scores(self._true[0]), self._labels, self._weights
        )
        self._draws = np.random.default_rng(0).random(len(self._labels), np.float32)
        self._reach = np.full(self._outputs, float(np.std(self._labels)) or 1.0)
        self.is_behind = False

    def catch_up(self) -> None:
        if not self.is_behind:
            return
        self.is_behind = False
        arrays, first = self._score_arrays(), self._trees
        self._trees = self._booster.num_trees()
        text = self._booster.model_to_string(1, first // self._outputs)
        trees = re.findall(r"^leaf_value=(.*)$(?s:.*?)^shrinkage=(.*)$", text, re.MULTILINE)
        # LightGBM adds no tree in a round that finds no split.
        for output, (values, rate) in enumerate(trees if self._trees > first else ()):
            steps = [
                now[:, output] - old[:, output]
                for now, old in zip(arrays, self._stale, strict=True)
            ]
            rounding = 8 * np.spacing(max(max(each.max(), -each.min()) for each in arrays))
            group_of = _grouping(np.array(values.split(), float), rounding)
            leaves = group_of(np.array(values.split(), float))
            groups = [group_of(step) for step in steps]
            solved = float(rate) * self._solve(output, groups[0], leaves.max() + 1)
            for leaf, group in enumerate(leaves):
                self._booster.set_leaf_output(first + output, leaf, float(solved[group]))
            for true, rows in zip(self._true, groups, strict=True):
                true[:, output] += solved.take(rows)
        for scores, stale, true in zip(arrays, self._stale, self._true, strict=True):
            stale[...] = scores
            scores[...] = true

    def _score_arrays(self) -> list[Doubles]:
        """Of the training set, and then of each other. LightGBM refills them once in each round."""
        arrays = []

        def keep(scores: Doubles, dataset: Dataset) -> list[Any]:
            arrays.append(scores if scores.ndim == 2 else scores[:, None])
            return []

        self._booster.eval_train(keep)
        self._booster.eval_valid(keep)
        return arrays

    def _scores(self, columns: Doubles) -> Doubles:
        return columns if self._outputs > 1 else columns[:, 0]

    def _solve(self, output: int, groups: np.ndarray, count: int) -> Doubles:
        """For all leaves at once, the step at which a leaf's gradients add up to zero."""
        rows: Any = slice(None)
        if self._samples and len(groups) > _ROWS_PER_LEAF:
            shares = _ROWS_PER_LEAF / np.bincount(groups, minlength=count).clip(1)
            draws = np.roll(self._draws, 7919 * self._trees)
            rows = np.flatnonzero(draws < shares.astype(np.float32).take(groups))
        groups, base, labels = groups[rows], self._true[0][rows], self._labels[rows]
        weights = None if self._weights is None else self._weights[rows]

        def slope(steps: Doubles) -> Doubles:
            columns = base.copy(order="F")
            columns[:, output] += steps.take(groups)
            if self._samples:
                gradient = self._objective.derivatives(self._scores(columns), labels, weights)[0]
            else:
                gradient = self._objective(self._scores(columns), self._data)[0]
            return np.bincount(groups, gradient.reshape(len(groups), -1)[:, output], count)

        steps = _roots(slope, count, self._reach[output])
        self._reach[output] = 2 * np.abs(steps).mean() or self._reach[output]
        return steps.clip(-self._largest_step, self._largest_step)


def _grouping(values: Doubles, rounding: float) -> Callable[[Doubles], np.ndarray]:
    """Numbers each step by the nearest of `values`. Those within `rounding` share a number."""
    ordered = np.sort(values)
    borders = ((ordered[1:] + ordered[:-1]) / 2)[np.diff(ordered) > rounding]
    scale = (_BUCKETS - 1) / (ordered[-1] - ordered[0] or 1)

    def bucket_of(steps: Doubles) -> np.ndarray:
        return ((steps - ordered[0]) * scale).astype(np.intp).clip(0, _BUCKETS - 1)

    # A table is several times faster than a search, which is left for buckets that hold a border.
    table = bucket_of(borders).searchsorted(np.arange(_BUCKETS))
    table[bucket_of(borders)] = -1

    def group_of(steps: Doubles) -> np.ndarray:
        groups = table.take(bucket_of(steps))
        unsure = np.flatnonzero(groups < 0)
        groups[unsure] = borders.searchsorted(steps[unsure])
        return groups

    return group_of


def _roots(slope: Callable[[Doubles], Doubles], count: int, reach: float) -> Doubles:
    """Double each leaf's step until its slope turns, and then halve what lies between."""
    near = np.zeros(count)
    side = np.sign(slope(near))
    far = -side * reach
    for _ in range(_DOUBLINGS):
        is_short = slope(far) * side > 0
        if not is_short.any():
            break
        near, far = np.where(is_short, far, near), np.where(is_short, 2 * far, far)
    else:
        # Such a leaf's loss falls for ever. It takes a step of the usual size.
        near, far = np.where(is_short, 0, near), np.where(is_short, -side * reach, far)
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        is_short = slope(middle) * side > 0
        near, far = np.where(is_short, middle, near), np.where(is_short, far, middle)
    return (near + far) / 2
