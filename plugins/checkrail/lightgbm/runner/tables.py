"""Read CSV, TSV and Parquet tables in blocks of rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from checkrail.core.console.progress import progress
from checkrail.core.discovery import require_package
from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error
from checkrail.core.io.files import reading
from checkrail.lightgbm.fitting.binning import is_binary_file
from checkrail.lightgbm.runner.text_tables import (
    MAX_LINE_BYTES,
    MISSING,
    Dialect,
    Stated,
    sniff,
    text_blocks,
)

TEXT_REMEDY = "For a column of text, list it in categorical_feature or in ignore_column."

_TRUE, _FALSE = ["true", "True", "TRUE"], ["false", "False", "FALSE"]


def open_table(path: Path, stated: Stated) -> Table | None:
    """None for LibSVM and LightGBM's binary format, which LightGBM reads itself."""
    if path.is_dir():
        return ParquetTable(path)
    with reading(path), path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return ParquetTable(path)
    dialect = None if is_binary_file(path) else sniff(path, stated)
    if dialect is None and path.suffix.lower() == ".gz":
        problem, remedy = "is a compressed LibSVM file, which LightGBM cannot read", "Unpack it."
        raise BadValueError(error("bad-table", path, NO_VALUE, problem, remedy))
    return None if dialect is None else TextTable(path, dialect)


class Table:
    """`names` is None without a header. `index` lists the last columns, if pandas' index."""

    names: list[str] | None
    columns: int
    index: Sequence[int] = ()
    pandas_categorical: Sequence[int] = ()

    def __init__(self, path: Path) -> None:
        # LibSVM and binary files need no pyarrow, so it is not imported with this module.
        require_package("pyarrow", extra="lightgbm")
        import pyarrow.compute

        self.path, self.arrow = path, pyarrow

    def batches(
        self, wanted: Sequence[int], text: Collection[int] = ()
    ) -> Iterator[dict[int, Any]]:
        """Arrow arrays by column. A text file's are numbers or booleans, unless in `text`."""
        try:
            with progress(f"Reading {self.path.name}", None, "row") as bar:
                for batch in self._batches(wanted, text):
                    bar.update(batch.num_rows)
                    yield dict(zip(wanted, batch.columns, strict=True))
        except (self.arrow.ArrowException, OSError) as cause:
            raise self._refusal(cause) from None

    def describe(self, column: int) -> str:
        return f"column {column}" + (f" ({self.names[column]})" if self.names else "")

    def _batches(self, wanted: Sequence[int], text: Collection[int]) -> Iterator[Any]:
        raise NotImplementedError

    def _refusal(self, cause: Exception, lines: Sequence[int] = ()) -> BadValueError:
        """`lines` numbers the rows that Arrow was given."""
        text, place = str(cause), str(self.path)
        if (row := re.search(r"Row #(\d+): ", text)) and int(row[1]) <= len(lines):
            place, text = f"{place}, row {lines[int(row[1]) - 1]}", text.replace(row[0], "")
        if cell := re.search(r"column #(\d+).*invalid value '(.*)'", text, re.DOTALL):
            place += f", {self.describe(int(cell[1]))}"
            return BadValueError(error("bad-table", place, cell[2], "is no number", TEXT_REMEDY))
        remedy = "Give every row the same columns, with no title or total, or set delimiter."
        return BadValueError(error("bad-table", place, text, "is not a regular table", remedy))


class ParquetTable(Table):
    """A file, or a folder of them. Folders called `key=value` give a column."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        from pyarrow import dataset

        try:
            self._dataset = dataset.dataset(path, format="parquet", partitioning="hive")
            parts = {p.path: set(p.physical_schema.names) for p in self._dataset.get_fragments()}
        except (self.arrow.ArrowException, OSError) as cause:
            remedy = "Give a Parquet file, or a folder that holds nothing else."
            raise BadValueError(
                error("bad-table", path, str(cause), "cannot be read as Parquet", remedy)
            ) from None
        if not parts:
            raise BadValueError(error("bad-table", path, NO_VALUE, "is empty", "Check the path."))
        about = self._dataset.schema.pandas_metadata or {}
        stored, first = self._dataset.schema.names, next(iter(parts.values()))
        index = [n for n in stored if n in about.get("index_columns", ()) or _is_unnamed_index(n)]
        for part, names in parts.items():
            if differing := sorted(name for name in names ^ first if not _is_unnamed_index(name)):
                problem = f"and the folder's first file differ in the columns {VALUE}"
                remedy = "Give all files the same ones."
                raise BadValueError(error("bad-table", part, differing, problem, remedy))
        self.names = [*(name for name in stored if name not in index), *index]
        self.columns = len(self.names)
        self.index = range(self.columns - len(index), self.columns)
        kinds = {column["name"]: column["pandas_type"] for column in about.get("columns", ())}
        self.pandas_categorical = [
            column for column, name in enumerate(self.names) if kinds.get(name) == "categorical"
        ]

    def _batches(self, wanted: Sequence[int], text: Collection[int]) -> Iterator[Any]:
        names = [(self.names or [])[column] for column in wanted]
        return self._dataset.to_batches(columns=names, batch_readahead=1, fragment_readahead=1)


class TextTable(Table):
    def __init__(self, path: Path, dialect: Dialect) -> None:
        super().__init__(path)
        self.dialect, self.names, self.columns = dialect, dialect.names, dialect.columns
        self._booleans: set[int] = set()

    def _batches(self, wanted: Sequence[int], text: Collection[int]) -> Iterator[Any]:
        for first_line, lines in text_blocks(self.path, self.dialect):
            # Arrow gets its own copy: its threads abort Python's exit if they hold a Python object.
            copy = self.arrow.BufferOutputStream()
            copy.write(lines.encode())
            try:
                rows = self._parse(copy.getvalue(), wanted, text)
            except self.arrow.ArrowException as cause:
                raise self._refusal(cause, _filled_lines(lines, first_line)) from None
            # Arrow lets an open quote swallow the remaining rows.
            if lines.count('"') % 2 and len(rows) < len(filled := _filled_lines(lines, first_line)):
                place = f"{self.path}, from row {filled[len(rows) - 1]}"
                problem, remedy = "has a quote that is never closed", "Close or remove it."
                raise BadValueError(error("bad-table", place, NO_VALUE, problem, remedy))
            yield from rows.to_batches()

    def _parse(self, data: Any, wanted: Sequence[int], text: Collection[int]) -> Any:
        try:
            return self._read(data, wanted, text)
        except self.arrow.ArrowInvalid as cause:
            if not re.search(r"invalid value ' ?(true|false)'", str(cause), re.IGNORECASE):
                raise
        compute, words = self.arrow.compute, self.arrow.array(_padded(_TRUE + _FALSE))
        for column, cells in zip(wanted, self._read(data, wanted, wanted).columns, strict=True):
            if compute.any(compute.is_in(cells, words)).as_py():
                self._booleans.add(column)
        return self._read(data, wanted, text)

    def _read(self, data: Any, wanted: Sequence[int], text: Collection[int]) -> Any:
        from pyarrow import csv

        types = dict.fromkeys(wanted, "float64")
        types |= dict.fromkeys(self._booleans, "bool") | dict.fromkeys(text, "string")
        reading = csv.ReadOptions(
            column_names=[str(column) for column in range(self.columns)],
            block_size=16 * MAX_LINE_BYTES,
            # Only then do errors say which row.
            use_threads=False,
        )
        converting = csv.ConvertOptions(
            column_types={str(column): types[column] for column in wanted},
            include_columns=[str(column) for column in wanted],
            null_values=_padded(MISSING),
            true_values=_padded([*_TRUE, "1"]),
            false_values=_padded([*_FALSE, "0"]),
            decimal_point=self.dialect.decimal_point,
        )
        parsing = csv.ParseOptions(delimiter=self.dialect.delimiter)
        return csv.read_csv(data, reading, parsing, converting)


def _padded(words: list[str]) -> list[str]:
    """People type a space after a comma."""
    return [*words, *(f" {word}" for word in words)]


def _filled_lines(text: str, first_line: int) -> list[int]:
    return [number for number, line in enumerate(text.split("\n"), first_line) if line]


def _is_unnamed_index(name: str) -> bool:
    return name.startswith(("__index_level_", "__null_dask_index__"))
