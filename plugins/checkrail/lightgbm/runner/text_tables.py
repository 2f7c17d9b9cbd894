"""Read CSV and TSV with Arrow's strict parser."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from checkrail.core.findings import quoted
from checkrail.lightgbm.inputs.cells import MISSING, is_number, number_pattern
from checkrail.lightgbm.runner import codes
from checkrail.lightgbm.runner.tables import TEXT_REMEDY, Table
from checkrail.lightgbm.runner.text_layout import MAX_ROW_BYTES, Row, TextFile

if TYPE_CHECKING:
    from pyarrow import Array
    from pyarrow.csv import InvalidRow

logger = logging.getLogger(__name__)


class TextTable(Table):
    is_typed = False

    def __init__(self, file: TextFile) -> None:
        super().__init__(file.path)
        self._file, self._layout = file, file.layout()
        self._decimal_point = file.stated.decimal_point
        self._quotes_are_clear = False
        self.names, self.columns = self._layout.names, self._layout.seen_columns
        if self.columns < self._layout.width:
            self._find_late_values()
        self.blank_columns = self._layout.width - self.columns
        titles = self._layout.title_rows
        if titles:
            finding = codes.TITLE_ROWS(
                place=self.path,
                problem=f"Its header is below {titles:,} rows of title.",
                remedy="They are left out.",
                value=titles,
            )
            logger.info("%s", finding)

    def meaning(self, value: str) -> str | None:
        return value.strip() or None

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, line {self._row(row).line}, {self.describe(column)}"

    def _batches(self, wanted: Sequence[int]) -> Iterator[dict[int, Array]]:
        from pyarrow import csv

        file, layout = self._file, self._layout
        names = [str(column) for column in range(layout.width)]
        reading = csv.ReadOptions(
            column_names=names,
            skip_rows=layout.skipped_lines,
            block_size=MAX_ROW_BYTES,
            encoding="utf8" if file.encoding == "utf-8-sig" else file.encoding,
            use_threads=False,
        )
        parsing = csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char=file.stated.quote_character or False,
            newlines_in_values=True,
            invalid_row_handler=self._skip_if_blank,
        )
        converting = csv.ConvertOptions(column_types=dict.fromkeys(names, "string"))
        compression = "gzip" if file.is_gzip else None
        with file.refusing(), self.arrow.input_stream(self.path, compression) as stream:
            try:
                for batch in csv.open_csv(stream, reading, parsing, converting):
                    if not self._quotes_are_clear and any(map(_has_line_break, batch.columns)):
                        self._check_quotes()
                    yield {column: batch.column(column) for column in wanted}
            except self.arrow.ArrowInvalid as cause:
                self._explain(cause)

    def _skip_if_blank(self, row: InvalidRow) -> str:
        if row.text.replace(self._layout.delimiter, "").strip():
            return "error"
        return "skip"

    def _rows(self, *, strict: bool = False) -> Iterator[Row]:
        """The rows that Arrow gives or fails on."""
        layout = self._layout
        for row in self._file.rows(layout.delimiter, strict=strict):
            if row.line > layout.skipped_lines and (len(row.cells) == layout.width or row.filled):
                yield row

    def _row(self, number: int) -> Row:
        return next(islice(self._rows(), number, None))

    def _explain(self, cause: Exception) -> None:
        """Refuse what Arrow failed on, unless it failed for want of rows."""
        row, width = None, self._layout.width
        for row in self._rows():
            if len(row.cells) != width:
                remedy = "Give every row the same columns, with no title or note, or set delimiter."
                if row.last_line > row.line:
                    remedy = "A quote there joins lines. If it is plain text, set quote=none."
                raise codes.BAD_TABLE.refusal(
                    place=f"{self.path}, line {row.line}",
                    problem=f"{quoted(row.cells)} has {len(row.cells):,} cells, not {width:,}.",
                    remedy=remedy,
                    value=row.cells,
                )
        if row is not None:
            raise codes.BAD_TABLE.refusal(
                place=self.path, problem=f"Arrow cannot read it ({cause}).", remedy="Use Parquet."
            )

    def _check_quotes(self) -> None:
        """A cell has a line break. Arrow makes one of all the rows between two stray quotes."""
        doubtful = None
        quotes_are_real = self._file.stated.quote is not None
        # Read every row all the same, as that refuses a quote which is never closed.
        for row in self._rows(strict=True):
            if quotes_are_real or row.last_line == row.line:
                continue
            text = "".join(row.cells)
            breaks = len([line for line in text.split("\n") if line.strip()]) - 1
            # Rows that stray quotes have joined would bring all their delimiters with them.
            if text.count(self._layout.delimiter) < breaks * (self._layout.width - 1):
                quotes_are_real = True
            if breaks and doubtful is None:
                doubtful = row
        if doubtful is not None and not quotes_are_real:
            raise codes.UNCLEAR_TABLE.refusal(
                place=f"{self.path}, lines {doubtful.line} to {doubtful.last_line}",
                problem="They may be one row with a quoted cell, or rows with stray quotes.",
                remedy="Set quote to double for the first, or to none for the second.",
            )
        self._quotes_are_clear = True

    def _find_late_values(self) -> None:
        """Tell a trailing delimiter from a last column that is seldom filled."""
        for block in self.blocks((), range(self.columns, self._layout.width)):
            for column, values in block.values.items():
                filled = [n for n, text in enumerate(values.distinct) if text.strip()]
                if not filled:
                    continue
                if self.names is not None:
                    row = self._row(block.start + int(np.argmax(values.positions == filled[0])))
                    raise codes.BAD_TABLE.refusal(
                        place=f"{self.path}, line {row.line}",
                        problem=f"{quoted(row.cells[column])} is in a column with no name.",
                        remedy="Name every column, or delete the cell.",
                        value=row.cells[column],
                    )
                self.columns = max(self.columns, column + 1)

    def _numbers(self, batch: dict[int, Array], wanted: Sequence[int], start: int) -> np.ndarray:
        compute = self.arrow.compute
        cells = self._cells(batch, wanted)
        if self._decimal_point is None and _contains(cells, b".", b","):
            self._decimal_point = self._prove_decimal_point(wanted)
        mark, floats = self._decimal_point or ".", None
        with suppress(self.arrow.ArrowInvalid):
            # Most numbers have no grouping, and then need no pattern.
            if mark == ".":
                floats = cells.cast("float64")
            elif not _contains(cells, b"."):
                floats = compute.replace_substring(cells, mark, ".").cast("float64")
        if floats is None:
            for word, digit in (("true", "1"), ("false", "0")):
                cells = compute.if_else(
                    compute.equal(compute.ascii_lower(cells), word), digit, cells
                )
            bad = compute.index(self._fits(cells, mark), False).as_py()
            if bad >= 0:
                position, row = divmod(bad, len(batch[wanted[0]]))
                raise self._no_number(start + row, wanted[position])
            cells = compute.replace_substring(cells, "," if mark == "." else ".", "")
            floats = compute.replace_substring(cells, mark, ".").cast("float64")
        return floats.to_numpy(zero_copy_only=False).reshape(len(wanted), -1).T

    def _cells(self, batch: dict[int, Array], wanted: Sequence[int]) -> Array:
        """One column after another, with nulls for what is missing."""
        compute = self.arrow.compute
        cells = self.arrow.concat_arrays([batch[column] for column in wanted])
        if _contains(cells, b" ", b"\t", b"\n", "\xa0".encode()):
            cells = compute.utf8_trim_whitespace(cells)
        is_missing = compute.is_in(cells, self.arrow.array(sorted(MISSING)))
        if is_missing.true_count:
            cells = compute.if_else(is_missing, None, cells)
        return cells

    def _fits(self, cells: Array, mark: str) -> Array:
        return self.arrow.compute.match_substring_regex(cells, number_pattern(mark))

    def _prove_decimal_point(self, wanted: Sequence[int]) -> str:
        """The mark of the first numbers that only one can explain. `1.200` may be 1.2 or 1200."""
        compute, doubtful = self.arrow.compute, None
        for batch in self._batches(wanted):
            cells = self._cells(batch, wanted)
            cells = cells.filter(compute.match_substring_regex(cells, "[.,]"))
            point, comma = self._fits(cells, "."), self._fits(cells, ",")
            if point.true_count != comma.true_count:
                return "." if point.true_count > comma.true_count else ","
            if not point.equals(comma):
                return "."
            if doubtful is None and point.true_count:
                doubtful = cells.filter(point)[0].as_py()
            if doubtful and self._file.stated.is_companion:
                return "." if "." in doubtful else ","
            if doubtful and "." in doubtful and self._layout.delimiter == ",":
                # Programs that write decimal commas separate their cells with something else.
                return "."
        if doubtful is None:
            return "."
        raise codes.UNCLEAR_TABLE.refusal(
            place=self.path,
            problem=f"In numbers such as {quoted(doubtful)}, the mark may be for decimals "
            "or for thousands.",
            remedy="Set decimal_point to . or to a comma. The other one then groups thousands.",
            value=doubtful,
        )

    def _no_number(self, number: int, column: int) -> Exception:
        row = self._row(number)
        cell = row.cells[column]
        problem = f"{quoted(cell)} is no number."
        remedy = f"Correct the cell, or empty it if the value is missing. {TEXT_REMEDY}"
        if is_number(cell):
            problem = f"{quoted(cell)} is no number where {self._decimal_point!r} marks decimals."
            remedy = "Write all numbers alike, or set decimal_point."
        elif len(row.filled) > 1 and not any(map(is_number, row.cells)):
            remedy += " If this is the header, set header=true and delete any title above it."
        return codes.BAD_TABLE.refusal(
            place=f"{self.path}, line {row.line}, {self.describe(column)}",
            problem=problem,
            remedy=remedy,
            value=cell,
        )


def _contains(strings: Array, *pieces: bytes) -> bool:
    """Searching all of an array's bytes at once is many times faster than searching each string."""
    data = strings.buffers()[2]
    if data is None:
        return False
    text = data.to_pybytes()
    return any(piece in text for piece in pieces)


def _has_line_break(strings: Array) -> bool:
    return _contains(strings, b"\n", b"\r")
