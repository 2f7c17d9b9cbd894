"""What LightGBM accepts and then ignores or misreads, mostly with a custom objective."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from checkrail.core.codes import OPTION_IGNORED
from checkrail.core.findings import Finding, quoted
from checkrail.lightgbm import codes
from checkrail.lightgbm.inputs.labels import check_labels
from checkrail.lightgbm.inputs.parameters import as_list, is_bagging, is_on, number

_OWN_OPTIONS = "Remove it. A loss's own options go under objective_params."

# Each has its default, and what to use instead.
_FOR_BUILT_IN: dict[str, tuple[object, str]] = {
    "bagging_by_query": (False, "Remove it. LightGBM bags queries only for its own objectives."),
    "pos_bagging_fraction": (1, "Use bagging_fraction, or sample the rows beforehand."),
    "neg_bagging_fraction": (1, "Use bagging_fraction, or sample the rows beforehand."),
    "sigmoid": (1, "Remove it."),
    "reg_sqrt": (False, "Transform the labels beforehand."),
    "alpha": (0.9, _OWN_OPTIONS),
    "gamma": (None, _OWN_OPTIONS),
    "fair_c": (1, _OWN_OPTIONS),
    "tweedie_variance_power": (1.5, _OWN_OPTIONS),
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
_FOR_TWO_CLASSES: dict[str, tuple[object, str]] = {
    "is_unbalance": (False, "Remove it, and weigh the rows."),
    "scale_pos_weight": (1, "Remove it, and weigh the rows."),
}
_FOR_BAGGING: dict[str, tuple[object, str]] = {
    "bagging_fraction": (1, "Set bagging_freq, or subsample_freq, to 1."),
}
_FOR_COMMAND_LINE: dict[str, tuple[object, str]] = {
    "valid": ("", "Remove it, and pass valid_sets."),
    "input_model": ("", "Remove it, and pass init_model."),
    "save_binary": (False, "Remove it, and call the Dataset's save_binary."),
    "convert_model_language": ("", "Use LightGBM's own command line."),
    "is_provide_training_metric": (False, "Remove it, and put the training data in valid_sets."),
    "saved_feature_importance_type": (0, "Remove it, and pass importance_type to save_model."),
}


def ignored_options(params: Mapping[str, Any], custom: bool) -> Iterator[Finding]:
    """Each option that is set and would have no effect, with a `custom` objective or not."""
    tables = {"in Python": _FOR_COMMAND_LINE}
    if custom:
        tables["with a custom objective"] = _FOR_BUILT_IN
    elif not _weighs_classes(params):
        tables["by this objective"] = _FOR_TWO_CLASSES
    if not is_bagging(params):
        tables["without bagging_freq"] = _FOR_BAGGING
    read_by_metrics = {_READ_BY_METRIC.get(name.lower()) for name in as_list(params.get("metric"))}
    for where, table in tables.items():
        for name, (default, remedy) in table.items():
            value = params.get(name)
            if name not in read_by_metrics and not _is_default(params, name, default):
                yield codes.OPTION_UNUSED(
                    place=name,
                    problem=f"{quoted(value)} would be ignored {where}.",
                    remedy=remedy,
                    value=value,
                )
    # LightGBM derives this from `seed`, so a loaded model's parameters may well have it.
    if custom and number(params, "objective_seed", 5) != 5:
        yield OPTION_IGNORED(
            place="objective_seed",
            problem=f"{quoted(params['objective_seed'])} seeds only built-in objectives.",
            remedy="Remove it.",
            value=params["objective_seed"],
        )


def _is_default(params: Mapping[str, Any], name: str, default: object) -> bool:
    value = params.get(name)
    if isinstance(default, bool):
        return is_on(params, name, default) == default
    if isinstance(default, (int, float)) and value is not None:
        return number(params, name, math.nan) == default
    return not as_list(value)


def _weighs_classes(params: Mapping[str, Any]) -> bool:
    names = ("binary", "multiclassova", "multiclass_ova", "ova", "ovr")
    return str(params.get("objective")).lower() in names


def check_built_in_labels(params: Mapping[str, Any], labels: np.ndarray) -> None:
    """`binary` takes every label above 0 for one class, and `multiclass` cuts off fractions."""
    name = str(params.get("objective")).lower()
    if name == "binary":
        # See is_pos_ in https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/objective/binary_objective.hpp
        low, high = labels.min(), labels.max()
        # -1 and 1 are as usual as 0 and 1.
        if not (low <= 0 < high and ((labels == low) | (labels == high)).all()):
            check_labels(np.where(labels == -1, 0, labels), 2)
    elif name in ("multiclass", "softmax") or _weighs_classes(params):
        check_labels(labels, max(int(number(params, "num_class", 1)), 2))
