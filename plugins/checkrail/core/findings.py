"""The one form in which checkrail says that something is wrong."""

from __future__ import annotations

import reprlib
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np

Severity = Literal["error", "warning", "info"]

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200
_short.maxlist = _short.maxtuple = 8
_short.maxlevel = 3


@dataclass(frozen=True)
class Finding:
    """One problem: where it is, the value found there, and what to do about it.

    Make one by calling a declared code. See `checkrail.core.codes`.

    Attributes:
        severity: An "error" stops the work; a "warning" or an "info" does not.
        code: A stable name for the kind of problem. docs/findings.md lists them.
        place: The file and line, option or feature that has the problem.
        value: What was found there, as text, or "" if there is nothing to quote.
        problem: A sentence that says what is wrong. It states the value too.
        remedy: What to do about it.
    """

    severity: Severity
    code: str
    place: str
    value: str
    problem: str
    remedy: str

    def to_json(self) -> dict[str, str]:
        """The fields that `--json` prints."""
        return asdict(self)

    def skipped(self) -> Finding:
        """The error of an entry that is left out because the user asked for that."""
        return replace(self, severity="warning", remedy=f"Skipped. {self.remedy}")

    def __str__(self) -> str:
        return printable(f"{self.place}: {self.problem} {self.remedy} [{self.code}]")


def quoted(value: object) -> str:
    """A user's value as a message shows it: in Python's notation, and cut short if it is long."""
    if isinstance(value, np.generic):
        value = value.item()
    try:
        return _short.repr(value)
    except ValueError:
        # Python refuses to print an integer of thousands of digits.
        return "a huge number"


def printable(text: str) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
