"""Make LightGBM Datasets of a config's files, with the meaning that LightGBM gives its keys."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightgbm import Dataset
from numpy.typing import NDArray

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error, info
from checkrail.core.options import Options
from checkrail.lightgbm.fitting.parameters import is_on, listed
from checkrail.lightgbm.runner.tables import Table, open_table

logger = logging.getLogger(__name__)

COLUMN_KEYS = (
    "label_column",
    "weight_column",
    "group_column",
    "ignore_column",
    "categorical_feature",
)
FILE_KEYS = ("header", *COLUMN_KEYS)

_COMPANIONS = {
    "weight": ".weight",
    "init_score": ".init",
    "group": ".query",
    "position": ".position",
}


def feature_name(name: str) -> str:
    """A column's name without the characters that LightGBM refuses or replaces."""
    return re.sub(r'[\s,:"\[\]{}]', "_", name)


def table_of(path: Path, params: Mapping[str, Any]) -> Table | None:
    return open_table(path, None if params.get("header") is None else is_on(params, "header"))


class Columns:
    """The role of each column.

    As in LightGBM, a number in any key but `label_column` does not count the label, and unused
    columns keep their place among the features.
    """

    def __init__(self, table: Table, params: Mapping[str, Any]) -> None:
        self._table = table
        with Options(str(table.path)) as options:
            self.features = list(range(table.columns))
            found = self._find("label_column", params.get("label_column") or 0, options)
            self.label = self.features.pop(found[0] if found else 0)
            roles = {key: self._find(key, params.get(key), options) for key in COLUMN_KEYS[1:]}
            self.weight, self.group, self.ignored, self.categorical = roles.values()
            self.names = (
                [feature_name(table.names[c]) for c in self.features] if table.names else []
            )
            self._check_names(options)

    def _find(self, key: str, given: Any, options: Options) -> list[int]:
        found = []
        by_name = str(given).startswith("name:")
        for entry in listed(str(given).removeprefix("name:") if by_name else given):
            if entry.isdecimal() and not by_name:
                number = options.integer(key, int(entry), maximum=len(self.features) - 1)
                found += self.features[number : number + 1]
            elif not (names := self._table.names):
                options.refuse(key, entry, "is a name, but there is no header", "Give a number.")
            else:
                known = {names[column]: column for column in self.features}
                found.append(known[options.choice(key, entry.removeprefix("name:"), known)])
        return found

    def _check_names(self, options: Options) -> None:
        if not self.features:
            options.refuse("columns", 1, "leave no feature", "Check the file's delimiter.")
        for column, name in enumerate(self._table.names or ()):
            if not name and column not in self.ignored:
                remedy = "Name it or delete it; pandas writes one unless given index=False."
                options.refuse(f"column {column}", name, "has no name", remedy)
        self.names = [name or f"Column_{number}" for number, name in enumerate(self.names)]
        for name, count in Counter(self.names).items():
            if count > 1:
                options.refuse("header", name, "names two columns alike", "Rename one.")


def read_dataset(
    path: Path, params: Mapping[str, Any], reference: Dataset | None = None
) -> Dataset:
    table = table_of(path, params)
    if table is None:
        own = {key: params[key] for key in FILE_KEYS if params.get(key) is not None}
        return Dataset(path, reference=reference, params=own)
    columns = Columns(table, params)
    order = columns.features
    if reference is not None:
        order = in_order_of(reference, table, columns)
    special = [columns.label, *columns.weight[:1], *columns.group[:1]]
    features, extras = [], []
    for block in filled_blocks(table, columns.ignored):
        extras.append(block[:, special])
        block[:, special] = np.nan
        features.append(np.ascontiguousarray(block[:, order]))
    if not features:
        raise BadValueError(error("bad-table", path, NO_VALUE, "has no rows", "Check the path."))
    values = dict(zip(special, np.concatenate(extras).T, strict=True))
    for column, column_values in values.items():
        _require_finite(column_values, f"{path}, {table.describe(column)}")
    rows = len(values[columns.label])
    fields: dict[str, Any] = {}
    if columns.weight:
        fields["weight"] = values[columns.weight[0]]
    if columns.group:
        changes = np.flatnonzero(np.diff(values[columns.group[0]])) + 1
        fields["group"] = np.diff([0, *changes, rows])
    for name, suffix in _COMPANIONS.items():
        if (companion := Path(f"{path}{suffix}")).exists():
            fields[name] = _read_companion(companion, rows, of_groups=name == "group")
    if reference is None:
        fields["feature_name"] = columns.names or "auto"
        fields["categorical_feature"] = [order.index(c) for c in columns.categorical] or "auto"
    else:
        fields["categorical_feature"] = reference.categorical_feature
    logger.info(
        "%s: %d rows, %d features, label in %s",
        path,
        rows,
        len(order),
        table.describe(columns.label),
    )
    # Blocks spare a copy, but LightGBM cannot predict on them to continue a model.
    data = np.concatenate(features) if params.get("input_model") else features
    return Dataset(data, values[columns.label], reference=reference, **fields)


def in_order_of(reference: Dataset, table: Table, columns: Columns) -> list[int]:
    """The feature columns of a validation table, in the training table's order."""
    wanted: Any = reference.feature_name
    if columns.names and isinstance(wanted, list):
        if differing := sorted(set(wanted) ^ set(columns.names)):
            problem, remedy = (
                f"and the training data differ in the columns {VALUE}",
                "Give both the same ones.",
            )
            raise BadValueError(error("bad-table", table.path, differing, problem, remedy))
        return [columns.features[columns.names.index(name)] for name in wanted]
    data: Any = reference.data
    if not isinstance(data, Path) and (count := data[0].shape[-1]) != len(columns.features):
        problem, remedy = f"has {VALUE} features, but the training data has {count}", "Match them."
        raise BadValueError(error("bad-table", table.path, len(columns.features), problem, remedy))
    return columns.features


def filled_blocks(table: Table, skipped: list[int]) -> Iterator[NDArray[Any]]:
    """The table without the rows of bare delimiters that spreadsheets leave."""
    empty = 0
    for block in table.blocks(skipped):
        filled = ~np.isnan(block).all(1)
        empty += len(block) - int(filled.sum())
        if filled.any():
            yield block if filled.all() else block[filled]
    if empty:
        problem, remedy = f"has {VALUE} rows with no values", "They are left out."
        logger.warning("%s", info("empty-rows", table.path, empty, problem, remedy))


def _read_companion(path: Path, rows: int, of_groups: bool) -> NDArray[Any]:
    table = open_table(path, None)
    blocks = [] if table is None else list(filled_blocks(table, []))
    values = np.concatenate(blocks or [np.empty((0, 1))])
    _require_finite(values, str(path))
    if (covered := int(values.sum()) if of_groups else len(values)) != rows:
        problem, remedy = (
            f"covers {VALUE} rows, but the data has {rows:,}",
            "Write it again for this data.",
        )
        raise BadValueError(error("bad-table", path, covered, problem, remedy))
    return values[:, 0] if values.shape[1] == 1 else values


def _require_finite(values: NDArray[Any], place: str) -> None:
    finite = np.isfinite(values).reshape(len(values), -1 if len(values) else 1).all(1)
    if not finite.all():
        row = int(np.argmin(finite))
        place, remedy = f"{place}, data row {row + 1}", "Fill it in, or delete the row."
        raise BadValueError(
            error("bad-table", place, values[row], "is missing or infinite", remedy)
        )
