"""A table that is read in blocks of rows, and Parquet as one kind of it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from checkrail.core.console.progress import progress
from checkrail.core.discovery import require_package
from checkrail.core.findings import quoted
from checkrail.lightgbm.runner import codes

if TYPE_CHECKING:
    from pyarrow import Array

TEXT_REMEDY = "For a feature that is text, list it in categorical_feature or in ignore_column."

# Arrow's types whose values float32 holds exactly.
_NARROW = ("float", "bool", "int8", "uint8", "int16", "uint16")


@dataclass(frozen=True)
class Values:
    """A column as its distinct values, and for each row the position of its own among them."""

    distinct: list[Any]
    positions: np.ndarray


@dataclass(frozen=True)
class Block:
    start: int
    """How many rows came before it."""

    numbers: np.ndarray
    values: dict[int, Values]


class Table:
    names: list[str] | None
    """None without a header."""

    columns: int
    blank_columns = 0
    """Further columns with no name and no value, as a trailing delimiter makes."""

    index: Sequence[int] = ()
    """The last columns, if they are pandas' index."""

    pandas_categorical: Sequence[int] = ()
    unordered: Sequence[int] = ()
    """Those of pandas' category columns that LightGBM takes for categorical by itself."""

    is_typed = True
    """False where every cell is text."""

    def __init__(self, path: Path) -> None:
        # LibSVM and binary files need no pyarrow, so it is not imported with this module.
        require_package("pyarrow", extra="lightgbm")
        import pyarrow.compute

        self.path, self.arrow = path, pyarrow

    def blocks(self, numbers: Sequence[int], values: Sequence[int] = ()) -> Iterator[Block]:
        """Some columns as floats, with NaN for what is missing, and some as they are written."""
        start = 0
        with progress(f"Reading {self.path.name}", None, "row") as bar:
            for batch in self._batches(sorted({*numbers, *values}) or [0]):
                rows = len(next(iter(batch.values())))
                if rows:
                    floats = np.empty((rows, 0))
                    if numbers:
                        floats = self._numbers(batch, numbers, start)
                    yield Block(start, floats, {c: _distinct(batch[c]) for c in values})
                bar.update(rows)
                start += rows

    def meaning(self, value: Any) -> Any:
        """A value that JSON can hold, or None for a missing one."""
        if isinstance(value, float) and math.isnan(value):
            return None
        if value is None or isinstance(value, (str, int, float)):
            return value
        return str(value)

    def describe(self, column: int) -> str:
        if self.names:
            return f"column {column} ({self.names[column]})"
        return f"column {column}"

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, row {row + 1}, {self.describe(column)}"

    def _batches(self, wanted: Sequence[int]) -> Iterator[dict[int, Array]]:
        raise NotImplementedError

    def _numbers(self, batch: dict[int, Array], wanted: Sequence[int], start: int) -> np.ndarray:
        raise NotImplementedError


class ParquetTable(Table):
    """A file, or a folder of them. Folders called `key=value` give a column."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        from pyarrow import dataset

        try:
            self._dataset = dataset.dataset(path, format="parquet")
            if path.is_dir():
                # Arrow would put part.10 before part.2.
                files = sorted(self._dataset.files, key=_natural_order)
                self._dataset = dataset.dataset(
                    files, format="parquet", partitioning="hive", partition_base_dir=str(path)
                )
            parts = {p.path: set(p.physical_schema.names) for p in self._dataset.get_fragments()}
        except (self.arrow.ArrowException, OSError) as cause:
            raise self._unreadable(cause) from None
        if not parts:
            raise self._unreadable("it is empty")
        about = self._dataset.schema.pandas_metadata or {}
        stored, first = self._dataset.schema.names, next(iter(parts.values()))
        index = [n for n in stored if n in about.get("index_columns", ()) or _is_unnamed_index(n)]
        for part, names in parts.items():
            differing = sorted(name for name in names ^ first if not _is_unnamed_index(name))
            if differing:
                raise codes.BAD_TABLE.refusal(
                    place=part,
                    problem=f"It and the folder's first file differ in {quoted(differing)}.",
                    remedy="Give all files the same columns.",
                    value=differing,
                )
        self.names = [*(name for name in stored if name not in index), *index]
        self.columns = len(self.names)
        self.index = range(self.columns - len(index), self.columns)
        is_ordered = {
            column["name"]: column["metadata"]["ordered"]
            for column in about.get("columns", ())
            if column["pandas_type"] == "categorical"
        }
        self.pandas_categorical = [n for n, name in enumerate(self.names) if name in is_ordered]
        self.unordered = [n for n in self.pandas_categorical if not is_ordered[self.names[n]]]

    def _batches(self, wanted: Sequence[int]) -> Iterator[dict[int, Array]]:
        names = [(self.names or [])[column] for column in wanted]
        try:
            for batch in self._dataset.to_batches(
                columns=names, batch_readahead=1, fragment_readahead=1
            ):
                yield dict(zip(wanted, map(self._decoded, batch.columns), strict=True))
        except (self.arrow.ArrowException, OSError) as cause:
            raise self._unreadable(cause) from None

    def _decoded(self, array: Array) -> Array:
        # A stored dictionary lists the values of other rows too.
        if self.arrow.types.is_dictionary(array.type):
            return array.dictionary_decode()
        return array

    def _numbers(self, batch: dict[int, Array], wanted: Sequence[int], start: int) -> np.ndarray:
        is_narrow = all(str(batch[column].type) in _NARROW for column in wanted)
        numbers = np.empty((len(batch[wanted[0]]), len(wanted)), "f4" if is_narrow else "f8")
        for position, column in enumerate(wanted):
            try:
                floats = batch[column].cast("float64", safe=False)
            except self.arrow.ArrowException as cause:
                raise codes.BAD_TABLE.refusal(
                    place=f"{self.path}, {self.describe(column)}",
                    problem=f"It does not hold numbers ({cause}).",
                    remedy=TEXT_REMEDY,
                ) from None
            numbers[:, position] = floats.to_numpy(zero_copy_only=False)
        return numbers

    def _unreadable(self, cause: object) -> Exception:
        return codes.BAD_TABLE.refusal(
            place=self.path,
            problem=f"It cannot be read as Parquet ({cause}).",
            remedy="Give a Parquet file, or a folder that holds nothing else.",
        )


def _distinct(array: Array) -> Values:
    encoded = array.dictionary_encode(null_encoding="encode")
    positions = encoded.indices.fill_null(0).to_numpy()
    return Values(encoded.dictionary.to_pylist() or [None], positions)


def _natural_order(path: str) -> str:
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), path)


def _is_unnamed_index(name: str) -> bool:
    return name.startswith(("__index_level_", "__null_dask_index__"))
