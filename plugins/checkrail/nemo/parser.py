"""The `input_cfg` type `checkrail_2d_filter`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from lhotse import CutSet
from nemo.collections.common.tokenizers import CanaryTokenizer, SentencePieceTokenizer
from nemo.utils import AppState, logging
from omegaconf import DictConfig

from checkrail.core.findings import NO_VALUE, VALUE, info, warning
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo.buckets.config import FILTER, FILTER_KEYS, read_rules, without_token_rates
from checkrail.nemo.buckets.rules import Rules
from checkrail.nemo.data.nemo_tokens import TokenCounter, load_tokenizer
from checkrail.nemo.data.tokens import model_files
from checkrail.nemo.loader import pitfalls
from checkrail.nemo.loader.accounts import Accounts
from checkrail.nemo.loader.context import LoaderContext, plain
from checkrail.nemo.loader.drop_reasons import DropRules
from checkrail.nemo.loader.filtering import FilteredExamples, is_first_rank
from checkrail.nemo.loader.sources import SourceOpener, inherited_defaults, mark_leaves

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
    own, context, report = plain(config), LoaderContext.of(config), Report()
    loader, inherited = context.settings(), inherited_defaults()
    if context.tokenizer_known and context.tokenizer is None and own.get("tokenizer") is None:
        loader = without_token_rates(loader, report)
    with Options(FILTER) as options:
        options.only(own, {*_OWN_KEYS, *inherited, *_ALSO_INHERITED})
        rules = read_rules(own, loader, options)
        if context.config is None and own.get("bins") is None:
            problem = "is not set, and the loader's config cannot be reached from this entry"
            remedy = "Put the entry in the loader's own input_cfg, not in a file, or give bins."
            options.refuse("bins", None, problem, remedy)
        sources = mark_leaves("input_cfg", own.get("input_cfg"), options)
        skip_bad = options.flag("skip_bad", own.get("skip_bad", False))
        verify_audio = options.flag("verify_audio", own.get("verify_audio", True))
        default_dir = Path(AppState().log_dir or "", "checkrail_report")
        report_dir = options.path("report_dir", own.get("report_dir") or default_dir).absolute()
        with options.including():
            count = _token_counter(own, loader, rules, context, options)

    accounts = Accounts(
        DropRules(rules, count, loader, skip_bad),
        report_dir,
        skip_bad,
        verify_audio,
        tags=(own.get("tags") or {}) | context.tags,
        removes_all=context.filter_removes_all(),
        selects_channel=loader.get("channel_selector") is not None,
    )
    opener = SourceOpener(accounts, rules.needs_tokens, report)
    inherited |= {key: value for key, value in own.items() if key not in _OWN_KEYS}
    mix, is_tarred = opener.open(sources, inherited)
    iterable = is_tarred or loader.get("force_iterable_dataset")
    accounts.streamed = bool(iterable and not loader.get("force_map_dataset"))

    _note_pitfalls(context, loader, rules, sources, report)
    _stop_reading_thread(context, report)
    if is_first_rank():
        accounts.writer.begin()
        report.log(logging)
    mixed = accounts.streams > 1 or not context.alone
    seed_pitfall = partial(pitfalls.seed_pitfall, loader, accounts.streamed, mixed)
    uncounted = len(rules.speeds) if context.estimates_bins() else 0
    return CutSet(
        FilteredExamples(mix, accounts, context.alone, uncounted, seed_pitfall)
    ), is_tarred


def _token_counter(
    own: dict[str, Any],
    loader: dict[str, Any],
    rules: Rules,
    context: LoaderContext,
    options: Options,
) -> TokenCounter | None:
    prompt_format = loader.get("prompt_format") or own.get("prompt_format")
    stated = own.get("prompt_format")
    if context.has_sampler and stated not in (None, loader.get("prompt_format")):
        problem, remedy = "differs from the loader's", "Set it on the loader alone."
        options.refuse("prompt_format", stated, problem, remedy)
    tokenizer = context.tokenizer
    if own.get("tokenizer") is not None:
        named = load_tokenizer(model_files(own["tokenizer"]), prompt_format)
        if tokenizer is None:
            tokenizer = named
        elif (
            type(tokenizer) is type(named) is SentencePieceTokenizer
            and tokenizer.vocab != named.vocab
        ):
            problem, remedy = (
                "is not the model's tokenizer",
                "Remove it; the filter uses the model's.",
            )
            options.refuse("tokenizer", own["tokenizer"], problem, remedy)
    # Without a tokenizer, NeMo buckets by the tokens that Lhotse cuts may hold already.
    stored_suffice = context.tokenizer_known and not rules.adds_limits
    if rules.needs_tokens and tokenizer is None and not stored_suffice:
        problem = "is needed for these bins or limits, and the loader's was not found"
        options.refuse("tokenizer", None, problem, "Give the model's tokenizer on the filter.")
    if (context.converter or "").endswith("_conversation"):
        if rules.needs_tokens:
            problem, remedy = "has other tokens than the filter sees", "Put it inside the filter."
            options.refuse("the entry above", context.converter, problem, remedy)
        return None
    is_used = rules.needs_tokens or rules.buckets.has_limits or loader.get("pretokenize", True)
    return TokenCounter(tokenizer, prompt_format) if tokenizer is not None and is_used else None


def _note_pitfalls(
    context: LoaderContext, loader: dict[str, Any], rules: Rules, sources: list[Any], report: Report
) -> None:
    if context.config is None:
        problem = "cannot reach the loader's config, so its report covers only its own limits"
        remedy = "Put the entry in the loader's input_cfg, and set concurrent_bucketing to false."
        report.add(warning("loader-unknown", FILTER, NO_VALUE, problem, remedy))
    if context.is_altered:
        problem = f"is inside an entry of type {VALUE}, whose changes its report leaves out"
        remedy = "Put that entry inside the filter."
        report.add(warning("loader-unknown", FILTER, context.converter, problem, remedy))
    for finding in pitfalls.ignored_sources(loader, sources) if context.alone else ():
        report.add(finding)
    prompted = isinstance(context.tokenizer, CanaryTokenizer)
    if prompted and rules.needs_tokens and loader.get("prompt_format") is None:
        report.add(pitfalls.prompt_pitfall())


def _stop_reading_thread(context: LoaderContext, report: Report) -> None:
    """Lhotse 1.33's sampler waits forever once its reading thread has died of any exception.

    That thread also runs NeMo's own steps, whose errors the filter cannot catch. NeMo reads the
    key after it has called this parser, and offers no other way to choose.
    """
    config = context.config
    if config is None or not config.get("concurrent_bucketing"):
        return
    if config.get("use_bucketing") or config.get("bucket_duration_bins") is not None:
        config.concurrent_bucketing = False
        problem = "turned off the loader's concurrent_bucketing, with which any error would hang"
        remedy = "Set it to false in the config, and nothing is changed."
        report.add(info("reading-thread", FILTER, NO_VALUE, problem, remedy))
