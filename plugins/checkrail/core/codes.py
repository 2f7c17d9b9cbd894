"""How a code is declared, and the codes that belong to no single plugin.

Each plugin declares its own in a module called `codes`. docs/findings.md is written from them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from checkrail.core.errors import (
    BadIndexError,
    BadTypeError,
    BadValueError,
    CheckrailError,
    TooLargeError,
    WriteError,
)
from checkrail.core.findings import Finding, Severity, quoted

# None is itself a value worth quoting.
_NO_VALUE = object()


@dataclass(frozen=True)
class Code:
    """A kind of problem. Calling it makes a finding."""

    level: ClassVar[Severity]
    name: str
    meaning: str

    def __call__(
        self, *, place: object, problem: str, remedy: str, value: object = _NO_VALUE
    ) -> Finding:
        """`problem` is a whole sentence that states the value. `value` repeats it for `--json`."""
        text = "" if value is _NO_VALUE else quoted(value)
        return Finding(self.level, self.name, str(place), text, problem, remedy)


@dataclass(frozen=True)
class ErrorCode(Code):
    """The work stops."""

    level = "error"
    raises: type[CheckrailError] = BadValueError

    def refusal(
        self, *, place: object, problem: str, remedy: str, value: object = _NO_VALUE
    ) -> CheckrailError:
        """The exception that carries one such finding."""
        return self.raises(self(place=place, problem=problem, remedy=remedy, value=value))


@dataclass(frozen=True)
class WarningCode(Code):
    """`outcome` says what checkrail did, so that a user who never reads it loses nothing."""

    level = "warning"
    outcome: str


@dataclass(frozen=True)
class InfoCode(Code):
    """A fact that harms nothing."""

    level = "info"


BAD_OPTION = ErrorCode("bad-option", "An option cannot be used")
BAD_CALL = ErrorCode("bad-call", "A function got arguments that it cannot use")
BAD_CONFIG = ErrorCode("bad-config", "A config, or a line of one, cannot be used")
UNKNOWN_NAME = ErrorCode("unknown-name", "A name is not one of the known ones")
MISSING_PACKAGE = ErrorCode(
    "missing-package", "A framework or extra is not installed", CheckrailError
)
BROKEN_PLUGIN = ErrorCode("broken-plugin", "A plugin that is named does not load", CheckrailError)
READ_FAILED = ErrorCode("read-failed", "A file cannot be read", CheckrailError)
WRITE_FAILED = ErrorCode("write-failed", "A file cannot be written", WriteError)
OUTPUT_TAKEN = ErrorCode(
    "output-taken", "An output would replace an input, a read-only file or a file of another kind"
)
FILE_TOO_LARGE = ErrorCode("file-too-large", "A file passes a limit on input", CheckrailError)
FILE_CHANGED = ErrorCode("file-changed", "A file changed while it was read", CheckrailError)
BAD_ENCODING = ErrorCode("bad-encoding", "A file is not text in its encoding", CheckrailError)
BAD_JSON = ErrorCode("bad-json", "A file or a line is not JSON")
BAD_YAML = ErrorCode("bad-yaml", "A file or a value is not YAML")
MISSING_IMAGE = ErrorCode("missing-image", "An image that is listed does not exist")
UNREADABLE_IMAGE = ErrorCode("unreadable-image", "An image cannot be decoded for training")
LABEL_CLASS = ErrorCode("label-class", "A label is not one of the classes")
INDEX_TYPE = ErrorCode("index-type", "An index is no integer", BadTypeError)
INDEX_RANGE = ErrorCode("index-range", "An index is out of range", BadIndexError)
BAD_COUNT = ErrorCode("bad-count", "A size is no whole number, or is too small")
TOO_LARGE = ErrorCode("too-large", "A size passes a limit", TooLargeError)
CAST_TYPE = ErrorCode("cast-type", "A cast is not from numbers to numbers", BadTypeError)
CAST_LOSES_VALUE = ErrorCode("cast-loses-value", "A value would change in a cast")
BAD_POSITION = ErrorCode("bad-position", "A schedule was asked for None or NaN")

PLUGIN_SKIPPED = WarningCode(
    "plugin-skipped",
    "An entry point does not load, or its name is taken",
    outcome="The other plugins are loaded. One that does not load is refused where it is named.",
)
CACHE_UNUSABLE = WarningCode(
    "cache-unusable",
    "The cache cannot be written",
    outcome="The same result is made in a private temporary folder.",
)
EMPTY_BOX = WarningCode(
    "empty-box",
    "A box covers nothing",
    outcome="Training leaves it out, as it marks no pixel, and uses the image's other boxes.",
)
OPTION_IGNORED = WarningCode(
    "option-ignored",
    "An option is overruled by another, or asks for what happens anyway",
    outcome="The result is the same with the option and without it.",
)
