"""Check a constructor's options, and report every problem in one error."""

from __future__ import annotations

import difflib
import inspect
import math
import numbers
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from checkrail.core import codes
from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import Finding, quoted
from checkrail.core.integers import is_integer

T = TypeVar("T")

_MOST_LISTED = 100
_LARGEST_INTEGER = 2**63 - 1


class Options:
    """Use in a `with` block, which raises at its end if any check failed.

    A failed check returns a placeholder value, so that the remaining checks still run.
    """

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._problems: list[Finding | str] = []

    def __enter__(self) -> Options:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if raised is None and self._problems:
            raise BadValueError(*self._problems)

    def refuse(self, name: str, value: object, *, problem: str, remedy: str) -> None:
        """`problem` is a whole sentence that states the value."""
        place = f"{self._owner}, {name}"
        finding = codes.BAD_OPTION(place=place, problem=problem, remedy=remedy, value=value)
        self._problems.append(finding)

    def _expected(self, name: str, value: object, wanted: str, remedy: str) -> None:
        problem = "It is not set." if value is None else f"{quoted(value)} is not {wanted}."
        self.refuse(name, value, problem=problem, remedy=remedy)

    @contextmanager
    def including(self) -> Iterator[None]:
        """Add the refusal of a nested constructor to this report."""
        try:
            yield
        except CheckrailError as refusal:
            self._problems += refusal.args

    def integer(
        self, name: str, value: Any, *, minimum: int = 0, maximum: int = _LARGEST_INTEGER
    ) -> int:
        if is_integer(value) and minimum <= operator.index(value) <= maximum:
            return operator.index(value)
        is_too_large = is_integer(value) and value > maximum
        if is_too_large or maximum != _LARGEST_INTEGER:
            wanted = f"from {minimum} to {maximum}"
        else:
            wanted = f"of at least {minimum}"
        self._expected(name, value, "a valid integer", f"Give a whole number {wanted}.")
        return minimum

    def number(
        self,
        name: str,
        value: Any,
        *,
        minimum: float = -math.inf,
        maximum: float = math.inf,
        above: float = -math.inf,
    ) -> float:
        """A finite number within the bounds. Otherwise NaN, which compares as false."""
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            wanted = "a number"
        elif not _is_finite(value):
            wanted = "finite"
        elif not (minimum <= float(value) <= maximum and float(value) > above):
            wanted = "in range"
        else:
            return float(value)
        bounds = {"at least": minimum, "above": above, "at most": maximum}
        limits = "".join(f", {word} {n:g}" for word, n in bounds.items() if math.isfinite(n))
        remedy = f"Give a finite number{limits}."
        if isinstance(value, str):
            remedy += " Leave out any quotes, and write 1e-3 as 1.0e-3 in YAML."
        self._expected(name, value, wanted, remedy)
        return math.nan

    def sequence(self, name: str, value: Any) -> list[Any]:
        if hasattr(value, "tolist"):
            value = value.tolist()
        if not isinstance(value, Iterable) or isinstance(value, (str, bytes, Mapping, set)):
            self._expected(name, value, "a list", "Give a list, as in [1, 2].")
            return []
        entries = list(value)
        if not entries:
            self.refuse(name, entries, problem="It is empty.", remedy="Give at least one entry.")
        return entries

    def numbers(self, name: str, value: Any, **bounds: float) -> tuple[float, ...]:
        entries = enumerate(self.sequence(name, value))
        return tuple(self.number(f"{name}[{i}]", entry, **bounds) for i, entry in entries)

    def mapping(self, name: str, value: object) -> dict[str, Any]:
        if isinstance(value, Mapping):
            return {str(key): entry for key, entry in value.items()}
        self._expected(name, value, "a mapping", "Give keys and values, as in {key: value}.")
        return {}

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool):
            self._expected(name, value, "a boolean", "Give true or false.")
        return value is True

    def choice(self, name: str, value: object, known: Collection[str]) -> str:
        if isinstance(value, str) and value in known:
            return value
        self._expected(name, value, "a known choice", suggest(value, known))
        return next(iter(known))

    def path(self, name: str, value: object) -> Path:
        if isinstance(value, (str, os.PathLike)) and os.fspath(value) and "\0" not in str(value):
            return Path(os.path.expanduser(value))
        self._expected(name, value, "a path", "Give a path.")
        return Path()

    def only(self, given: Iterable[object], known: Collection[str], within: str = "") -> None:
        """Refuse keys that would otherwise be ignored, such as misspelt ones."""
        for key in given:
            if key not in known:
                self._expected(f"{within}{key}", key, "a known option", suggest(key, known))

    def construct(
        self, factory: Callable[..., T], given: Mapping[str, Any], also_known: Iterable[str] = ()
    ) -> T:
        """Call `factory(**given)`, reporting unknown and missing keys. On failure, returns None."""
        parameters = inspect.signature(factory).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            self.only(given, [*parameters, *also_known])
            given = {key: value for key, value in given.items() if key in parameters}
        required = [name for name, parameter in parameters.items() if _is_required(parameter)]
        missing = [name for name in required if name not in given]
        for name in missing:
            self.refuse(name, None, problem="It is not set.", remedy="Give it.")
        if not missing:
            with self.including():
                return factory(**given)
        return cast(T, None)


def _is_required(parameter: inspect.Parameter) -> bool:
    is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return is_positional and parameter.default is parameter.empty


def _is_finite(value: numbers.Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:
        # An integer that no float holds.
        return False


def suggest(name: object, known: Collection[str]) -> str:
    """The remedy for an unknown name: the closest known one, and the whole list."""
    by_lower = {word.lower(): word for word in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    guess = f"Did you mean {by_lower[close[0]]!r}? " if close else ""
    if len(known) > _MOST_LISTED:
        return f"{guess}There are {len(known)} known ones."
    if not known:
        return "Known: none."
    return f"{guess}Known: {', '.join(sorted(set(known)))}."
