"""The `fit` that `Classifier` and `Regressor` share."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from lightgbm import Dataset, LGBMModel
from lightgbm.basic import LightGBMError
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight

from checkrail.core.codes import BAD_OPTION, LABEL_CLASS
from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding, quoted
from checkrail.core.options import Options
from checkrail.lightgbm.callbacks.rounds import Rounds
from checkrail.lightgbm.callbacks.snapshots import Snapshots
from checkrail.lightgbm.checks.failures import explaining_gpu_errors
from checkrail.lightgbm.checks.preflight import check_bins, no_usable_feature, start_run
from checkrail.lightgbm.chunked import ChunkedObjective
from checkrail.lightgbm.cures.cure import Cured, apply_cures
from checkrail.lightgbm.derivatives.fobj import LabelsFirst, Rows
from checkrail.lightgbm.estimators.eval_sets import (
    FitArguments,
    detach_training_set,
    entry_for_set,
    get_eval_sets,
    set_eval_sets,
)
from checkrail.lightgbm.fitting.calibration import (
    HeldOut,
    no_validation_refusal,
    own_scores_refusal,
)
from checkrail.lightgbm.fitting.metrics import LOSS, CustomMetric
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.run import Run, Use
from checkrail.lightgbm.fitting.setup import Setup, is_built_in, make_setup
from checkrail.lightgbm.formula import Formula
from checkrail.lightgbm.inputs.frames import (
    Features,
    check_column_order,
    column_names,
    reorder_columns,
    with_categories_of,
)
from checkrail.lightgbm.inputs.parameters import (
    OWN_KEYS,
    as_list,
    device_of,
    main_names,
    with_alpha_by_number,
)
from checkrail.lightgbm.models.links import Doubles

SHARED_TOTALS = "class_totals"
"""The parameter that tells each Dask worker the weight of every class on all workers."""

_OBJECTIVE_ALIASES = {"objective_type", "app", "application", "loss"}
_NESTED = ("objective_params", "learning_rate")


class EstimatorFit(LGBMModel):
    """Comes after `LGBMClassifier` or `LGBMRegressor` among the bases, and before `LGBMModel`.

    So a classifier has turned its labels into class numbers by the time that this `fit` runs.
    """

    # While LGBMModel.fit runs, the parameters that it is to train with.
    _fit_params: dict[str, Any] | None = None

    def set_params(self, **params: Any) -> EstimatorFit:
        """Also takes `objective_params__gamma` and the like, as a grid search writes them."""
        nested = {key: value for key, value in params.items() if "__" in key}
        super().set_params(**{key: value for key, value in params.items() if key not in nested})
        with Options(type(self).__name__) as options:
            for key, value in nested.items():
                outer, _, inner = key.partition("__")
                current = getattr(self, outer, None) or {}
                if outer in _NESTED and isinstance(current, Mapping):
                    super().set_params(**{outer: {**current, inner: value}})
                else:
                    options.refuse(
                        key,
                        value,
                        problem=f"{quoted(value)} would be ignored.",
                        remedy="Search objective_params__NAME, with the objective given by name.",
                    )
        return self

    def fit(self, X: Features, y: np.ndarray, **arguments: Any) -> EstimatorFit:
        self._objective = self.objective
        params = super()._process_params("fit")
        totals = params.pop(SHARED_TOTALS, None)
        self._match_eval_sets(X, arguments)
        setup, custom_metrics = self._setup(params, arguments)
        if totals is not None and len(totals) != self._n_classes:
            raise LABEL_CLASS.refusal(
                place="a worker",
                problem=f"It has only {self._n_classes:,} of the {len(totals):,} classes.",
                remedy="Shuffle the partitions.",
                value=self._n_classes,
            )
        use = Use(
            validates=bool(get_eval_sets(arguments)),
            has_fevals=bool(custom_metrics),
            needs_classes=self._classes is not None,
            shared_totals=totals,
        )
        held_out = None
        if setup.calibrates:
            held_out = self._held_out(setup, X, arguments)

        cure, findings = self._check_features(setup, use, X, y, arguments)
        setup, features = cure.setup, cure.train_set.data
        # With a built-in objective, LightGBM refuses whatever is wrong with the labels.
        rows = Rows(np.zeros(1))
        if setup.objective is not None:
            rows = self._rows(y, arguments)
        run = start_run(setup, use, rows, findings)

        if setup.drops_trees_when_read or features is not X:
            detach_training_set(X, y, rows.weight, arguments)
        if setup.fold_back is not None:
            _use_recoded(cure, arguments)
        rounds = Rounds(run, [_set_initial_scores(run, rows, arguments)], held_out)
        arguments["init_model"] = setup.init_model
        arguments["eval_metric"] = _eval_metrics(run, rounds, custom_metrics)
        snapshots = Snapshots(run, self.n_estimators, rounds.finished_text)
        with snapshots, explaining_gpu_errors(run.findings):
            arguments["callbacks"] = rounds.callbacks(arguments["callbacks"], [snapshots])
            self._fit_with(rounds.params, features, y, arguments)

        if setup.fold_back is not None:
            self._n_features = self._n_features_in = setup.fold_back.width
        if run.link is not None and run.link.classifies:
            # LightGBM gives classes and probabilities only for an objective that is a name.
            self._objective = run.link.built_in
        return self

    def predict(self, X: Features, *arguments: Any, **options: Any) -> Any:
        """As in LightGBM, but a frame's columns are matched by name."""
        if self.__sklearn_is_fitted__():
            X = reorder_columns("X", X, self.booster_.feature_name())
        return super().predict(X, *arguments, **options)

    def _process_params(self, stage: str) -> dict[str, Any]:
        if self._fit_params is not None:
            return dict(self._fit_params)
        params = super()._process_params(stage)
        unknown_to_lightgbm = (*OWN_KEYS, SHARED_TOTALS, "learning_rate", "metric")
        return {key: value for key, value in params.items() if key not in unknown_to_lightgbm}

    def _match_eval_sets(self, X: Features, arguments: FitArguments) -> None:
        """Give each validation set the training data's order of columns, and its class numbers."""
        # LGBMClassifier.fit encodes the labels of eval_set, but passes eval_y on as it is:
        # https://github.com/lightgbm-org/LightGBM/blob/v4.7.0/python-package/lightgbm/sklearn.py
        needs_encoding = self._classes is not None and arguments.get("eval_set") is None
        names, matched = column_names(X), []
        for features, labels in get_eval_sets(arguments):
            features = reorder_columns("eval_set", features, names)
            if needs_encoding:
                labels = self._le.transform(labels)
            matched.append((features, labels))
        set_eval_sets(arguments, matched)

    def _setup(
        self, params: dict[str, Any], arguments: FitArguments
    ) -> tuple[Setup, list[CustomMetric]]:
        """The run's setup, and the functions among `eval_metric`."""
        if "feval" in params:
            raise BAD_OPTION.refusal(
                place="feval", problem="It is for train.", remedy="Pass eval_metric to fit."
            )
        if isinstance(self._objective, ChunkedObjective):
            params["objective"] = self._objective
        elif callable(self._objective):
            params["objective"] = LabelsFirst(self._objective)
        if self._classes is not None and "objective_params" in params:
            labels = self._classes.tolist()
            params["objective_params"] = with_alpha_by_number(params["objective_params"], labels)

        eval_metrics = arguments.get("eval_metric") or []
        if not isinstance(eval_metrics, list):
            eval_metrics = [eval_metrics]
        stated = self._metric_names(params)
        added = [name for name in eval_metrics if isinstance(name, str) and name not in stated]
        if get_eval_sets(arguments):
            params["metric"] = [*added, *stated]
        elif not is_built_in(params):
            params["metric"] = ["None"]

        is_default = self.objective is None and _OBJECTIVE_ALIASES.isdisjoint(self._other_params)
        setup = make_setup(params, arguments["init_model"], objective_is_default=is_default)
        return setup, [metric for metric in eval_metrics if callable(metric)]

    def _metric_names(self, params: dict[str, Any]) -> list[str]:
        """The metrics that the estimator's parameters name, or else the default one."""
        is_formula = isinstance(getattr(self._objective, "function", None), Formula)
        has_metric = any(main_names().get(key) == "metric" for key in self._other_params)
        if (is_formula or self._objective == "formula") and not has_metric:
            return [LOSS]
        names = as_list(params["metric"])
        if names != [self._objective] or is_built_in(params):
            return names
        # LightGBM has named the default metric after an objective that it does not know.
        if self._classes is None:
            return ["l2"]
        if self._n_classes > 2:
            return ["multi_logloss"]
        return ["binary_logloss"]

    def _fit_with(
        self, params: dict[str, Any], X: Features, y: np.ndarray, arguments: FitArguments
    ) -> None:
        """Run LightGBM's own `fit`, and once more with all features if it filtered them all out."""
        # With a custom objective, LightGBM fails a check if no feature is left:
        # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/treelearner/feature_histogram.hpp
        for attempt in (params, params | {"feature_pre_filter": False}):
            self._fit_params = attempt
            try:
                super().fit(X, y, **arguments)
                return
            except LightGBMError as cause:
                if "num_features()" not in str(cause):
                    raise
            finally:
                del self._fit_params
        raise BadValueError(no_usable_feature(len(y)))

    def _check_features(
        self, setup: Setup, use: Use, X: Features, y: np.ndarray, arguments: FitArguments
    ) -> tuple[Cured, list[Finding]]:
        """The features to train on. Only a GPU's rules need their bins beforehand."""
        findings: list[Finding] = []
        if setup.earlier is not None:
            findings += check_column_order("X", column_names(X), setup.earlier.features)
            X = with_categories_of(X, setup.earlier.model.pandas_categorical)
        columns = {
            key: arguments.get(key, "auto") for key in ("feature_name", "categorical_feature")
        }
        dataset = limit_categories(Dataset(X, y, **columns), setup)
        dataset.weight = arguments.get("sample_weight")
        cure = apply_cures(
            setup, use, dataset, [Dataset(*pair) for pair in get_eval_sets(arguments)]
        )
        findings += cure.findings
        if device_of(setup.params) != "cpu":
            _, bin_findings = check_bins(cure.setup, use, cure.train_set, "copy")
            findings += bin_findings
        return cure, findings

    def _held_out(self, setup: Setup, X: Features, arguments: FitArguments) -> HeldOut:
        if any(arguments.get(key) is not None for key in ("init_score", "eval_init_score")):
            raise own_scores_refusal()
        for number, (features, labels) in enumerate(get_eval_sets(arguments)):
            if features is not X:
                weights = entry_for_set(arguments, "eval_sample_weight", number)
                held_out = HeldOut(features, labels, weights)
                held_out.check(setup.outputs)
                return held_out
        raise no_validation_refusal()

    def _rows(self, y: ArrayLike, arguments: FitArguments) -> Rows:
        """The labels and weights. LightGBM validates them too, but after they are needed here."""
        labels = column_or_1d(y).astype(np.float32)
        weights = arguments.get("sample_weight")
        if weights is not None:
            weights = column_or_1d(np.asarray(weights, np.float64))
        check_consistent_length(labels, weights)
        class_weight = self._class_weight or self.class_weight
        if class_weight is None:
            return Rows(labels, weights)
        by_class = compute_sample_weight(class_weight, y)
        return Rows(labels, by_class if weights is None else by_class * weights)


def _set_initial_scores(run: Run, rows: Rows, arguments: FitArguments) -> Doubles | None:
    """Set the initial scores among `arguments`, and return the one to add to the model."""
    if arguments.get("init_score") is not None:
        return None
    initial = run.initial_score(rows)
    if initial is None:
        return None
    eval_scores = []
    for number, (_, labels) in enumerate(get_eval_sets(arguments)):
        scores = np.repeat(initial, len(labels))
        given = entry_for_set(arguments, "eval_init_score", number)
        if given is not None:
            scores = scores + np.ravel(given, order="F")
        eval_scores.append(scores)
    arguments["init_score"] = np.repeat(initial, len(rows.label))
    arguments["eval_init_score"] = eval_scores
    return initial


def _use_recoded(cure: Cured, arguments: FitArguments) -> None:
    for key in ("feature_name", "categorical_feature"):
        arguments[key] = getattr(cure.train_set, key)
    features = [dataset.data for dataset in cure.valid]
    labels = [labels for _, labels in get_eval_sets(arguments)]
    set_eval_sets(arguments, list(zip(features, labels, strict=True)))
    if cure.setup.earlier is not None:
        arguments["init_score"] = cure.train_set.init_score
        arguments["eval_init_score"] = [dataset.init_score for dataset in cure.valid]


def _eval_metrics(run: Run, rounds: Rounds, functions: list[CustomMetric]) -> list[CustomMetric]:
    """The metrics that checkrail computes, and then the user's own."""
    if run.metrics is None:
        return functions

    def own_metrics(labels: ArrayLike, scores: Doubles, weights: ArrayLike | None) -> object:
        return rounds.evaluate(scores, labels, weights)

    return [own_metrics, *(_on_predictions(run, function) for function in functions)]


def _on_predictions(run: Run, function: CustomMetric) -> CustomMetric:
    # LightGBM passes as many arguments as the signature has, and `wraps` keeps the signature.
    @functools.wraps(function)
    def evaluate(labels: ArrayLike, scores: Doubles, *rest: object) -> object:
        return function(labels, run.for_feval(scores), *rest)

    return evaluate
