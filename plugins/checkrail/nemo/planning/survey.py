"""Read a loader's data with the code that training runs, and say what becomes of each row."""

from __future__ import annotations

import tempfile
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo.collections.asr.parts.preprocessing.perturb import process_augmentations
from nemo.collections.common.data.lhotse import cutset

import checkrail
from checkrail.core.codes import BAD_OPTION
from checkrail.core.console.progress import progress
from checkrail.core.errors import BadValueError
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.config import FILTER, read_rules
from checkrail.nemo.buckets.mix import Mix, Part
from checkrail.nemo.buckets.rules import Copy
from checkrail.nemo.configs.lhotse_loaders import behind_filter, filters_in
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.training_config import Loader, TrainingConfig
from checkrail.nemo.data.config_files import InputEntry, LoaderConfig
from checkrail.nemo.data.lengths import Lengths
from checkrail.nemo.data.nemo_tokens import Example, load_tokenizer
from checkrail.nemo.data.tokens import TokenizerSource
from checkrail.nemo.loader import pitfalls
from checkrail.nemo.loader.diagnostics import FilterDiagnostics, Origin, Source, reading_source
from checkrail.nemo.loader.dry_run import DryRun, dry_running
from checkrail.nemo.loader.graph import in_turn, shares_of
from checkrail.nemo.loader.sources import entries_of
from checkrail.nemo.loader.streams import Stream
from checkrail.nemo.loader.tally import KEPT, Tally, excess_of_drops
from checkrail.nemo.model.building import explained
from checkrail.nemo.older import bins
from checkrail.nemo.older.rows import Reader, Rows, RowScan
from checkrail.nemo.older.settings import Settings
from checkrail.nemo.planning.transcripts import Transcripts


class NoTokenizerError(BadValueError):
    """The command was not given what this config needs."""


@dataclass
class Survey:
    tally: Tally
    make_mix: Callable[[], Mix]
    streamed: bool = False
    mixed: bool = False

    @cached_property
    def mix(self) -> Mix:
        return self.make_mix()


@dataclass(kw_only=True)
class OlderSurvey(Survey):
    rows: Rows


@dataclass(frozen=True)
class Surveyor:
    config: TrainingConfig
    report: Report
    tokenizer: TokenizerSource | None = None
    """Takes the place of the config's."""

    audio: bool = True
    for_training: bool = True
    """Whether to hold rows against the model. Without, only their lengths are read."""

    def of_older(self, loader: Loader, settings: Settings) -> OlderSurvey:
        with explained(f"{loader.place}.augmentor", problem="NeMo cannot build it."):
            augmentor = process_augmentations(loader.settings.get("augmentor"))
        has_tokens = self.for_training or self.tokenizer is not None
        with tokenizer_files(self.config, self.tokenizer, characters=has_tokens) as files:
            texts = self._transcripts(files)

        def longest(seconds: float) -> float:
            if not augmentor:
                return float(seconds)
            return augmentor.max_augmentation_length(seconds)

        reader = Reader(
            texts.encode_row,
            longest,
            selects_channel=loader.settings.get("channel_selector") is not None,
            ctc=texts.ctc,
            most_tokens=texts.most_tokens,
        )

        def on_drop(source: str, reason: str, drop: dict[str, Any]) -> None:
            copy = Copy("", 1, drop["duration"], drop["tokens"], reason)
            texts.dropped(drop["place"], drop["name"], copy)

        found = Report(skip_bad=self.report.skip_bad or settings.section.skip_bad)
        if not self.for_training:
            settings = replace(settings, section=replace(settings.section, max_drop_share=1))
        with tempfile.TemporaryDirectory() as folder:
            scan = RowScan(settings, reader, found, on_drop)
            rows = scan.run(Path(folder), open_audio=self.audio and settings.section.verify_audio)
        self.report.merge(found)
        texts.finish()
        tally, kept = Tally.of(rows.drops), rows.kept
        tally.add(KEPT, float(rows.seconds[kept].sum()) / reader.longest(1.0), len(kept))
        return OlderSurvey(tally, lambda: bins.mix_of(rows, settings), rows=rows)

    def of_lhotse(self, loader: Loader) -> Survey:
        checkrail.register("nemo")
        settings = filtered(loader)
        own = next(filters_in(settings["input_cfg"]))
        given = self.tokenizer or own.get("tokenizer")
        with Options(loader.place) as options:
            needs_tokens = read_rules(own, settings, options).needs_tokens
        with tokenizer_files(self.config, given) as files:
            if needs_tokens and not files:
                finding = BAD_OPTION(
                    place=self.config.path,
                    problem="It names no tokenizer.",
                    remedy="Give --tokenizer.",
                )
                raise NoTokenizerError(finding)
            prompt = settings.get("prompt_format") or own.get("prompt_format")
            tokenizer = load_tokenizer(files, prompt) if files else None
        with tokenizer_files(self.config, given, characters=self.for_training) as files:
            texts = self._transcripts(files)
        found = Report(skip_bad=self.report.skip_bad or bool(own.get("skip_bad")))
        seen = _Seen(texts, found, bool(settings.get("use_multimodal_sampling")))
        ctc = None
        if texts.ctc is not None:
            ctc = texts.ctc, texts.encode
        dry_run = DryRun(tokenizer, bool(files), found, seen.add, ctc)
        is_finite = bool(settings.get("force_finite") or settings.get("metadata_only"))
        settings["slice_length"] = None
        if not self.audio:
            settings["metadata_only"] = True
        try:
            with dry_running(dry_run, settings, loader.place) as config:
                with reading_source(loader.place):
                    cuts, streamed = cutset.read_cutset_from_config(config)
                shares = {each.source: share for each, share in shares_of(cuts, Stream)}
                with progress("Reading rows", None, "row") as bar, reading_source(loader.place):
                    for _ in in_turn(cuts, Stream):
                        bar.update()
        finally:
            self.report.merge(found)
        texts.finish()
        if self.for_training and not found.total("error"):
            for source, tally in seen.tallies.items():
                excess = excess_of_drops(source.name, tally, seen.limits[source])
                if excess is not None:
                    self.report.add(excess)
        is_iterable = streamed or settings.get("force_iterable_dataset")
        return Survey(
            Tally.of(seen.tallies.values()),
            lambda: seen.mix(shares, is_finite, loader.place),
            streamed=bool(is_iterable and not settings.get("force_map_dataset")),
            mixed=len(shares) > 1,
        )

    def _transcripts(self, files: dict[str, Path]) -> Transcripts:
        if self.for_training:
            return Transcripts.of_model(self.config, files, self.report)
        return Transcripts(files, Report())


def filtered(loader: Loader) -> LoaderConfig:
    """The loader's settings, with every source behind a filter."""
    settings = {key: value for key, value in loader.settings.items() if value != "???"}
    reads_own_paths = settings.get("input_cfg") in (None, [{"type": FILTER}])
    if reads_own_paths and all(settings.get(key) is None for key in pitfalls.SOURCE_KEYS):
        raise codes.NO_ROWS.refusal(
            place=loader.place,
            problem="It names no data.",
            remedy=f"Add {'.'.join([*loader.keys, 'manifest_filepath'])}=PATH to the command.",
        )
    if settings.get("input_cfg") is None:
        return settings | behind_filter(settings, None)
    entries = _without_files(settings["input_cfg"], loader.place)
    if not any(filters_in(entries)):
        return settings | behind_filter(settings, entries)
    return settings | {"input_cfg": _all_filtered(entries)}


def _without_files(entries: object, place: str) -> list[InputEntry]:
    """An `input_cfg` in which each path of an `input_cfg` file is replaced by its entries."""
    with Options(place) as options:
        listed = options.sequence("input_cfg", entries_of(entries))
        listed = [options.mapping("an entry of input_cfg", entry) for entry in listed]
    result = []
    for entry in listed:
        if entry.get("input_cfg"):
            entry = entry | {"input_cfg": _without_files(entry["input_cfg"], place)}
        result.append(entry)
    return result


def _all_filtered(entries: list[InputEntry]) -> list[InputEntry]:
    result = []
    for entry in entries:
        if not any(filters_in([entry])):
            entry = {"type": FILTER, "weight": entry.get("weight"), "input_cfg": [entry]}
        elif entry["type"] != FILTER:
            entry = entry | {"input_cfg": _all_filtered(entry["input_cfg"])}
        result.append(entry)
    return result


@dataclass
class _Seen:
    """What the filter told of each source."""

    texts: Transcripts
    report: Report
    in_tokens: bool
    tallies: dict[Source, Tally] = field(default_factory=lambda: defaultdict(Tally))
    limits: dict[Source, float | None] = field(default_factory=dict)
    rows: dict[Source, int] = field(default_factory=lambda: defaultdict(int))
    lengths: dict[Source, array[float]] = field(default_factory=lambda: defaultdict(_doubles))

    def add(
        self,
        diagnostics: FilterDiagnostics,
        source: Source,
        origin: Origin,
        example: Example | None,
        copies: Sequence[Copy],
    ) -> None:
        self.rows[source] += 1
        self.limits[source] = diagnostics.drop_rules.rules.max_drop_share
        for copy in copies:
            self.tallies[source].add(copy.reason or KEPT, copy.seconds)
            if copy.reason is not None:
                self.texts.dropped(origin.place + copy.part, origin.name, copy)
            elif not self.in_tokens:
                self.lengths[source].extend((copy.seconds, copy.tokens or 0))
            most = self.texts.most_tokens
            if copy.reason is None and most is not None and (copy.tokens or 0) > most:
                self.report.add(codes.past_decoder(origin.place, copy.tokens or 0, most))
        if example is not None:
            for part, text in diagnostics.drop_rules.texts_of(example):
                kept = [copy for copy in copies if copy.text_part == part and not copy.reason]
                if not kept:
                    continue
                for each in getattr(text, "supervisions", ()):
                    self.texts.inspect(origin.place + part, each.text or "", each.language, kept)
            if self.in_tokens:
                for caps in diagnostics.drop_rules.lengths_of(example):
                    self.lengths[source].extend(caps)

    def mix(self, shares: dict[Source, float], is_finite: bool, place: str) -> Mix:
        """Weights apply before any row is dropped. In a finite mix, each row comes once."""
        parts = []
        for source, share in shares.items():
            pairs, rows = self.lengths[source], self.rows[source]
            if share and not pairs:
                raise codes.NO_ROWS.refusal(
                    place=source.name,
                    problem=f"None of its {rows:,} rows is within the loader's limits.",
                    remedy="Widen them, or leave this source out.",
                    value=rows,
                )
            if share:
                lengths = Lengths.of([(pairs[::2], pairs[1::2])])
                weight = 1 if is_finite else share / rows
                parts.append(Part(source.name, lengths, rows, weight))
        if not parts:
            raise codes.NO_ROWS.refusal(
                place=place,
                problem="All its sources have a weight of 0.",
                remedy="Give one a weight.",
            )
        return Mix(parts, self.in_tokens, is_2d=any(part.lengths.tokens.any() for part in parts))


def _doubles() -> array[float]:
    return array("d")
