"""Look up an objective by the name that a config gives it."""

from __future__ import annotations

import inspect
from typing import Any

from checkrail.core import discovery
from checkrail.core.options import Options
from checkrail.lightgbm import FRAMEWORK
from checkrail.lightgbm.chunked import ChunkedObjective


def objective(name: str, **options: Any) -> ChunkedObjective:
    """The objective of this name. `options` go to it, or to `ChunkedObjective`."""
    factory = discovery.load(FRAMEWORK.group("objectives"), name, what="objective")
    adapter_keys = list(inspect.signature(ChunkedObjective).parameters)[1:]
    adapter_options = {key: options.pop(key) for key in adapter_keys if key in options}
    with Options(f"objective {name}") as checks:
        function = checks.construct(factory, options, also_known=adapter_keys)
        with checks.including():
            adapter = ChunkedObjective(function or factory, **adapter_options)
    return adapter
