"""Every refusal is a CheckrailError."""

from __future__ import annotations

from checkrail.core.findings import Finding


class CheckrailError(Exception):
    """What checkrail raises when it refuses an option or a piece of data.

    Args:
        *reasons: Findings, each with a code, a place, a value and a remedy. Plain strings are
            accepted too, because torch rebuilds a worker's exception from its text.

    Examples:
        >>> from checkrail.core import checked_index
        >>> try:
        ...     checked_index(7, 5)
        ... except CheckrailError as refusal:
        ...     print(refusal.findings[0].code)
        index-range
    """

    def __init__(self, *reasons: Finding | str) -> None:
        super().__init__(*reasons)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(reason for reason in self.args if isinstance(reason, Finding))

    def __str__(self) -> str:
        # One finding may be followed by advice.
        if len(self.args) == 1 or len(self.findings) == 1:
            return "\n".join(map(str, self.args))
        return "several problems:" + "".join(f"\n  - {reason}" for reason in self.args)


class BadValueError(CheckrailError, ValueError):
    """An option or a piece of data cannot be used."""


class BadTypeError(CheckrailError, TypeError):
    """A value is of a kind that cannot be used."""


class BadIndexError(CheckrailError, IndexError):
    """An index is out of range."""


class TooLargeError(CheckrailError, OverflowError):
    """A number does not fit where it has to go."""


class WriteError(CheckrailError):
    """A file could not be written; whatever was there before is unchanged."""
