"""Look up an objective by the name that a config gives it."""

from __future__ import annotations

import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Any

from checkrail.core import discovery
from checkrail.core.codes import BAD_OPTION
from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.lightgbm.chunked import ChunkedObjective
from checkrail.lightgbm.derivatives.fobj import loss_takes_labels_first
from checkrail.lightgbm.formula import Formula
from checkrail.lightgbm.framework import FRAMEWORK


def objective(name: str, **options: Any) -> ChunkedObjective:
    """An objective by its name, for checkrail's `train` or for LightGBM's own.

    Args:
        name: "focal", "cross_entropy", "formula", or another that `checkrail list lightgbm` shows.
        **options: The objective's own options, such as `gamma` and `alpha`, and those of
            `ChunkedObjective`.

    Examples:
        >>> params = {"objective": objective("focal", gamma=1, threads=2), "num_class": 3}
    """
    factory = discovery.load(FRAMEWORK.group("objectives"), name, what="objective")
    adapter_keys = list(inspect.signature(ChunkedObjective).parameters)[1:]
    adapter_options = {key: options.pop(key) for key in adapter_keys if key in options}
    with Options(f"objective {name}") as checks:
        function = checks.construct(factory, options, also_known=adapter_keys)
        with checks.including():
            # If the function's options were refused, the factory stands in for it, so that the
            # adapter's options are reported in the same error.
            adapter = ChunkedObjective(function or factory, **adapter_options)
    return adapter


def formula(loss: str | Callable[[Any, Any], Any], hessian: str = "safe") -> Formula:
    """The objective `formula`, which is `ChunkedObjective.from_formula` for a config.

    Args:
        loss: `loss(score, label)` in NumPy, for one row, or its name as "module:name".
        hessian: "exact", or "safe" for its absolute value.

    Examples:
        >>> params = {"objective": "formula", "objective_params": {"loss": "my_losses:huber"}}
    """
    function = imported("loss", loss) if isinstance(loss, str) else loss
    return Formula(function, hessian, loss_takes_labels_first(function))


def is_import_path(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def imported(key: str, path: str) -> Any:
    """The function that a config names as `module:name`. A model file never leads here."""
    try:
        found = pkgutil.resolve_name(path)
    except Exception as cause:
        raise BAD_OPTION.refusal(
            place=key,
            problem=f"{quoted(path)} cannot be imported ({type(cause).__name__}: {cause}).",
            remedy="Give module:name, of an installed module or a file beside the config.",
            value=path,
        ) from cause
    if not callable(found) or inspect.isclass(found):
        raise BAD_OPTION.refusal(
            place=key,
            problem=f"{quoted(path)} is no function.",
            remedy="Name a function, or an object that is called as one.",
            value=path,
        )
    return found
