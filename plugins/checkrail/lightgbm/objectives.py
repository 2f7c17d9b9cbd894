"""Look up an objective by the name that a config gives it."""

from __future__ import annotations

import inspect
from typing import Any

from checkrail.core import discovery
from checkrail.core.options import Options
from checkrail.lightgbm import FRAMEWORK
from checkrail.lightgbm.chunked import ChunkedObjective


def objective(name: str, **options: Any) -> ChunkedObjective:
    """An objective by its name, for checkrail's `train` or for LightGBM's own.

    Args:
        name: "focal", "cross_entropy", or another that `checkrail list lightgbm` shows.
        **options: The objective's own options, such as `gamma` and `alpha`, and those of
            `ChunkedObjective`.

    Example:
        >>> params = {"objective": objective("focal", gamma=1, threads=2), "num_class": 3}
    """
    factory = discovery.load(FRAMEWORK.group("objectives"), name, what="objective")
    adapter_keys = list(inspect.signature(ChunkedObjective).parameters)[1:]
    adapter_options = {key: options.pop(key) for key in adapter_keys if key in options}
    with Options(f"objective {name}") as checks:
        function = checks.construct(factory, options, also_known=adapter_keys)
        with checks.including():
            adapter = ChunkedObjective(function or factory, **adapter_options)
    return adapter
