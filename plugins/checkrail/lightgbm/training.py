"""`lightgbm.train` and `lightgbm.cv`, with objectives and schedules by name."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import lightgbm
from lightgbm import Booster, Dataset

from checkrail.lightgbm.binning import construct, is_constructed, loads_initial_scores
from checkrail.lightgbm.categories import limit_categories
from checkrail.lightgbm.checks import examine
from checkrail.lightgbm.completion import Doubles, complete, initial_score, set_start
from checkrail.lightgbm.labels import class_totals
from checkrail.lightgbm.metrics import probabilities
from checkrail.lightgbm.parameters import main_names
from checkrail.lightgbm.plan import Plan, make_plan

logger = logging.getLogger(__name__)

Function = Callable[..., Any]


def train(
    params: Mapping[str, Any],
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | None = None,
    feval: Function | Sequence[Function] | None = None,
    init_model: Any = None,
    keep_training_booster: bool = False,
    callbacks: Sequence[Function] | None = None,
) -> Booster:
    """As `lightgbm.train`. A classification objective from checkrail acts like a built-in one.

    It starts from the classes' shares, its metrics and `feval` get probabilities, and its model
    predicts probabilities with or without checkrail.
    """
    plan = make_plan(params)
    valid = [valid_sets] if isinstance(valid_sets, Dataset) else list(valid_sets or ())
    given, train_set = train_set, _cleared(plan, train_set, num_boost_round, init_model)
    valid = [train_set if dataset is given else dataset for dataset in valid]
    for dataset in filter(loads_initial_scores, valid):
        construct(
            dataset if dataset is train_set else dataset.set_reference(train_set), plan.params
        )
    with _Start() as start:
        if plan.starts_from_average and init_model is None:
            start.apply(plan, train_set, valid)
        booster = lightgbm.train(
            plan.params,
            train_set,
            num_boost_round=num_boost_round,
            valid_sets=valid or None,
            valid_names=valid_names,
            feval=_on_probabilities(plan, feval),
            init_model=init_model,
            keep_training_booster=keep_training_booster,
            callbacks=[start, *plan.callbacks, *(callbacks or ())],
            **_restated_categories(train_set),
        )
    if plan.metrics is not None:
        complete(booster, start.score, in_place=keep_training_booster)
    return booster


def cv(
    params: Mapping[str, Any],
    train_set: Dataset,
    num_boost_round: int = 100,
    folds: Any = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    metrics: str | Sequence[str] | None = None,
    feval: Function | Sequence[Function] | None = None,
    init_model: Any = None,
    fpreproc: Function | None = None,
    seed: int = 0,
    callbacks: Sequence[Function] | None = None,
    eval_train_metric: bool = False,
    return_cvbooster: bool = False,
) -> dict[str, Any]:
    """As `lightgbm.cv`, with what `train` adds. Each fold starts from its own classes' shares."""
    if metrics is not None:
        params = {k: v for k, v in params.items() if main_names().get(k) != "metric"}
        params["metric"] = metrics
    plan = make_plan(params)
    train_set = _cleared(plan, train_set, num_boost_round, init_model)
    starts: list[_Start] = []

    def prepare(fold: Dataset, held_out: Dataset, fold_params: Any) -> tuple[Dataset, Dataset, Any]:
        if fpreproc is not None:
            fold, held_out, fold_params = fpreproc(fold, held_out, fold_params)
        starts.append(_Start())
        if plan.starts_from_average and init_model is None:
            starts[-1].apply(plan, fold, [held_out], same_bins=True)
        return fold, held_out, fold_params

    results: dict[str, Any] = lightgbm.cv(
        plan.params,
        train_set,
        num_boost_round=num_boost_round,
        folds=folds,
        nfold=nfold,
        stratified=stratified,
        shuffle=shuffle,
        feval=_on_probabilities(plan, feval),
        init_model=init_model,
        fpreproc=prepare,
        seed=seed,
        callbacks=[*plan.callbacks, *(callbacks or ())],
        eval_train_metric=eval_train_metric,
        return_cvbooster=return_cvbooster,
        **_restated_categories(train_set),
    )
    if return_cvbooster and plan.metrics is not None:
        for booster, start in zip(results["cvbooster"].boosters, starts, strict=True):
            complete(booster, start.score, in_place=True)
    return results


def _cleared(plan: Plan, train_set: Dataset, rounds: int, init_model: Any) -> Dataset:
    """The Dataset to train on, once the preflight has found no error."""
    train_set = limit_categories(train_set, plan)
    if init_model is not None and not is_constructed(train_set):
        # LightGBM still has to predict on the raw data, which constructing would free.
        train_set.free_raw_data = False
    report = examine(replace(plan, params={"num_iterations": rounds, **plan.params}), train_set)
    report.raise_errors()
    report.log(logger)
    return train_set


def _restated_categories(train_set: Dataset) -> dict[str, Any]:
    """LightGBM before 4.6 sets them again, which a constructed Dataset allows only if unchanged."""
    asks = "categorical_feature" in inspect.signature(lightgbm.train).parameters
    return {"categorical_feature": train_set.categorical_feature} if asks else {}


class _Start:
    """Lends datasets an initial score until the booster has copied it.

    It is a callback, so that the memory is given back before the first round.
    """

    before_iteration = True

    def __init__(self) -> None:
        self.order = 0
        self.score: Doubles | None = None
        self._lent: list[tuple[Dataset, Any]] = []

    def apply(
        self, plan: Plan, train_set: Dataset, valid: Sequence[Dataset], same_bins: bool = False
    ) -> None:
        if plan.objective is None or construct(train_set, plan.params).get_init_score() is not None:
            return
        labels, weights = train_set.get_field("label"), train_set.get_field("weight")
        totals = class_totals(labels, weights, max(plan.outputs, 2))
        self.score = initial_score(plan.objective, totals, plan.outputs)
        for dataset in dict.fromkeys([train_set, *valid]):
            if dataset is not train_set:
                construct(dataset if same_bins else dataset.set_reference(train_set), plan.params)
            own = dataset.get_init_score()
            self._lent.append((dataset, own))
            set_start(dataset, self.score, own)

    def __call__(self, env: object = None) -> None:
        while self._lent:
            dataset, own = self._lent.pop()
            dataset.set_field("init_score", own)

    def __enter__(self) -> _Start:
        return self

    def __exit__(self, *raised: object) -> None:
        self()


def _on_probabilities(plan: Plan, feval: Function | Sequence[Function] | None) -> Any:
    metrics = plan.metrics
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
