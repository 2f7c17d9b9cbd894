"""What a user's function holds: its closure, its globals and its attributes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

_DEPTH = 4
_CONTAINERS = (list, dict, set)
_SMALL = 20


def scratch_copy(value: Any, depth: int = _DEPTH) -> Any:
    """A function to test, whose calls do not advance the original's count of rounds."""
    if isinstance(value, _CONTAINERS):
        return copy.copy(value)
    if depth == 0 or not callable(value) or inspect.isclass(value):
        return value
    inner = partial(scratch_copy, depth=depth - 1)
    if isinstance(value, FunctionType):
        return _function_copy(value, inner)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _object_copy(value.__self__, inner))
    if isinstance(value, partial):
        keywords = {key: inner(each) for key, each in value.keywords.items()}
        return partial(inner(value.func), *map(inner, value.args), **keywords)
    return _object_copy(value, inner)


def held_values(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    if not callable(value) or inspect.isclass(value) or depth == 0:
        yield value
        return
    held = [*getattr(getattr(value, "__self__", value), "__dict__", {}).values()]
    if isinstance(value, partial):
        held += [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType):
        held += [*_cells(value).values(), *(value.__defaults__ or ())]
        held += [each for each in _globals(value).values() if not callable(each)]
    for each in held:
        yield from held_values(each, depth - 1)


def state_of(function: Any) -> list[Any]:
    """It differs after a call if the function counts or lists its calls."""
    state: list[Any] = []
    for value in held_values(function):
        entries = [value]
        if isinstance(value, _CONTAINERS):
            entries = [len(value)]
            if len(value) <= _SMALL:
                entries += value.values() if isinstance(value, dict) else value
        state += [repr(entry) for entry in entries if isinstance(entry, (int, float))]
    return state


def _function_copy(function: FunctionType, inner: Any) -> FunctionType:
    cells = _cells(function)
    closure = [
        CellType(inner(cells[number])) if number in cells else cell
        for number, cell in enumerate(function.__closure__ or ())
    ]
    own = {name: scratch_copy(value, 0) for name, value in _globals(function).items()}
    defaults = tuple(map(inner, function.__defaults__ or ()))
    made = FunctionType(
        function.__code__, function.__globals__ | own, function.__name__, defaults, tuple(closure)
    )
    made.__kwdefaults__ = function.__kwdefaults__
    vars(made).update(vars(function))
    # A function may keep its count on itself, which it reaches by its own name.
    made.__globals__.update({name: made for name, value in own.items() if value is function})
    return made


def _object_copy(value: Any, inner: Any) -> Any:
    with suppress(TypeError, copy.Error):
        made = copy.copy(value)
        if made is not value:
            vars(made).update({name: inner(each) for name, each in vars(value).items()})
        return made
    return value


def _cells(function: FunctionType) -> dict[int, Any]:
    found = {}
    for number, cell in enumerate(function.__closure__ or ()):
        # A cell is empty until its variable is assigned.
        with suppress(ValueError):
            found[number] = cell.cell_contents
    return found


def _globals(function: FunctionType) -> dict[str, Any]:
    names, known = function.__code__.co_names, function.__globals__
    return {name: known[name] for name in names if name in known}
