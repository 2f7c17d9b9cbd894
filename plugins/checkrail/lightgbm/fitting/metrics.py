"""Metrics on predictions. With a custom objective, LightGBM computes them on raw scores."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from lightgbm.callback import CallbackEnv
from numpy.typing import ArrayLike

from checkrail.core.options import Options
from checkrail.lightgbm.formula import Formula
from checkrail.lightgbm.inputs.labels import blocks, check_labels
from checkrail.lightgbm.inputs.parameters import as_list, number
from checkrail.lightgbm.models.links import Doubles, Link

Result = tuple[str, float, bool]
"""A metric's name, its value, and whether higher is better."""

CustomMetric = Callable[..., Any]
"""A user's `feval` or `eval_metric`."""

_RowMetric = Callable[[Doubles, np.ndarray], np.ndarray]
"""A value for each row, from predictions and labels."""

LOSS = "loss"
"""The metric that is a formula's own value."""

_LEAST_PROBABILITY = 1e-15
_NO_METRIC = {"none", "null", "na", "custom"}
# These depend only on the order of scores, so LightGBM gets them right.
_BY_RANK = ("auc", "average_precision", "auc_mu", "multi_error", "ndcg", "map")
_ALIASES = {
    **dict.fromkeys(["multiclass", "softmax"], "multi_logloss"),
    **dict.fromkeys(["mse", "mean_squared_error", "regression", "regression_l2"], "l2"),
    **dict.fromkeys(["mae", "mean_absolute_error", "regression_l1"], "l1"),
    **dict.fromkeys(["root_mean_squared_error", "l2_root"], "rmse"),
    "binary": "binary_logloss",
    "mean_absolute_percentage_error": "mape",
    "xentropy": "cross_entropy",
}


def _log_loss(p: Doubles, labels: np.ndarray) -> Doubles:
    if p.ndim == 1:
        own = np.where(labels > 0, p, 1 - p)
    else:
        own = p[np.arange(len(p)), labels.astype(np.intp)]
    return -np.log(np.maximum(own, _LEAST_PROBABILITY))


_BINARY: dict[str, _RowMetric] = {
    "binary_logloss": _log_loss,
    "binary_error": lambda p, labels: (p > 0.5) != (labels > 0),
    "cross_entropy": _log_loss,
    "l1": lambda p, labels: np.abs(p - labels),
    "l2": lambda p, labels: (p - labels) ** 2,
    "rmse": lambda p, labels: (p - labels) ** 2,
}
_MULTICLASS = {"multi_logloss": _log_loss}


def _regression_metrics(params: Mapping[str, Any]) -> dict[str, _RowMetric]:
    """LightGBM's metrics for regression, each as a function of predictions and labels."""
    alpha, c = number(params, "alpha", 0.9), number(params, "fair_c", 1)
    power = number(params, "tweedie_variance_power", 1.5)

    def huber(p: Doubles, y: np.ndarray) -> np.ndarray:
        inner = np.minimum(np.abs(p - y), alpha)
        return inner * (np.abs(p - y) - inner / 2)

    def tweedie(p: Doubles, y: np.ndarray) -> np.ndarray:
        p = p.clip(1e-10)
        return p ** (2 - power) / (2 - power) - y * p ** (1 - power) / (1 - power)

    return {
        **{name: _BINARY[name] for name in ("l1", "l2", "rmse")},
        "quantile": lambda p, y: np.maximum(alpha * (y - p), (alpha - 1) * (y - p)),
        "huber": huber,
        "fair": lambda p, y: c * np.abs(p - y) - c * c * np.log1p(np.abs(p - y) / c),
        "mape": lambda p, y: np.abs(p - y) / np.maximum(1, np.abs(y)),
        "poisson": lambda p, y: p.clip(1e-10) - y * np.log(p.clip(1e-10)),
        "gamma": lambda p, y: y / p + np.log(p),
        "gamma_deviance": lambda p, y: 2 * (y / (p + 1e-9) - np.log(y / (p + 1e-9)) - 1),
        "tweedie": tweedie,
    }


def needing_a_link(names: Sequence[str], are_logs: bool) -> list[str]:
    """The metrics that cannot be computed on raw scores.

    Some need positive predictions. If the scores `are_logs`, no regression metric is right either.
    """
    unfit = (
        "binary_logloss binary_error multi_logloss cross_entropy kullback_leibler "
        "poisson gamma gamma_deviance tweedie"
    ).split()
    if are_logs:
        unfit += _regression_metrics({})
    return [name for name in names if _main_name(name) in unfit]


def _main_name(metric: str) -> str:
    return _ALIASES.get(metric.lower(), metric.lower())


def _computed_here(params: Mapping[str, Any], link: Link) -> Mapping[str, _RowMetric]:
    """For a classifier, the first is the default."""
    if link.classifies:
        return _BINARY if link.outputs == 1 else _MULTICLASS
    if link.outputs == 1:
        return _regression_metrics(params)
    return {}


def _metric_of(result: Sequence[Any]) -> str:
    """The name in an entry of `evaluation_result_list`. cv may put the Dataset's before it."""
    return result[1].split(" ")[-1]


def _remove_first(results: list[Any], dataset: str, metric: str) -> None:
    keys = [(result[0], _metric_of(result)) for result in results]
    del results[keys.index((dataset, metric))]


class Metrics:
    """Splits the `metric` parameter into what LightGBM can compute and what is computed here.

    A booster that `stays_open` can be evaluated after training, when it has its link, so LightGBM
    gets all the names. Until then LightGBM's values are wrong, and are taken out of each round's
    results. Where leaves are refitted, LightGBM's scores are `stale`, and it computes no metric.
    """

    def __init__(
        self,
        params: Mapping[str, Any],
        link: Link,
        formula: Formula | None,
        stays_open: bool,
        stale: bool,
        options: Options,
    ) -> None:
        self._link, self._formula = link, formula
        self._table = _computed_here(params, link)
        own = [] if formula is None else [LOSS]
        names = list(dict.fromkeys(map(_main_name, as_list(params.get("metric")))))
        # The metric that is reported although the user named none.
        self.unasked: str | None = None
        if not names and (own or link.classifies):
            self.unasked = [*own, *self._table][0]
            names = [self.unasked]
        self._names = [name for name in names if name not in _NO_METRIC]

        known = [*own, *self._table, "None"]
        if not stale:
            known += _BY_RANK
        for name in self._names:
            options.choice("metric", name, known)
        # Those that both LightGBM and checkrail compute.
        self._doubled = [name for name in self._names if stays_open and name in self._table]
        self.for_lightgbm = [n for n in self._names if n in (*_BY_RANK, *self._doubled)] or ["None"]

    def put_in_order(self, results: list[Any]) -> None:
        """Sort a round's results as they were asked for: early stopping may watch the first."""
        datasets = list(dict.fromkeys(result[0] for result in results))
        for dataset, metric in product(datasets, self._doubled):
            # LightGBM's own value comes before ours.
            _remove_first(results, dataset, metric)

        def position(result: Sequence[Any]) -> tuple[int, int]:
            name = _metric_of(result).split("@")[0]
            # A custom metric is not among the names, and goes last.
            return datasets.index(result[0]), [*self._names, name].index(name)

        results.sort(key=position)

    def evaluate(
        self, scores: Doubles, labels: ArrayLike, weights: ArrayLike | None
    ) -> list[Result]:
        sums = {name: 0.0 for name in self._names if name in self._table or name == LOSS}
        if not sums:
            return []
        labels = np.asarray(labels)
        total_weight: float = len(scores)
        if weights is not None:
            weights = np.asarray(weights)
            total_weight = float(weights.sum(dtype=np.float64))
        formula = None
        if self._formula is not None and LOSS in sums:
            formula = self._formula.traced(self._link.outputs, labels)

        for rows in blocks(len(scores)):
            if self._link.classifies:
                check_labels(labels[rows], max(self._link.outputs, 2), rows.start)
            predictions = self._link(scores[rows])
            for name in sums:
                if name == LOSS and formula is not None:
                    losses = formula.losses(scores[rows], labels[rows])
                else:
                    losses = self._table[name](predictions, labels[rows])
                if weights is not None:
                    losses = losses * weights[rows]
                sums[name] += float(losses.sum())
        return [(name, _reported(name, total, total_weight), False) for name, total in sums.items()]


def _reported(name: str, total: float, total_weight: float) -> float:
    if name == "gamma_deviance":
        # LightGBM reports this one as a sum.
        return total
    if name == "rmse":
        return (total / total_weight) ** 0.5
    return total / total_weight


class HideFromEarlyStopping:
    """Takes a metric out of the results once they are logged and recorded."""

    def __init__(self, name: str) -> None:
        # LightGBM records at 20, and stops early at 30.
        self.order = 25
        self._name = name

    def __call__(self, env: CallbackEnv) -> None:
        results = env.evaluation_result_list or []
        for dataset in dict.fromkeys(result[0] for result in results):
            _remove_first(results, dataset, self._name)
