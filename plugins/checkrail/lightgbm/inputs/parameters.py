"""LightGBM's parameter names, with every alias mapped to its main name."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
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
# See Atoi in https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/include/LightGBM/utils/common.h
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
        name = main_names().get(key, key)
        if key in lost or (value is None and name in result):
            continue
        result[name] = value
    return result


def overruled(params: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that lose to another spelling. LightGBM heeds the first one in its table."""
    seen, lost = set(), {}
    for spelling, name in main_names().items():
        if params.get(spelling) is None:
            continue
        if name in seen:
            lost[spelling] = params[spelling]
        seen.add(name)
    return lost


def without_keys(params: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """`params` without any spelling of these main names."""
    return {key: value for key, value in params.items() if main_names().get(key) not in names}


def is_on(params: Mapping[str, Any], name: str, default: bool = False) -> bool:
    value = params.get(name)
    if value is None:
        return default
    return str(value).lower() in ("true", "+", "1")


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


def as_list(value: object) -> list[str]:
    """A list, from a list or from LightGBM's comma-separated text."""
    if value is None:
        return []
    if not isinstance(value, (list, tuple, set)):
        value = str(value).split(",")
    entries = [str(entry).strip() for entry in value]
    return [entry for entry in entries if entry]


def importance_type(params: Mapping[str, Any]) -> str:
    if number(params, "saved_feature_importance_type", 0) == 1:
        return "gain"
    return "split"


def with_alpha_by_number(objective_params: Any, classes: Sequence[Any]) -> Any:
    """Where labels are not the class numbers, `alpha` may be keyed by label."""
    if not isinstance(objective_params, Mapping):
        return objective_params
    alpha = objective_params.get("alpha")
    if alpha is None or not hasattr(alpha, "items") or set(alpha.keys()) != set(classes):
        return objective_params
    return {**objective_params, "alpha": [alpha[label] for label in classes]}


def device_of(params: Mapping[str, Any]) -> str:
    return str(params.get("device_type") or params.get("device") or "cpu").lower()


def learning_device(params: Mapping[str, Any]) -> str:
    """The device that LightGBM will really train on."""
    device = device_of(params)
    # It falls back to the CPU where a device has no linear trees. `gpu` has them from 4.6:
    # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/io/config.cpp
    has_linear_trees = device == "gpu" and VERSION >= (4, 6)
    if is_on(params, "linear_tree") and not has_linear_trees:
        return "cpu"
    return device


def is_dart(params: Mapping[str, Any]) -> bool:
    return str(params.get("boosting")).lower() == "dart"


def is_forest(params: Mapping[str, Any]) -> bool:
    return str(params.get("boosting")).lower() in ("rf", "random_forest")


def is_bagging(params: Mapping[str, Any]) -> bool:
    return number(params, "bagging_freq", 0) > 0


def rare_class_options(params: Mapping[str, Any]) -> list[str]:
    """Which of LightGBM's two options that favour a rare class are set."""
    names = []
    if is_on(params, "is_unbalance"):
        names.append("is_unbalance")
    if number(params, "scale_pos_weight", 1) != 1:
        names.append("scale_pos_weight")
    return names
