"""What `Classifier` and `Regressor` add to LightGBM's scikit-learn estimators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from lightgbm import Dataset, LGBMModel
from lightgbm.basic import LightGBMError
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
from checkrail.lightgbm.fitting.calibration import (
    HeldOut,
    no_validation_refusal,
    own_scores_refusal,
)
from checkrail.lightgbm.fitting.metrics import LOSS
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.run import Run, Use
from checkrail.lightgbm.fitting.setup import Setup, is_built_in, make_setup
from checkrail.lightgbm.formula import Formula
from checkrail.lightgbm.inputs.frames import (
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
"""Where several machines train one model, this parameter gives each the totals of all."""

_ALIASES = {"objective_type", "app", "application", "loss"}
_NESTED = ("objective_params", "learning_rate")


class EstimatorFit(LGBMModel):
    """Sits between LightGBM's estimator, which has encoded any labels by now, and LGBMModel."""

    _fit_params: dict[str, Any] | None = None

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
        self._objective = self.objective
        params = super()._process_params("fit")
        totals = params.pop(SHARED_TOTALS, None)
        arguments = self._with_matched_sets(X, arguments)
        setup, functions = self._setup(params, arguments)
        classifies = self._classes is not None
        if totals is not None and len(totals) != self._n_classes:
            raise LABEL_CLASS.refusal(
                place="a worker",
                problem=f"It has only {self._n_classes:,} of the {len(totals):,} classes.",
                remedy="Shuffle the partitions.",
                value=self._n_classes,
            )
        use = Use(bool(_evaluated(arguments)), bool(functions), False, classifies, totals)
        held_out = self._held_out(setup, X, arguments) if setup.calibrates else None
        cure, findings = self._check_features(setup, use, X, y, arguments)
        setup, features = cure.setup, cure.train_set.data
        # With a built-in objective, LightGBM refuses whatever is wrong with the labels.
        rows = Rows(np.zeros(1)) if setup.objective is None else self._rows(y, arguments)
        run = start_run(setup, use, rows, findings)
        if setup.drops_trees_when_read or features is not X:
            _detach_training_set(X, y, rows.weight, arguments)
        if setup.fold_back is not None:
            _use_recoded(cure, arguments)
        each = Rounds(run, [_set_initial_scores(run, rows, arguments)], held_out)
        if run.metrics is not None:
            functions = [
                lambda y, s, w: each.evaluate(s, y, w),
                *(_linked(run, f) for f in functions),
            ]
        arguments |= {"init_model": setup.init_model, "eval_metric": functions}
        snapshots = Snapshots(run, self.n_estimators, each.finished_text)
        with snapshots, explaining_gpu_errors(run.findings):
            arguments["callbacks"] = each.callbacks(arguments["callbacks"], [snapshots])
            self._fit_with(each.params, features, y, arguments)
        if setup.fold_back is not None:
            self._n_features = self._n_features_in = setup.fold_back.width
        if run.link is not None and run.link.classifies:
            # LightGBM gives classes and probabilities only for an objective that is a name.
            self._objective = run.link.built_in
        return self

    def predict(self, X: Any, *arguments: Any, **options: Any) -> Any:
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

    def _with_matched_sets(self, X: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """Each validation set with the training data's order of columns, and its classes' codes."""
        pairs, names = _evaluated(arguments), column_names(X)
        pairs = [
            (reorder_columns("eval_set", features, names), labels) for features, labels in pairs
        ]
        if arguments.get("eval_set") is not None:
            return arguments | {"eval_set": pairs}
        if not pairs:
            return arguments
        features, labels = zip(*pairs, strict=True)
        if self._classes is not None:
            # LightGBM 4.7 gives codes only to the labels of eval_set.
            labels = tuple(map(self._le.transform, labels))
        return arguments | {"eval_X": features, "eval_y": labels}

    def _setup(self, params: dict[str, Any], arguments: dict[str, Any]) -> tuple[Setup, list[Any]]:
        """With the custom metrics."""
        if "feval" in params:
            raise BAD_OPTION.refusal(
                place="feval", problem="It is for train.", remedy="Pass eval_metric to fit."
            )
        if isinstance(self._objective, ChunkedObjective):
            params["objective"] = self._objective
        elif callable(self._objective):
            params["objective"] = LabelsFirst(self._objective)
        classifies = self._classes is not None
        if classifies and "objective_params" in params:
            given = params["objective_params"]
            params["objective_params"] = with_alpha_by_number(given, self._classes.tolist())
        given = arguments.get("eval_metric") or []
        wanted = given if isinstance(given, list) else [given]
        stated = as_list(params["metric"])
        is_formula = isinstance(getattr(self._objective, "function", None), Formula)
        has_metric = any(main_names().get(key) == "metric" for key in self._other_params)
        if (is_formula or self._objective == "formula") and not has_metric:
            stated = [LOSS]
        elif stated == [self._objective] and not is_built_in(params):
            # LightGBM names the default metric after the objective.
            default = "multi_logloss" if self._n_classes > 2 else "binary_logloss"
            stated = [default if classifies else "l2"]
        names = [metric for metric in wanted if isinstance(metric, str) and metric not in stated]
        if _evaluated(arguments):
            params["metric"] = [*names, *stated]
        elif not is_built_in(params):
            params["metric"] = ["None"]
        is_default = self.objective is None and not _ALIASES & self._other_params.keys()
        setup = make_setup(params, arguments["init_model"], objective_is_default=is_default)
        return setup, [metric for metric in wanted if callable(metric)]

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

    def _check_features(
        self, setup: Setup, use: Use, X: Any, y: Any, arguments: dict[str, Any]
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
        cure = apply_cures(setup, use, dataset, [Dataset(*pair) for pair in _evaluated(arguments)])
        findings += cure.findings
        if device_of(setup.params) != "cpu":
            findings += check_bins(cure.setup, use, cure.train_set, "copy")[1]
        return cure, findings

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

    def _rows(self, y: Any, arguments: Mapping[str, Any]) -> Rows:
        """LightGBM validates these too, but only after they are needed here."""
        labels, weights = column_or_1d(y).astype(np.float32), arguments.get("sample_weight")
        weights = None if weights is None else column_or_1d(np.asarray(weights, np.float64))
        check_consistent_length(labels, weights)
        if (by_class := self._class_weight or self.class_weight) is not None:
            weights = compute_sample_weight(by_class, y) * (1 if weights is None else weights)
        return Rows(labels, weights)


def _set_initial_scores(run: Run, rows: Rows, arguments: dict[str, Any]) -> Doubles | None:
    """Set the initial scores among `arguments`, and return what the model is to take in."""
    initial = run.initial_score(rows) if arguments.get("init_score") is None else None
    if initial is None:
        return None
    arguments["init_score"] = np.repeat(initial, len(rows.label))
    given, arguments["eval_init_score"] = arguments.get("eval_init_score"), []
    for number, (_, labels) in enumerate(_evaluated(arguments)):
        own = _entry(given, number)
        own = np.ravel(0 if own is None else own, order="F")
        arguments["eval_init_score"].append(np.repeat(initial, len(labels)) + own)
    return initial


def _use_recoded(cure: Cured, arguments: dict[str, Any]) -> None:
    for key in ("feature_name", "categorical_feature"):
        arguments[key] = getattr(cure.train_set, key)
    features = tuple(dataset.data for dataset in cure.valid)
    labels = tuple(labels for _, labels in _evaluated(arguments))
    if arguments.get("eval_set") is not None:
        arguments["eval_set"] = list(zip(features, labels, strict=True))
    elif features:
        arguments |= {"eval_X": features, "eval_y": labels}
    if cure.setup.earlier is not None:
        arguments["init_score"] = cure.train_set.init_score
        arguments["eval_init_score"] = [dataset.init_score for dataset in cure.valid]


def _detach_training_set(X: Any, y: Any, weights: Any, arguments: dict[str, Any]) -> None:
    """Have LightGBM evaluate the training rows as a set of their own, with the same name."""
    pairs = _evaluated(arguments)
    own = [n for n, (features, labels) in enumerate(pairs) if features is X and labels is y]
    if not own:
        return
    pairs = [(X, np.array(y)) if n in own else pair for n, pair in enumerate(pairs)]
    if arguments.get("eval_set") is not None:
        arguments["eval_set"] = pairs
    else:
        arguments["eval_y"] = tuple(labels for _, labels in pairs)
    for key, value in {
        "eval_names": "training",
        "eval_sample_weight": arguments.get("sample_weight") if weights is None else weights,
        "eval_init_score": arguments.get("init_score"),
    }.items():
        entries = [_entry(arguments.get(key), n) for n in range(len(pairs))]
        for n in range(len(pairs)):
            if key == "eval_names" and entries[n] is None:
                entries[n] = value if n in own else f"valid_{n}"
            elif key != "eval_names" and n in own:
                entries[n] = value
        arguments[key] = entries


def _evaluated(arguments: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """The features and labels of each validation set, however they were passed."""
    if (pairs := arguments.get("eval_set")) is not None:
        return [pairs] if isinstance(pairs, tuple) else list(pairs)
    features, labels = arguments.get("eval_X"), arguments.get("eval_y")
    if features is None or labels is None:
        return []
    if not (isinstance(features, tuple) or isinstance(labels, tuple)):
        return [(features, labels)]
    # LightGBM refuses any that do not pair up.
    do_pair = type(features) is type(labels) and len(features) == len(labels)
    return list(zip(features, labels, strict=True)) if do_pair else []


def _entry(by_set: Any, number: int) -> Any:
    """LightGBM takes a list, which may be short, or a dict."""
    return (by_set if isinstance(by_set, dict) else dict(enumerate(by_set or ()))).get(number)


def _linked(run: Run, function: Callable[..., Any]) -> Callable[..., Any]:
    # LightGBM passes as many arguments as the signature has, which wraps hands on.
    @functools.wraps(function)
    def evaluate(labels: Any, scores: Doubles, *rest: Any) -> Any:
        return function(labels, run.for_feval(scores), *rest)

    return evaluate
