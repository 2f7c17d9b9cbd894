"""`checkrail lightgbm predict`."""

from __future__ import annotations

import csv
import io
import logging
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from lightgbm import Booster

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error, info, warning
from checkrail.core.io.outputs import atomic_write
from checkrail.core.options import Options
from checkrail.lightgbm.fitting.parameters import is_on, number
from checkrail.lightgbm.runner.categories import with_ids
from checkrail.lightgbm.runner.columns import Columns, feature_name, id_column, table_of
from checkrail.lightgbm.runner.config import Config, refusing_as_checkrail
from checkrail.lightgbm.runner.schema import Schema, read_model
from checkrail.lightgbm.runner.tables import Table

logger = logging.getLogger(__name__)

_PASSED_ON = (
    "num_threads",
    "pred_early_stop",
    "pred_early_stop_freq",
    "pred_early_stop_margin",
    "predict_disable_shape_check",
    "precise_float_parser",
)


def predict(config: Config) -> None:
    given = config.params
    with Options(config.name) as options:
        data = config.input_path(options.path("data", given.get("data")))
        named = given.get("input_model") or given.get("output_model") or "LightGBM_model.txt"
        model = config.input_path(named)
        output = config.output_path(
            "output_result", "LightGBM_predict_result.txt", [data, model], options
        )
    arguments: dict[str, Any] = {
        "start_iteration": int(number(given, "start_iteration_predict", 0)),
        "num_iteration": int(number(given, "num_iteration_predict", -1)),
        "raw_score": is_on(given, "predict_raw_score"),
        "pred_leaf": is_on(given, "predict_leaf_index"),
        "pred_contrib": is_on(given, "predict_contrib"),
        **{key: given[key] for key in _PASSED_ON if key in given},
    }
    rows = 0
    with refusing_as_checkrail(), atomic_write(output) as file:
        booster, schema = read_model(model)
        blocks: Any = [(data, [])]
        id_names: list[str] = []
        if (table := table_of(data, given)) is not None:
            with Options(str(data)) as options:
                ids = id_column(table, given, options)
            id_names = [table.names[column] if table.names else "id" for column in ids]
            blocks = _features(table, booster, schema, given, next(iter(ids), None))
        for block, names in blocks:
            predictions = booster.predict(block, **arguments)
            predictions = np.asarray(predictions).reshape(len(predictions), -1)
            if not rows and (id_names or schema.classes):
                header = _header(booster, schema, predictions.shape[1], arguments)
                _write_rows(file, [[*id_names, *header]])
            if id_names:
                pairs = zip(names, predictions.tolist(), strict=True)
                _write_rows(file, [[name, *values] for name, values in pairs])
            else:
                np.savetxt(file, predictions, fmt="%.17g", delimiter="\t")
            rows += len(predictions)
    logger.info("Wrote %s: %d rows", output, rows)


def _features(
    table: Table, booster: Booster, schema: Schema, given: Mapping[str, Any], ids: int | None
) -> Iterator[tuple[Any, list[Any]]]:
    """The model's features: by name where both have names, otherwise by position."""
    used = booster.feature_importance() > 0
    plain = [c for c in range(table.columns) if c not in table.index and c != ids]
    by_name = bool(table.names and schema.names)
    if by_name:
        present = {feature_name(name): column for column, name in enumerate(table.names or ())}
        order = [present.get(name, -1) for name in schema.names]
        if missing := [
            n for n, c, needed in zip(schema.names, order, used, strict=True) if needed and c < 0
        ]:
            problem, remedy = "lacks columns that the model uses", "Add them."
            raise BadValueError(error("bad-table", table.path, missing, problem, remedy))
    elif len(plain) == len(used):
        order = plain
    elif len(plain) == len(used) + 1:
        order = Columns(table, given).features
    else:
        problem = f"has {len(plain)} columns for a model of {len(used)} features"
        remedy = "Give the training data's columns, with or without the label."
        raise BadValueError(error("bad-table", table.path, NO_VALUE, problem, remedy))
    if dropped := [table.describe(column) for column in plain if column not in order]:
        guessed = not by_name and given.get("label_column") is None
        problem = f"has {VALUE} left out" + (", taken for the label" if guessed else "")
        remedy = (
            "If the label is elsewhere, set label_column."
            if guessed
            else "The model has no such feature."
        )
        finding = (warning if guessed else info)(
            "column-dropped", table.path, dropped, problem, remedy
        )
        logger.log(logging.WARNING if guessed else logging.INFO, "%s", finding)
    schema.place_categories(table, order)
    codes = {
        order[feature]: values for feature, values in schema.categories.items() if used[feature]
    }
    needed = {column for column, is_used in zip(order, used, strict=True) if is_used}
    if not needed:
        # One column has to be read, to count the rows, and it may hold anything.
        for batch in table.batches([ids or 0], text=[ids or 0]):
            names = batch[ids or 0].to_pylist()
            yield from [(np.zeros((len(names), len(used))), names)] if names else ()
        return
    # No tree looks at an absent feature, so any column can stand in for it.
    for block, names in with_ids(table, set(range(table.columns)) - needed, codes, ids):
        if len(block):
            yield block[:, order], names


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
        return terms if outputs == 1 else [f"{name}:{term}" for name in classes for term in terms]
    return classes if schema.classes or outputs > 1 else ["prediction"]


def _write_rows(file: BinaryIO, rows: list[list[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    file.write(text.getvalue().encode())
