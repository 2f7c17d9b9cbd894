"""`lightgbm.train` and `lightgbm.cv`, with objectives and schedules by name."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import lightgbm
from lightgbm import Booster, Dataset
from lightgbm.callback import CallbackEnv
from numpy.typing import ArrayLike

from checkrail.lightgbm.checks.preflight import run_preflight
from checkrail.lightgbm.derivatives.labels import class_totals
from checkrail.lightgbm.fitting.binning import construct, is_constructed, loads_initial_scores
from checkrail.lightgbm.fitting.finishing import finish_model
from checkrail.lightgbm.fitting.initial_score import Doubles, initial_score, set_initial_score
from checkrail.lightgbm.fitting.metrics import probabilities
from checkrail.lightgbm.fitting.parameters import main_names
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.setup import Setup, make_setup

if TYPE_CHECKING:
    from sklearn.model_selection import BaseCrossValidator

logger = logging.getLogger(__name__)

Function = Callable[..., Any]
Model: TypeAlias = str | Path | Booster


def train(
    params: Mapping[str, Any],
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | None = None,
    feval: Function | Sequence[Function] | None = None,
    init_model: Model | None = None,
    keep_training_booster: bool = False,
    callbacks: Sequence[Callable[[CallbackEnv], None]] | None = None,
) -> Booster:
    """`lightgbm.train`, in which checkrail's classification objectives act like built-in ones.

    Such an objective gets an initial score from the classes' shares, its metrics get probabilities,
    and its model predicts probabilities with or without checkrail. The preflight runs first.

    Args:
        params: LightGBM's parameters. `objective` may be a plugin's name, with its options under
            `objective_params`, or a `ChunkedObjective`. `learning_rate` may be a schedule.
            `max_categories` caps each categorical feature, and `preflight_ignore` lists codes that
            are not to stop training.
        train_set: The training data.
        num_boost_round: The number of rounds.
        valid_sets: Data to evaluate after each round.
        valid_names: Their names.
        feval: Custom metrics. Under a classification objective they get probabilities.
        init_model: A model to continue, or its file.
        keep_training_booster: Keep the datasets in the returned booster.
        callbacks: LightGBM callbacks, such as `lightgbm.early_stopping(10)`.

    Example:
        >>> import lightgbm, numpy as np
        >>> X, y = np.arange(300.0)[:, None], np.arange(300) // 100
        >>> params = {"objective": "focal", "num_class": 3, "verbosity": -1}
        >>> train(params, lightgbm.Dataset(X, y), 20).predict([[250]]).argmax().item()
        2
    """
    setup = make_setup(params)
    valid = [valid_sets] if isinstance(valid_sets, Dataset) else list(valid_sets or ())
    given, train_set = train_set, _checked_dataset(setup, train_set, num_boost_round, init_model)
    valid = [train_set if dataset is given else dataset for dataset in valid]
    for dataset in filter(loads_initial_scores, valid):
        construct(
            dataset if dataset is train_set else dataset.set_reference(train_set), setup.params
        )
    with _TemporaryInitialScore() as initial:
        if setup.starts_from_average and init_model is None:
            initial.apply(setup, train_set, valid)
        booster = lightgbm.train(
            setup.params,
            train_set,
            num_boost_round=num_boost_round,
            valid_sets=valid or None,
            valid_names=valid_names,
            feval=_on_probabilities(setup, feval),
            init_model=init_model,
            keep_training_booster=keep_training_booster,
            callbacks=[initial, *setup.callbacks, *(callbacks or ())],
            **_restated_categories(train_set),
        )
    if setup.metrics is not None:
        finish_model(booster, initial.score, in_place=keep_training_booster)
    return booster


def cv(
    params: Mapping[str, Any],
    train_set: Dataset,
    num_boost_round: int = 100,
    folds: Iterable[tuple[ArrayLike, ArrayLike]] | BaseCrossValidator | None = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    metrics: str | Sequence[str] | None = None,
    feval: Function | Sequence[Function] | None = None,
    init_model: Model | None = None,
    fpreproc: Function | None = None,
    seed: int = 0,
    callbacks: Sequence[Callable[[CallbackEnv], None]] | None = None,
    eval_train_metric: bool = False,
    return_cvbooster: bool = False,
) -> dict[str, Any]:
    """`lightgbm.cv`, with what `train` adds. Each fold gets its own initial score.

    Args:
        params: As for `train`.
        train_set: The data to split into folds.
        num_boost_round: The number of rounds.
        folds: Pairs of training and test indices, or a scikit-learn splitter.
        nfold: The number of folds, if `folds` is not given.
        stratified: Keep the classes' shares in each fold.
        shuffle: Shuffle before splitting.
        metrics: Metrics that replace those of `params`.
        feval: Custom metrics, as for `train`.
        init_model: A model to continue, or its file.
        fpreproc: A function that takes and returns each fold's two Datasets and its parameters.
        seed: The seed of the split.
        callbacks: LightGBM callbacks.
        eval_train_metric: Evaluate the training folds too.
        return_cvbooster: Add the folds' models to the result, as "cvbooster".

    Example:
        >>> import lightgbm, numpy as np
        >>> X, y = np.arange(300.0)[:, None], np.arange(300) // 100
        >>> params = {"objective": "focal", "num_class": 3, "verbosity": -1}
        >>> len(cv(params, lightgbm.Dataset(X, y), 5)["valid multi_logloss-mean"])
        5
    """
    if metrics is not None:
        params = {k: v for k, v in params.items() if main_names().get(k) != "metric"}
        params["metric"] = metrics
    setup = make_setup(params)
    train_set = _checked_dataset(setup, train_set, num_boost_round, init_model)
    initials: list[_TemporaryInitialScore] = []

    def prepare(fold: Dataset, held_out: Dataset, fold_params: Any) -> tuple[Dataset, Dataset, Any]:
        if fpreproc is not None:
            fold, held_out, fold_params = fpreproc(fold, held_out, fold_params)
        initials.append(_TemporaryInitialScore())
        if setup.starts_from_average and init_model is None:
            initials[-1].apply(setup, fold, [held_out], same_bins=True)
        return fold, held_out, fold_params

    results: dict[str, Any] = lightgbm.cv(
        setup.params,
        train_set,
        num_boost_round=num_boost_round,
        folds=folds,
        nfold=nfold,
        stratified=stratified,
        shuffle=shuffle,
        feval=_on_probabilities(setup, feval),
        init_model=init_model,
        fpreproc=prepare,
        seed=seed,
        callbacks=[*setup.callbacks, *(callbacks or ())],
        eval_train_metric=eval_train_metric,
        return_cvbooster=return_cvbooster,
        **_restated_categories(train_set),
    )
    if return_cvbooster and setup.metrics is not None:
        for booster, initial in zip(results["cvbooster"].boosters, initials, strict=True):
            finish_model(booster, initial.score, in_place=True)
    return results


def _checked_dataset(
    setup: Setup, train_set: Dataset, rounds: int, init_model: Model | None
) -> Dataset:
    """The Dataset to train on, once the preflight has found no error."""
    train_set = limit_categories(train_set, setup)
    if init_model is not None and not is_constructed(train_set):
        # LightGBM still has to predict on the raw data, which constructing would free.
        train_set.free_raw_data = False
    report = run_preflight(
        replace(setup, params={"num_iterations": rounds, **setup.params}), train_set
    )
    report.raise_errors()
    report.log(logger)
    return train_set


def _restated_categories(train_set: Dataset) -> dict[str, Any]:
    """LightGBM before 4.6 sets them again, which a constructed Dataset allows only if unchanged."""
    asks = "categorical_feature" in inspect.signature(lightgbm.train).parameters
    return {"categorical_feature": train_set.categorical_feature} if asks else {}


class _TemporaryInitialScore:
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
            setup.objective is None
            or construct(train_set, setup.params).get_init_score() is not None
        ):
            return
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

    def __enter__(self) -> _TemporaryInitialScore:
        return self

    def __exit__(self, *raised: object) -> None:
        self()


def _on_probabilities(setup: Setup, feval: Function | Sequence[Function] | None) -> Any:
    metrics = setup.metrics
    if metrics is None:
        return feval
    functions = [feval] if callable(feval) else [f for f in feval or () if f is not None]

    def evaluate(scores: Doubles, dataset: Dataset) -> list[Any]:
        results = metrics.evaluate(scores, dataset.get_label(), dataset.get_weight())
        for function in functions:
            result = function(probabilities(scores), dataset)
            results += result if isinstance(result, list) else [result]
        return results

    return evaluate
