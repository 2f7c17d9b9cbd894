"""The initial score, which LightGBM computes for its built-in objectives only."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from lightgbm import Booster, CVBooster, Dataset
from lightgbm.callback import CallbackEnv
from scipy.optimize import brentq

from checkrail.core.codes import BAD_OPTION
from checkrail.lightgbm.chunked import ChunkedObjective, with_class_weights
from checkrail.lightgbm.derivatives.labels import class_totals
from checkrail.lightgbm.fitting.binning import construct
from checkrail.lightgbm.fitting.metrics import Doubles
from checkrail.lightgbm.fitting.setup import Setup

_LEAST_SHARE = 1e-15
_DOUBLINGS = 100


def initial_score(objective: ChunkedObjective, totals: Doubles, outputs: int) -> Doubles:
    """The logits of the classes' shares, as LightGBM's `boost_from_average` takes them."""
    alpha = getattr(
        with_class_weights(objective.function, len(totals), lambda: totals), "alpha", None
    )
    weighted = totals if alpha is None else totals * np.asarray(alpha)
    logs = np.log(np.maximum(weighted / max(weighted.sum(), _LEAST_SHARE), _LEAST_SHARE))
    return logs if outputs > 1 else logs[1:] - logs[0]


def best_constant(objective: Callable[[Any, Any], Any], dataset: Any, outputs: int) -> Doubles:
    """The score at which the gradients add up to zero, for any objective.

    Hessians are often made up, as for the absolute error, so only gradients are used.
    """
    rows, score = dataset.num_data(), np.zeros(outputs)

    def slope(value: float, output: int) -> float:
        score[output] = value
        scores = np.repeat(score, rows).reshape((rows, outputs) if outputs > 1 else rows, order="F")
        result = np.asarray(objective(scores, dataset)[0])
        gradient = result.reshape((rows, outputs), order="F")[:, output]
        total = float(gradient.sum(dtype=np.float64))
        return 0.0 if abs(total) <= 1e-7 * np.abs(gradient).sum(dtype=np.float64) else total

    # Outputs may depend on one another, so they take several turns.
    for output in list(range(outputs)) * (1 if outputs == 1 else 3):
        near = score[output]
        if not (side := np.sign(slope(near, output))):
            continue
        for doubling in range(_DOUBLINGS):
            far = near - side * 2.0**doubling
            if slope(far, output) * side <= 0:
                score[output] = brentq(slope, near, far, (output,), xtol=1e-9, rtol=1e-9)
                break
            near = far
        else:
            raise BAD_OPTION.refusal(
                place="boost_from_average",
                problem="The objective's gradients add up to zero at no constant score.",
                remedy="Turn it off.",
            )
    return score


def set_initial_score(dataset: Dataset, score: Doubles, own: Doubles | None = None) -> None:
    """Make a constructed Dataset start from `score`, on top of its `own` initial score."""
    scores = np.repeat(score, dataset.num_data())
    if own is not None:
        scores += np.ravel(own, order="F")
    dataset.set_field("init_score", scores)


class FoldInitialScore:
    """Adds the initial score to the first trees once they exist, as LightGBM does with its own.

    So a model that any later callback saves is whole. `scores` has one entry for each booster.
    """

    def __init__(self, scores: Sequence[Doubles | None]) -> None:
        self.order = -2000
        self._scores = scores

    def __call__(self, env: CallbackEnv) -> None:
        if env.iteration == env.begin_iteration:
            boosters = env.model.boosters if isinstance(env.model, CVBooster) else [env.model]
            for booster, score in zip(boosters, self._scores, strict=True):
                if score is not None:
                    _fold(booster, score)


def _fold(booster: Booster, score: Doubles) -> None:
    leaves = re.findall(r"^num_leaves=(\d+)$", booster.model_to_string(1), re.MULTILINE)
    for tree, (count, shift) in enumerate(zip(leaves, score, strict=True)):
        for leaf in range(int(count)):
            booster.set_leaf_output(tree, leaf, booster.get_leaf_output(tree, leaf) + shift)


class TemporaryInitialScore:
    """Sets an initial score on the datasets, and restores theirs once the booster has copied it.

    It is a callback, so that the memory is freed before the first round.
    """

    before_iteration = True

    def __init__(self) -> None:
        self.order = 0
        self.score: Doubles | None = None
        self._originals: list[tuple[Dataset, Doubles | None]] = []

    def apply(
        self, setup: Setup, train_set: Dataset, valid: Sequence[Dataset], same_bins: bool = False
    ) -> None:
        if (
            not setup.starts_from_average
            or construct(train_set, setup.params).get_init_score() is not None
        ):
            return
        if setup.objective is None or setup.metrics is None:
            self.score = best_constant(setup.params["objective"], train_set, setup.outputs)
        else:
            labels, weights = train_set.get_field("label"), train_set.get_field("weight")
            totals = class_totals(labels, weights, max(setup.outputs, 2))
            self.score = initial_score(setup.objective, totals, setup.outputs)
        for dataset in dict.fromkeys([train_set, *valid]):
            if dataset is not train_set:
                construct(dataset if same_bins else dataset.set_reference(train_set), setup.params)
            own = dataset.get_init_score()
            self._originals.append((dataset, own))
            set_initial_score(dataset, self.score, own)

    def __call__(self, env: CallbackEnv | None = None) -> None:
        while self._originals:
            dataset, own = self._originals.pop()
            dataset.set_field("init_score", own)

    def __enter__(self) -> TemporaryInitialScore:
        return self

    def __exit__(self, *raised: object) -> None:
        self()
