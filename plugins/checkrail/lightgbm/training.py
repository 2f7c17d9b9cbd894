"""`lightgbm.train` and `lightgbm.cv`, with objectives and schedules by name."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import lightgbm
from lightgbm import Booster, Dataset
from numpy.typing import ArrayLike

from checkrail.core.codes import BAD_CALL, BAD_OPTION
from checkrail.core.errors import BadTypeError
from checkrail.core.findings import Finding, quoted
from checkrail.lightgbm import codes
from checkrail.lightgbm.callbacks.initial_score import TemporaryInitialScore
from checkrail.lightgbm.callbacks.rounds import Callback, Rounds
from checkrail.lightgbm.callbacks.snapshots import Snapshots
from checkrail.lightgbm.checks.failures import explaining_gpu_errors
from checkrail.lightgbm.checks.preflight import check_bins, start_run
from checkrail.lightgbm.cures.cure import apply_cures
from checkrail.lightgbm.fitting.calibration import HeldOut, calibration_set_index, features_of
from checkrail.lightgbm.fitting.metrics import CustomMetric
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.run import Run, Use
from checkrail.lightgbm.fitting.setup import Setup, make_setup
from checkrail.lightgbm.inputs.binning import (
    construct,
    is_constructed,
    loads_initial_scores,
    refuse_stale_binary,
    unbinned_copy,
)
from checkrail.lightgbm.inputs.frames import (
    check_column_order,
    column_names,
    reorder_columns,
    with_categories_of,
)
from checkrail.lightgbm.inputs.parameters import number, without_keys
from checkrail.lightgbm.models.links import Doubles

if TYPE_CHECKING:
    from sklearn.model_selection import BaseCrossValidator

Fold: TypeAlias = tuple[Dataset, Dataset, dict[str, Any]]
Model: TypeAlias = str | Path | Booster


def train(
    params: Mapping[str, Any],
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | None = None,
    feval: CustomMetric | Sequence[CustomMetric] | None = None,
    init_model: Model | None = None,
    keep_training_booster: bool = False,
    callbacks: Sequence[Callback] | None = None,
) -> Booster:
    """`lightgbm.train`, in which custom objectives act like built-in ones.

    Such an objective gets an initial score, weights and, where it needs them, refitted leaves. Its
    metrics and its model follow its link, with or without checkrail. The preflight runs first.

    Args:
        params: LightGBM's parameters. `objective` may be a plugin's name, with its options under
            `objective_params`, a function, or a `ChunkedObjective`. `learning_rate` may be a
            schedule. `max_categories` caps each categorical feature, and `preflight_ignore` lists
            codes that are not to stop training. `calibrate` fits the probabilities to the first
            validation set. With `snapshot_freq` or `output_model`, an interrupted run is saved.
        train_set: The training data.
        num_boost_round: The number of rounds.
        valid_sets: Data to evaluate after each round.
        valid_names: Their names.
        feval: Custom metrics. They get predictions. But where the objective was written for
            LightGBM itself, such as `fobj(preds, dataset)`, they get raw scores as they do there.
        init_model: A model to continue, or its file.
        keep_training_booster: Keep the datasets in the returned booster.
        callbacks: LightGBM callbacks, such as `lightgbm.early_stopping(10)`.

    Examples:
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
    num_boost_round: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | None = None,
    feval: CustomMetric | Sequence[CustomMetric] | None = None,
    keep_training_booster: bool = False,
    callbacks: Sequence[Callback] | None = None,
) -> Booster:
    """`train`, for parameters that have been through `make_setup`."""
    if isinstance(valid_sets, Dataset):
        valid_sets = [valid_sets]
    users_valid = list(valid_sets or ())
    _require_dataset("train_set", train_set)
    for position, dataset in enumerate(users_valid):
        _require_dataset(f"valid_sets[{position}]", dataset)
    users_valid = [_with_columns_of(train_set, dataset) for dataset in users_valid]
    fevals = _fevals(setup, feval)
    use = Use(
        validates=bool(users_valid) or keep_training_booster,
        has_fevals=bool(fevals),
        keeps_booster=keep_training_booster,
        needs_classes="classes" in setup.record,
    )

    calibration_index = calibration_features = None
    if setup.calibrates:
        if keep_training_booster:
            raise BAD_OPTION.refusal(
                place="calibrate",
                problem="It changes the trees of a finished model.",
                remedy="Leave out keep_training_booster.",
            )
        calibration_index = calibration_set_index(train_set, users_valid)
        # LightGBM frees a Dataset's raw features when it bins them, so take them first.
        calibration_features = features_of(users_valid[calibration_index])

    # From here on, the Datasets may be recoded copies of the user's.
    run, train_set, valid = _start(setup, use, train_set, users_valid)
    setup = run.setup
    if keep_training_booster and run.refits:
        raise BAD_OPTION.refusal(
            place="keep_training_booster",
            problem="This loss's leaves are refitted, so a kept booster's scores would be stale.",
            remedy="Leave it out, and continue through init_model.",
        )
    fevals = _on_users_datasets(fevals, valid, users_valid)
    for position, dataset in enumerate(valid):
        is_needed_early = position == calibration_index or loads_initial_scores(dataset)
        if is_needed_early and dataset is not train_set:
            if setup.earlier is not None:
                # LightGBM still has to predict on the raw data.
                dataset.free_raw_data = False
            construct(dataset.set_reference(train_set), run.params)
    held_out = None
    if calibration_index is not None:
        continues = setup.earlier is not None
        held_out = HeldOut.of(calibration_features, valid[calibration_index], train_set, continues)
        held_out.check(setup.outputs)

    with TemporaryInitialScore() as initial:
        initial.apply(run, train_set, valid)
        rounds = Rounds(run, [initial.score], held_out)
        if setup.drops_trees_when_read and train_set in valid:
            valid, valid_names = _as_validation(train_set, valid, valid_names)
        snapshots = Snapshots(run, num_boost_round, rounds.finished_text)
        with snapshots, explaining_gpu_errors(run.findings):
            return lightgbm.train(
                rounds.params,
                train_set,
                num_boost_round=num_boost_round,
                valid_sets=valid or None,
                valid_names=valid_names,
                feval=rounds.feval(fevals),
                init_model=setup.init_model,
                keep_training_booster=keep_training_booster,
                callbacks=[initial, *rounds.callbacks(callbacks, [snapshots])],
                **_restated_categories(train_set),
            )


def cv(
    params: Mapping[str, Any],
    train_set: Dataset,
    num_boost_round: int = 100,
    folds: Iterable[tuple[ArrayLike, ArrayLike]] | BaseCrossValidator | None = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    metrics: str | Sequence[str] | None = None,
    feval: CustomMetric | Sequence[CustomMetric] | None = None,
    init_model: Model | None = None,
    fpreproc: Callable[..., Fold] | None = None,
    seed: int = 0,
    callbacks: Sequence[Callback] | None = None,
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

    Examples:
        >>> import lightgbm, numpy as np
        >>> X, y = np.arange(300.0)[:, None], np.arange(300) // 100
        >>> params = {"objective": "focal", "num_class": 3, "verbosity": -1}
        >>> len(cv(params, lightgbm.Dataset(X, y), 5)["valid multi_logloss-mean"])
        5
    """
    if metrics is not None:
        params = without_keys(params, ["metric"]) | {"metric": metrics}
    setup = make_setup(params, init_model)
    _require_dataset("train_set", train_set)
    if setup.calibrates:
        raise BAD_OPTION.refusal(
            place="calibrate",
            problem="It would fit each fold to the rows that score it.",
            remedy="Use it with train.",
        )
    findings = []
    if number(setup.params, "snapshot_freq", 0) > 0 or setup.params.get("output_model"):
        finding = codes.OPTION_UNUSED(
            place="snapshot_freq, output_model",
            problem="They would be ignored, as cv saves no model.",
            remedy="Remove them.",
        )
        findings.append(finding)
    fevals = _fevals(setup, feval)
    use = Use(has_fevals=bool(fevals), keeps_booster=return_cvbooster, has_folds=True)
    run, train_set, _ = _start(setup, use, train_set, (), findings)
    if eval_train_metric and setup.drops_trees_when_read:
        raise codes.DART_KEPT_BOOSTER.refusal(
            place="eval_train_metric",
            problem="Under dart, reading the training scores would change the trees.",
            remedy="Leave it out.",
        )
    initial_scores: list[Doubles | None] = []

    def prepare(fold: Dataset, held_out: Dataset, fold_params: dict[str, Any]) -> Fold:
        if fpreproc is not None:
            fold, held_out, fold_params = fpreproc(fold, held_out, fold_params)
        initial = TemporaryInitialScore()
        initial.apply(run, fold, [held_out], same_bins=True)
        initial_scores.append(initial.score)
        return fold, held_out, fold_params

    rounds = Rounds(run, initial_scores)
    with explaining_gpu_errors(run.findings):
        return lightgbm.cv(
            rounds.params,
            train_set,
            num_boost_round=num_boost_round,
            folds=folds,
            nfold=nfold,
            stratified=stratified,
            shuffle=shuffle,
            feval=rounds.feval(fevals),
            init_model=run.setup.init_model,
            fpreproc=prepare,
            seed=seed,
            callbacks=rounds.callbacks(callbacks),
            eval_train_metric=eval_train_metric,
            return_cvbooster=return_cvbooster,
            **_restated_categories(train_set),
        )


def _require_dataset(place: str, dataset: object) -> None:
    if not isinstance(dataset, Dataset):
        kind = type(dataset).__name__
        finding = BAD_CALL(
            place=place,
            problem=f"Its type is {quoted(kind)}, so it is no Dataset.",
            remedy="Give a lightgbm.Dataset.",
            value=kind,
        )
        raise BadTypeError(finding)
    refuse_stale_binary(dataset)


def _start(
    setup: Setup,
    use: Use,
    train_set: Dataset,
    valid: Sequence[Dataset],
    findings: Sequence[Finding] = (),
) -> tuple[Run, Dataset, list[Dataset]]:
    """The run and the Datasets that it uses, once the preflight has found no error."""
    findings = list(findings)
    names = column_names(train_set.data)
    if setup.drops_trees_when_read and use.keeps_booster and not use.has_folds:
        finding = codes.DART_KEPT_BOOSTER(
            place="keep_training_booster",
            problem="Under dart, it gives a booster whose trees change "
            "when eval_train runs a feval.",
            remedy="Leave it out, and put the training set in valid_sets "
            "or score the booster's predictions.",
        )
        findings.append(finding)
    prepared = train_set
    if setup.earlier is not None:
        findings += check_column_order("train_set", names, setup.earlier.features)
        data = with_categories_of(train_set.data, setup.earlier.model.pandas_categorical)
        if data is not train_set.data:
            prepared = unbinned_copy(train_set, data)
    prepared = limit_categories(prepared, setup)
    prepared_valid = [prepared if dataset is train_set else dataset for dataset in valid]
    cure = apply_cures(setup, use, prepared, prepared_valid)
    setup, train_set = cure.setup, cure.train_set
    findings += cure.findings

    if setup.init_model is not None and not is_constructed(train_set):
        # LightGBM still has to predict on the raw data, which constructing would free.
        train_set.free_raw_data = False
    valid_columns = [column_names(dataset.data) for dataset in valid]
    _, bin_findings = check_bins(setup, use, train_set, "training")
    findings += bin_findings
    wanted = names or train_set.get_feature_name()
    for position, columns in enumerate(valid_columns):
        findings += check_column_order(f"valid_sets[{position}]", columns, wanted)
    return start_run(setup, use, train_set, findings), train_set, cure.valid


def _with_columns_of(train_set: Dataset, valid: Dataset) -> Dataset:
    """A copy with the training data's order of columns, unless it has that or is binned."""
    names = column_names(valid.data)
    if is_constructed(train_set):
        wanted = train_set.get_feature_name()
    else:
        wanted = column_names(train_set.data)
    if is_constructed(valid) or names == wanted or sorted(names) != sorted(wanted):
        return valid
    matched = copy.copy(valid)
    matched.data = reorder_columns("valid_sets", valid.data, wanted)
    return matched


def _as_validation(
    train_set: Dataset, valid: list[Dataset], names: Sequence[str] | None
) -> tuple[list[Dataset], list[str]]:
    """`valid` with a copy in place of `train_set`, under LightGBM's own names and in its order."""
    if isinstance(names, str):
        names = [names]
    given_names = dict(enumerate(names or ()))
    new_sets = [train_set.subset(list(range(train_set.num_data())))]
    new_names = [given_names.get(valid.index(train_set), "training")]
    for position, dataset in enumerate(valid):
        if dataset is not train_set:
            new_sets.append(dataset)
            new_names.append(given_names.get(position, f"valid_{position}"))
    return new_sets, new_names


def _on_users_datasets(
    fevals: list[CustomMetric], valid: Sequence[Dataset], users_valid: Sequence[Dataset]
) -> list[CustomMetric]:
    """A custom metric gets the user's own Dataset, which it may know by identity or read from."""
    pairs = zip(valid, users_valid, strict=True)
    originals = {used: given for used, given in pairs if used is not given}
    if not originals:
        return fevals
    return [partial(_call_on_original, function, originals) for function in fevals]


def _call_on_original(
    function: CustomMetric, originals: Mapping[Dataset, Dataset], scores: Doubles, dataset: Dataset
) -> object:
    original = originals.get(dataset, dataset)
    for member in original.get_ref_chain():
        if not is_constructed(member):
            # The next run needs the raw data again.
            member.free_raw_data = False
            member.params = {"verbosity": -1, **(member.params or {})}
    return function(scores, original.construct())


def _fevals(
    setup: Setup, feval: CustomMetric | Sequence[CustomMetric] | None
) -> list[CustomMetric]:
    if callable(feval):
        feval = [feval]
    given = [function for function in feval or () if function is not None]
    return [*given, *setup.fevals]


def _restated_categories(train_set: Dataset) -> dict[str, object]:
    # Before 4.6, train and cv set the Dataset's categorical features from an argument of their own.
    # A constructed Dataset allows that only if they stay the same:
    # https://github.com/lightgbm-org/LightGBM/blob/v4.3.0/python-package/lightgbm/engine.py
    if "categorical_feature" in inspect.signature(lightgbm.train).parameters:
        return {"categorical_feature": train_set.categorical_feature}
    return {}
