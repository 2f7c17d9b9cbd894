"""Open a config's table, and give each column the role that LightGBM's keys give it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from checkrail.core.findings import quoted
from checkrail.core.io.files import reading
from checkrail.core.options import Options
from checkrail.lightgbm.inputs.binning import is_binary_file
from checkrail.lightgbm.inputs.parameters import as_list, read_flag
from checkrail.lightgbm.runner import codes
from checkrail.lightgbm.runner.tables import ParquetTable, Table
from checkrail.lightgbm.runner.text_layout import Stated, TextFile, feature_name
from checkrail.lightgbm.runner.text_tables import TextTable

COLUMN_KEYS = (
    "label_column",
    "weight_column",
    "group_column",
    "ignore_column",
    "categorical_feature",
)
FILE_KEYS = ("header", *COLUMN_KEYS)
TABLE_KEYS = ("delimiter", "decimal_point", "encoding", "quote", "id_column")

_QUOTES = {"double": '"', "single": "'", "none": ""}
# pandas writes its index with no name, and gives it this one on reading it back.
_UNNAMED = re.compile(r"(Unnamed: 0(\.[0-9]+)*)?")


def open_table(path: Path, stated: Stated) -> Table | None:
    """None for LibSVM and LightGBM's binary format, which LightGBM reads itself."""
    if path.is_dir():
        return ParquetTable(path)
    if path.exists() and not path.is_file():
        raise codes.BAD_TABLE.refusal(
            place=path,
            problem="It is a pipe or a device, and a table is read more than once.",
            remedy="Save it as a file.",
        )
    with reading(path), path.open("rb") as start:
        signature = start.read(4)
    if signature == b"PAR1":
        return ParquetTable(path)
    if signature == b"PK\x03\x04":
        raise codes.BAD_TABLE.refusal(
            place=path,
            problem="It is a zip archive or a workbook.",
            remedy="Unpack it, or save it as CSV.",
        )
    if is_binary_file(path):
        return None
    file = TextFile(path, stated)
    if not file.is_libsvm():
        return TextTable(file)
    if file.is_gzip:
        raise codes.BAD_TABLE.refusal(
            place=path,
            problem="It is a compressed LibSVM file, which LightGBM cannot read.",
            remedy="Unpack it.",
        )
    return None


def table_of(path: Path, params: Mapping[str, Any], names: Collection[str] = ()) -> Table | None:
    """`names` are those of the model's features."""
    given = {key: str(params[key]) for key in TABLE_KEYS if params.get(key) not in (None, "")}
    with Options(str(path)) as options:
        delimiter = _one_character("delimiter", given.get("delimiter"), options)
        decimal_point = _one_character("decimal_point", given.get("decimal_point"), options)
        quote = None
        if "quote" in given:
            quote = _QUOTES[options.choice("quote", given["quote"], _QUOTES)]
        try:
            "".encode(given.get("encoding", "utf-8"))
        except (LookupError, ValueError):
            options.refuse(
                "encoding",
                given["encoding"],
                problem=f"{quoted(given['encoding'])} is not known.",
                remedy="Give one of Python's names, such as cp1252.",
            )
        header = read_flag(params, "header", options)
    if not names:
        names = _named_columns(params)
    stated = Stated(header, delimiter, decimal_point, given.get("encoding"), quote, names)
    table = open_table(path, stated)
    if table is not None:
        return table
    with Options(str(path)) as options:
        for key in given:
            options.refuse(
                key,
                given[key],
                problem=f"{quoted(given[key])} is only for tables, and this is none.",
                remedy="Remove it, or give a table.",
            )
    return None


def _named_columns(params: Mapping[str, Any]) -> list[str]:
    names = []
    for key in (*COLUMN_KEYS, "id_column"):
        entries = _entries(params.get(key))
        names += [feature_name(entry) for entry in entries if isinstance(entry, str)]
    return names


def find_columns(
    table: Table, key: str, given: object, among: list[int], options: Options
) -> list[int]:
    """The columns that a key gives by name, or by their number `among` these."""
    found = []
    for entry in _entries(given):
        if isinstance(entry, int):
            number = options.integer(key, entry, maximum=len(among) - 1)
            found += among[number : number + 1]
        elif table.names:
            known = {table.names[column]: column for column in (*among, *table.index)}
            found.append(known[options.choice(key, entry, known)])
        else:
            options.refuse(
                key,
                entry,
                problem=f"{quoted(entry)} is a name, but there is no header.",
                remedy="Give a number.",
            )
    if len(found) > 1 and key not in ("ignore_column", "categorical_feature"):
        options.refuse(
            key, given, problem=f"{quoted(given)} names several columns.", remedy="Give one."
        )
    return found


def id_column(table: Table, params: Mapping[str, Any], options: Options) -> list[int]:
    """Its number counts every column, as the table may have no label."""
    every = list(range(table.columns))
    return find_columns(table, "id_column", params.get("id_column"), every, options)


def unnamed_columns(table: Table) -> list[int]:
    """Those at the start of a table, where pandas and R write row numbers."""
    for column, name in enumerate(table.names or ()):
        if not _UNNAMED.fullmatch(name):
            return list(range(column))
    return []


class Columns:
    """The role of each column of a table.

    As in LightGBM, a number in any key but `label_column` does not count the label, and ignored
    columns keep their place among the features. The ids are no feature, nor is pandas' index.
    """

    def __init__(self, table: Table, params: Mapping[str, Any]) -> None:
        self._table = table
        self.index = [*unnamed_columns(table), *table.index]
        with Options(str(table.path)) as options:
            ids = id_column(table, params, options)
            plain = [column for column in range(table.columns) if column not in table.index]
            found = find_columns(table, "label_column", params.get("label_column"), plain, options)
            # By default, the label is the first column that holds no ids.
            candidates = [*found, *(column for column in plain if column not in ids), 0]
            self.label = candidates[0]
            others = [column for column in plain if column != self.label]

            def columns_of(key: str) -> list[int]:
                return find_columns(table, key, params.get(key), others, options)

            self.weight = columns_of("weight_column")
            self.group = columns_of("group_column")
            self.ignored = columns_of("ignore_column")
            self.categorical = columns_of("categorical_feature")
            self.features = [c for c in others if c not in ids and c not in self.index]
            self.names = []
            if table.names:
                self.names = [feature_name(table.names[column]) for column in self.features]
            self._check_names(options)

    def _check_names(self, options: Options) -> None:
        table = self._table
        if not self.features:
            options.refuse(
                "columns",
                table.columns,
                problem="No column is left as a feature.",
                remedy="Check the file's delimiter.",
            )
        if self.label in unnamed_columns(table):
            options.refuse(
                "label_column",
                self.label,
                problem=f"The label would be {table.describe(self.label)}, which has no name of "
                "its own, as row numbers have none.",
                remedy="Set label_column, or save the table with index=False.",
            )
        for column, name in zip(self.features, self.names, strict=False):
            if not name and column not in self.ignored:
                options.refuse(
                    f"column {column}", name, problem="It has no name.", remedy="Name or delete it."
                )
        self.names = [name or f"Column_{number}" for number, name in enumerate(self.names)]
        counts = Counter(self.names)
        if table.names:
            counts[feature_name(table.names[self.label])] += 1
        for name, count in counts.items():
            if count > 1:
                options.refuse(
                    "header",
                    name,
                    problem=f"{count} columns are called {quoted(name)}.",
                    remedy="Rename them. LightGBM writes spaces and punctuation as _.",
                )


def _entries(given: object) -> list[int | str]:
    """The numbers and names in a key."""
    all_are_names = str(given).startswith("name:")
    entries: list[int | str] = []
    for entry in as_list(given):
        if not all_are_names and re.fullmatch("[0-9]{1,30}", entry):
            entries.append(int(entry))
        else:
            entries.append(entry.removeprefix("name:"))
    return entries


def _one_character(key: str, given: str | None, options: Options) -> str | None:
    if given is None:
        return None
    mark = {"tab": "\t", r"\t": "\t", "space": " "}.get(given.lower(), given)
    if len(mark.encode(errors="replace")) != 1 or not mark.isascii() or mark in '"\r\n\0':
        options.refuse(
            key,
            given,
            problem=f"{quoted(given)} is not one character.",
            remedy="Give one, or tab or space.",
        )
    return mark
