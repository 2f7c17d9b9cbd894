"""Give each new leaf the value that minimises the loss, as LightGBM does for its own L1.

The values are found from gradients alone. Setting a leaf's value does not update the scores that
LightGBM keeps for each Dataset. So the true scores are kept here, and are written into the arrays
that LightGBM hands to objectives and metrics.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
from lightgbm import Booster, Dataset

from checkrail.lightgbm.chunked import ChunkedObjective
from checkrail.lightgbm.derivatives.evaluation import Floats
from checkrail.lightgbm.fitting.probing import Probe
from checkrail.lightgbm.models.links import Doubles

# A leaf's value is solved on a sample of about this many of its rows, drawn anew in each round.
_ROWS_PER_LEAF = 1000
_DOUBLINGS, _HALVINGS = 40, 10
_BUCKETS = 2**13


class UnitHessian:
    """The objective that the trees are grown on: with a Hessian of 1, as LightGBM's own L1 has.

    Each row's Hessian is a little off 1. No two leaves then get the same value, so the change in a
    row's score tells which leaf it is in.
    """

    def __init__(self, objective: ChunkedObjective) -> None:
        self._objective = objective
        self._ones: dict[int, Floats] = {}

    def __call__(self, scores: Doubles, dataset: Dataset) -> tuple[Floats, Floats]:
        gradient, hessian = self._objective(scores, dataset)
        rows, weights = len(scores), dataset.get_weight()
        if rows not in self._ones:
            self._ones[rows] = np.random.default_rng(0).uniform(0.999, 1.001, rows).astype("f4")
        hessian.T[...] = self._ones[rows]
        if weights is not None:
            hessian.T[...] *= weights
        return gradient, hessian


class LeafFitter:
    """Make it before the booster's first round, and call `catch_up` after each."""

    def __init__(self, booster: Booster, objective: ChunkedObjective, largest_step: float) -> None:
        self._booster = booster
        self._largest_step = largest_step
        self._outputs = booster.num_model_per_iteration()
        self._trees = booster.num_trees()
        self._data = booster.train_set
        self._labels, self._weights = self._data.get_label(), self._data.get_weight()
        self._objective = Probe(objective, self._data, self._outputs).objective
        # For each Dataset, the scores as LightGBM has them, and as the refitted leaves give them.
        self._stale = [scores.copy(order="F") for scores in self._score_arrays()]
        self._true = [scores.copy(order="F") for scores in self._stale]
        self._may_sample = self._data.get_group() is None and self._objective.is_row_wise(
            self._scores(self._true[0]), self._labels, self._weights
        )
        self._draws = np.random.default_rng(0).random(len(self._labels), np.float32)
        # For each output, the size of step at which the search for a leaf's value starts.
        self._reach = np.full(self._outputs, float(np.std(self._labels)) or 1.0)
        self.is_behind = False

    def catch_up(self) -> None:
        """Refit the last round's trees, unless that has been done."""
        if not self.is_behind:
            return
        self.is_behind = False
        arrays = self._score_arrays()
        first_tree, self._trees = self._trees, self._booster.num_trees()
        # LightGBM adds no tree in a round that finds no split.
        if self._trees > first_tree:
            text = self._booster.model_to_string(1, first_tree // self._outputs)
            trees = re.findall(r"^leaf_value=(.*)$(?s:.*?)^shrinkage=(.*)$", text, re.MULTILINE)
            for output, (values, rate) in enumerate(trees):
                leaf_values = np.array(values.split(), float)
                self._refit(first_tree + output, output, leaf_values, float(rate), arrays)
        for scores, stale, true in zip(arrays, self._stale, self._true, strict=True):
            stale[...] = scores
            scores[...] = true

    def _refit(
        self, tree: int, output: int, leaf_values: Doubles, rate: float, arrays: list[Doubles]
    ) -> None:
        """Leaves whose values cannot be told apart form a group, and get one value."""
        largest_score = max(max(scores.max(), -scores.min()) for scores in arrays)
        group_of = _grouping(leaf_values, rounding=8 * np.spacing(largest_score))
        leaf_groups = group_of(leaf_values)
        row_groups = [
            group_of(scores[:, output] - stale[:, output])
            for scores, stale in zip(arrays, self._stale, strict=True)
        ]
        solved = rate * self._solve(output, row_groups[0], leaf_groups.max() + 1)
        for leaf, group in enumerate(leaf_groups):
            self._booster.set_leaf_output(tree, leaf, float(solved[group]))
        for true, groups in zip(self._true, row_groups, strict=True):
            true[:, output] += solved.take(groups)

    def _score_arrays(self) -> list[Doubles]:
        """LightGBM's own arrays, the training set's first. It refills them once in each round."""
        arrays = []

        def keep(scores: Doubles, dataset: Dataset) -> list[object]:
            arrays.append(scores[:, None] if scores.ndim == 1 else scores)
            return []

        self._booster.eval_train(keep)
        self._booster.eval_valid(keep)
        return arrays

    def _scores(self, columns: Doubles) -> Doubles:
        return columns if self._outputs > 1 else columns[:, 0]

    def _solve(self, output: int, groups: np.ndarray, count: int) -> Doubles:
        """For all leaves at once, the step at which a leaf's gradients add up to zero."""
        rows: slice | np.ndarray = slice(None)
        if self._may_sample and len(groups) > _ROWS_PER_LEAF:
            shares = _ROWS_PER_LEAF / np.bincount(groups, minlength=count).clip(1)
            draws = np.roll(self._draws, 7919 * self._trees)
            rows = np.flatnonzero(draws < shares.astype(np.float32).take(groups))
        groups, base, labels = groups[rows], self._true[0][rows], self._labels[rows]
        weights = None if self._weights is None else self._weights[rows]

        def slope(steps: Doubles) -> Doubles:
            columns = base.copy(order="F")
            columns[:, output] += steps.take(groups)
            if self._may_sample:
                gradient = self._objective.derivatives(self._scores(columns), labels, weights)[0]
            else:
                gradient = self._objective(self._scores(columns), self._data)[0]
            return np.bincount(groups, gradient.reshape(len(groups), -1)[:, output], count)

        steps = _roots(slope, count, self._reach[output])
        if steps.any():
            self._reach[output] = 2 * np.abs(steps).mean()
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
