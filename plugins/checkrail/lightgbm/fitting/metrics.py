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


_BINARY: dict[str, Callable[[Doubles, np.ndarray], np.ndarray]] = {
    "binary_logloss": _log_loss,
    "binary_error": lambda p, labels: (p > 0.5) != (labels > 0),
    "cross_entropy": _log_loss,
    "l1": lambda p, labels: np.abs(p - labels),
    "l2": lambda p, labels: (p - labels) ** 2,
    "rmse": lambda p, labels: (p - labels) ** 2,
}
_MULTICLASS = {"multi_logloss": _log_loss}


def _of_values(params: Mapping[str, Any]) -> dict[str, Callable[[Doubles, Any], np.ndarray]]:
    """LightGBM's metrics for regression, each as a function of predictions and labels."""
    alpha, c = number(params, "alpha", 0.9), number(params, "fair_c", 1)
    power = number(params, "tweedie_variance_power", 1.5)

    def huber(p: Doubles, y: Any) -> np.ndarray:
        inner = np.minimum(np.abs(p - y), alpha)
        return inner * (np.abs(p - y) - inner / 2)

    def tweedie(p: Doubles, y: Any) -> np.ndarray:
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
    """Those of the metrics that make no sense on scores which may be negative, or `are_logs`."""
    wanted = (
        "binary_logloss binary_error multi_logloss cross_entropy kullback_leibler "
        "poisson gamma gamma_deviance tweedie"
    ).split()
    wanted += _of_values({}) if are_logs else []
    return [name for name in names if _ALIASES.get(name.lower(), name.lower()) in wanted]


class Metrics:
    """Splits the `metric` parameter into what LightGBM can compute and what is computed here.

    A booster that `stays_open` is evaluated later, when it has its link, so LightGBM gets all
    the names. Until then its own values are wrong, and are taken out of each round's results.
    Where its scores are `stale`, it gets none.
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
        if link.classifies:
            self._table = _BINARY if link.outputs == 1 else _MULTICLASS
        else:
            self._table = _of_values(params) if link.outputs == 1 else {}
        names = [_ALIASES.get(name.lower(), name.lower()) for name in as_list(params.get("metric"))]
        own = [] if formula is None else [LOSS]
        defaults = [*own, *(self._table if link.classifies else ())]
        self.unasked = defaults[0] if defaults and not names else None
        names = list(dict.fromkeys(names)) or as_list(self.unasked)
        self._names = [name for name in names if name not in _NO_METRIC]
        for name in self._names:
            known = [*own, *self._table, *(() if stale else _BY_RANK), "None"]
            options.choice("metric", name, known)
        self._doubled = [name for name in self._names if stays_open and name in self._table]
        self.for_lightgbm = [n for n in self._names if n in (*_BY_RANK, *self._doubled)] or ["None"]

    def put_in_order(self, results: list[Any]) -> None:
        """That in which they were asked for, because early stopping may watch only the first."""
        datasets = list(dict.fromkeys(result[0] for result in results))
        for key in product(datasets, self._doubled):
            del results[[(result[0], result[1].split(" ")[-1]) for result in results].index(key)]

        def position(result: Sequence[Any]) -> tuple[int, int]:
            name = result[1].split(" ")[-1].split("@")[0]
            return datasets.index(result[0]), [*self._names, name].index(name)

        results.sort(key=position)

    def evaluate(
        self, scores: Doubles, labels: ArrayLike, weights: ArrayLike | None
    ) -> list[Result]:
        sums = {name: 0.0 for name in self._names if name in self._table or name == LOSS}
        labels = np.asarray(labels)
        weights = None if weights is None else np.asarray(weights)
        formula = None
        if self._formula is not None and LOSS in sums:
            formula = self._formula.traced(self._link.outputs, labels)
        for rows in blocks(len(scores)) if sums else ():
            if self._link.classifies:
                check_labels(labels[rows], max(self._link.outputs, 2), rows.start)
            p = self._link(scores[rows])
            for name in sums:
                if name == LOSS and formula is not None:
                    losses = formula.losses(scores[rows], labels[rows])
                else:
                    losses = self._table[name](p, labels[rows])
                sums[name] += float((losses if weights is None else losses * weights[rows]).sum())
        total = len(scores) if weights is None else float(weights.sum(dtype=np.float64))
        # LightGBM reports the deviance as a sum.
        means = {name: s if name == "gamma_deviance" else s / total for name, s in sums.items()}
        return [
            (name, mean**0.5 if name == "rmse" else mean, False) for name, mean in means.items()
        ]


class HideFromEarlyStopping:
    """Takes a metric out of the results once they are logged and recorded."""

    def __init__(self, name: str) -> None:
        # LightGBM records at 20, and stops early at 30.
        self.order = 25
        self._name = name

    def __call__(self, env: CallbackEnv) -> None:
        results = env.evaluation_result_list or []
        for dataset in dict.fromkeys(result[0] for result in results):
            names = [(result[0], result[1].split(" ")[-1]) for result in results]
            del results[names.index((dataset, self._name))]
