"""LightGBM's parameter names, with every alias mapped to its main name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from lightgbm.basic import _ConfigAliases

from checkrail.core.options import Options

OWN_KEYS = ("objective_params", "preflight_ignore", "max_categories", "calibrate", "feval")


@cache
def main_names() -> dict[str, str]:
    """The installed LightGBM's own table, so that it is right for every version."""
    table = _ConfigAliases._get_all_param_aliases()
    names = {alias: main for main, aliases in table.items() for alias in aliases}
    return names | {key: key for key in OWN_KEYS}


def by_main_name(params: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """`params` under their main names. As in LightGBM, a main name beats its aliases."""
    result: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for key, value in params.items():
        name = main_names().get(key, key)
        if name != key and params.get(name) is not None:
            continue
        if result.get(name) is not None and value is not None and result[name] != value:
            problem = f"contradicts its alias {spelling[name]} = {result[name]!r}"
            options.refuse(key, value, problem, "Keep one of them.")
        if value is not None or name not in result:
            result[name], spelling[name] = value, key
    return result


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
