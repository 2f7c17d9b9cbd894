"""The `input_cfg` type `checkrail_2d_filter`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from lhotse import CutSet
from nemo.collections.common.tokenizers import CanaryTokenizer, SentencePieceTokenizer
from nemo.utils import logging
from omegaconf import DictConfig

from checkrail.core.errors import BadValueError
from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.config import FILTER, FILTER_KEYS, read_rules
from checkrail.nemo.buckets.rules import Rules
from checkrail.nemo.data.config_files import InputEntry, LoaderConfig
from checkrail.nemo.data.nemo_tokens import TokenCounter, load_tokenizer
from checkrail.nemo.data.tokens import model_files
from checkrail.nemo.loader import pitfalls
from checkrail.nemo.loader.context import LoaderContext, plain
from checkrail.nemo.loader.diagnostics import FilterDiagnostics
from checkrail.nemo.loader.drop_reasons import DropRules
from checkrail.nemo.loader.dry_run import current_dry_run
from checkrail.nemo.loader.filtering import FilteredExamples, is_first_rank
from checkrail.nemo.loader.report_folder import begin_report
from checkrail.nemo.loader.sources import SourceOpener, inherited_defaults, mark_leaves, own_sources

_OWN_KEYS = (
    *FILTER_KEYS,
    *("type", "weight", "tags", "input_cfg", "tokenizer", "prompt_format"),
    *("skip_bad", "verify_audio", "report_dir"),
)
# These are handed down to the sources too, on the versions of NeMo that do not.
_ALSO_INHERITED = (
    *("audio_locator_tag", "slice_length", "tarred_random_access", "reweight_temperature"),
    *("force_map_dataset", "force_iterable_dataset"),
)


def read_filtered(config: DictConfig) -> tuple[CutSet, bool]:
    """NeMo calls this for an entry of type `checkrail_2d_filter`. docs/nemo.md has its keys."""
    own = plain(config)
    context = LoaderContext.of(config)
    loader = context.settings()
    inherited = inherited_defaults()
    report = Report()
    with Options(FILTER) as options:
        options.only(own, {*_OWN_KEYS, *inherited, *_ALSO_INHERITED})
        rules = read_rules(own, loader, options)
        entries = own.get("input_cfg")
        if entries is None and context.alone:
            entries = own_sources(loader)
        sources = mark_leaves("input_cfg", entries, options)
        skip_bad = options.flag("skip_bad", own.get("skip_bad", False))
        verify_audio = options.flag("verify_audio", own.get("verify_audio", True))
        report_dir = None
        if own.get("report_dir"):
            report_dir = options.path("report_dir", own["report_dir"])
        with options.including():
            count = _token_counter(own, loader, rules, context, options)
    _refuse_pitfalls(context, own, loader, rules, sources)

    selects_channel = loader.get("channel_selector") is not None
    dry_run = current_dry_run.get()
    # A dry run goes past bad rows, so that one pass finds them all.
    skip_bad = skip_bad or dry_run is not None
    diagnostics = FilterDiagnostics(
        DropRules(rules, count, loader, skip_bad),
        report_dir=Path(),
        skip_bad=skip_bad,
        verify_audio=verify_audio,
        tags=(own.get("tags") or {}) | context.tags,
        removes_all=context.filter_removes_all(),
        needs_mono=verify_audio and not (context.converter or selects_channel),
        watches_audio=context.has_sampler and dry_run is None,
        dry_run=dry_run,
    )
    opener = SourceOpener(diagnostics, rules.needs_tokens or context.reads_text, report)
    inherited |= {key: value for key, value in own.items() if key not in _OWN_KEYS}
    mix, is_tarred = opener.open(sources, inherited)
    iterable = is_tarred or loader.get("force_iterable_dataset")
    diagnostics.streamed = bool(iterable and not loader.get("force_map_dataset"))

    if dry_run is not None:
        diagnostics.drop_rules.ctc = dry_run.ctc
        dry_run.report.merge(_without_skipped_rows(report))
        return CutSet(FilteredExamples(mix, diagnostics, context.alone, 0, None)), is_tarred

    _stop_reading_thread(context.config, report)
    diagnostics.report_dir = begin_report(report_dir, opener.paths)
    if is_first_rank():
        report.log(logging)
    seed_pitfall = None
    if context.has_sampler:
        mixed = diagnostics.streams > 1 or not context.alone
        seed_pitfall = partial(pitfalls.seed_pitfall, loader, diagnostics.streamed, mixed)
    uncounted = 0
    if context.estimates_bins():
        # The sampler reads the data once for each speed before training starts.
        uncounted = len(rules.speeds)
    examples = FilteredExamples(mix, diagnostics, context.alone, uncounted, seed_pitfall)
    return CutSet(examples), is_tarred


def _without_skipped_rows(report: Report) -> Report:
    """A dry run reports each bad row when it meets it, so the manifest's check must not as well."""
    rest = Report()
    kept = {
        code.name for code in (codes.OFFSET_WITH_RATE, codes.SAMPLING_RATE, codes.NO_TRANSCRIPT)
    }
    rest.findings = [finding for finding in report.findings if finding.code in kept]
    rest.counts.update({kind: count for kind, count in report.counts.items() if kind[1] in kept})
    return rest


def _token_counter(
    own: InputEntry,
    loader: LoaderConfig,
    rules: Rules,
    context: LoaderContext,
    options: Options,
) -> TokenCounter | None:
    prompt_format = loader.get("prompt_format") or own.get("prompt_format")
    stated = own.get("prompt_format")
    if context.has_sampler and stated not in (None, loader.get("prompt_format")):
        options.refuse(
            "prompt_format",
            stated,
            problem=f"{quoted(stated)} differs from the loader's.",
            remedy="Set it on the loader alone.",
        )
    tokenizer = context.tokenizer
    if own.get("tokenizer") is not None:
        named = load_tokenizer(model_files(own["tokenizer"]), prompt_format)
        if tokenizer is None:
            tokenizer = named
        elif (
            type(tokenizer) is type(named) is SentencePieceTokenizer
            and tokenizer.vocab != named.vocab
        ):
            options.refuse(
                "tokenizer",
                own["tokenizer"],
                problem=f"{quoted(own['tokenizer'])} is not the model's tokenizer.",
                remedy="Remove it; the filter uses the model's.",
            )
    # Without a tokenizer, NeMo buckets by the tokens that Lhotse cuts may hold already.
    stored_suffice = context.tokenizer_known and not rules.adds_limits
    if rules.needs_tokens and tokenizer is None and not stored_suffice:
        options.refuse(
            "tokenizer",
            None,
            problem="These bins or limits are in tokens, and the loader's tokenizer was not found.",
            remedy="Give the model's tokenizer on the filter, or remove limits such as max_tps.",
        )
    if context.converter is not None:
        if rules.needs_tokens:
            options.refuse(
                "the entry above",
                context.converter,
                problem=f"{quoted(context.converter)} has other tokens than the filter sees.",
                remedy="Put it inside the filter.",
            )
        return None
    is_used = rules.needs_tokens or rules.buckets.has_limits or loader.get("pretokenize", True)
    if tokenizer is None or not is_used:
        return None
    return TokenCounter(tokenizer, prompt_format)


def _refuse_pitfalls(
    context: LoaderContext,
    own: InputEntry,
    loader: LoaderConfig,
    rules: Rules,
    sources: Sequence[object],
) -> None:
    found = []
    if context.alone:
        found += pitfalls.ignored_sources(loader, sources)
    has_prompt = loader.get("prompt_format") or own.get("prompt_format")
    if isinstance(context.tokenizer, CanaryTokenizer) and rules.needs_tokens and not has_prompt:
        found.append(pitfalls.prompt_pitfall())
    if found:
        raise BadValueError(*found)


def _stop_reading_thread(config: DictConfig, report: Report) -> None:
    """Turn off `concurrent_bucketing`, with which any error hangs the run.

    Lhotse's producer thread catches only `StopIteration`. After any other exception, the sampler
    waits forever for its buckets to fill. That thread also runs NeMo's own steps, whose errors the
    filter cannot catch. NeMo reads the key after it has called this parser.
    https://github.com/lhotse-speech/lhotse/blob/v1.33.0/lhotse/dataset/sampling/dynamic_bucketing.py#L743-L770
    """
    if not config.get("concurrent_bucketing"):
        return
    if config.get("use_bucketing") or config.get("bucket_duration_bins") is not None:
        config.concurrent_bucketing = False
        report.add(
            codes.READING_THREAD(
                place=FILTER,
                problem="It turned off the loader's concurrent_bucketing, with which errors hang.",
                remedy="Set it to false in the config, and nothing is changed.",
            )
        )
