"""The one form in which checkrail says that something is wrong."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

Severity = Literal["error", "warning", "info"]

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
_short.maxlist = _short.maxtuple = 8
_short.maxlevel = 3


@dataclass(frozen=True)
class Finding:
    """One problem: where it is, the value found there, and what to do about it."""

    severity: Severity
    code: str
    place: str
    value: str
    problem: str
    remedy: str

    def as_warning(self, outcome: str) -> Finding:
        """The same problem where work goes on regardless; `outcome` says how."""
        return replace(self, severity="warning", remedy=f"{outcome} {self.remedy}")

    def __str__(self) -> str:
        value = f": {self.value}" if self.value else ""
        return printable(f"{self.place}: {self.problem}{value}. {self.remedy} [{self.code}]")


class _NoValue:
    """Stands where a finding has nothing to quote; None is itself a value worth quoting."""


NO_VALUE = _NoValue()


def error(code: str, place: object, value: object, problem: str, remedy: str) -> Finding:
    return Finding("error", code, str(place), _quote(value), problem, remedy)


def warning(code: str, place: object, value: object, problem: str, remedy: str) -> Finding:
    return Finding("warning", code, str(place), _quote(value), problem, remedy)


def info(code: str, place: object, value: object, problem: str, remedy: str) -> Finding:
    return Finding("info", code, str(place), _quote(value), problem, remedy)


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _quote(value: object) -> str:
    if value is NO_VALUE:
        return ""
    return _short.repr(value.item() if isinstance(value, np.generic) else value)
