"""Work out how a text table is written, and read it in blocks of whole lines."""

from __future__ import annotations

import codecs
import csv
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median_high
from typing import IO, Any

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.files import encoding_of, reading

MAX_LINE_BYTES = 2**22
# As pandas, R, SQL exports, spreadsheets and the UCI tables write it.
MISSING_TEXT = [
    "",
    *r"na NA N/A n/a #N/A #NA <NA> nan NaN NAN -nan -NaN null Null NULL \N ?".split(),
]
# In a column of text, these may well be a category.
MISSING = [*MISSING_TEXT, "None", "none", "NONE"]

_SAMPLE_LINES = 200
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_BLANK_LINE = re.compile(r"\n[ \t,;]+(?=\n)")
_SPARSE_ROW = re.compile(r"[-+\d.eE]*(\s+(qid|\d+):\S+)+\s*")


@dataclass(frozen=True)
class Dialect:
    encoding: str
    delimiter: str
    decimal_point: str
    skipped_lines: int
    columns: int
    names: list[str] | None


@dataclass(frozen=True)
class Stated:
    """What the config says of its text tables."""

    header: bool | None = None
    delimiter: str | None = None
    decimal_point: str | None = None
    encoding: str | None = None


@contextmanager
def _opened(path: Path, mode: str, encoding: str | None = None) -> Iterator[IO[Any]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path):
        try:
            with opener(path, mode, encoding=encoding) as file:
                yield file
        except (EOFError, zlib.error) as cause:
            raise OSError(str(cause)) from cause
        except UnicodeError as cause:
            problem = "is not UTF-8 text, or not in the encoding that is given"
            remedy = "Set encoding, as in encoding=cp1252, or save it as UTF-8."
            raise BadValueError(error("bad-encoding", path, str(cause), problem, remedy)) from None


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def sniff(path: Path, stated: Stated) -> Dialect | None:
    """None for LibSVM's sparse format. With `header` unset, a first row of names is a header."""
    with _opened(path, "rb") as file:
        head = file.read(MAX_LINE_BYTES)
        encoding = stated.encoding or encoding_of(head)
        text = codecs.getincrementaldecoder(encoding)().decode(head)
        lines = re.split(r"\r\n|\n|\r", text.removeprefix("\ufeff"))
    if len(head) == MAX_LINE_BYTES:
        lines.pop()
    numbered = [(n, line) for n, line in enumerate(lines[:_SAMPLE_LINES], 1) if line.strip(" \t,;")]
    if not numbered:
        problem = f"is empty, or has a first line of over {MAX_LINE_BYTES:,} bytes"
        raise BadValueError(error("bad-table", path, NO_VALUE, problem, "Check the path."))
    if any(_SPARSE_ROW.fullmatch(line) for _, line in numbered[:20]):
        return None
    if re.fullmatch(r"sep=.", numbered[0][1]) and len(numbered) > 1:
        del numbered[0]
    texts = [line for _, line in numbered]
    # A comma may be a decimal comma, so it is a delimiter only where no other one is.
    delimiter = next((d for d in "\t;|, " if 2 * sum(d in t for t in texts) > len(texts)), ",")
    delimiter = stated.delimiter or delimiter
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(texts, delimiter=delimiter)]
    except csv.Error as cause:
        remedy = "Check that its quotes are closed."
        raise BadValueError(error("bad-table", path, str(cause), "is no table", remedy)) from None

    first_line, first = numbered[0][0], rows[0]
    header = _has_header(rows, stated.header, f"{path}, line {first_line}", texts[0])
    commas = [cell for row in rows[header:] for cell in row if _DECIMAL_COMMA.fullmatch(cell)]
    unclear = commas and all(map(_MAYBE_THOUSANDS.fullmatch, commas)) and delimiter != ";"
    if unclear and not stated.decimal_point:
        problem = "has commas that may mark decimals or thousands"
        remedy = "Set decimal_point, or save numbers with a decimal point and no grouping."
        raise BadValueError(error("bad-table", path, commas[0], problem, remedy))
    decimal_point = stated.decimal_point or ("," if commas else ".")
    skipped = first_line - 1 + header
    return Dialect(
        encoding, delimiter, decimal_point, skipped, len(first), first if header else None
    )


def text_blocks(path: Path, dialect: Dialect) -> Iterator[tuple[int, str]]:
    """The rows in pieces that can be parsed apart, each with the number of its first line."""

    def emptied(line: re.Match[str]) -> str:
        return line[0] if line[0].count(dialect.delimiter) == dialect.columns - 1 else "\n"

    with _opened(path, "rt", dialect.encoding) as file:
        for _ in range(dialect.skipped_lines):
            file.readline()
        number = dialect.skipped_lines + 1
        while text := file.read(MAX_LINE_BYTES):
            lines, room, quotes = [text], MAX_LINE_BYTES, text.count('"')
            # On to the end of the line, and of a quoted cell that holds line breaks.
            while room > 0 and (quotes % 2 or not lines[-1].endswith("\n")):
                if not (line := file.readline(MAX_LINE_BYTES)):
                    break
                lines.append(line)
                room, quotes = room - len(line), quotes + line.count('"')
            text = "".join(lines).removeprefix("\ufeff")
            if len(text) - text.rfind("\n", 0, -1) > MAX_LINE_BYTES:
                number += text.count("\n", 0, -1)
                place = f"{path}, line {number}"
                problem = f"is longer than {MAX_LINE_BYTES:,} characters"
                raise BadValueError(error("bad-table", place, NO_VALUE, problem, "Use Parquet."))
            yield number, _BLANK_LINE.sub(emptied, f"\n{text}\n")[1:]
            number += text.count("\n")


def _has_header(rows: list[list[str]], stated: bool | None, place: str, text: str) -> bool:
    """Refuses a first row that is neither clearly a header nor clearly data."""
    first = rows[0]
    words = [sum(c not in MISSING and not _NUMBER.fullmatch(c) for c in row) for row in rows]
    above_header = len(rows) > 2 and words[1] > max(words[2], words[0])
    alone = not any(first[1:]) and median_high(sum(map(bool, row)) for row in rows) > 1
    short = len(first) < median_high(map(len, rows))
    if words[0] and (short or alone or (above_header and not all(first))):
        problem = "is a title above the table, or a header that lacks names"
        remedy = "Delete the lines above the header, and name every column."
        raise BadValueError(error("bad-table", place, text, problem, remedy))
    if stated is not None or not (words[0] > words[-1] or words[0] == len(first)):
        return bool(stated)
    # Names that are numbers count up, as pandas' defaults and years do.
    numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
    if not all(cell.isdecimal() and len(cell) < 9 for cell in numbers) or (
        numbers and {int(after) - int(before) for before, after in pairwise(numbers)} != {1}
    ):
        problem = "may be a header, or data with a cell that is no number"
        remedy = "Set header to true or false, or correct the cell."
        raise BadValueError(error("bad-table", place, text, problem, remedy))
    return True
