"""Make LightGBM Datasets of a config's files."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightgbm import Dataset

from checkrail.core.codes import OPTION_IGNORED
from checkrail.core.findings import quoted
from checkrail.core.io.cache import temporary
from checkrail.core.io.outputs import writing
from checkrail.lightgbm.inputs.binning import COMPANIONS
from checkrail.lightgbm.inputs.parameters import is_on
from checkrail.lightgbm.runner import codes
from checkrail.lightgbm.runner.categories import Coding, QueryCoding, coded_blocks
from checkrail.lightgbm.runner.columns import FILE_KEYS, Columns, table_of
from checkrail.lightgbm.runner.schema import Schema
from checkrail.lightgbm.runner.tables import Table
from checkrail.lightgbm.runner.text_layout import Stated, TextFile
from checkrail.lightgbm.runner.text_tables import TextTable

logger = logging.getLogger(__name__)

# In a shorter table, the last row may equal the sum of the others by chance.
_LEAST_ROWS_FOR_TOTALS = 10


def read_dataset(
    path: Path,
    params: Mapping[str, Any],
    reference: Dataset | None = None,
    schema: Schema | None = None,
) -> Dataset:
    """Training data fills in `schema`. Validation data, which has a `reference`, follows it."""
    schema = schema or Schema()
    table = table_of(path, params, schema.names)
    if table is None:
        if schema.categories or schema.classes:
            raise codes.BAD_TABLE.refusal(
                place=path,
                problem="It is no table, so it cannot hold the model's categories or classes.",
                remedy="Give a table.",
            )
        own = {key: params[key] for key in FILE_KEYS if params.get(key) is not None}
        return Dataset(_for_lightgbm(path), reference=reference, params=own)
    columns = Columns(table, params)
    order = schema.order_in(table, columns)
    if reference is None:
        schema.learn(table, columns, order, params.get("num_class"))
        if is_on(params, "two_round"):
            finding = OPTION_IGNORED(
                place="two_round",
                problem="A table is held whole while it is binned.",
                remedy="To hold only the bins, use save_binary once.",
            )
            logger.warning("%s", finding)
    codings = {order[feature]: Coding(known) for feature, known in schema.categories.items()}
    if schema.classes:
        codings[columns.label] = Coding(schema.classes)
    codings |= {column: QueryCoding() for column in columns.group}
    special = [columns.label, *columns.weight, *columns.group]
    features, values = _read(table, order, special, columns.ignored, codings)
    fields = {"label": values[columns.label], **_companions(path, columns, values, params)}
    if columns.weight:
        fields["weight"] = values[columns.weight[0]]
    if "weight" in fields and fields["weight"].min() < 0:
        raise codes.BAD_TABLE.refusal(
            place=f"{path}, data row {np.argmin(fields['weight']) + 1}",
            problem=f"Its weight {quoted(fields['weight'].min())} is negative.",
            remedy="Give weights from 0.",
            value=fields["weight"].min(),
        )
    if columns.group:
        features, fields = _by_query(table, values[columns.group[0]], features, fields)
    rows, label = len(fields["label"]), table.describe(columns.label)
    if reference is None:
        declared = [order.index(column) for column in columns.categorical if column in order]
        fields["feature_name"] = schema.names or "auto"
        fields["categorical_feature"] = sorted({*declared, *schema.categorical}) or "auto"
    else:
        fields["categorical_feature"] = reference.categorical_feature
    logger.info("%s: %d rows, %d features, label in %s", path, rows, len(order), label)
    for column in set(columns.index) - {*order, *special}:
        logger.info("%s: %s is pandas' index, and no feature", path, table.describe(column))
    # Blocks spare a copy, but LightGBM cannot predict on them to continue a model.
    data = np.concatenate(features) if params.get("input_model") else features
    return Dataset(data, reference=reference, **fields)


def _for_lightgbm(path: Path) -> Path:
    """LightGBM reads `FILE.bin`, however old, in place of a file. Beside a link it finds none."""
    # See CheckCanLoadFromBin in https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/io/dataset_loader.cpp
    if not Path(f"{path}.bin").exists():
        return path
    link = temporary().keep() / path.name
    with writing(link):
        for suffix in ("", *COMPANIONS.values()):
            if Path(f"{path}{suffix}").exists():
                Path(f"{link}{suffix}").symlink_to(f"{path.absolute()}{suffix}")
    return link


def _read(
    table: Table,
    order: Sequence[int],
    special: list[int],
    ignored: Sequence[int] = (),
    codings: Mapping[int, Coding] | None = None,
) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """Blocks of features, and the `special` columns, which need a value in every row."""
    codings = codings or {}
    wanted = sorted((set(order) - set(ignored)) | set(special))
    features, extras, empty = [], [], 0
    for block in coded_blocks(table, wanted, codings, label=special[0]):
        numbers = block.numbers
        filled = ~np.isnan(numbers).all(1)
        gaps = np.argwhere(filled[:, None] & ~np.isfinite(numbers[:, special]))
        if len(gaps):
            row, position = gaps[0].tolist()
            raise codes.BAD_TABLE.refusal(
                place=table.place(block.start + row, special[position]),
                problem="Its value is missing or infinite.",
                remedy="Fill it in, or delete the row.",
            )
        empty += len(numbers) - int(filled.sum())
        if filled.any():
            if not filled.all():
                numbers = numbers[filled]
            extras.append(numbers[:, special])
            numbers[:, special] = np.nan
            features.append(numbers.take(order, axis=1))
    if not features:
        raise codes.BAD_TABLE.refusal(
            place=table.path, problem="It has no rows.", remedy="Check the path."
        )
    if empty:
        finding = codes.EMPTY_ROWS(
            place=table.path,
            problem=f"It has {empty:,} rows with no values.",
            remedy="They are left out.",
            value=empty,
        )
        logger.info("%s", finding)
    numeric = [feature for feature, column in enumerate(order) if column not in codings]
    _refuse_totals(table, features, numeric)
    return features, dict(zip(special, np.concatenate(extras).T, strict=True))


def _refuse_totals(table: Table, blocks: list[np.ndarray], numeric: Sequence[int]) -> None:
    """A last row that holds the sum of a column would train as an outlier."""
    if sum(map(len, blocks)) < _LEAST_ROWS_FOR_TOTALS:
        return
    last = blocks[-1][-1]
    others = [*blocks[:-1], blocks[-1][:-1]]
    # By chance, only a small value equals the sum of the others.
    largest = np.fmax.reduce([np.fmax.reduce(np.abs(block), initial=0) for block in others])
    suspects = [feature for feature in numeric if abs(last[feature]) > 2 * largest[feature]]
    for feature in suspects:
        total = sum(np.nansum(block[:, feature], dtype=np.float64) for block in others)
        if np.isclose(total, last[feature], rtol=1e-4):
            raise codes.BAD_TABLE.refusal(
                place=f"{table.path}, last row",
                problem=f"Its value {quoted(last[feature])} is the sum of its column.",
                remedy="Delete the row of totals.",
                value=last[feature],
            )


def _by_query(
    table: Table, queries: np.ndarray, features: list[np.ndarray], fields: dict[str, Any]
) -> tuple[list[np.ndarray], dict[str, Any]]:
    """LightGBM takes the size of each query, whose rows have to follow each other."""
    if (np.diff(queries) < 0).any():
        rows = np.argsort(queries, kind="stable")
        features = [np.concatenate(features)[rows]]
        fields = {name: values[rows] for name, values in fields.items()}
        finding = codes.QUERIES_GROUPED(
            place=table.path,
            problem="Its rows are not sorted by query.",
            remedy="Rows with the same id train as one query.",
        )
        logger.info("%s", finding)
    return features, fields | {"group": np.bincount(queries.astype(np.intp))}


def _companions(
    path: Path, columns: Columns, values: Mapping[int, np.ndarray], params: Mapping[str, Any]
) -> dict[str, Any]:
    fields = {}
    in_table = {"weight": columns.weight, "group": columns.group}
    for name, suffix in COMPANIONS.items():
        companion = Path(f"{path}{suffix}")
        if companion.exists() and in_table.get(name):
            finding = OPTION_IGNORED(
                place=companion,
                problem=f"It is not read, as {name}_column is set.",
                remedy="Keep one of them.",
            )
            logger.warning("%s", finding)
        elif companion.exists():
            rows = len(values[columns.label])
            fields[name] = _read_companion(companion, name, rows, params.get("decimal_point"))
    return fields


def _read_companion(path: Path, name: str, rows: int, decimal_point: str | None) -> np.ndarray:
    # Only initial scores have several columns, so elsewhere a comma marks decimals.
    delimiter = None if name == "init_score" else "\t"
    stated = Stated(delimiter=delimiter, decimal_point=decimal_point, is_companion=True)
    table = TextTable(TextFile(path, stated))
    _, columns = _read(table, [], list(range(table.columns)))
    values = np.column_stack(list(columns.values()))
    covered = int(values.sum()) if name == "group" else len(values)
    if covered != rows:
        raise codes.BAD_TABLE.refusal(
            place=path,
            problem=f"It covers {covered:,} rows, but the data has {rows:,}.",
            remedy="Write it again for this data.",
            value=covered,
        )
    return values[:, 0] if table.columns == 1 else values
