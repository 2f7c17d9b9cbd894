"""Read CSV, TSV and Parquet tables of numbers, in blocks of rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.console.progress import progress
from checkrail.core.discovery import require_package
from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.files import reading
from checkrail.lightgbm.runner.text_tables import (
    MAX_LINE_BYTES,
    MISSING,
    Dialect,
    sniff,
    text_blocks,
)

_LIGHTGBM_BINARY = b"______LightGBM_Binary_File_Token______"
_TEXT_REMEDY = "Code text as whole numbers, or list the column in ignore_column."


def open_table(path: Path, header: bool | None) -> Table | None:
    """None for LibSVM and LightGBM's binary format, which LightGBM reads itself."""
    with reading(path), path.open("rb") as file:
        head = file.read(len(_LIGHTGBM_BINARY))
    if head.startswith(b"PAR1"):
        return Table(path, None)
    dialect = None if head == _LIGHTGBM_BINARY else sniff(path, header)
    return None if dialect is None else Table(path, dialect)


class Table:
    """`names` is None without a header. A `dialect` of None means Parquet."""

    def __init__(self, path: Path, dialect: Dialect | None) -> None:
        self.path, self._dialect = path, dialect
        # LibSVM and binary files need no pyarrow, so it is not imported with this module.
        require_package("pyarrow", extra="lightgbm")
        import pyarrow.parquet

        self._arrow = pyarrow
        if dialect is not None:
            self.names, self.columns = dialect.names, dialect.columns
            return
        try:
            self._parquet = pyarrow.parquet.ParquetFile(path)
        except (self._arrow.ArrowException, OSError) as cause:
            raise self._refusal(cause) from None
        # pandas saves a frame's index as a column.
        stored = self._parquet.schema_arrow.names
        self.names = [name for name in stored if not name.startswith("__index_level_")]
        self.columns = len(self.names)

    def blocks(self, skipped: Collection[int] = ()) -> Iterator[NDArray[Any]]:
        """Floats shaped [rows, columns], with NaN for what is missing or `skipped`."""
        wanted = [column for column in range(self.columns) if column not in skipped]
        try:
            with progress(f"Reading {self.path.name}", None, "row") as bar:
                for batch in self._batches(wanted):
                    narrow = all(kind == "float" or _is_small(kind) for kind in batch.schema.types)
                    shape = batch.num_rows, self.columns
                    block = np.full(shape, np.nan, np.float32 if narrow else np.float64)
                    for column, values in zip(wanted, batch.columns, strict=True):
                        block[:, column] = self._numbers(column, values)
                    bar.update(len(block))
                    yield block
        except (self._arrow.ArrowException, OSError, UnicodeError) as cause:
            raise self._refusal(cause) from None

    def describe(self, column: int) -> str:
        return f"column {column}" + (f" ({self.names[column]})" if self.names else "")

    def _batches(self, wanted: list[int]) -> Iterator[Any]:
        dialect = self._dialect
        if dialect is None:
            yield from self._parquet.iter_batches(columns=[(self.names or [])[c] for c in wanted])
            return
        from pyarrow import csv

        options = (
            csv.ReadOptions(
                column_names=[str(column) for column in range(self.columns)],
                block_size=16 * MAX_LINE_BYTES,
                # Only then do errors say which row.
                use_threads=False,
            ),
            csv.ParseOptions(delimiter=dialect.delimiter),
            csv.ConvertOptions(
                column_types={str(column): self._arrow.float64() for column in wanted},
                include_columns=[str(column) for column in wanted],
                null_values=[*MISSING, *(f" {word}" for word in MISSING)],
                decimal_point=dialect.decimal_point,
            ),
        )
        for first_line, text in text_blocks(self.path, dialect):
            # Arrow gets its own copy: its threads abort Python's exit if they hold a Python object.
            copy = self._arrow.BufferOutputStream()
            copy.write(text.encode())
            try:
                rows = csv.read_csv(copy.getvalue(), *options)
            except self._arrow.ArrowException as cause:
                raise self._refusal(cause, _filled_lines(text, first_line)) from None
            # Arrow lets an open quote swallow the remaining rows.
            if text.count('"') % 2 and len(rows) < len(lines := _filled_lines(text, first_line)):
                place = f"{self.path}, from row {lines[len(rows) - 1]}"
                problem, remedy = "has a quote that is never closed", "Close or remove it."
                raise BadValueError(error("bad-table", place, NO_VALUE, problem, remedy))
            yield from rows.to_batches()

    def _numbers(self, column: int, values: Any) -> NDArray[np.float64]:
        try:
            return values.cast(self._arrow.float64()).to_numpy(zero_copy_only=False)
        except self._arrow.ArrowException as cause:
            place, problem = f"{self.path}, {self.describe(column)}", "does not hold numbers"
            raise BadValueError(
                error("bad-table", place, str(cause), problem, _TEXT_REMEDY)
            ) from None

    def _refusal(self, cause: Exception, lines: Sequence[int] = ()) -> BadValueError:
        """`lines` numbers the rows that Arrow was given."""
        text, place = str(cause), str(self.path)
        if (row := re.search(r"Row #(\d+): ", text)) and int(row[1]) <= len(lines):
            place, text = f"{place}, row {lines[int(row[1]) - 1]}", text.replace(row[0], "")
        if cell := re.search(r"column #(\d+).*invalid value '(.*)'", text, re.DOTALL):
            place += f", {self.describe(int(cell[1]))}"
            return BadValueError(error("bad-table", place, cell[2], "is no number", _TEXT_REMEDY))
        remedy = "Give every row the same columns, with no title or total, and save it as UTF-8."
        return BadValueError(error("bad-table", place, text, "is not a regular table", remedy))


def _filled_lines(text: str, first_line: int) -> list[int]:
    return [number for number, line in enumerate(text.split("\n"), first_line) if line]


def _is_small(kind: Any) -> bool:
    return str(kind) in ("bool", "int8", "uint8", "int16", "uint16")
