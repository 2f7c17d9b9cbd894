"""LightGBM's parameter names, with every alias mapped to its main name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from lightgbm.basic import _ConfigAliases

OWN_KEYS = ("objective_params", "preflight_ignore", "max_categories", "calibrate", "feval")


@cache
def main_names() -> dict[str, str]:
    """The installed LightGBM's own table, so that it is right for every version."""
    table = _ConfigAliases._get_all_param_aliases()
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


def number(params: Mapping[str, Any], name: str, default: float) -> float:
    """LightGBM takes numbers as text too. What it would refuse is left for it to refuse."""
    try:
        return float(params.get(name, default))
    except (TypeError, ValueError):
        return default


def listed(value: Any) -> list[str]:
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
