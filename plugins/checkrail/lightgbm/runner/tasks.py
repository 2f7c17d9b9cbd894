"""What the commands do with a config: train a model, or predict with one."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from checkrail.core.console.progress import progress
from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.files import atomic_write, reading, writing
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.lightgbm.checks.preflight import run_preflight
from checkrail.lightgbm.fitting.parameters import is_on, listed, number
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.setup import make_setup
from checkrail.lightgbm.runner.config import Config
from checkrail.lightgbm.runner.datasets import (
    FILE_KEYS,
    Columns,
    feature_name,
    read_dataset,
    table_of,
)
from checkrail.lightgbm.runner.tables import Table
from checkrail.lightgbm.training import train

logger = logging.getLogger(__name__)

_RUN_KEYS = ("task", "config", "data", "valid", "input_model", "output_model", "output_result")


@dataclass(frozen=True)
class Training:
    params: dict[str, Any]
    train_set: lightgbm.Dataset
    valid: dict[str, lightgbm.Dataset]
    init_model: Path | None
    output: Path

    @classmethod
    def load(cls, config: Config) -> Training:
        """Check every option, and only then read the data."""
        given = config.params
        params = {k: v for k, v in given.items() if k not in (*_RUN_KEYS, *FILE_KEYS)}
        with Options(config.name) as options:
            options.choice("task", given.get("task", "train"), ("train", "training"))
            data = config.input_path(options.path("data", given.get("data")))
            valid = [config.input_path(path) for path in listed(given.get("valid"))]
            init_model = (
                config.input_path(given["input_model"]) if given.get("input_model") else None
            )
            output = _output(given, "output_model", "LightGBM_model.txt", [data, *valid], options)
            if number(params, "early_stopping_round", 0) > 0 and not valid:
                problem, remedy = "has nothing to watch", "Give a validation file as `valid`."
                options.refuse(
                    "early_stopping_round", params["early_stopping_round"], problem, remedy
                )
            with options.including():
                make_setup(params)
        train_set = read_dataset(data, given)
        valid_sets = {
            f"valid_{n}": read_dataset(path, given, train_set) for n, path in enumerate(valid, 1)
        }
        if is_on(params, "is_provide_training_metric"):
            valid_sets = {"training": train_set, **valid_sets}
        return cls(params, train_set, valid_sets, init_model, output)

    def check(self) -> Report:
        setup = make_setup(self.params)
        with refusing_as_checkrail():
            return run_preflight(setup, limit_categories(self.train_set, setup), dry_run=True)

    def run(self) -> lightgbm.Booster:
        # Find out now, not after hours, that the model cannot be saved.
        with writing(self.output):
            self.output.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.output.parent).close()
        period = max(1, int(number(self.params, "metric_freq", 1)))
        rounds = int(number(self.params, "num_iterations", 100))
        with refusing_as_checkrail(), progress("Training", rounds, "round") as bar:

            def show(env: lightgbm.callback.CallbackEnv) -> None:
                bar.update()
                results = [f"{r[0]} {r[1]} {r[2]:.6g}" for r in env.evaluation_result_list]
                if results and (env.iteration + 1) % period == 0:
                    bar.write(f"[{env.iteration + 1}] {', '.join(results)}")

            booster = train(
                self.params,
                self.train_set,
                valid_sets=list(self.valid.values()),
                valid_names=list(self.valid),
                init_model=self.init_model,
                callbacks=[show],
            )
        with atomic_write(self.output) as file:
            file.write(booster.model_to_string().encode())
        logger.info("Wrote %s: %d rounds", self.output, booster.current_iteration())
        return booster


def predict(config: Config) -> None:
    given = config.params
    with Options(config.name) as options:
        data = config.input_path(options.path("data", given.get("data")))
        named = given.get("input_model") or given.get("output_model") or "LightGBM_model.txt"
        model = config.input_path(named)
        output = _output(
            given, "output_result", "LightGBM_predict_result.txt", [data, model], options
        )
    arguments: dict[str, Any] = {
        "start_iteration": int(number(given, "start_iteration_predict", 0)),
        "num_iteration": int(number(given, "num_iteration_predict", -1)),
        "raw_score": is_on(given, "predict_raw_score"),
        "pred_leaf": is_on(given, "predict_leaf_index"),
        "pred_contrib": is_on(given, "predict_contrib"),
    }
    rows = 0
    with refusing_as_checkrail():
        with reading(model):
            booster = lightgbm.Booster(model_str=model.read_text(encoding="utf-8"))
        table = table_of(data, given)
        with atomic_write(output) as file:
            for block in [data] if table is None else _features(table, booster, given):
                predictions = np.asarray(booster.predict(block, **arguments))
                np.savetxt(file, predictions, fmt="%.17g", delimiter="\t")
                rows += len(predictions)
    logger.info("Wrote %s: %d rows", output, rows)


@contextmanager
def refusing_as_checkrail() -> Iterator[None]:
    try:
        yield
    except (lightgbm.basic.LightGBMError, ValueError) as cause:
        if isinstance(cause, CheckrailError):
            raise
        remedy = "Correct the parameter or the data that it names."
        raise CheckrailError(
            error("lightgbm-refused", "LightGBM", str(cause).strip(), "stopped", remedy)
        ) from cause


def _features(table: Table, booster: lightgbm.Booster, given: dict[str, Any]) -> Iterator[Any]:
    """The model's features: by name where both have names, otherwise by position."""
    wanted = booster.feature_name()
    used = booster.feature_importance() > 0
    if table.names and wanted[0] != "Column_0":
        present = {feature_name(name): column for column, name in enumerate(table.names)}
        if missing := [
            n for n, needed in zip(wanted, used, strict=True) if needed and n not in present
        ]:
            problem, remedy = "lacks columns that the model uses", "Add them."
            raise BadValueError(error("bad-table", table.path, missing, problem, remedy))
        # No tree looks at an absent feature, so any column can stand in for it.
        order = [present.get(name, 0) for name in wanted]
    elif table.columns == len(wanted):
        order = list(range(table.columns))
    elif table.columns == len(wanted) + 1:
        order = Columns(table, given).features
    else:
        problem = f"has {table.columns} columns for a model of {len(wanted)} features"
        remedy = "Give the training data's columns, with or without the label."
        raise BadValueError(error("bad-table", table.path, NO_VALUE, problem, remedy))
    needed = {column for column, is_used in zip(order, used, strict=True) if is_used}
    # One column at least has to be read, to count the rows.
    for block in table.blocks(set(range(table.columns)) - (needed or {order[-1]})):
        if len(block):
            yield block[:, order]


def _output(
    given: dict[str, Any], key: str, default: str, inputs: Sequence[Path], options: Options
) -> Path:
    path = options.path(key, str(given.get(key) or default))
    if path.is_dir() or path.resolve() in [source.resolve() for source in inputs]:
        options.refuse(key, str(path), "is a folder or one of the inputs", "Name a new file.")
    return path
