"""What LightGBM accepts and then ignores or misreads, mostly with a custom objective."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from lightgbm import Dataset

from checkrail.core.findings import NO_VALUE, VALUE, Finding, warning
from checkrail.lightgbm.derivatives.fobj import BY_ROW, is_flattened_by_row
from checkrail.lightgbm.fitting.metrics import of_probabilities
from checkrail.lightgbm.fitting.parameters import is_on, listed

logger = logging.getLogger(__name__)

_OWN_OPTIONS = "A loss's own options go under objective_params."

# Each has its default, and what to use instead.
_FOR_BUILT_IN: dict[str, tuple[object, str]] = {
    "is_unbalance": (False, "Use objective_params: {alpha: balanced}."),
    "scale_pos_weight": (1, "Use objective_params: {alpha: [1, weight]}."),
    "pos_bagging_fraction": (1, "Use bagging_fraction, or sample the rows beforehand."),
    "neg_bagging_fraction": (1, "Use bagging_fraction, or sample the rows beforehand."),
    "sigmoid": (1, "Remove it."),
    "reg_sqrt": (False, "Transform the labels beforehand."),
    "alpha": (0.9, _OWN_OPTIONS),
    "gamma": (None, _OWN_OPTIONS),
    "fair_c": (1, _OWN_OPTIONS),
    "tweedie_variance_power": (1.5, _OWN_OPTIONS),
    "objective_seed": (5, _OWN_OPTIONS),
    "poisson_max_delta_step": (0.7, _OWN_OPTIONS),
    "lambdarank_truncation_level": (30, _OWN_OPTIONS),
    "lambdarank_norm": (True, _OWN_OPTIONS),
    "lambdarank_position_bias_regularization": (0, _OWN_OPTIONS),
}
# These metrics read an option of the objective of their name.
_READ_BY_METRIC = {
    "quantile": "alpha",
    "huber": "alpha",
    "fair": "fair_c",
    "tweedie": "tweedie_variance_power",
}
_FOR_COMMAND_LINE: dict[str, tuple[object, str]] = {
    "valid": ("", "Pass valid_sets."),
    "input_model": ("", "Pass init_model."),
    "save_binary": (False, "Call the Dataset's save_binary."),
    "convert_model_language": ("", "Use LightGBM's own command line."),
    "is_provide_training_metric": (False, "Put the training data among valid_sets."),
    "saved_feature_importance_type": (0, "Pass importance_type to save_model."),
}


def ignored_options(params: Mapping[str, Any], custom: bool) -> Iterator[Finding]:
    tables = {
        "in Python": _FOR_COMMAND_LINE,
        "with a custom objective": _FOR_BUILT_IN if custom else {},
    }
    used = {_READ_BY_METRIC.get(name.lower()) for name in listed(params.get("metric"))}
    for where, table in tables.items():
        for name, (default, remedy) in table.items():
            value = params.get(name)
            if isinstance(default, bool):
                is_default = is_on(params, name, default) == default
            else:
                is_default = value is None or value == default or str(value) == str(default)
            if not (is_default or name in used):
                yield warning("option-ignored", name, value, f"is ignored {where}", remedy)


def raw_metrics(params: Mapping[str, Any]) -> Iterator[Finding]:
    """For an objective whose scores checkrail does not know to be logits."""
    if names := of_probabilities(listed(params.get("metric"))):
        problem = f"asks for {VALUE}, which needs probabilities but would get raw scores"
        remedy = (
            "Pass the objective as ChunkedObjective.from_fobj(function, probabilities=True), "
            "or set probabilities: true in objective_params."
        )
        yield warning("metric-on-raw-scores", "metric", names, problem, remedy)


class Watched:
    """A bare function, whose first result is looked at. It is called as often as in stock."""

    def __init__(self, function: Callable[[Any, Dataset], Any]) -> None:
        self._function, self._seen = function, False

    def __call__(self, scores: Any, dataset: Dataset) -> Any:
        result = self._function(scores, dataset)
        if not self._seen and scores.ndim == 2:
            self._seen = True
            if is_flattened_by_row(result[0], np.asarray(dataset.get_label()), scores.shape[1]):
                place = "the objective's result"
                logger.warning("%s", warning("objective-order", place, NO_VALUE, *BY_ROW))
        return result
