"""`LGBMClassifier` with objectives and schedules by name."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from lightgbm import Dataset, LGBMClassifier, LGBMModel
from sklearn.utils.class_weight import compute_sample_weight

from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, error
from checkrail.lightgbm.checks.preflight import run_preflight
from checkrail.lightgbm.chunked import ChunkedObjective, with_class_weights
from checkrail.lightgbm.derivatives.labels import class_totals
from checkrail.lightgbm.fitting.finishing import finish_model
from checkrail.lightgbm.fitting.initial_score import Doubles, initial_score
from checkrail.lightgbm.fitting.metrics import Metrics, probabilities
from checkrail.lightgbm.fitting.parameters import OWN_KEYS, device_of, listed
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.setup import Setup, make_setup

logger = logging.getLogger(__name__)

SHARED_TOTALS = "class_totals"
"""Where several machines train one model, this parameter gives each the totals of all."""


class _CustomObjectiveFit(LGBMModel):
    """Sits between LGBMClassifier, which has encoded the labels by now, and LGBMModel."""

    _fit_params: dict[str, Any] | None = None

    def fit(self, X: Any, y: Any, **arguments: Any) -> Any:
        self._objective = self.objective
        params = super()._process_params("fit")
        if isinstance(self._objective, ChunkedObjective):
            params["objective"] = self._objective
        shared_totals = params.pop(SHARED_TOTALS, None)
        given = arguments.get("eval_metric") or []
        wanted = given if isinstance(given, list) else [given]
        functions = [metric for metric in wanted if callable(metric)]
        # LightGBM names the default metric after the objective.
        stated = [name for name in listed(params["metric"]) if name != self._objective]
        default = "multi_logloss" if self._n_classes > 2 else "binary_logloss"
        names = [metric for metric in wanted if isinstance(metric, str)]
        setup = make_setup({**params, "metric": [*names, *(stated or [default])]})

        X = self._preflight(setup, X, y, arguments)
        initial = None
        if setup.objective is not None:
            initial = self._set_initial_scores(setup, setup.objective, y, shared_totals, arguments)
            setup.params["objective"] = setup.objective
        if setup.metrics is not None:
            arguments["eval_metric"] = [
                _evaluator(setup.metrics),
                *map(_on_probabilities, functions),
            ]
        else:
            setup.params["metric"] = params["metric"]
        arguments["callbacks"] = [*setup.callbacks, *(arguments.get("callbacks") or ())]
        self._fit_params = setup.params
        try:
            super().fit(X, y, **arguments)
        finally:
            self._fit_params = None
        if setup.metrics is not None:
            finish_model(self.booster_, initial)
            self._objective = self.booster_.params["objective"]
        return self

    def _process_params(self, stage: str) -> dict[str, Any]:
        if self._fit_params is not None:
            return dict(self._fit_params)
        params = super()._process_params(stage)
        unknown_to_lightgbm = (*OWN_KEYS, SHARED_TOTALS, "learning_rate")
        return {key: value for key, value in params.items() if key not in unknown_to_lightgbm}

    def _preflight(self, setup: Setup, X: Any, y: Any, arguments: dict[str, Any]) -> Any:
        """Run the preflight, and return the features to train on."""
        columns = {
            key: arguments.get(key, "auto") for key in ("feature_name", "categorical_feature")
        }
        dataset = limit_categories(Dataset(X, y, **columns), setup)
        if device_of(setup.params) == "cuda":
            report = run_preflight(setup, dataset, dry_run=True)
            report.raise_errors()
            report.log(logger)
        else:
            for finding in setup.findings:
                logger.warning("%s", finding)
        return dataset.data

    def _set_initial_scores(
        self,
        setup: Setup,
        objective: ChunkedObjective,
        y: Any,
        shared: list[float] | None,
        arguments: dict[str, Any],
    ) -> Doubles | None:
        """Set the initial scores among `arguments`, and return what is to be folded in later."""
        if setup.metrics is None:
            return None
        weights = arguments.get("sample_weight")
        weights = None if weights is None else np.asarray(weights)
        if (by_class := self._class_weight or self.class_weight) is not None:
            weights = compute_sample_weight(by_class, y) * (1 if weights is None else weights)
        totals = class_totals(y, weights, self._n_classes) if shared is None else np.array(shared)
        if len(totals) != self._n_classes:
            problem, remedy = (
                f"has only {VALUE} of the {len(totals)} classes",
                "Shuffle the partitions.",
            )
            raise BadValueError(error("label-class", "a worker", self._n_classes, problem, remedy))
        setup.objective = objective = copy.copy(objective)
        objective.function = with_class_weights(objective.function, len(totals), lambda: totals)
        given = any(arguments.get(key) is not None for key in ("init_score", "init_model"))
        if given or not setup.starts_from_average:
            return None
        initial = initial_score(objective, totals, setup.outputs)
        arguments["init_score"] = np.repeat(initial, len(y))
        held_out = [labels for _, labels in arguments.get("eval_set") or ()]
        if (more := arguments.get("eval_y")) is not None:
            held_out += more if isinstance(more, tuple) else [more]
        own = arguments.get("eval_init_score") or [0] * len(held_out)
        arguments["eval_init_score"] = [
            np.repeat(initial, len(labels)) + np.ravel(0 if score is None else score, order="F")
            for labels, score in zip(held_out, own, strict=True)
        ]
        return initial


class Classifier(LGBMClassifier, _CustomObjectiveFit):
    """`LGBMClassifier` that takes checkrail's objectives and schedules, as `train` does.

    Args:
        objective: A built-in objective, a plugin's name such as "focal", or a `ChunkedObjective`.
        objective_params: The options of an objective that is given by name.
        learning_rate: A rate, or a schedule such as `{"knots": [0, 99], "values": [0.3, 0.05]}`.
        **kwargs: The other arguments of `LGBMClassifier`, and the other parameters of `train`.

    Example:
        >>> import numpy as np
        >>> X, y = np.arange(300.0)[:, None], np.arange(300) // 100
        >>> model = Classifier(objective="focal", objective_params={"gamma": 1}, verbosity=-1)
        >>> model.fit(X, y).predict(X[-1:]).tolist()
        [2]
    """


def _evaluator(metrics: Metrics) -> Callable[..., Any]:
    return lambda labels, scores, weights: metrics.evaluate(scores, labels, weights)


def _on_probabilities(function: Callable[..., Any]) -> Callable[..., Any]:
    # LightGBM passes as many arguments as the signature has, which wraps hands on.
    @functools.wraps(function)
    def evaluate(labels: Any, scores: Doubles, *rest: Any) -> Any:
        return function(labels, probabilities(scores), *rest)

    return evaluate
