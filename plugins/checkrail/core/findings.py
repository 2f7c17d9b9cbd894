"""The one form in which checkrail says that something is wrong."""

from __future__ import annotations

import re
import reprlib
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np

Severity = Literal["error", "warning", "info"]

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
_short.maxlist = _short.maxtuple = 8
_short.maxlevel = 3


VALUE = "\0value\0"
"""Marks where a problem's sentence takes the value, as in `f"needs at least {VALUE} GiB"`."""


@dataclass(frozen=True)
class Finding:
    """One problem: where it is, the value found there, and what to do about it.

    Attributes:
        severity: An "error" stops the work; a "warning" or an "info" does not.
        code: A stable name for the kind of problem. docs/findings.md lists them.
        place: The file and line, option or feature that has the problem.
        value: What was found there, as text, or "" if there is nothing to quote.
        problem: What is wrong, worded to follow the place.
        remedy: What to do about it.
        value_in_problem: Whether `problem` states the value, so that it is not printed again.
    """

    severity: Severity
    code: str
    place: str
    value: str
    problem: str
    remedy: str
    value_in_problem: bool = False

    def to_json(self) -> dict[str, str]:
        """The fields that `--json` prints."""
        return {key: text for key, text in asdict(self).items() if key != "value_in_problem"}

    def as_warning(self, outcome: str) -> Finding:
        """The same problem where work goes on regardless; `outcome` says how."""
        return replace(self, severity="warning", remedy=f"{outcome} {self.remedy}")

    def __str__(self) -> str:
        if self.value_in_problem:
            sentence = f"{re.sub('^the ', 'The ', self.place)} {self.problem}"
        else:
            sentence = f"{self.place}: {self.problem}" + (f": {self.value}" if self.value else "")
        return printable(f"{sentence}. {self.remedy} [{self.code}]")


class _NoValue:
    """Stands where a finding has nothing to quote; None is itself a value worth quoting."""


NO_VALUE = _NoValue()


def error(code: str, place: object, value: object, problem: str, remedy: str) -> Finding:
    return _finding("error", code, place, value, problem, remedy)


def warning(code: str, place: object, value: object, problem: str, remedy: str) -> Finding:
    return _finding("warning", code, place, value, problem, remedy)


def info(code: str, place: object, value: object, problem: str, remedy: str) -> Finding:
    return _finding("info", code, place, value, problem, remedy)


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _finding(
    severity: Severity, code: str, place: object, value: object, problem: str, remedy: str
) -> Finding:
    value = value.item() if isinstance(value, np.generic) else value
    quoted = "" if value is NO_VALUE else _short.repr(value)
    if in_problem := VALUE in problem:
        problem = problem.replace(VALUE, f"{value:,}" if type(value) is int else quoted)
    return Finding(severity, code, str(place), quoted, problem, remedy, in_problem)
