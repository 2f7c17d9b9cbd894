"""`checkrail nemo`. Imports NeMo only for a prompt format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import click

from checkrail.core.checking import EXISTING_FILE, NEW_FILE, checking, json_option
from checkrail.core.errors import CheckrailError
from checkrail.core.files import atomic_write
from checkrail.core.plots import plot
from checkrail.nemo.corpus import Corpus
from checkrail.nemo.costs import DEFAULT_BUDGET, CostModel, bucket_numbers, forecast
from checkrail.nemo.lengths import Lengths
from checkrail.nemo.lint import TrainingConfig, lint
from checkrail.nemo.manifest import expand_shards
from checkrail.nemo.plans import METHODS, Plan, Planner
from checkrail.nemo.tokens import model_files

_MOST_POINTS = 20_000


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
            help="A SentencePiece model or its folder. Repeat it for an aggregate tokenizer.",
        ),
        click.argument("manifests", nargs=-1, required=True, metavar="MANIFEST..."),
    ):
        command = option(command)
    return command


@click.group()
def group() -> None:
    """Check speech manifests, and estimate 2D buckets."""


@group.command("check")
@_corpus_options
@click.option("--config", type=EXISTING_FILE, help="Say what this config or plan would drop.")
@click.option("--no-audio", is_flag=True, help="Do not look at the audio files.")
@json_option
def check_manifests(config: Path | None, no_audio: bool, as_json: bool, **given: Any) -> None:
    """Check every row of each MANIFEST, and its audio file."""
    with checking(as_json) as check:
        training = None if config is None else TrainingConfig.read(config)
        corpus = _corpus(given, training)
        if training is not None and not corpus.tokenizer:
            raise click.UsageError(f"{config} names no tokenizer: give --tokenizer.")
        tally = lint(corpus, training, not no_audio, check.report)
        check.summary = tally.to_plain()
        check.text.append(str(tally))


@group.command(context_settings={"show_default": True})
@_corpus_options
@click.option("--buckets", type=int, default=30, help="The most bins in all.")
@click.option("--output", "-o", type=NEW_FILE, help="Write the YAML here, not to the terminal.")
@click.option("--method", type=click.Choice(METHODS), default=METHODS[0])
@click.option("--sub-buckets", type=int, default=2, help="Bins a group under equal occupancy.")
@click.option("--audio-weight", type=float, default=0.5, help="Audio padding against tokens'.")
@click.option("--outlier-deviations", type=float, default=4.0, help="Where token rates are cut.")
@click.option("--min-duration", type=float, default=0.0, help="As in the training config.")
@click.option("--max-duration", type=float, help="As in the training config.")
@click.option("--perturb-speed", is_flag=True, help="Cover the copies that this option makes.")
@click.option(
    "--budget", type=float, help=f"A batch's cost in seconds.  [default: {DEFAULT_BUDGET:g}]"
)
@click.option(
    "--fits",
    type=(click.IntRange(1), click.FloatRange(0, min_open=True), click.IntRange(0)),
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
    output: Path | None,
    budget: float | None,
    fits: tuple[int, float, int] | None,
    skip_bad: bool,
    plot_file: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Write bucket_duration_bins and bucket_batch_size for the rows of each MANIFEST."""
    if not given["tokenizers"]:
        raise click.UsageError("Give --tokenizer.")
    if budget is not None and (fits or not 0 < budget < float("inf")):
        raise click.UsageError("Give a --budget above 0, or --fits, but not both.")
    try:
        model = CostModel(**{field.name: given.pop(field.name) for field in fields(CostModel)})
        planner = Planner(**{field.name: given.pop(field.name) for field in fields(Planner)})
    except CheckrailError as refusal:
        raise click.UsageError(str(refusal)) from None
    budget = fits[0] * model.cost(*fits[1:]) if fits else budget or DEFAULT_BUDGET
    with checking(as_json) as check:
        check.report.skip_bad = skip_bad
        corpus = _corpus(given)
        if output is not None and output.resolve() in [path.resolve() for path in corpus.files]:
            raise click.UsageError(f"--output {output} is one of the inputs.")
        everything = corpus.lengths(check.report)
        lengths = planner.select(everything)
        even = planner.buckets - planner.buckets % planner.sub_buckets or planner.sub_buckets
        baseline = replace(planner, method=METHODS[1], buckets=even)
        plans = {each.method: each.plan(lengths) for each in (baseline, planner)}
        check.text += [
            f"{everything.count:,} rows; {lengths.count:,} at the given speeds and durations.",
            f"{'expected on these rows':<24}{'bins':>5}"
            f"{'padding':>9}{'audio':>8}{'tokens':>8}{'dropped':>9}",
        ]
        for method, plan in plans.items():
            each = forecast(lengths, plan.buckets, model.batch_sizes(plan.bins, budget))
            check.summary[method] = {"bins": len(plan.bins), **asdict(each)}
            check.text.append(
                f"{method:<24}{len(plan.bins):>5}{each.padding:>9.2%}"
                f"{each.audio_padding:>8.2%}{each.token_padding:>8.2%}{each.dropped:>9.2%}"
            )
        plan = plans[planner.method]
        sizes = model.batch_sizes(plan.bins, budget)
        check.summary |= {"bucket_duration_bins": plan.bins, "bucket_batch_size": sizes}
        check.text.append(f"Batch sizes come from a cost model at {budget:g} s a batch: try them.")
        if output is None:
            check.text.append(plan.to_yaml(sizes))
        else:
            with atomic_write(output) as file:
                file.write(plan.to_yaml(sizes).encode())
            check.text.append(f"Wrote {output}")
        if plot_file is not None:
            _plot_plan(plot_file, lengths, plan)


def _corpus(given: dict[str, Any], training: TrainingConfig | None = None) -> Corpus:
    manifests, tokenizers = given.pop("manifests"), given.pop("tokenizers")
    for path in (path for pattern in manifests for path in expand_shards(pattern)):
        EXISTING_FILE.convert(path, None, click.get_current_context())
    if len(tokenizers) == 1 and ("=" not in tokenizers[0] or Path(tokenizers[0]).exists()):
        tokenizer = tokenizers[0]
    elif all("=" in entry for entry in tokenizers):
        tokenizer = dict(entry.split("=", 1) for entry in tokenizers)
    else:
        raise click.UsageError("Give each of several tokenizers as LANG=PATH.")
    if training is not None:
        tokenizer = tokenizer or training.tokenizer
    reading = {**(training.reading if training else {}), **{k: v for k, v in given.items() if v}}
    return Corpus(manifests, model_files(tokenizer) if tokenizer else {}, **reading)


def _plot_plan(path: Path, lengths: Lengths, plan: Plan) -> None:
    dropped = bucket_numbers(lengths, plan.buckets) < 0
    with plot(path, (10, 6)) as axes:
        for cells, style in (
            (lengths[~dropped], {"s": 3, "c": "tab:blue", "alpha": 0.35, "label": "kept"}),
            (lengths[dropped], {"s": 24, "c": "tab:red", "marker": "x", "label": "dropped"}),
        ):
            shown = cells[:: len(cells.rows) // _MOST_POINTS + 1]
            style["label"] = f"{style['label']}: {cells.count:,} rows"
            axes.scatter(shown.seconds, shown.tokens, **style)
        edges = [0.0, *sorted({seconds for seconds, _ in plan.bins})]
        for seconds, tokens in plan.bins:
            left = edges[edges.index(seconds) - 1]
            axes.plot([left, left, seconds, seconds], [0, tokens, tokens, 0], "k", linewidth=0.5)
        axes.set(xlabel="seconds", ylabel="tokens", xlim=0, ylim=0)
        axes.legend(loc="upper left")
