"""`checkrail lightgbm train` and `check`."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightgbm

from checkrail.core.console.progress import progress
from checkrail.core.findings import printable, quoted
from checkrail.core.io.cache import temporary
from checkrail.core.io.outputs import Output
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.lightgbm.checks.preflight import dry_run
from checkrail.lightgbm.fitting.calibration import HeldOut
from checkrail.lightgbm.fitting.run import Use
from checkrail.lightgbm.fitting.setup import Setup, make_setup
from checkrail.lightgbm.inputs.binning import BINARY_FILE, construct, is_binary_file
from checkrail.lightgbm.inputs.parameters import (
    as_list,
    importance_type,
    is_on,
    number,
    read_flag,
    with_alpha_by_number,
)
from checkrail.lightgbm.models.model_file import MODEL_FILE
from checkrail.lightgbm.models.stored_categories import without_unused_categories
from checkrail.lightgbm.runner.columns import FILE_KEYS, TABLE_KEYS
from checkrail.lightgbm.runner.config import (
    INPUT_FILES,
    Config,
    logging_apart_from,
    refusing_as_checkrail,
)
from checkrail.lightgbm.runner.datasets import read_dataset
from checkrail.lightgbm.runner.schema import Schema, read_model
from checkrail.lightgbm.training import train_with

logger = logging.getLogger(__name__)

# LightGBM's library leaves these to its command line. They are acted on here.
RUN_KEYS = (
    "task data valid input_model output_model output_result save_binary is_provide_training_metric "
    "saved_feature_importance_type"
).split()
# These are refused, unless they have their default.
UNSUPPORTED: dict[str, tuple[object, str]] = {
    "config": ("", "Give the file as the first argument, and other settings as overrides."),
    "convert_model_language": ("", "Convert the saved model with LightGBM's own command line."),
    "convert_model": ("gbdt_prediction.cpp", "Use LightGBM's own command line for that."),
    "parser_config_file": ("", "Convert the data to a table."),
    "refit_decay_rate": (0.9, "It is for Booster.refit."),
}


@dataclass(frozen=True)
class Training:
    config: Config
    setup: Setup
    train_set: lightgbm.Dataset
    valid: dict[str, lightgbm.Dataset]
    output: Output
    binary_files: list[tuple[Output, lightgbm.Dataset]]

    @classmethod
    def load(cls, config: Config) -> Training:
        """Check the options, and only then read the data."""
        given = config.params
        not_passed = (*RUN_KEYS, *FILE_KEYS, *TABLE_KEYS, *UNSUPPORTED)
        params = {key: value for key, value in given.items() if key not in not_passed}
        with Options(config.name) as options, config.importing():
            data = config.input_path(options.path("data", given.get("data")))
            valid = [config.input_path(path) for path in as_list(given.get("valid"))]
            model = None
            if given.get("input_model"):
                model = config.input_path(given["input_model"])
            path = options.path("output_model", given.get("output_model") or "LightGBM_model.txt")
            params["output_model"] = path
            for key in INPUT_FILES:
                if given.get(key):
                    params[key] = _path_for_lightgbm(config, key, options)
            _check_run(given, bool(valid), options)
            with options.including():
                make_setup(_apart_from_classes(params), model)
        inputs = config.inputs([data])
        if model is not None:
            inputs.append(model)
        output = Output(path, MODEL_FILE, inputs)
        binary_outputs = {}
        if is_on(given, "save_binary"):
            for source in (data, *valid):
                if source.is_dir() or not is_binary_file(source):
                    binary = Path(f"{source}.bin")
                    binary_outputs[source] = Output(binary, BINARY_FILE, [*inputs, path])

        schema = Schema()
        if model is not None:
            with refusing_as_checkrail():
                _, schema = read_model(model)
        train_set = read_dataset(data, given, None, schema)
        train_set.pandas_categorical = schema.pandas_categorical
        others = [read_dataset(path, given, train_set, schema) for path in valid]
        valid_sets = {f"valid_{n}": dataset for n, dataset in enumerate(others, 1)}
        if is_on(given, "is_provide_training_metric"):
            valid_sets = {"training": train_set, **valid_sets}
        with Options(config.name) as options, config.importing():
            setup = make_setup(
                _for_classes(params, schema.classes),
                model,
                schema.notes,
                importance=importance_type(given),
            )
            _check_schema(given, setup, schema, options)
        sources = dict(zip([data, *valid], [train_set, *others], strict=True))
        binary_files = [(binary, sources[source]) for source, binary in binary_outputs.items()]
        return cls(config, setup, train_set, valid_sets, output, binary_files)

    def check(self) -> Report:
        use = Use(
            validates=bool(self.valid),
            has_fevals=bool(self.setup.fevals),
            needs_classes="classes" in self.setup.record,
        )
        with refusing_as_checkrail():
            report = dry_run(self.setup, use, self.train_set)
            if self.setup.calibrates:
                self._check_calibration_set()
        return report

    def _check_calibration_set(self) -> None:
        continues = self.setup.earlier is not None
        for dataset in self.valid.values():
            if dataset is not self.train_set and dataset.label is not None:
                held_out = HeldOut.of(dataset.data, dataset, self.train_set, continues)
                held_out.check(self.setup.outputs)
                return

    def run(self) -> lightgbm.Booster:
        period = max(1, int(number(self.setup.params, "metric_freq", 1)))
        rounds = int(number(self.setup.params, "num_iterations", 100))
        with (
            refusing_as_checkrail(),
            logging_apart_from(self.output),
            progress("Training", rounds, "round") as bar,
        ):

            def show(env: lightgbm.callback.CallbackEnv) -> None:
                bar.update()
                results = [f"{r[0]} {r[1]} {r[2]:.6g}" for r in env.evaluation_result_list]
                if results and (env.iteration + 1) % period == 0:
                    bar.write(f"[{env.iteration + 1}] {', '.join(results)}")

            with self.config.importing():
                booster = train_with(
                    self.setup,
                    self.train_set,
                    valid_sets=list(self.valid.values()),
                    valid_names=list(self.valid),
                    callbacks=[show],
                )
        text = booster.model_to_string(importance_type=self.setup.importance)
        self.output.write(without_unused_categories(text))
        logger.info("Wrote %s: %d rounds", self.output.path, booster.current_iteration())
        for output, dataset in self.binary_files:
            self._save_binary(output, dataset)
        return booster

    def _save_binary(self, output: Output, dataset: lightgbm.Dataset) -> None:
        # LightGBM writes only to a path, and only to one that is free.
        scratch = temporary()
        with refusing_as_checkrail():
            construct(dataset, self.setup.params).save_binary(scratch.folder / "data")
        with output.open() as file, (scratch.folder / "data").open("rb") as saved:
            shutil.copyfileobj(saved, file)
        logger.info("Wrote %s", output.path)


def _path_for_lightgbm(config: Config, key: str, options: Options) -> str:
    """For a file that LightGBM opens itself. A relative path is less likely to have spaces."""
    path = os.path.relpath(config.input_path(config.params[key]))
    if " " in path or not os.path.isfile(path):
        options.refuse(
            key,
            path,
            problem=f"{quoted(path)} cannot be read.",
            remedy="Give a file whose path has no spaces, where LightGBM would cut it.",
        )
    return path


def _check_run(given: Mapping[str, Any], validates: bool, options: Options) -> None:
    options.choice("task", given.get("task", "train"), ("train", "training"))
    for key, (default, remedy) in UNSUPPORTED.items():
        if given.get(key) not in (None, default):
            problem = f"{quoted(given[key])} is not supported."
            options.refuse(key, given[key], problem=problem, remedy=remedy)
    for key in ("save_binary", "is_provide_training_metric"):
        read_flag(given, key, options)
    if given.get("saved_feature_importance_type") is not None:
        kind = str(given["saved_feature_importance_type"])
        options.choice("saved_feature_importance_type", kind, ("0", "1"))
    needing_validation = {
        "early_stopping_round": number(given, "early_stopping_round", 0) > 0,
        "calibrate": is_on(given, "calibrate"),
    }
    for key, is_set in needing_validation.items():
        if is_set and not validates:
            options.refuse(
                key,
                given[key],
                problem=f"{quoted(given[key])} needs validation data.",
                remedy="Give a validation file as `valid`.",
            )
    shared = given.get("machines") and is_on(given, "pre_partition")
    if number(given, "num_machines", 1) > 1 and not shared:
        options.refuse(
            "num_machines",
            given["num_machines"],
            problem=f"Each of the {given['num_machines']} machines would train alone.",
            remedy="List `machines`, give each its own data and set pre_partition, or use Dask.",
        )


def _check_schema(given: Mapping[str, Any], setup: Setup, schema: Schema, options: Options) -> None:
    if schema.classes and not setup.may_classify:
        options.refuse(
            "the label",
            schema.classes,
            problem=f"{quoted(schema.classes)} is text.",
            remedy="Choose a classification objective, or set label_column.",
        )
    elif schema.classes and len(schema.classes) != max(setup.outputs, 2):
        options.refuse(
            "num_class",
            setup.outputs,
            problem=f"{setup.outputs} does not fit the {len(schema.classes):,} classes "
            f"{quoted(schema.classes)}.",
            remedy="Correct it or the labels.",
        )
    elif schema.classes:
        logger.info("The classes are %s", printable(", ".join(schema.classes)))
    is_recoded = schema.categories or schema.classes or given.get("max_categories")
    if is_on(given, "save_binary") and is_recoded:
        options.refuse(
            "save_binary",
            given["save_binary"],
            problem="A binary file keeps neither the codes of text nor max_categories.",
            remedy="Use Parquet.",
        )


def _for_classes(params: dict[str, Any], classes: list[str]) -> dict[str, Any]:
    params = dict(params)
    if classes and "objective_params" in params:
        params["objective_params"] = with_alpha_by_number(params["objective_params"], classes)
    if len(classes) > 2 and params.get("objective") != "binary":
        params.setdefault("num_class", len(classes))
    return params


def _apart_from_classes(params: dict[str, Any]) -> dict[str, Any]:
    """The options that can be checked before the data has shown its classes."""
    own = params.get("objective_params")
    if isinstance(own, dict) and isinstance(own.get("alpha"), dict):
        params = params | {"objective_params": own | {"alpha": None}}
    if "num_class" not in params:
        params = params | {"metric": None, "calibrate": None}
    return params
