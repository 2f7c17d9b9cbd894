"""What `Classifier` and `Regressor` add to LightGBM's scikit-learn estimators."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from lightgbm import Dataset, LGBMModel
from lightgbm.basic import LightGBMError
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight

from checkrail.core.codes import BAD_OPTION, LABEL_CLASS
from checkrail.core.errors import BadValueError
from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.lightgbm.checks.failures import explained
from checkrail.lightgbm.checks.preflight import as_report, no_usable_feature, run_preflight
from checkrail.lightgbm.chunked import ChunkedObjective, with_class_weights
from checkrail.lightgbm.derivatives.fobj import Rows
from checkrail.lightgbm.derivatives.labels import class_totals
from checkrail.lightgbm.fitting.calibration import (
    HeldOut,
    calibrate,
    no_validation_refusal,
    own_scores_refusal,
)
from checkrail.lightgbm.fitting.continuing import column_order
from checkrail.lightgbm.fitting.finishing import LinkedName, finish_model, link_name
from checkrail.lightgbm.fitting.initial_score import (
    FoldInitialScore,
    best_constant,
    initial_score,
)
from checkrail.lightgbm.fitting.metrics import Doubles, Metrics, probabilities
from checkrail.lightgbm.fitting.parameters import OWN_KEYS, device_of, listed, with_alpha_by_number
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.setup import Setup, make_setup
from checkrail.lightgbm.fitting.snapshots import Snapshots

logger = logging.getLogger(__name__)

SHARED_TOTALS = "class_totals"
"""Where several machines train one model, this parameter gives each the totals of all."""

_NESTED = ("objective_params", "learning_rate")


class EstimatorFit(LGBMModel):
    """Sits between LightGBM's estimator, which has encoded any labels by now, and LGBMModel."""

    _fit_params: dict[str, Any] | None = None
    _link: str | None = None

    @property
    def objective(self) -> Any:
        """As it was given. After fitting, SHAP can also tell the link function from it."""
        given = vars(self)["objective"]
        return LinkedName(given, self._link) if self._link and isinstance(given, str) else given

    @objective.setter
    def objective(self, value: Any) -> None:
        self.__dict__["objective"] = str(value) if isinstance(value, LinkedName) else value
        self.__dict__.pop("_link", None)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return super().get_params(deep) | {"objective": vars(self)["objective"]}

    def set_params(self, **params: Any) -> Any:
        """Also takes `objective_params__gamma` and the like, as a grid search writes them."""
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        with Options(type(self).__name__) as options:
            for key in (key for key in params if "__" in key):
                outer, _, inner = key.partition("__")
                held = getattr(self, outer, None) or {}
                if outer in _NESTED and isinstance(held, Mapping):
                    super().set_params(**{outer: {**held, inner: params[key]}})
                else:
                    options.refuse(
                        key,
                        params[key],
                        problem=f"{quoted(params[key])} would be ignored.",
                        remedy="Search objective_params__NAME, with the objective given by name.",
                    )
        return self

    def fit(self, X: Any, y: Any, **arguments: Any) -> Any:
        self._objective = self.objective = vars(self)["objective"]
        params = super()._process_params("fit")
        shared_totals = params.pop(SHARED_TOTALS, None)
        setup = self._setup(params, arguments)
        snapshots = Snapshots(setup, self.n_estimators)
        held_out = self._held_out(setup, X, arguments) if setup.calibrates else None
        X = self._preflight(setup, X, y, arguments)
        initial = self._set_initial_scores(setup, X, y, shared_totals, arguments)
        arguments["init_model"] = setup.init_model
        callbacks = [FoldInitialScore([initial]), *setup.callbacks, *(arguments["callbacks"] or ())]
        with snapshots, explained(setup.findings):
            self._fit_with(setup.params, X, y, arguments | {"callbacks": [snapshots, *callbacks]})
        if setup.metrics is not None:
            finish_model(self.booster_, setup.record)
            self._objective = self._link = link_name(setup.outputs)
        if held_out is not None:
            calibrate(self.booster_, held_out, setup.record)
        return self

    def _process_params(self, stage: str) -> dict[str, Any]:
        if self._fit_params is not None:
            return dict(self._fit_params)
        params = super()._process_params(stage)
        unknown_to_lightgbm = (*OWN_KEYS, SHARED_TOTALS, "learning_rate")
        return {key: value for key, value in params.items() if key not in unknown_to_lightgbm}

    def _setup(self, params: dict[str, Any], arguments: dict[str, Any]) -> Setup:
        if "feval" in params:
            raise BAD_OPTION.refusal(
                place="feval", problem="It is for train.", remedy="Pass eval_metric to fit."
            )
        if isinstance(self._objective, ChunkedObjective):
            params["objective"] = self._objective
        classifies = self._classes is not None
        if classifies and "objective_params" in params:
            given = params["objective_params"]
            params["objective_params"] = with_alpha_by_number(given, self._classes.tolist())
        given = arguments.get("eval_metric") or []
        wanted = given if isinstance(given, list) else [given]
        # LightGBM names the default metric after the objective.
        stated = [name for name in listed(params["metric"]) if name != self._objective]
        default = "multi_logloss" if self._n_classes > 2 else "binary_logloss"
        stated = stated or [default if classifies else "l2"]
        names = [metric for metric in wanted if isinstance(metric, str)]
        validates = bool(_evaluated(arguments))
        # Metrics that nothing is evaluated with cannot mislead.
        metrics = [*names, *stated] if validates else ["None"]
        setup = make_setup(
            {**params, "metric": metrics},
            arguments["init_model"],
            objective_is_default=self.objective is None,
        )
        setup.validates = validates
        functions = setup.fevals = [metric for metric in wanted if callable(metric)]
        if setup.metrics is not None:
            functions = (
                functions if setup.wants_raw_scores else [*map(_on_probabilities, functions)]
            )
            arguments["eval_metric"] = [_evaluator(setup.metrics), *functions]
        else:
            setup.params["metric"] = params["metric"] if setup.objective is None else stated
        return setup

    def _fit_with(self, params: dict[str, Any], X: Any, y: Any, arguments: dict[str, Any]) -> None:
        """With a custom objective, LightGBM fails if it has filtered out every feature."""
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

    def _preflight(self, setup: Setup, X: Any, y: Any, arguments: dict[str, Any]) -> Any:
        """Run the preflight, and return the features to train on."""
        if setup.earlier is not None:
            setup.findings += column_order("X", X, setup.earlier.features)
        for features, _ in _evaluated(arguments) if hasattr(X, "iloc") else ():
            setup.findings += column_order("eval_set", features, list(X.columns))
        columns = {
            key: arguments.get(key, "auto") for key in ("feature_name", "categorical_feature")
        }
        dataset = limit_categories(Dataset(X, y, **columns), setup)
        dataset.weight = arguments.get("sample_weight")
        on_gpu = device_of(setup.params) != "cpu"
        report = run_preflight(setup, dataset, on_copy=True) if on_gpu else as_report(setup)
        report.raise_errors()
        report.log(logger)
        setup.findings = report.findings
        return dataset.data

    def _held_out(self, setup: Setup, X: Any, arguments: dict[str, Any]) -> HeldOut:
        if any(arguments.get(key) is not None for key in ("init_score", "eval_init_score")):
            raise own_scores_refusal()
        for number, (features, labels) in enumerate(_evaluated(arguments)):
            if features is not X:
                weights = _entry(arguments.get("eval_sample_weight"), number)
                held_out = HeldOut(features, labels, weights)
                held_out.check(setup.outputs)
                return held_out
        raise no_validation_refusal()

    def _set_initial_scores(
        self, setup: Setup, X: Any, y: Any, shared: list[float] | None, arguments: dict[str, Any]
    ) -> Doubles | None:
        """Set the initial scores among `arguments`, and return what is to be folded in later."""
        wanted = setup.starts_from_average and arguments.get("init_score") is None
        if not (wanted or setup.metrics is not None):
            return None
        rows = self._rows(X, y, arguments.get("sample_weight"))
        if setup.objective is not None and setup.metrics is not None:
            totals = self._totals(rows, shared)
            objective = setup.params["objective"] = copy.copy(setup.objective)
            objective.function = with_class_weights(objective.function, len(totals), lambda: totals)
            initial = initial_score(objective, totals, setup.outputs)
        elif shared is not None:
            raise BAD_OPTION.refusal(
                place="boost_from_average",
                problem="True would give each worker another score for this objective.",
                remedy="Turn it off.",
                value=True,
            )
        else:
            initial = best_constant(setup.params["objective"], rows, setup.outputs)
        if not wanted:
            return None
        arguments["init_score"] = np.repeat(initial, len(rows.label))
        given, arguments["eval_init_score"] = arguments.get("eval_init_score"), []
        for number, (_, labels) in enumerate(_evaluated(arguments)):
            own = _entry(given, number)
            own = np.ravel(0 if own is None else own, order="F")
            arguments["eval_init_score"].append(np.repeat(initial, len(labels)) + own)
        return initial

    def _rows(self, X: Any, y: Any, weights: Any) -> Rows:
        """LightGBM validates these too, but only after they are needed here."""
        labels = column_or_1d(y).astype(np.float32)
        weights = None if weights is None else column_or_1d(np.asarray(weights, np.float64))
        check_consistent_length(labels, weights)
        if (by_class := self._class_weight or self.class_weight) is not None:
            weights = compute_sample_weight(by_class, y) * (1 if weights is None else weights)
        return Rows(labels, weights)

    def _totals(self, rows: Rows, shared: list[float] | None) -> Doubles:
        if shared is None:
            return class_totals(rows.label, rows.weight, max(self._n_classes, 2))
        if len(shared) != self._n_classes:
            raise LABEL_CLASS.refusal(
                place="a worker",
                problem=f"It has only {self._n_classes:,} of the {len(shared):,} classes.",
                remedy="Shuffle the partitions.",
                value=self._n_classes,
            )
        return np.array(shared)


def _evaluated(arguments: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """The features and labels of each validation set, however they were passed."""
    if (pairs := arguments.get("eval_set")) is not None:
        return [pairs] if isinstance(pairs, tuple) else list(pairs)
    features, labels = arguments.get("eval_X"), arguments.get("eval_y")
    if features is None or labels is None:
        return []
    if isinstance(features, tuple) and isinstance(labels, tuple):
        return list(zip(features, labels, strict=False))
    return [(features, labels)]


def _entry(by_set: Any, number: int) -> Any:
    """LightGBM takes a list, which may be short, or a dict."""
    return (by_set if isinstance(by_set, dict) else dict(enumerate(by_set or ()))).get(number)


def _evaluator(metrics: Metrics) -> Callable[..., Any]:
    return lambda labels, scores, weights: metrics.evaluate(scores, labels, weights)


def _on_probabilities(function: Callable[..., Any]) -> Callable[..., Any]:
    # LightGBM passes as many arguments as the signature has, which wraps hands on.
    @functools.wraps(function)
    def evaluate(labels: Any, scores: Doubles, *rest: Any) -> Any:
        return function(labels, probabilities(scores), *rest)

    return evaluate
