"""`checkrail nemo`."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from os.path import isfile
from pathlib import Path
from typing import Any

import click

from checkrail.core.console.check_output import (
    EXISTING_FILE,
    NEW_FILE,
    Check,
    checking,
    json_option,
)
from checkrail.core.console.plots import plot_output
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import printable
from checkrail.core.io.outputs import FileKind, Output
from checkrail.core.report import Report
from checkrail.nemo.buckets.costs import DEFAULT_BUDGET, MAX_BUDGET, CostModel
from checkrail.nemo.buckets.estimate import Estimate
from checkrail.nemo.buckets.plans import LEAST_PADDING, METHODS, Planner
from checkrail.nemo.configs.outputs import ADOPTED_CONFIG, ADOPTED_HEADER, PLAN
from checkrail.nemo.configs.training_config import TrainingConfig
from checkrail.nemo.data.bare_check import durations_of_good_rows
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.manifest import MAX_SECONDS
from checkrail.nemo.data.shards import expand_shards
from checkrail.nemo.data.tokens import TokenizerSource, model_files, prompt_format_of
from checkrail.nemo.framework import FRAMEWORK
from checkrail.nemo.loader.tally import KEPT, Tally
from checkrail.nemo.planning.estimating import Estimator, as_yaml

_OVERRIDE = re.compile(r"~[\w.]+$|[+~]*[\w.@-]+=")
_SHOWN_BY_ADOPT = 2


def _corpus_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--lang-field", help="The key of a row's language.  [default: lang]"),
        click.option("--text-field", help="The key of a row's transcript.  [default: text]"),
        click.option("--prompt-format", help="Count tokens under this format. Needs NeMo."),
        click.option(
            "--tokenizer",
            "tokenizers",
            multiple=True,
            metavar="[LANG=]PATH",
            help="A tokenizer's file or folder, or a .nemo file. Repeat it for an aggregate one.",
        ),
    ):
        command = option(command)
    return command


@click.group()
def group() -> None:
    """Adopt a training config, check speech manifests, and choose bins and batch sizes."""


def _bytes(context: click.Context, option: click.Parameter, given: str | None) -> int | None:
    if given is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([mgt])(i?)b\s*", given.lower())
    if match is None or float(match[1]) == 0:
        raise click.BadParameter(f"{given!r} is no size with a unit, such as 40GiB or 24GB.")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = {"m": 2, "g": 3, "t": 4}[prefix]
    return int(float(number) * base**power)


@group.command()
@click.argument("config", type=EXISTING_FILE)
@click.argument("given", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--output", "-o", type=NEW_FILE, help="Write the new config here.")
@click.option("--memory", callback=_bytes, help="Measure batch sizes for a card, as in 40GiB.")
@click.option("--bins", type=EXISTING_FILE, help="Take bins and batch sizes from this plan.")
def adopt(
    config: Path, given: tuple[str, ...], output: Path | None, memory: int | None, bins: Path | None
) -> None:
    """Check CONFIG's data, and make it train the same in bucketed batches.

    Give the overrides that you train with, as the training script takes them. Without --output,
    this prints the overrides to add.
    """
    inputs = [path for path in (config, bins) if path is not None]
    target = _output(output, ADOPTED_CONFIG, inputs)
    report = Report()
    # NeMo logs to stdout.
    with redirect_stdout(sys.stderr):
        FRAMEWORK.require()
        from checkrail.nemo.configs.overrides import to_yaml
        from checkrail.nemo.planning.adopt import Adoption

        adoption = Adoption.of(config, given, report, bins, memory)
    for severity in ("warning", "info"):
        for line in report.digest(severity, _SHOWN_BY_ADOPT):
            click.echo(f"{severity}: {line}", err=True)
    for line in adoption.lines:
        click.echo(printable(line), err=target is None or target.is_stream)
    if target is None:
        click.echo(shlex.join(adoption.overrides))
    else:
        target.write(ADOPTED_HEADER + to_yaml(adoption.config))
        click.echo(f"Wrote {output}", err=target.is_stream)


@group.command("check")
@click.argument("manifests", nargs=-1, metavar="[MANIFEST]... [KEY=VALUE]...")
@_corpus_options
@click.option("--config", type=EXISTING_FILE, help="Say what this config or plan would drop.")
@click.option("--no-audio", is_flag=True, help="Do not look at the audio files.")
@json_option
def check_manifests(config: Path | None, no_audio: bool, as_json: bool, **given: Any) -> None:
    """Check every row of each MANIFEST, and its audio file.

    With --config and no MANIFEST, check the data that the config trains, validates and tests on.
    """
    changes = _take_overrides(given, config)
    with checking(as_json) as check, redirect_stdout(sys.stderr):
        others: dict[str, Tally] = {}
        if config is None:
            tally = Tally()
            for seconds in durations_of_good_rows(_corpus(given), not no_audio, check.report):
                tally.add(KEPT, seconds)
        else:
            tally, others = _check_config(config, changes, given, not no_audio, check.report)
        check.summary = tally.to_plain()
        check.text.append(str(tally))
        check.text += [f"{name}: {rows}" for name, rows in others.items()]


def _check_config(
    path: Path, changes: list[str], given: dict[str, Any], audio: bool, report: Report
) -> tuple[Tally, dict[str, Tally]]:
    config = _composed(path, changes)
    from checkrail.nemo.planning.check import check_evaluation, check_training
    from checkrail.nemo.planning.survey import NoTokenizerError, Surveyor

    manifests, tokenizer, reading = _inputs(given)
    surveyor = Surveyor(config, report, tokenizer or None, audio)
    try:
        tally = check_training(surveyor, manifests, reading)
        if manifests:
            return tally, {}
        return tally, check_evaluation(surveyor)
    except NoTokenizerError as refusal:
        raise click.UsageError(str(refusal)) from None


@group.command(context_settings={"show_default": True})
@click.argument("manifests", nargs=-1, metavar="[MANIFEST]... [KEY=VALUE]...")
@_corpus_options
@click.option("--config", type=EXISTING_FILE, help="A training config or an input_cfg file.")
@click.option("--buckets", type=int, default=30, help="The most bins in all.")
@click.option("--output", "-o", type=NEW_FILE, help="Write the YAML here, not to the terminal.")
@click.option("--method", type=click.Choice(METHODS), default=LEAST_PADDING)
@click.option("--sub-buckets", type=int, default=2, help="Bins a group under equal occupancy.")
@click.option(
    "--audio-weight",
    type=float,
    help="Audio padding against tokens'.  [default: 0.5, or by the config's model]",
)
@click.option("--outlier-deviations", type=float, default=4.0, help="Where token rates are cut.")
@click.option("--min-duration", type=float, default=0.0, help="As in the training config.")
@click.option("--max-duration", type=float, help="As in the training config.")
@click.option("--perturb-speed", is_flag=True, help="Cover the copies that this option makes.")
@click.option(
    "--budget", type=float, help=f"A batch's cost in seconds.  [default: {DEFAULT_BUDGET:g}]"
)
@click.option(
    "--fits",
    type=(click.IntRange(1, 10**6), float, click.IntRange(0, 10**6)),
    metavar="SIZE SECONDS TOKENS",
    help="Take the budget from a batch that is known to fit.",
)
@click.option("--quadratic-duration", type=float, help="The length at which a row costs double.")
@click.option("--token-seconds", type=float, default=0.08, help="The cost of a token.")
@click.option("--joint-weight", type=float, default=0.0, help="The cost of a token-second.")
@click.option("--skip-bad", is_flag=True, help="Leave out and list bad rows.")
@click.option("--plot", "plot_file", type=NEW_FILE, help="Draw rows and bins (PNG, SVG, PDF).")
@json_option
def estimate(
    config: Path | None,
    output: Path | None,
    budget: float | None,
    fits: tuple[int, float, int] | None,
    skip_bad: bool,
    plot_file: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Write bucket_duration_bins and bucket_batch_size for the rows of each MANIFEST.

    With --config, for the mix that it samples, within its limits.
    """
    changes = _take_overrides(given, config)
    if config is None and not given["tokenizers"]:
        raise click.UsageError("Give --tokenizer.")
    if budget is not None and (fits or not 0 < budget <= MAX_BUDGET):
        raise click.UsageError(f"Give a --budget from 0 to {MAX_BUDGET:,}, or --fits, not both.")
    if fits and not 0 < fits[1] < MAX_SECONDS:
        raise click.UsageError(f"Give --fits a length from 0 to {MAX_SECONDS:,} seconds.")
    weight_is_given = given["audio_weight"] is not None
    if not weight_is_given:
        given["audio_weight"] = Planner.audio_weight
    try:
        model = CostModel(**{field.name: given.pop(field.name) for field in fields(CostModel)})
        planner = Planner(**{field.name: given.pop(field.name) for field in fields(Planner)})
    except CheckrailError as refusal:
        raise click.UsageError(str(refusal)) from None
    if fits:
        size, seconds, tokens = fits
        budget = size * model.cost(seconds, tokens)
    elif budget is None:
        budget = DEFAULT_BUDGET
    with checking(as_json) as check, redirect_stdout(sys.stderr):
        check.report.skip_bad = skip_bad
        inputs = [path for pattern in given["manifests"] for path in expand_shards(pattern)]
        if config is not None:
            inputs.append(str(config))
        target = _output(output, PLAN, inputs)
        if output is not None:
            inputs.append(str(output))
        if plot_file is not None:
            plot_output(plot_file, inputs)
        estimator = Estimator(planner, model, budget, check.report, weight_is_given)
        if config is not None:
            results = estimator.of_config(_composed(config, changes), *_inputs(given))
        else:
            results = {"": estimator.of_corpus(_corpus(given))}
        for name, result in results.items():
            if name:
                check.summary[name] = result.summary()
                check.text.append(f"{name}:")
            else:
                check.summary |= result.summary()
            check.text += result.table()
        check.text.append(f"Batch sizes come from a cost model at {budget:g} s a batch: try them.")
        _write_plan(as_yaml(results), target, check)
        if plot_file is not None:
            _draw(results, plot_file, inputs)


def _draw(results: dict[str, Estimate], plot_file: Path, inputs: list[str]) -> None:
    """Each part of a `multi_config` gets a file with its name in it."""
    for name, result in results.items():
        path = plot_file
        if name:
            safe_name = re.sub(r"\W", "_", name)
            path = plot_file.with_stem(f"{plot_file.stem}_{safe_name}")
        result.draw(plot_output(path, inputs))


@group.command("batch-sizes")
@click.argument("model", type=EXISTING_FILE)
@click.argument("given", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--bins", type=EXISTING_FILE, required=True, help="A plan, or a config with bins.")
@click.option("--memory", callback=_bytes, help="A card's, as in 40GiB.  [default: this GPU's]")
@click.option("--output", "-o", type=NEW_FILE, help="Write the plan here, not to the terminal.")
@json_option
def batch_sizes(
    model: Path,
    given: tuple[str, ...],
    bins: Path,
    memory: int | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Measure MODEL's training step, and write the largest batch of each bin that fits.

    MODEL is a training config or a .nemo file. Give the overrides that you train with, such as
    trainer.precision=bf16-mixed.
    """
    with checking(as_json) as check, redirect_stdout(sys.stderr):
        target = _output(output, PLAN, [model, bins])
        config = _composed(model, given)
        from checkrail.nemo.configs.plan_files import read_plan
        from checkrail.nemo.planning.sizing import measure

        sizing = measure(config, read_plan(bins)[0], memory, check.report)
        check.summary, check.text = sizing.summary(), sizing.table()
        text = f"{sizing.plan.to_yaml(sizing.batch_sizes)}# {printable(sizing.comment())}\n"
        _write_plan(text, target, check)


def _composed(path: Path, changes: Sequence[str]) -> TrainingConfig:
    FRAMEWORK.require()
    from checkrail.nemo.configs.overrides import compose

    return compose(path, changes)


def _take_overrides(given: dict[str, Any], config: Path | None) -> list[str]:
    """Take Hydra's overrides out of the arguments, and leave the manifests."""
    if config is None and not given["manifests"]:
        raise click.UsageError("Give a MANIFEST, or --config.")
    changes = [each for each in given["manifests"] if _OVERRIDE.match(each) and not isfile(each)]
    if changes and config is None:
        raise click.UsageError(f"{changes[0]!r} is no file, and an override needs --config.")
    given["manifests"] = tuple(each for each in given["manifests"] if each not in changes)
    return changes


def _output(path: Path | None, kind: FileKind, inputs: Sequence[str | Path]) -> Output | None:
    if path is None:
        return None
    return Output(path, kind, inputs)


def _write_plan(text: str, output: Output | None, check: Check) -> None:
    if output is None:
        check.text.append(text)
    else:
        output.write(text)
        check.text.append(f"Wrote {output.path}")


def _corpus(given: dict[str, Any]) -> Corpus:
    manifests, tokenizer, options = _inputs(given)
    return Corpus(manifests, model_files(tokenizer or {}), **options)


def _inputs(given: dict[str, Any]) -> tuple[tuple[str, ...], TokenizerSource, dict[str, str]]:
    """The manifests, the tokenizer, and the options for reading that were given."""
    manifests, tokenizers = given.pop("manifests"), given.pop("tokenizers")
    for pattern in manifests:
        for path in expand_shards(pattern):
            EXISTING_FILE.convert(path, None, click.get_current_context())
    if len(tokenizers) == 1 and ("=" not in tokenizers[0] or Path(tokenizers[0]).exists()):
        tokenizer = tokenizers[0]
    elif all("=" in entry for entry in tokenizers):
        tokenizer = dict(entry.split("=", 1) for entry in tokenizers)
    else:
        raise click.UsageError("Give each of several tokenizers as LANG=PATH.")
    given["prompt_format"] = given["prompt_format"] or prompt_format_of(tokenizer)
    return manifests, tokenizer, {key: value for key, value in given.items() if value}
