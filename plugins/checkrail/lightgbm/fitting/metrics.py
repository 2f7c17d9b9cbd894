"""Metrics on probabilities. With a custom objective, LightGBM computes them on raw scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from lightgbm import Dataset
from lightgbm.callback import CallbackEnv
from numpy.typing import ArrayLike, NDArray

from checkrail.core.options import Options
from checkrail.lightgbm.derivatives.labels import blocks, check_labels
from checkrail.lightgbm.fitting.parameters import listed

Doubles = NDArray[np.float64]
Result = tuple[str, float, bool]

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
    "xentropy": "cross_entropy",
}


def probabilities(scores: Doubles) -> Doubles:
    if scores.ndim == 1:
        return np.exp(-np.logaddexp(0, -scores))
    terms = np.exp(scores - scores.max(1, keepdims=True))
    return terms / terms.sum(1, keepdims=True)


def _log_loss(p: Doubles, labels: NDArray[Any]) -> Doubles:
    if p.ndim == 1:
        own = np.where(labels > 0, p, 1 - p)
    else:
        own = p[np.arange(len(p)), labels.astype(np.intp)]
    return -np.log(np.maximum(own, _LEAST_PROBABILITY))


_BINARY: dict[str, Callable[[Doubles, NDArray[Any]], NDArray[Any]]] = {
    "binary_logloss": _log_loss,
    "binary_error": lambda p, labels: (p > 0.5) != (labels > 0),
    "cross_entropy": _log_loss,
    "l1": lambda p, labels: np.abs(p - labels),
    "l2": lambda p, labels: (p - labels) ** 2,
    "rmse": lambda p, labels: (p - labels) ** 2,
}
_MULTICLASS = {"multi_logloss": _log_loss}


def of_probabilities(names: Sequence[str]) -> list[str]:
    """Those of the metrics that make no sense on anything else."""
    wanted = (
        "binary_logloss",
        "binary_error",
        "multi_logloss",
        "cross_entropy",
        "kullback_leibler",
    )
    return [name for name in names if _ALIASES.get(name.lower(), name.lower()) in wanted]


class Metrics:
    """Splits the `metric` parameter into what LightGBM can compute and what is computed here.

    It is also a callback, which puts results back in the order asked for, because early
    stopping may watch only the first.
    """

    def __init__(self, wanted: Any, outputs: int, options: Options) -> None:
        self.order = -1000
        self._table = _BINARY if outputs == 1 else _MULTICLASS
        self._classes = max(outputs, 2)
        names = [_ALIASES.get(name.lower(), name.lower()) for name in listed(wanted)]
        self.unasked = None if names else next(iter(self._table))
        names = list(dict.fromkeys(names)) or [next(iter(self._table))]
        self._names = [name for name in names if name not in _NO_METRIC]
        for name in self._names:
            options.choice("metric", name, [*self._table, *_BY_RANK])
        self.for_lightgbm = [name for name in self._names if name in _BY_RANK] or ["None"]
        self._doubled: list[str] = []

    def keep_in_lightgbm(self) -> list[str]:
        """All the names, for a booster that is evaluated later, when it has its link function.

        Until then LightGBM's own values are wrong, and are taken out of each round's results.
        """
        self._doubled = [name for name in self._names if name in self._table]
        return self._names or ["None"]

    def __call__(self, env: CallbackEnv) -> None:
        results = env.evaluation_result_list or []
        datasets = list(dict.fromkeys(result[0] for result in results))
        for key in product(datasets, self._doubled):
            del results[[tuple(result[:2]) for result in results].index(key)]

        def position(result: Sequence[Any]) -> tuple[int, int]:
            name = result[1].split(" ")[-1].split("@")[0]
            return datasets.index(result[0]), [*self._names, name].index(name)

        results.sort(key=position)

    def evaluate(
        self, scores: Doubles, labels: ArrayLike, weights: ArrayLike | None
    ) -> list[Result]:
        sums = {name: 0.0 for name in self._names if name in self._table}
        labels = np.asarray(labels)
        weights = None if weights is None else np.asarray(weights)
        for rows in blocks(len(scores)) if sums else ():
            check_labels(labels[rows], self._classes, rows.start)
            p = probabilities(scores[rows])
            for name in sums:
                losses = self._table[name](p, labels[rows])
                sums[name] += float((losses if weights is None else losses * weights[rows]).sum())
        total = len(scores) if weights is None else float(weights.sum(dtype=np.float64))
        return [(n, (s / total) ** (0.5 if n == "rmse" else 1), False) for n, s in sums.items()]


class Evaluator:
    """The `feval` that computes `metrics`, and gives the user's `functions` probabilities."""

    def __init__(
        self, metrics: Metrics | None, functions: list[Callable[..., Any]], raw_scores: bool
    ) -> None:
        self.functions, self._raw_scores = functions, raw_scores
        self._last_scores: dict[Dataset, Doubles] = {}
        self.for_lightgbm = (functions or None) if metrics is None else partial(self._run, metrics)

    def _run(self, metrics: Metrics, scores: Doubles, dataset: Dataset) -> list[Any]:
        self._last_scores[dataset] = scores
        results = metrics.evaluate(scores, dataset.get_label(), dataset.get_weight())
        for function in self.functions:
            result = function(scores if self._raw_scores else probabilities(scores), dataset)
            results += result if isinstance(result, list) else [result]
        return results

    def link_cached_scores(self) -> None:
        """A booster hands out these very arrays again, although it now has a link function."""
        for scores in self._last_scores.values():
            scores[...] = probabilities(scores)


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
