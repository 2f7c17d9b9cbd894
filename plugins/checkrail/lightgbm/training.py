"""`lightgbm.train` and `lightgbm.cv`, with objectives and schedules by name."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import lightgbm
from lightgbm import Booster, Dataset
from lightgbm.callback import CallbackEnv
from numpy.typing import ArrayLike

from checkrail.core.codes import BAD_CALL, BAD_OPTION
from checkrail.core.errors import BadTypeError
from checkrail.core.findings import quoted
from checkrail.lightgbm import codes
from checkrail.lightgbm.checks.failures import explained
from checkrail.lightgbm.checks.preflight import run_preflight
from checkrail.lightgbm.fitting.binning import (
    construct,
    is_constructed,
    loads_initial_scores,
    refuse_stale_binary,
)
from checkrail.lightgbm.fitting.calibration import HeldOut, calibrate, calibration_set, features_of
from checkrail.lightgbm.fitting.continuing import column_order
from checkrail.lightgbm.fitting.finishing import finish_model
from checkrail.lightgbm.fitting.initial_score import FoldInitialScore, TemporaryInitialScore
from checkrail.lightgbm.fitting.metrics import Doubles, Evaluator, HideFromEarlyStopping
from checkrail.lightgbm.fitting.parameters import main_names, number
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.setup import Setup, make_setup
from checkrail.lightgbm.fitting.snapshots import Snapshots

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
            are not to stop training. `calibrate` fits the probabilities to the first validation
            set. With `snapshot_freq` or `output_model`, a run that is interrupted is saved.
        train_set: The training data.
        num_boost_round: The number of rounds.
        valid_sets: Data to evaluate after each round.
        valid_names: Their names.
        feval: Custom metrics. Under a classification objective they get probabilities, unless
            it comes from `ChunkedObjective.from_fobj`.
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
    return train_with(
        make_setup(params, init_model),
        train_set,
        num_boost_round,
        valid_sets,
        valid_names,
        feval,
        keep_training_booster,
        callbacks,
    )


def train_with(
    setup: Setup,
    train_set: Dataset,
    rounds: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | None = None,
    feval: Function | Sequence[Function] | None = None,
    keep: bool = False,
    callbacks: Sequence[Callable[[CallbackEnv], None]] | None = None,
) -> Booster:
    valid = [valid_sets] if isinstance(valid_sets, Dataset) else list(valid_sets or ())
    _require_datasets(train_set=train_set, **{f"valid_sets[{n}]": v for n, v in enumerate(valid)})
    for n, dataset in enumerate(valid):
        columns = train_set.data.columns if hasattr(train_set.data, "iloc") else ()
        setup.findings += column_order(f"valid_sets[{n}]", dataset.data, list(columns))
    evaluator = _evaluator(setup, feval)
    if keep and setup.calibrates:
        raise BAD_OPTION.refusal(
            place="calibrate",
            problem="It changes the trees of a finished model.",
            remedy="Leave out keep_training_booster.",
        )
    if keep and setup.drops_trees_when_read:
        finding = codes.DART_KEPT_BOOSTER(
            place="keep_training_booster",
            problem="Under dart, it gives a booster whose trees change "
            "when eval_train runs a feval.",
            remedy="Leave it out, and put the training set in valid_sets "
            "or score the booster's predictions.",
        )
        setup.findings.append(finding)
    setup.validates = bool(valid) or keep
    snapshots = Snapshots(setup, rounds)
    chosen = calibration_set(train_set, valid) if setup.calibrates else None
    # Constructing frees them.
    features = chosen and features_of(chosen)
    given, train_set = train_set, _checked_dataset(setup, train_set)
    valid = [train_set if dataset is given else dataset for dataset in valid]
    for dataset in valid:
        if dataset is not train_set and (dataset is chosen or loads_initial_scores(dataset)):
            dataset.free_raw_data &= setup.earlier is None
            construct(dataset.set_reference(train_set), setup.params)
    held_out = chosen and HeldOut.of(features, chosen, train_set, setup.earlier is not None)
    if held_out is not None:
        held_out.check(setup.outputs)
    if keep and setup.metrics is not None:
        setup.params["metric"] = setup.metrics.keep_in_lightgbm()
    with TemporaryInitialScore() as initial:
        initial.apply(setup, train_set, valid)
        if evaluator.for_lightgbm and setup.drops_trees_when_read and train_set in valid:
            valid, valid_names = _as_validation(train_set, valid, valid_names)
        with snapshots, explained(setup.findings):
            own = [initial, FoldInitialScore([initial.score]), snapshots]
            booster = lightgbm.train(
                setup.params,
                train_set,
                num_boost_round=rounds,
                valid_sets=valid or None,
                valid_names=valid_names,
                feval=evaluator.for_lightgbm,
                init_model=setup.init_model,
                keep_training_booster=keep,
                callbacks=[*own, *_callbacks(setup, evaluator, callbacks)],
                **_restated_categories(train_set),
            )
    if setup.metrics is not None:
        finish_model(booster, setup.record, in_place=keep)
        if keep:
            evaluator.link_cached_scores()
    if held_out is not None:
        calibrate(booster, held_out, setup.record)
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
    setup = make_setup(params, init_model)
    _require_datasets(train_set=train_set)
    if setup.calibrates:
        raise BAD_OPTION.refusal(
            place="calibrate",
            problem="It would fit each fold to the rows that score it.",
            remedy="Use it with train.",
        )
    if number(setup.params, "snapshot_freq", 0) > 0 or setup.params.get("output_model"):
        finding = codes.OPTION_UNUSED(
            place="snapshot_freq, output_model",
            problem="They would be ignored, as cv saves no model.",
            remedy="Remove them.",
        )
        setup.findings.append(finding)
    evaluator = _evaluator(setup, feval)
    train_set = _checked_dataset(setup, train_set)
    initial_scores: list[Doubles | None] = []

    def prepare(fold: Dataset, held_out: Dataset, fold_params: Any) -> tuple[Dataset, Dataset, Any]:
        if fpreproc is not None:
            fold, held_out, fold_params = fpreproc(fold, held_out, fold_params)
        initial = TemporaryInitialScore()
        initial.apply(setup, fold, [held_out], same_bins=True)
        initial_scores.append(initial.score)
        return fold, held_out, fold_params

    with explained(setup.findings):
        results: dict[str, Any] = lightgbm.cv(
            setup.params,
            train_set,
            num_boost_round=num_boost_round,
            folds=folds,
            nfold=nfold,
            stratified=stratified,
            shuffle=shuffle,
            feval=evaluator.for_lightgbm,
            init_model=setup.init_model,
            fpreproc=prepare,
            seed=seed,
            callbacks=[FoldInitialScore(initial_scores), *_callbacks(setup, evaluator, callbacks)],
            eval_train_metric=eval_train_metric,
            return_cvbooster=return_cvbooster,
            **_restated_categories(train_set),
        )
    if return_cvbooster and setup.metrics is not None:
        for booster in results["cvbooster"].boosters:
            finish_model(booster, setup.record, in_place=True)
        evaluator.link_cached_scores()
    return results


def _require_datasets(**given: object) -> None:
    for name, dataset in given.items():
        if not isinstance(dataset, Dataset):
            kind = type(dataset).__name__
            finding = BAD_CALL(
                place=name,
                problem=f"Its type is {quoted(kind)}, so it is no Dataset.",
                remedy="Give a lightgbm.Dataset.",
                value=kind,
            )
            raise BadTypeError(finding)
        refuse_stale_binary(dataset)


def _checked_dataset(setup: Setup, train_set: Dataset) -> Dataset:
    """The Dataset to train on, once the preflight has found no error."""
    if setup.earlier is not None:
        setup.findings += column_order("train_set", train_set.data, setup.earlier.features)
    train_set = limit_categories(train_set, setup)
    if setup.earlier is not None and not is_constructed(train_set):
        # LightGBM still has to predict on the raw data, which constructing would free.
        train_set.free_raw_data = False
    report = run_preflight(setup, train_set)
    report.raise_errors()
    report.log(logger)
    setup.findings = report.findings
    # The bins are made. LightGBM takes any mention of this file as a request to change them.
    setup.params.pop("forcedbins_filename", None)
    return train_set


def _as_validation(
    train_set: Dataset, valid: list[Dataset], names: Sequence[str] | None
) -> tuple[list[Dataset], list[str]]:
    """`valid` with a copy in place of `train_set`, under LightGBM's own names and in its order."""
    given = dict(enumerate([names] if isinstance(names, str) else names or ()))
    own = given.get(valid.index(train_set), "training")
    others = [(v, given.get(n, f"valid_{n}")) for n, v in enumerate(valid) if v is not train_set]
    copy = train_set.subset(list(range(train_set.num_data())))
    return [copy, *(v for v, _ in others)], [own, *(name for _, name in others)]


def _evaluator(setup: Setup, feval: Function | Sequence[Function] | None) -> Evaluator:
    given = [feval] if callable(feval) else [f for f in feval or () if f is not None]
    setup.fevals = [*given, *setup.fevals]
    if setup.fevals and setup.objective and setup.metrics and not setup.wants_raw_scores:
        is_stated = setup.objective.probabilities
        code = codes.FEVAL_PROBABILITIES if is_stated else codes.LINK_ASSUMED
        remedy = "If it applies a softmax or a sigmoid itself, take that out."
        if not is_stated:
            remedy += " Give the objective probabilities=True, or False for raw scores."
        finding = code(
            place="feval",
            problem="It gets probabilities, as under a built-in objective, and not raw scores.",
            remedy=remedy,
        )
        setup.findings.append(finding)
    return Evaluator(setup.metrics, setup.fevals, setup.wants_raw_scores)


def _callbacks(setup: Setup, evaluator: Evaluator, given: Sequence[Function] | None) -> list[Any]:
    callbacks = [*setup.callbacks, *(given or ())]
    stops_early = number(setup.params, "early_stopping_round", 0) > 0 or any(
        hasattr(callback, "stopping_rounds") for callback in callbacks
    )
    if setup.metrics and setup.metrics.unasked and evaluator.functions and stops_early:
        callbacks.insert(0, HideFromEarlyStopping(setup.metrics.unasked))
    return callbacks


def _restated_categories(train_set: Dataset) -> dict[str, Any]:
    """LightGBM before 4.6 sets them again, which a constructed Dataset allows only if unchanged."""
    asks = "categorical_feature" in inspect.signature(lightgbm.train).parameters
    return {"categorical_feature": train_set.categorical_feature} if asks else {}
