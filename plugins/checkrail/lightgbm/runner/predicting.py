"""`checkrail lightgbm predict`."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightgbm import Booster

from checkrail.core.findings import quoted
from checkrail.core.io.outputs import Output
from checkrail.core.options import Options, suggest
from checkrail.lightgbm.inputs.parameters import read_flag, read_numbers
from checkrail.lightgbm.runner import codes
from checkrail.lightgbm.runner.categories import Coding, coded_blocks
from checkrail.lightgbm.runner.columns import (
    FILE_KEYS,
    TABLE_KEYS,
    find_columns,
    id_column,
    table_of,
    unnamed_columns,
)
from checkrail.lightgbm.runner.config import Config, logging_apart_from, refusing_as_checkrail
from checkrail.lightgbm.runner.prediction_file import PredictionWriter, prediction_kind
from checkrail.lightgbm.runner.schema import Schema, read_model
from checkrail.lightgbm.runner.tables import Table
from checkrail.lightgbm.runner.text_layout import feature_name

logger = logging.getLogger(__name__)

_MOST_LISTED = 8

_PASSED_ON = (
    "num_threads",
    "pred_early_stop",
    "pred_early_stop_freq",
    "pred_early_stop_margin",
    "predict_disable_shape_check",
    "precise_float_parser",
)
_READ = (
    *_PASSED_ON,
    *FILE_KEYS,
    *TABLE_KEYS,
    *"task data input_model output_model output_result verbosity predict_raw_score".split(),
    *"start_iteration_predict num_iteration_predict predict_leaf_index predict_contrib".split(),
)


def predict(config: Config) -> None:
    given = dict(config.params)
    with Options(config.name) as options:
        read_numbers(given, options)
        for key in config.overridden:
            if key not in _READ:
                problem = "`predict` would ignore it."
                options.refuse(key, given[key], problem=problem, remedy=suggest(key, _READ))
        data = config.input_path(options.path("data", given.get("data")))
        named = given.get("input_model") or given.get("output_model") or "LightGBM_model.txt"
        model = config.input_path(options.path("input_model", named))
        named = given.get("output_result") or "LightGBM_predict_result.txt"
        path = options.path("output_result", named)
        if path.suffix.lower() in (".gz", ".zip", ".parquet", ".xlsx"):
            options.refuse(
                "output_result",
                named,
                problem=f"{quoted(named)} would hold plain, tab-separated text.",
                remedy="End its name with .tsv or .txt.",
            )
        arguments: dict[str, Any] = {
            "start_iteration": given.get("start_iteration_predict") or 0,
            "num_iteration": given.get("num_iteration_predict") or -1,
            "raw_score": bool(read_flag(given, "predict_raw_score", options)),
            "pred_leaf": bool(read_flag(given, "predict_leaf_index", options)),
            "pred_contrib": bool(read_flag(given, "predict_contrib", options)),
            **{key: given[key] for key in _PASSED_ON if key in given},
        }
    with refusing_as_checkrail():
        booster, schema = read_model(model)
    kind = prediction_kind(booster, schema.classes, arguments["raw_score"])
    output = Output(path, kind, [model, *config.inputs([data])])
    # LightGBM reads a file that is no table itself.
    blocks: Iterable[tuple[Path | np.ndarray, list[object] | None]] = [(data, None)]
    id_names: list[str] = []
    table = table_of(data, given, schema.names)
    if table is not None:
        with Options(str(data)) as options:
            ids = id_column(table, given, options)
        id_names = [table.names[column] if table.names else "id" for column in ids]
        # For each feature, whether any tree splits on it.
        used = booster.feature_importance(iteration=-1) > 0
        order = _order(table, schema, used, config, ids)
        schema.place_categories(table, order)
        blocks = _features(table, schema, used, order, ids)
    elif schema.categories or schema.unplaced:
        raise codes.BAD_TABLE.refusal(
            place=data,
            problem="It is no table, so it cannot hold the model's categories.",
            remedy="Give a table.",
        )
    rows = 0
    with refusing_as_checkrail(), logging_apart_from(output), output.open() as file:
        writer = PredictionWriter(file)
        for block, names in blocks:
            predictions = booster.predict(block, **arguments)
            predictions = np.asarray(predictions).reshape(len(predictions), -1)
            if not rows and (id_names or schema.classes):
                header = _header(booster, schema, predictions.shape[1], arguments)
                writer.write_header([*id_names, *header])
            writer.write(predictions, names)
            rows += len(predictions)
        if not rows:
            raise codes.BAD_TABLE.refusal(
                place=data, problem="It has no rows.", remedy="Check the path, or set header."
            )
    writer.report(path)
    logger.info("Wrote %s: %d rows", path, rows)


def _order(
    table: Table, schema: Schema, used: np.ndarray, config: Config, ids: Sequence[int]
) -> list[int]:
    """The model's features: by name where both have names, otherwise by position."""
    no_features = {*table.index, *ids, *unnamed_columns(table)}
    plain = [column for column in range(table.columns) if column not in no_features]
    if table.names and schema.names:
        order = _by_name(table, schema.names, used)
    else:
        if "label_column" in config.overridden and len(plain) + table.blank_columns <= len(used):
            raise codes.BAD_TABLE.refusal(
                place=table.path,
                problem=f"Beside its label it has fewer than the model's {len(used):,} features.",
                remedy="Add the missing column. If it has no label, leave out label_column.",
            )
        label = _label(table, schema, config.params, plain)
        order = _by_position(table, plain, len(used), label)
    dropped = [table.describe(column) for column in plain if column not in order]
    if dropped:
        listed = ", ".join(dropped[:_MOST_LISTED])
        if len(dropped) > _MOST_LISTED:
            listed += f" and {len(dropped) - _MOST_LISTED:,} more"
        finding = codes.COLUMN_DROPPED(
            place=table.path,
            problem=f"The model has no feature for {listed}.",
            remedy="The predictions are made from the other columns.",
            value=dropped,
        )
        logger.info("%s", finding)
    return order


def _by_name(table: Table, wanted: Sequence[str], used: np.ndarray) -> list[int]:
    """An absent feature that no tree uses gets -1."""
    names = [feature_name(name) for name in table.names or ()]
    present = {name: column for column, name in enumerate(names)}
    needed = [name for name, is_used in zip(wanted, used, strict=True) if is_used]
    missing = [name for name in needed if name not in present]
    if missing:
        raise codes.BAD_TABLE.refusal(
            place=table.path,
            problem=f"It lacks the columns {quoted(missing)}, which the model uses.",
            remedy="Add them.",
            value=missing,
        )
    counts = Counter(names)
    repeated = sorted({name for name in needed if counts[name] > 1})
    if repeated:
        raise codes.BAD_TABLE.refusal(
            place=table.path,
            problem=f"Several columns are called {quoted(repeated)}.",
            remedy="Keep one of each.",
            value=repeated,
        )
    return [present.get(name, -1) for name in wanted]


def _label(table: Table, schema: Schema, given: Mapping[str, Any], plain: list[int]) -> int | None:
    """The label's column if the table has one, as the config or the model says."""
    every = [column for column in range(table.columns) if column not in table.index]
    if given.get("label_column") is None:
        if schema.label_index is None or table.blank_columns:
            return None
        return next(iter(plain[schema.label_index :]), None)
    if len(plain) + table.blank_columns <= (schema.width or 0):
        return None
    with Options(str(table.path)) as options:
        found = find_columns(table, "label_column", given["label_column"], every, options)
    return next(iter(found), None)


def _by_position(table: Table, plain: list[int], width: int, label: int | None) -> list[int]:
    # An empty last column is a trailing delimiter, or a feature that no row has.
    blank = []
    if not table.names:
        blank = list(range(table.columns, table.columns + table.blank_columns))
    may_lack_label = len(plain) <= width <= len(plain) + len(blank)
    may_have_label = len(plain) <= width + 1 <= len(plain) + len(blank)
    if may_have_label and label is not None:
        return [column for column in (*plain, *blank) if column != label][:width]
    if may_have_label:
        raise codes.UNCLEAR_TABLE.refusal(
            place=table.path,
            problem=f"It has a column more than the model's {width:,} features, "
            "and no names say which.",
            remedy="Set label_column, as in label_column=0, or delete the extra column.",
        )
    if may_lack_label:
        return [*plain, *blank][:width]
    raise codes.BAD_TABLE.refusal(
        place=table.path,
        problem=f"It has {len(plain):,} columns for a model of {width:,} features.",
        remedy="Give the training data's columns, with or without the label.",
        value=len(plain),
    )


def _features(
    table: Table, schema: Schema, used: np.ndarray, order: list[int], ids: Sequence[int]
) -> Iterator[tuple[np.ndarray, list[object] | None]]:
    """Blocks of features, each with its ids.

    A row of bare delimiters keeps its place, as only its position says whose a prediction is.
    Where there are ids, it is left out.
    """
    codings = {order[n]: Coding(known) for n, known in schema.categories.items() if used[n]}
    needed = sorted({column for column, is_used in zip(order, used, strict=True) if is_used})
    empty = 0
    for block in coded_blocks(table, needed, codings, ids=ids):
        # No tree looks at an absent feature, so any column can stand in for it.
        features, names = block.numbers[:, order], None
        if ids:
            values = block.values[ids[0]]
            has_id = np.array([value not in (None, "") for value in values.distinct])
            filled = has_id[values.positions] | ~np.isnan(features).all(1)
            features = features[filled]
            names = [values.distinct[position] for position in values.positions[filled]]
            empty += len(filled) - len(features)
        if len(features):
            yield features, names
    if empty:
        finding = codes.EMPTY_ROWS(
            place=table.path,
            problem=f"It has {empty:,} rows with no id and no values.",
            remedy="They are left out.",
            value=empty,
        )
        logger.info("%s", finding)


def _header(
    booster: Booster, schema: Schema, width: int, arguments: Mapping[str, Any]
) -> list[str]:
    outputs = booster.num_model_per_iteration()
    # One output is the probability of the second class.
    classes = schema.classes[-outputs:] or [f"class_{number}" for number in range(outputs)]
    if arguments["pred_leaf"]:
        return [f"tree_{number}" for number in range(width)]
    if arguments["pred_contrib"]:
        terms = [*booster.feature_name(), "expected_value"]
        if outputs == 1:
            return terms
        return [f"{name}:{term}" for name in classes for term in terms]
    if schema.classes or outputs > 1:
        return classes
    return ["prediction"]
