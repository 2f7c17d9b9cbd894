"""What a user's function holds: its closure, its globals and its attributes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

_DEPTH = 4
_CONTAINERS = (list, dict, set)
_SMALL = 20


def scratch_copy(value: Any, depth: int = _DEPTH) -> Any:
    """A copy of a function for tests, whose calls leave the original's counters and lists alone."""
    if isinstance(value, _CONTAINERS):
        return copy.copy(value)
    if depth == 0 or not callable(value) or inspect.isclass(value):
        return value
    copy_held = partial(scratch_copy, depth=depth - 1)
    if isinstance(value, FunctionType):
        return _function_copy(value, copy_held)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _object_copy(value.__self__, copy_held))
    if isinstance(value, partial):
        keywords = {key: copy_held(each) for key, each in value.keywords.items()}
        return partial(copy_held(value.func), *map(copy_held, value.args), **keywords)
    return _object_copy(value, copy_held)


def held_values(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """Whatever a function can reach, through the functions that it holds too."""
    if not callable(value) or inspect.isclass(value) or depth == 0:
        yield value
        return
    owner = getattr(value, "__self__", value)
    held = list(getattr(owner, "__dict__", {}).values())
    if isinstance(value, partial):
        held += [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, FunctionType):
        held += [*_cells(value).values(), *(value.__defaults__ or ())]
        held += [each for each in _globals(value).values() if not callable(each)]
    for each in held:
        yield from held_values(each, depth - 1)


def state_of(function: object) -> list[str]:
    """The numbers that a function holds. They differ after a call if it counts its calls."""
    state = []
    for value in held_values(function):
        entries = [value]
        if isinstance(value, _CONTAINERS):
            entries = [len(value)]
            if isinstance(value, dict):
                value = value.values()
            if len(value) <= _SMALL:
                entries += value
        state += [repr(entry) for entry in entries if isinstance(entry, (int, float))]
    return state


def _function_copy(function: FunctionType, copy_held: Callable[[object], object]) -> FunctionType:
    cells = _cells(function)
    closure = list(function.__closure__ or ())
    for number, value in cells.items():
        closure[number] = CellType(copy_held(value))
    own = {name: scratch_copy(value, 0) for name, value in _globals(function).items()}
    defaults = tuple(map(copy_held, function.__defaults__ or ()))
    made = FunctionType(
        function.__code__, function.__globals__ | own, function.__name__, defaults, tuple(closure)
    )
    made.__kwdefaults__ = function.__kwdefaults__
    vars(made).update(vars(function))
    # A function may keep its count on itself, which it reaches by its own name.
    made.__globals__.update({name: made for name, value in own.items() if value is function})
    return made


def _object_copy(value: object, copy_held: Callable[[object], object]) -> object:
    with suppress(TypeError, copy.Error):
        made = copy.copy(value)
        if made is not value:
            vars(made).update({name: copy_held(each) for name, each in vars(value).items()})
        return made
    return value


def _cells(function: FunctionType) -> dict[int, object]:
    found = {}
    for number, cell in enumerate(function.__closure__ or ()):
        # A cell is empty until its variable is assigned.
        with suppress(ValueError):
            found[number] = cell.cell_contents
    return found


def _globals(function: FunctionType) -> dict[str, object]:
    names, known = function.__code__.co_names, function.__globals__
    return {name: known[name] for name in names if name in known}
