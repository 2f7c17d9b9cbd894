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
from checkrail.core.findings import error
from checkrail.lightgbm.categories import limit_categories
from checkrail.lightgbm.checks import examine
from checkrail.lightgbm.chunked import ChunkedObjective, fitted
from checkrail.lightgbm.completion import Doubles, complete, initial_score
from checkrail.lightgbm.labels import class_totals
from checkrail.lightgbm.metrics import Metrics, probabilities
from checkrail.lightgbm.parameters import OWN_KEYS, device_of, listed
from checkrail.lightgbm.plan import Plan, make_plan

logger = logging.getLogger(__name__)

SHARED_TOTALS = "class_totals"
"""Where several machines train one model, this parameter gives each the totals of all."""


class _Completing(LGBMModel):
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
        plan = make_plan({**params, "metric": [*names, *(stated or [default])]})

        X = self._rehearse(plan, X, y, arguments)
        start = None
        if plan.objective is not None:
            start = self._start(plan, plan.objective, y, shared_totals, arguments)
            plan.params["objective"] = plan.objective
        if plan.metrics is not None:
            arguments["eval_metric"] = [
                _evaluator(plan.metrics),
                *map(_on_probabilities, functions),
            ]
        else:
            plan.params["metric"] = params["metric"]
        arguments["callbacks"] = [*plan.callbacks, *(arguments.get("callbacks") or ())]
        self._fit_params = plan.params
        try:
            super().fit(X, y, **arguments)
        finally:
            self._fit_params = None
        if plan.metrics is not None:
            complete(self.booster_, start)
            self._objective = self.booster_.params["objective"]
        return self

    def _process_params(self, stage: str) -> dict[str, Any]:
        if self._fit_params is not None:
            return dict(self._fit_params)
        params = super()._process_params(stage)
        unknown_to_lightgbm = (*OWN_KEYS, SHARED_TOTALS, "learning_rate")
        return {key: value for key, value in params.items() if key not in unknown_to_lightgbm}

    def _rehearse(self, plan: Plan, X: Any, y: Any, arguments: dict[str, Any]) -> Any:
        """Run the preflight, and return the features to train on."""
        columns = {
            key: arguments.get(key, "auto") for key in ("feature_name", "categorical_feature")
        }
        dataset = limit_categories(Dataset(X, y, **columns), plan)
        if device_of(plan.params) == "cuda":
            report = examine(plan, dataset, rehearsal=True)
            report.raise_errors()
            report.log(logger)
        else:
            for finding in plan.findings:
                logger.warning("%s", finding)
        return dataset.data

    def _start(
        self,
        plan: Plan,
        objective: ChunkedObjective,
        y: Any,
        shared: Any,
        arguments: dict[str, Any],
    ) -> Doubles | None:
        """Set the initial scores among `arguments`, and return what is to be folded in later."""
        if plan.metrics is None:
            return None
        weights = arguments.get("sample_weight")
        weights = None if weights is None else np.asarray(weights)
        if (by_class := self._class_weight or self.class_weight) is not None:
            weights = compute_sample_weight(by_class, y) * (1 if weights is None else weights)
        totals = class_totals(y, weights, self._n_classes) if shared is None else np.array(shared)
        if len(totals) != self._n_classes:
            problem, remedy = f"lacks some of the {len(totals)} classes", "Shuffle the partitions."
            raise BadValueError(error("label-class", "a worker", self._n_classes, problem, remedy))
        plan.objective = objective = copy.copy(objective)
        objective.function = fitted(objective.function, len(totals), lambda: totals)
        given = any(arguments.get(key) is not None for key in ("init_score", "init_model"))
        if given or not plan.starts_from_average:
            return None
        start = initial_score(objective, totals, plan.outputs)
        arguments["init_score"] = np.repeat(start, len(y))
        held_out = [labels for _, labels in arguments.get("eval_set") or ()]
        if (more := arguments.get("eval_y")) is not None:
            held_out += more if isinstance(more, tuple) else [more]
        own = arguments.get("eval_init_score") or [0] * len(held_out)
        arguments["eval_init_score"] = [
            np.repeat(start, len(labels)) + np.ravel(0 if score is None else score, order="F")
            for labels, score in zip(held_out, own, strict=True)
        ]
        return start


class Classifier(LGBMClassifier, _Completing):
    """Takes `LGBMClassifier`'s arguments, and `objective_params` as `train` does."""


def _evaluator(metrics: Metrics) -> Callable[..., Any]:
    return lambda labels, scores, weights: metrics.evaluate(scores, labels, weights)


def _on_probabilities(function: Callable[..., Any]) -> Callable[..., Any]:
    # LightGBM passes as many arguments as the signature has, which wraps hands on.
    @functools.wraps(function)
    def evaluate(labels: Any, scores: Doubles, *rest: Any) -> Any:
        return function(labels, probabilities(scores), *rest)

    return evaluate
