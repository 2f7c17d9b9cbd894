"""Read what a framework knows but does not pass to its extension point."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def variables_of_callers(package: str, variable: str) -> Iterator[dict[str, Any]]:
    """Copies of the variables of each calling function of `package` that has `variable`.

    The innermost caller comes first. Nothing is written back.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        names = frame.f_code.co_varnames + frame.f_code.co_cellvars
        if f"{module}.".startswith(f"{package}.") and variable in names:
            yield dict(frame.f_locals)
        frame = frame.f_back


def callers() -> Iterator[tuple[str, FrameType]]:
    """The `module.function` and the frame of each calling function, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        # Before Python 3.12, a comprehension has a frame of its own.
        if frame.f_code.co_name not in ("<listcomp>", "<dictcomp>"):
            yield f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}", frame
        frame = frame.f_back
