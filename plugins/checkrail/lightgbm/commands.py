"""`checkrail lightgbm`. LightGBM is imported only when a command runs."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from checkrail.core.console.check_output import EXISTING_FILE, checking, json_option
from checkrail.lightgbm.framework import FRAMEWORK

if TYPE_CHECKING:
    from checkrail.lightgbm.runner.config import Config

_arguments = click.argument("arguments", nargs=-1, required=True, metavar="CONFIG [KEY=VALUE]...")


@click.group()
def group() -> None:
    """Train, check and predict from a config: YAML, or LightGBM's own `key = value` file."""


@group.command()
@_arguments
def train(arguments: tuple[str, ...]) -> None:
    """Train on `data` and write `output_model`."""
    config = _config(arguments)
    from checkrail.lightgbm.runner.tasks import Training

    Training.load(config).run()


@group.command()
@_arguments
def predict(arguments: tuple[str, ...]) -> None:
    """Predict `data` with `input_model` and write `output_result`. CONFIG may be left out."""
    config = _config(arguments)
    from checkrail.lightgbm.runner import predicting

    predicting.predict(config)


@group.command("check")
@_arguments
@json_option
def check_config(arguments: tuple[str, ...], as_json: bool) -> None:
    """Test the parameters and the data as `train` would. This needs no GPU."""
    # LightGBM prints its log on stdout.
    with checking(as_json) as check, redirect_stdout(sys.stderr):
        config = _config(arguments)
        from checkrail.lightgbm.runner.tasks import Training

        check.report.merge(Training.load(config).check())


def _config(arguments: tuple[str, ...]) -> Config:
    """The parsed arguments. Once this has returned, LightGBM can be imported."""
    first, *overrides = arguments
    path = None
    if "=" in first and not first.startswith("config=") and not Path(first).is_file():
        overrides.insert(0, first)
    else:
        path = EXISTING_FILE.convert(
            first.removeprefix("config="), None, click.get_current_context()
        )
    for override in overrides:
        if "=" not in override:
            raise click.UsageError(f"Write {override!r} as KEY=VALUE.")
    FRAMEWORK.require()
    from checkrail.lightgbm.runner.config import Config

    return Config.read(path, overrides)
