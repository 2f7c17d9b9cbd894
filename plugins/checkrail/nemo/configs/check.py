"""What `checkrail nemo check` does: foresee what a run will make of each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from checkrail.core.codes import BAD_CONFIG, BAD_OPTION
from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import Finding, quoted
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.buckets.rules import FORESEEN, REMEDIES, Copy, Rules
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.training_config import DataSource, Loader, TrainingConfig
from checkrail.nemo.configs.transcripts import Transcripts
from checkrail.nemo.data.audio import inspect_audio, several_channels
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.loader import pitfalls
from checkrail.nemo.loader.tally import KEPT, Tally, excess_of_drops

_DROP_CODES = {code.name: code for code in FORESEEN}
_LOADERS = ("train_ds", "validation_ds", "test_ds")
_SIGNS_OF_A_LOADER = (
    "input_cfg",
    "bucket_duration_bins",
    "batch_size",
    "batch_duration",
    *pitfalls.SOURCE_KEYS,
)


class NoTokenizerError(BadValueError):
    """The command was not given what this config needs."""


def check_rows(corpus: Corpus, audio: bool, report: Report) -> Tally:
    """Check manifests for which there is no config."""
    tally = Tally()
    for row, _ in _counted(corpus, audio, False, report):
        tally.add(KEPT, row.fields["duration"])
    return tally


def check_with_config(
    config: TrainingConfig,
    manifests: Sequence[str],
    tokenizer: Any,
    reading: dict[str, Any],
    audio: bool,
    report: Report,
) -> Tally:
    """Check these manifests under a config, or with none given, those that it trains on."""
    loaders = config.loaders()
    if not loaders or not any(key in loaders[0].settings for key in _SIGNS_OF_A_LOADER):
        raise BAD_CONFIG.refusal(
            place=config.path,
            problem="It has no loader.",
            remedy="Give a training config with model.train_ds, or a bucket plan.",
        )
    sources = []
    try:
        sources = [source for loader in loaders for source in loader.sources()]
        for finding in _config_findings(config, loaders, sources):
            report.add(finding)
    except CheckrailError as refusal:
        # The config's own data may be on another machine.
        if not manifests:
            raise
        cause = refusal.findings[0]
        finding = codes.SOURCES_UNCHECKED(
            place=cause.place,
            problem=f"{cause.problem} The config's sources were not checked.",
            remedy=cause.remedy,
        )
        report.add(finding)
    if manifests:
        named = {source.name: source for source in sources}
        sources = [
            named.get(path) or replace(loaders[0].any_source(), name=path, manifests=(path,))
            for path in manifests
        ]
    if not sources:
        raise codes.NO_ROWS.refusal(
            place=config.path,
            problem="It names no data.",
            remedy="Give the manifests on the command line.",
        )
    texts = Transcripts(config, report)
    tallies = [_check_source(config, s, tokenizer, reading, audio, texts) for s in sources]
    texts.finish()
    return Tally.of(tallies)


def _config_findings(
    config: TrainingConfig, loaders: list[Loader], sources: list[DataSource]
) -> Iterator[Finding]:
    cure = f"`checkrail nemo adopt {config.path}` sets all that the filter needs."
    in_model = _LOADERS[0] in loaders[0].keys
    for name in _LOADERS if in_model else _LOADERS[:1]:
        if not in_model or FILTER in str(config.content.get("model", config.content).get(name)):
            loader = config.loader(name)
            if not loader.uses_lhotse and any(
                s.own for p in config.loaders(name) for s in p.sources()
            ):
                problem = "Its filter would never run, as use_lhotse is not true."
                yield codes.FILTER_UNUSED(place=loader.place, problem=problem, remedy=cure)
            elif loader.settings.get("multi_config") and FILTER in str(
                loader.settings.get("input_cfg")
            ):
                problem = "Its filter would never run, as multi_config reads only its parts."
                yield codes.FILTER_UNUSED(place=loader.place, problem=problem, remedy=cure)
    for loader in loaders:
        own = [source for source in sources if source.loader is loader]
        settings = loader.settings
        if in_model and not any(source.own for source in own):
            problem = "It has no filter, so training would drop rows without a word."
            yield codes.NO_FILTER(place=loader.place, problem=problem, remedy=cure)
        if not loader.uses_lhotse:
            continue
        if settings.get("input_cfg") is not None:
            yield from pitfalls.ignored_sources(
                settings, [source.name for source in own] + [settings["input_cfg"]]
            )
        if own:
            streamed = any(s.streamed for s in own) or bool(settings.get("force_iterable_dataset"))
            streamed = streamed and not settings.get("force_map_dataset")
            # A trainer that takes all devices may well find several.
            if found := pitfalls.seed_pitfall(
                settings, streamed, len(own) > 1, config.ranks() or 2
            ):
                yield found
        if (
            in_model
            and config.get(*config.model_keys, "prompt_format")
            and not settings.get("prompt_format")
        ):
            yield pitfalls.prompt_pitfall()


def _check_source(
    config: TrainingConfig,
    source: DataSource,
    tokenizer: Any,
    reading: dict[str, Any],
    audio: bool,
    transcripts: Transcripts,
) -> Tally:
    settings, tally, report = source.loader.settings, Tally(), transcripts.report
    if settings.get("use_multimodal_sampling") or not source.manifests:
        what = "use_multimodal_sampling" if source.manifests else source.name
        finding = BAD_OPTION(
            place=source.loader.place,
            problem=f"This check does not cover {what}.",
            remedy="Run the filter with metadata_only.",
            value=what,
        )
        report.add(finding)
        return tally
    rules, given = source.rules(), tokenizer or source.own.get("tokenizer")
    with tokenizer_files(config, given) as files:
        if rules.needs_tokens and not files:
            finding = BAD_OPTION(
                place=config.path, problem="It names no tokenizer.", remedy="Give --tokenizer."
            )
            raise NoTokenizerError(finding)
        corpus = source.corpus(files, rules.needs_tokens, **reading)
        selects = settings.get("channel_selector") is not None
        counted = _counted(corpus, audio and not source.streamed, selects, report)
        with tokenizer_files(config, given, characters=True) as vocabulary:
            inspect = transcripts.inspector(replace(corpus, tokenizer=vocabulary), rules)
        for texts in _by_utterance(counted):
            copies = _foresee(texts, source, rules, tally, report)
            for row, _ in texts:
                inspect(row, [c for c in copies if c.part.partition(", window")[0] == row.place])
    if tally.read and (excess := excess_of_drops(source.name, tally, rules.max_drop_share)):
        report.add(excess)
    return tally


def _counted(
    corpus: Corpus, audio: bool, selects_channel: bool, report: Report
) -> Iterator[tuple[Row, int]]:
    rows = corpus.good_rows(report)
    rows = corpus.with_translations(_with_audio(rows, selects_channel, report) if audio else rows)
    return chain.from_iterable(zip(*block, strict=True) for block in corpus.counted(rows, report))


def _by_utterance(counted: Iterator[tuple[Row, int]]) -> Iterator[list[tuple[Row, int]]]:
    """Each row together with its translations."""
    texts: list[tuple[Row, int]] = []
    for row, tokens in counted:
        if texts and row.translation is None:
            yield texts
            texts = []
        texts.append((row, tokens))
    if texts:
        yield texts


def _foresee(
    texts: list[tuple[Row, int]], source: DataSource, rules: Rules, tally: Tally, report: Report
) -> list[Copy]:
    reason = source.field_reason
    copies, _ = rules.settle(
        lambda these: [
            copy
            for row, tokens in texts
            for copy in these.copies(row.place, row.fields["duration"], tokens, reason(row))
        ]
    )
    for copy in copies:
        tally.add(copy.reason or KEPT, copy.seconds)
        if copy.reason is not None:
            speed = f" at speed {copy.speed}" if copy.speed != 1 else ""
            tokens = f" and {copy.tokens} tokens" if rules.needs_tokens else ""
            name = texts[0][0].fields.get("audio_filepath")
            row = "The row" if name is None else quoted(name)
            finding = _DROP_CODES[copy.reason](
                place=copy.part,
                problem=f"{row} would be dropped{speed}, with {copy.seconds:g} s{tokens}.",
                remedy=REMEDIES[copy.reason],
                value=name,
            )
            report.add(finding)
    return copies


def _with_audio(rows: Iterator[Row], selects_channel: bool, report: Report) -> Iterator[Row]:
    for row in rows:
        # The audio of a tarred manifest is inside its tar files.
        if "shard_id" not in row.fields:
            row.fields["duration"], channels, finding = inspect_audio(row)
            if channels > 1 and not selects_channel:
                report.add(several_channels(row.place, channels))
            if finding is not None:
                report.add(finding)
                if finding.severity == "error":
                    continue
        yield row
