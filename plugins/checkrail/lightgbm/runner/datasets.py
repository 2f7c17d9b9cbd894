"""Make LightGBM Datasets of a config's files."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightgbm import Dataset
from numpy.typing import NDArray

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error, info, warning
from checkrail.lightgbm.fitting.parameters import is_on
from checkrail.lightgbm.runner.categories import Codes, number_blocks, texts_in, warn_of_spellings
from checkrail.lightgbm.runner.columns import FILE_KEYS, Columns, feature_name, table_of
from checkrail.lightgbm.runner.schema import Schema
from checkrail.lightgbm.runner.tables import Table, open_table
from checkrail.lightgbm.runner.text_tables import Stated, is_number

logger = logging.getLogger(__name__)

_COMPANIONS = {
    "weight": ".weight",
    "init_score": ".init",
    "group": ".query",
    "position": ".position",
}


def read_dataset(
    path: Path,
    params: Mapping[str, Any],
    reference: Dataset | None = None,
    schema: Schema | None = None,
) -> Dataset:
    """Training data fills in `schema`. Validation data, which has a `reference`, follows it."""
    table = table_of(path, params)
    schema = schema or Schema()
    if table is None:
        if schema.categories or schema.classes:
            problem, remedy = "is no table, so it cannot hold the model's text", "Give a table."
            raise BadValueError(error("bad-table", path, NO_VALUE, problem, remedy))
        own = {key: params[key] for key in FILE_KEYS if params.get(key) is not None}
        return Dataset(path, reference=reference, params=own)
    if reference is None and is_on(params, "two_round"):
        problem, remedy = "is ignored for a table", "To hold only the bins, use save_binary once."
        logger.warning("%s", warning("option-ignored", "two_round", True, problem, remedy))
    columns = Columns(table, params)
    order = _in_order_of(schema, table, columns)
    if reference is None:
        _learn(schema, table, columns, order)
    codes = {order[feature]: values for feature, values in schema.categories.items()}
    codes |= {columns.label: schema.classes} if schema.classes else {}
    special = [columns.label, *columns.weight[:1], *columns.group[:1]]
    skipped = {*range(table.columns)} - {*order, *special} | {*columns.ignored}
    features, extras = [], []
    for block in _filled_blocks(table, skipped, codes, columns.label):
        extras.append(block[:, special])
        block[:, special] = np.nan
        features.append(np.ascontiguousarray(block[:, order]))
    if not features:
        raise BadValueError(error("bad-table", path, NO_VALUE, "has no rows", "Check the path."))
    values = dict(zip(special, np.concatenate(extras).T, strict=True))
    for column, column_values in values.items():
        _require_finite(column_values, f"{path}, {table.describe(column)}")
    fields = _fields(path, columns, values)
    if reference is None:
        declared = [order.index(column) for column in columns.categorical if column in order]
        fields["feature_name"] = schema.names or "auto"
        fields["categorical_feature"] = sorted({*declared, *schema.categorical}) or "auto"
    else:
        fields["categorical_feature"] = reference.categorical_feature
    labels, where = values[columns.label], table.describe(columns.label)
    logger.info("%s: %d rows, %d features, label in %s", path, len(labels), len(order), where)
    if reference is None and schema.classes:
        counts = np.bincount(labels.astype(np.intp))
        if single := [schema.classes[code] for code in np.flatnonzero(counts == 1)]:
            problem, remedy = (
                f"has a single row of {VALUE}",
                "Delete it if it is a total or a typo.",
            )
            logger.warning(
                "%s", warning("doubtful-text", f"{path}, {where}", single, problem, remedy)
            )
    for column in skipped.intersection(table.index):
        logger.info("%s: %s is pandas' index, and no feature", path, table.describe(column))
    # Blocks spare a copy, but LightGBM cannot predict on them to continue a model.
    data = np.concatenate(features) if params.get("input_model") else features
    return Dataset(data, labels, reference=reference, **fields)


def _in_order_of(schema: Schema, table: Table, columns: Columns) -> list[int]:
    """The table's feature columns, in the order of the model or of the training data."""
    if schema.names and table.names:
        index = {feature_name(table.names[column]): column for column in table.index}
        present = dict(zip(columns.names, columns.features, strict=True))
        present |= {name: column for name, column in index.items() if name in schema.names}
        if differing := sorted(set(schema.names) ^ set(present)):
            problem = f"and the training data differ in the columns {VALUE}"
            remedy = "Give both the same ones."
            raise BadValueError(error("bad-table", table.path, differing, problem, remedy))
        return [present[name] for name in schema.names]
    if schema.width not in (None, len(columns.features)):
        problem = f"has {VALUE} features, but the training data has {schema.width}"
        raise BadValueError(
            error("bad-table", table.path, len(columns.features), problem, "Match them.")
        )
    return columns.features


def _learn(schema: Schema, table: Table, columns: Columns, order: list[int]) -> None:
    """Give codes to the text of the label and of the columns that are declared categorical."""
    is_new = schema.width is None
    schema.width, schema.names = len(order), schema.names or columns.names
    schema.place_categories(table, order)
    coded = {order[n] for n, known in schema.categories.items() if isinstance(known[0], str)}
    declared = coded | (set(columns.categorical) & set(order)) - set(columns.ignored)
    # One batch tells, so that a table of numbers is not read twice.
    label = list(texts_in(table, [columns.label], batches=1)) if is_new else []
    texts = texts_in(table, sorted({*declared, *label}))
    for column, values in texts.items():
        warn_of_spellings(f"{table.path}, {table.describe(column)}", values)
        if column == columns.label:
            # A word among numbers is a fault, which reading them will place.
            schema.classes = [] if 2 * sum(map(is_number, values)) >= len(values) else values
        elif is_new or column in coded:
            known = schema.categories.setdefault(order.index(column), [])
            known += sorted(set(values) - set(known))


def _fields(path: Path, columns: Columns, values: Mapping[int, NDArray[Any]]) -> dict[str, Any]:
    rows = len(values[columns.label])
    fields: dict[str, Any] = {}
    if columns.weight:
        fields["weight"] = values[columns.weight[0]]
    if columns.group:
        changes = np.flatnonzero(np.diff(values[columns.group[0]])) + 1
        fields["group"] = np.diff([0, *changes, rows])
    for name, suffix in _COMPANIONS.items():
        if not (companion := Path(f"{path}{suffix}")).exists():
            continue
        if name in fields:
            problem, remedy = f"is not read, as {name}_column is set", "Keep one of them."
            logger.warning("%s", warning("option-ignored", companion, NO_VALUE, problem, remedy))
        else:
            fields[name] = _read_companion(companion, rows, of_groups=name == "group")
    return fields


def _filled_blocks(
    table: Table, skipped: Collection[int], codes: Codes, label: int | None = None
) -> Iterator[NDArray[Any]]:
    """The table without the rows of bare delimiters that spreadsheets leave."""
    empty = 0
    for block in number_blocks(table, skipped, codes, strict=label):
        filled = ~np.isnan(block).all(1)
        empty += len(block) - int(filled.sum())
        if filled.any():
            yield block if filled.all() else block[filled]
    if empty:
        problem, remedy = f"has {VALUE} rows with no values", "They are left out."
        logger.warning("%s", info("empty-rows", table.path, empty, problem, remedy))


def _read_companion(path: Path, rows: int, of_groups: bool) -> NDArray[Any]:
    table = open_table(path, Stated())
    blocks = [] if table is None else list(_filled_blocks(table, (), {}))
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
