"""Find a text table's delimiter and header: as stated, or as the only reading that fits."""

from __future__ import annotations

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from checkrail.core.findings import quoted
from checkrail.core.io.files import encoding_of, reading
from checkrail.lightgbm.inputs.cells import is_number, is_word
from checkrail.lightgbm.runner import codes

MAX_ROW_BYTES = 2**22

_SAMPLE_ROWS = 200
_LIBSVM_ROW = re.compile(r"[-+0-9.eE]+(\s+(qid|[0-9]+):[-+.\w]+)*\s*")


@dataclass(frozen=True)
class Stated:
    """What the config says of its text tables."""

    header: bool | None = None
    delimiter: str | None = None
    decimal_point: str | None = None
    encoding: str | None = None
    quote: str | None = None
    names: Collection[str] = ()
    """Columns that the config or the model names. A row that has them all is the header."""

    is_companion: bool = False
    """A file such as `.weight`, whose numbers are never names and have no grouped thousands."""

    @property
    def quote_character(self) -> str:
        """Empty if quotes are plain text."""
        return '"' if self.quote is None else self.quote


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        """Without the empty cells at its end."""
        ends = [n + 1 for n, cell in enumerate(self.cells) if cell]
        return self.cells[: max(ends, default=0)]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int
    names: list[str] | None
    title_rows: int
    skipped_lines: int
    """Those above the first row of data."""

    seen_columns: int
    """Later columns have no name, and no value in the first rows."""


class TextFile:
    def __init__(self, path: Path, stated: Stated) -> None:
        self.path, self.stated = path, stated
        self.is_gzip = path.suffix.lower() == ".gz"
        with self.refusing(), self._open("rb") as file:
            self.encoding = stated.encoding or encoding_of(file.read(2))
        with self.refusing(), self._open("rt", encoding=self.encoding) as file:
            head = file.read(MAX_ROW_BYTES)
        if len(head) == MAX_ROW_BYTES:
            # The last line is cut short. If it is the only one, this refuses it.
            head = head[: head.rfind("\n") + 1] or next(self._lines(io.StringIO(head)))
        self._head = head.removeprefix("\ufeff")

    @contextmanager
    def refusing(self) -> Iterator[None]:
        with reading(self.path):
            try:
                yield
            except (EOFError, zlib.error) as cause:
                raise OSError(str(cause)) from cause
            except UnicodeError as cause:
                raise codes.BAD_TABLE.refusal(
                    place=self.path,
                    problem=f"It is not text in {self.stated.encoding or 'UTF-8'} ({cause}).",
                    remedy="Set encoding, as in encoding=cp1252, or save it as UTF-8.",
                ) from None

    def is_libsvm(self) -> bool:
        lines = list(islice(filter(str.strip, io.StringIO(self._head)), _SAMPLE_ROWS))
        if self.stated.header:
            lines = lines[1:]
        return any(":" in line for line in lines) and all(map(_LIBSVM_ROW.fullmatch, lines))

    def rows(self, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
        """Every row with its lines, which Arrow does not give. Slow, so it serves messages."""
        with self.refusing(), self._open("rt", encoding=self.encoding) as file:
            yield from self._parse(self._lines(file), delimiter, strict)

    def layout(self) -> Layout:
        delimiter = self.stated.delimiter or self._delimiter()
        rows = self._sample(delimiter)
        if not rows:
            raise codes.BAD_TABLE.refusal(
                place=self.path,
                problem="It is empty.",
                remedy="Check the path.",
            )
        titles = 0 if self.stated.header is False else self._count_titles(rows)
        first, *below = rows[titles:]
        header = self.stated.header
        if header is None:
            header = self._is_header(first, below)
        if header is None:
            raise codes.UNCLEAR_TABLE.refusal(
                place=f"{self.path}, line {first.line}",
                problem=f"{quoted(first.cells)} may be a header or a row of data.",
                remedy="Set header to true or false.",
                value=first.cells,
            )
        width, _ = _commonest_width(below or [first])
        if not header:
            seen = max(len(row.filled) for row in rows)
            return Layout(delimiter, width, None, 0, first.line - 1, min(seen, width))
        names = first.filled
        if len(names) > width:
            raise codes.BAD_TABLE.refusal(
                place=f"{self.path}, line {first.line}",
                problem=f"The header {quoted(names)} has {len(names):,} names for {width:,} cells.",
                remedy="Give each column one name, with no # before the first, or set delimiter.",
                value=names,
            )
        if any(len(row.filled) > len(names) for row in below if len(row.cells) == width):
            raise codes.BAD_TABLE.refusal(
                place=f"{self.path}, line {first.line}",
                problem=f"{quoted(names)} is a title above the table, or a header short of names.",
                remedy="Delete the lines above the header, and name every column.",
                value=names,
            )
        return Layout(delimiter, width, names, titles, first.last_line, len(names))

    def _delimiter(self) -> str:
        """The one that cuts the most rows into the same number of cells."""
        samples = {delimiter: self._sample(delimiter) for delimiter in ",;\t|"}
        shares = {}
        for delimiter, rows in samples.items():
            width, count = _commonest_width(rows)
            if width > 1:
                shares[delimiter] = count / len(rows)
        if not shares:
            # Any text has spaces, so they separate only where nothing else does.
            width, _ = _commonest_width(self._sample(" "))
            return " " if width > 1 else ","
        best = [delimiter for delimiter in shares if shares[delimiter] == max(shares.values())]
        if len(best) == 1:
            return best[0]
        # Decimal commas can be as regular as the delimiter, but cutting at them leaves words.
        numeric = [d for d in best if not any(map(is_word, samples[d][-1].cells))]
        if len(numeric) == 1:
            return numeric[0]
        raise codes.UNCLEAR_TABLE.refusal(
            place=self.path,
            problem=f"Each of {quoted(best)} cuts its rows into a table.",
            remedy="Set delimiter.",
            value=best,
        )

    def _count_titles(self, rows: list[Row]) -> int:
        """Rows of a single word or phrase, such as Excel's `sep=;`, if a header follows them."""
        for count, row in enumerate(rows):
            if len(row.filled) > 1:
                if count > 0 and self._is_header(row, rows[count + 1 :]):
                    return count
                break
            if not is_word(row.cells[0]):
                break
        return 0

    def _is_header(self, first: Row, below: list[Row]) -> bool | None:
        """None if it could be either."""
        if self.stated.names and set(self.stated.names) <= set(map(feature_name, first.cells)):
            return True
        below = [row for row in below if len(row.cells) >= len(first.filled)]
        columns = [[row.cells[n] for row in below] for n in range(len(first.filled))]
        pairs = list(zip(first.filled, columns, strict=True))
        over_numbers = [cell for cell, column in pairs if _holds_numbers(column)]
        numbers = [cell for cell in first.cells if is_number(cell)]
        if any(map(is_word, over_numbers)):
            # A word above numbers is a name. Numbers beside it may be names too, such as years.
            if not numbers or _counts_up(numbers):
                return True
            return None
        if numbers:
            has_only_numbers = len(numbers) == len([cell for cell in first.cells if cell])
            if has_only_numbers and _counts_up(numbers) and not self.stated.is_companion:
                # pandas names its columns 0, 1, 2.
                return None
            return False
        # Only words are left. They are data if they mark missing numbers, or come again below.
        if over_numbers or any(cell in column for cell, column in pairs):
            return False
        if below:
            return None
        return True

    def _sample(self, delimiter: str) -> list[Row]:
        sample: list[Row] = []
        # Another delimiter's quotes make no sense, and the true one's are checked later.
        with suppress(codes.BAD_TABLE.raises):
            rows = self._parse(io.StringIO(self._head), delimiter)
            sample.extend(islice((row for row in rows if row.filled), _SAMPLE_ROWS))
        return sample

    def _parse(self, lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[Row]:
        quote = self.stated.quote_character
        csv.field_size_limit(MAX_ROW_BYTES)
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            quotechar=quote or None,
            quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
            strict=strict,
        )
        line = 1
        try:
            for cells in reader:
                yield Row(line, reader.line_num, [cell.strip() for cell in cells])
                line = reader.line_num + 1
        except csv.Error as cause:
            raise codes.BAD_TABLE.refusal(
                place=f"{self.path}, line {line}",
                problem=f"A quote is not closed at the end of its cell ({cause}).",
                remedy="Close it. If quotes are plain text in this file, set quote=none.",
            ) from None

    def _lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), ""), 1):
            if len(line) == MAX_ROW_BYTES:
                raise codes.BAD_TABLE.refusal(
                    place=f"{self.path}, line {number}",
                    problem=f"It is longer than {MAX_ROW_BYTES:,} characters.",
                    remedy="Use Parquet.",
                )
            yield line

    def _open(self, mode: str, **options: Any) -> Any:
        if self.is_gzip:
            return gzip.open(self.path, mode, **options)
        return open(self.path, mode, **options)


def feature_name(name: str) -> str:
    """A column's name without the characters that LightGBM refuses or replaces."""
    return re.sub(r'[\s,:"\[\]{}]', "_", name)


def _commonest_width(rows: list[Row]) -> tuple[int, int]:
    """The width and how many rows have it. A tie goes to the later rows, as titles come first."""
    if not rows:
        return 0, 0
    widths = Counter(len(row.cells) for row in reversed(rows))
    return widths.most_common(1)[0]


def _holds_numbers(column: list[str]) -> bool:
    return sum(map(is_number, column)) > sum(map(is_word, column))


def _counts_up(numbers: list[str]) -> bool:
    """As pandas' default names and years do."""
    if not all(cell.isdecimal() and len(cell) < 9 for cell in numbers):
        return False
    return {int(after) - int(before) for before, after in pairwise(numbers)} == {1}
