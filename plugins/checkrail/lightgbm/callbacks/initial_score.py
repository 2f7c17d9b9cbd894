"""Start a booster from an initial score, and put that score into its model."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from lightgbm import Booster, Dataset
from lightgbm.callback import CallbackEnv

from checkrail.lightgbm.fitting.run import Run
from checkrail.lightgbm.inputs.binning import construct
from checkrail.lightgbm.models.links import Doubles


def set_initial_score(dataset: Dataset, score: Doubles, own: Doubles | None = None) -> None:
    """Make a constructed Dataset start from `score`, on top of its `own` initial score."""
    scores = np.repeat(score, dataset.num_data())
    if own is not None:
        scores += np.ravel(own, order="F")
    dataset.set_field("init_score", scores)


def add_to_first_trees(booster: Booster, score: Doubles) -> None:
    """Add the initial score to the first round's leaves, as LightGBM does for its own objectives.

    A model that is saved in any later round then predicts without it.
    """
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
        self, run: Run, train_set: Dataset, valid: Sequence[Dataset], same_bins: bool = False
    ) -> None:
        """The Datasets are constructed. With `same_bins`, `valid` already has the right bins."""
        if run.link is None:
            return
        construct(train_set, run.params)
        if train_set.get_init_score() is not None:
            return
        self.score = run.initial_score(train_set)
        if self.score is None:
            return
        for dataset in dict.fromkeys([train_set, *valid]):
            if dataset is not train_set:
                if not same_bins:
                    dataset.set_reference(train_set)
                construct(dataset, run.params)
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
