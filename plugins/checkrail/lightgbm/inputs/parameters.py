"""LightGBM's parameter names, with every alias mapped to its main name."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import lightgbm

from checkrail.core.options import Options
from checkrail.lightgbm.inputs import private
from checkrail.lightgbm.inputs.cores import THREAD_LIMIT

VERSION = tuple(map(int, lightgbm.__version__.split(".")[:2]))
OWN_KEYS = ("objective_params", "preflight_ignore", "max_categories", "calibrate", "feval")

_INT32 = 2**31 - 1
# The whole numbers that checkrail reads, or that size memory. LightGBM wraps one that is too large.
_RANGES = {
    "num_class": (1, 2**20),
    "num_iterations": (1, _INT32),
    "num_threads": (-_INT32, THREAD_LIMIT),
    "num_leaves": (0, _INT32),
    "max_bin": (0, _INT32),
    "max_depth": (-_INT32, _INT32),
    "bagging_freq": (-_INT32, _INT32),
    "snapshot_freq": (-_INT32, _INT32),
    "early_stopping_round": (-_INT32, _INT32),
    "max_categories": (1, _INT32),
    "metric_freq": (1, _INT32),
    "start_iteration_predict": (-_INT32, _INT32),
    "num_iteration_predict": (-_INT32, _INT32),
}


@cache
def main_names() -> dict[str, str]:
    """The installed LightGBM's own table, so that it is right for every version."""
    table = private.aliases()
    names = {alias: main for main, aliases in table.items() for alias in aliases}
    return names | {key: key for key in OWN_KEYS}


def by_main_name(params: Mapping[str, Any]) -> dict[str, Any]:
    """`params` under their main names, without those that are `overruled`."""
    lost = overruled(params)
    result: dict[str, Any] = {}
    for key, value in params.items():
        if key not in lost and (value is not None or main_names().get(key, key) not in result):
            result[main_names().get(key, key)] = value
    return result


def overruled(params: Mapping[str, Any]) -> dict[str, Any]:
    """Of several spellings that are set, LightGBM heeds the first in its table."""
    heeded: dict[str, str] = {}
    given = [(key, name) for key, name in main_names().items() if params.get(key) is not None]
    return {key: params[key] for key, name in given if heeded.setdefault(name, key) != key}


def is_on(params: Mapping[str, Any], name: str, default: bool = False) -> bool:
    value = params.get(name)
    return default if value is None else str(value).lower() in ("true", "+", "1")


def read_flag(params: Mapping[str, Any], name: str, options: Options) -> bool | None:
    """None if it is not set. For the switches that LightGBM's library never gets to check."""
    value = params.get(name)
    if value is None:
        return None
    if str(value).lower() not in ("true", "false", "+", "-", "1", "0"):
        options.flag(name, value)
    return is_on(params, name)


def number(params: Mapping[str, Any], name: str, default: float) -> float:
    """LightGBM takes numbers as text too. What is no finite number is left for it to refuse."""
    try:
        value = float(params.get(name, default))
    except (TypeError, ValueError, OverflowError):
        return default
    return value if math.isfinite(value) else default


def read_numbers(params: dict[str, Any], options: Options) -> None:
    """Check the numbers that checkrail relies on, and convert those that are given as text."""
    for name, (least, most) in _RANGES.items():
        value = params.get(name)
        if isinstance(value, str) and re.fullmatch(r" *[+-]?[0-9]{1,30} *", value):
            value = int(value)
        if value is not None:
            params[name] = options.integer(name, value, minimum=least, maximum=most)
    rate = params.get("learning_rate")
    if isinstance(rate, str) and re.fullmatch(r" *\+?[0-9]*\.?[0-9]+(?i:e[+-]?[0-9]+)? *", rate):
        params["learning_rate"] = float(rate)


def as_list(value: Any) -> list[str]:
    """A list, from a list or from LightGBM's comma-separated text."""
    if value is None:
        return []
    parts = value if isinstance(value, (list, tuple, set)) else str(value).split(",")
    return [text for part in parts if (text := str(part).strip())]


def importance_type(params: Mapping[str, Any]) -> str:
    return "gain" if number(params, "saved_feature_importance_type", 0) == 1 else "split"


def with_alpha_by_number(objective_params: Any, classes: Sequence[Any]) -> Any:
    """Where labels are not the class numbers, `alpha` may be keyed by label."""
    alpha = objective_params.get("alpha") if isinstance(objective_params, Mapping) else None
    if alpha is None or not hasattr(alpha, "items") or set(alpha.keys()) != set(classes):
        return objective_params
    return {**objective_params, "alpha": [alpha[label] for label in classes]}


def device_of(params: Mapping[str, Any]) -> str:
    return str(params.get("device_type") or params.get("device") or "cpu").lower()


def learning_device(params: Mapping[str, Any]) -> str:
    """For linear trees LightGBM goes back to the CPU, but from 4.6 not from `gpu` (config.cpp)."""
    device = device_of(params)
    has_linear_trees = device == "gpu" and VERSION >= (4, 6)
    return "cpu" if is_on(params, "linear_tree") and not has_linear_trees else device
