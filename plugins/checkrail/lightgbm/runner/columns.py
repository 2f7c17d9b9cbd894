"""The role of each column of a table, with the meaning that LightGBM gives its keys."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checkrail.core.options import Options
from checkrail.lightgbm.fitting.parameters import is_on, listed
from checkrail.lightgbm.runner.tables import Table, open_table
from checkrail.lightgbm.runner.text_tables import Stated

COLUMN_KEYS = (
    "label_column",
    "weight_column",
    "group_column",
    "ignore_column",
    "categorical_feature",
)
FILE_KEYS = ("header", *COLUMN_KEYS)
TABLE_KEYS = ("delimiter", "decimal_point", "encoding", "id_column")


def feature_name(name: str) -> str:
    """A column's name without the characters that LightGBM refuses or replaces."""
    return re.sub(r'[\s,:"\[\]{}]', "_", name)


def table_of(path: Path, params: Mapping[str, Any]) -> Table | None:
    given = {key: str(params[key]) for key in TABLE_KEYS if params.get(key) not in (None, "")}
    with Options(str(path)) as options:
        for key in given.keys() & {"delimiter", "decimal_point"}:
            given[key] = "\t" if given[key].lower() in ("tab", r"\t") else given[key]
            if len(given[key].encode()) != 1 or given[key] in '"\r\n':
                options.refuse(key, given[key], "is not one character", "Give one, or tab.")
        try:
            "".encode(codecs.lookup(given.get("encoding", "utf-8")).name)
        except LookupError:
            remedy = "Give one of Python's names, such as cp1252."
            options.refuse("encoding", given["encoding"], "is not known", remedy)
    header = None if params.get("header") is None else is_on(params, "header")
    table = open_table(path, Stated(header, *(given.get(key) for key in TABLE_KEYS[:3])))
    with Options(str(path)) as options:
        for key in given if table is None else ():
            options.refuse(key, given[key], "is only for tables", "Remove it, or give a table.")
    return table


def find_columns(
    table: Table, key: str, given: Any, among: list[int], options: Options
) -> list[int]:
    """The columns that a key gives by name, or by their number `among` these."""
    found = []
    by_name = str(given).startswith("name:")
    for entry in listed(str(given).removeprefix("name:") if by_name else given):
        if entry.isdecimal() and not by_name:
            number = options.integer(key, int(entry), maximum=len(among) - 1)
            found += among[number : number + 1]
        elif not (names := table.names):
            options.refuse(key, entry, "is a name, but there is no header", "Give a number.")
        else:
            known = {names[column]: column for column in (*among, *table.index)}
            found.append(known[options.choice(key, entry.removeprefix("name:"), known)])
    return found


def id_column(table: Table, params: Mapping[str, Any], options: Options) -> list[int]:
    """Its number counts every column, as the table may have no label."""
    every = list(range(table.columns))
    found = find_columns(table, "id_column", params.get("id_column"), every, options)
    if len(found) > 1:
        options.refuse("id_column", params["id_column"], "names several columns", "Give one.")
    return found


class Columns:
    """As in LightGBM, a number in any key but `label_column` does not count the label, and unused
    columns keep their place among the features. The ids are no feature, nor is pandas' index.
    """

    def __init__(self, table: Table, params: Mapping[str, Any]) -> None:
        self._table = table
        with Options(str(table.path)) as options:
            ids = id_column(table, params, options)
            plain = [column for column in range(table.columns) if column not in table.index]
            found = find_columns(table, "label_column", params.get("label_column"), plain, options)
            self.label = next(iter(found or [c for c in plain if c not in ids] or [0]))
            others = [column for column in plain if column != self.label]
            roles = [
                find_columns(table, k, params.get(k), others, options) for k in COLUMN_KEYS[1:]
            ]
            self.weight, self.group, self.ignored, self.categorical = roles
            self.features = [column for column in others if column not in ids]
            self.names = (
                [feature_name(table.names[c]) for c in self.features] if table.names else []
            )
            self._check_names(options)

    def _check_names(self, options: Options) -> None:
        if not self.features:
            options.refuse("columns", 1, "leave no feature", "Check the file's delimiter.")
        for column, name in enumerate(self._table.names or ()):
            if not name and column in (self.label, *self.features) and column not in self.ignored:
                remedy = "Name it or delete it; pandas writes one unless given index=False."
                options.refuse(f"column {column}", name, "has no name", remedy)
        self.names = [name or f"Column_{number}" for number, name in enumerate(self.names)]
        for name, count in Counter(self.names).items():
            if count > 1:
                options.refuse("header", name, "names two columns alike", "Rename one.")
