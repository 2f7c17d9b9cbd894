"""Work out how a text table is written, from its first lines."""

from __future__ import annotations

import codecs
import csv
import re
from dataclasses import dataclass
from pathlib import Path

from checkrail.core.errors import BadValueError
from checkrail.core.files import encoding_of, reading
from checkrail.core.findings import NO_VALUE, error

MAX_LINE_BYTES = 2**22
MISSING = ["", "na", "NA", "N/A", "n/a", "#N/A", "nan", "NaN", "NAN", "null", "NULL", "None"]

_SAMPLE_LINES = 200
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SPARSE_ROW = re.compile(r"[-+\d.eE]*(\s+(qid|\d+):\S+)+\s*")


@dataclass(frozen=True)
class Dialect:
    encoding: str
    delimiter: str
    decimal_point: str
    skipped_lines: int
    columns: int
    names: list[str] | None


def sniff(path: Path, header: bool | None) -> Dialect | None:
    """None for LibSVM's sparse format. With `header` unset, a first row of names is a header."""
    with reading(path), path.open("rb") as file:
        head = file.read(MAX_LINE_BYTES)
        encoding = encoding_of(head)
        lines = re.split(r"\r\n|\n|\r", codecs.getincrementaldecoder(encoding)().decode(head))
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
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(texts, delimiter=delimiter)]
    except csv.Error as cause:
        remedy = "Check that its quotes are closed."
        raise BadValueError(error("bad-table", path, str(cause), "is no table", remedy)) from None

    first_line, first = numbered[0][0], rows[0]
    wordy = [sum(c not in MISSING and not _NUMBER.fullmatch(c) for c in row) for row in rows]
    filled = sum(map(bool, first))
    if len(rows) > 2 and wordy[0] and wordy[1] > max(wordy[2], wordy[0]) and filled < len(rows[1]):
        problem, remedy = "is a title above the table", "Delete the lines above the header."
        raise BadValueError(
            error("bad-table", f"{path}, line {first_line}", texts[0], problem, remedy)
        )
    if header is None:
        header = wordy[0] > wordy[-1] or wordy[0] == len(first)
    commas = [cell for row in rows[header:] for cell in row if _DECIMAL_COMMA.fullmatch(cell)]
    if commas and all(map(_MAYBE_THOUSANDS.fullmatch, commas)) and delimiter != ";":
        problem = "has commas that may mark decimals or thousands"
        remedy = "Save numbers with a decimal point and no grouping."
        raise BadValueError(error("bad-table", path, commas[0], problem, remedy))
    decimal_point = "," if commas else "."
    skipped = first_line - 1 + header
    return Dialect(
        encoding, delimiter, decimal_point, skipped, len(first), first if header else None
    )
