"""The `input_cfg` type `checkrail_2d_filter`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from lhotse import CutSet
from nemo.collections.common.data.lhotse import cutset, dataloader
from nemo.collections.common.tokenizers import SentencePieceTokenizer
from nemo.utils import AppState, logging
from omegaconf import DictConfig, OmegaConf

from checkrail.core.callers import variables_of_callers
from checkrail.core.options import Options
from checkrail.nemo.buckets.config import FILTER, FILTER_KEYS, read_rules
from checkrail.nemo.data.nemo_tokens import TokenCounter, load_tokenizer
from checkrail.nemo.data.tokens import model_files
from checkrail.nemo.loader.drop_reasons import DropRules
from checkrail.nemo.loader.filtering import Settings
from checkrail.nemo.loader.prefetch import Prefetched
from checkrail.nemo.loader.report_writer import writer_for
from checkrail.nemo.loader.sources import Tree

_OWN_KEYS = (
    *FILTER_KEYS,
    *("type", "weight", "tags", "input_cfg", "tokenizer", "prompt_format"),
    *("skip_bad", "verify_audio", "report_dir"),
)
_LOADER_DEFAULTS = dataclasses.asdict(dataloader.LhotseDataLoadingConfig())
# NeMo copies these from the loader to each entry, where they may also be set.
_INHERITED_KEYS = (
    *("shuffle", "shard_seed", "text_field", "lang_field", "metadata_only", "force_finite"),
    *("max_open_streams", "audio_locator_tag", "token_equivalent_duration", "slice_length"),
    *("skip_missing_manifest_entries", "tarred_random_access", "reweight_temperature"),
    *("force_map_dataset", "force_iterable_dataset"),
)


def read_filtered(config: DictConfig) -> tuple[CutSet, bool]:
    """NeMo gives a parser only its own entry. The loader's config, tokenizer and rank are read
    from the call that is building the sampler, so that a user need not state them again.
    """
    call = next(variables_of_callers(dataloader.__name__, "tokenizer"), {})
    own, loader = _plain(config), _plain(call.get("config", {}))
    if call.get("tokenizer") is None:
        loader["pretokenize"] = False
    with Options(FILTER) as options:
        handed_down = next(variables_of_callers(cutset.__name__, "propagate_attrs"), {})
        options.only(own, {*_OWN_KEYS, *_INHERITED_KEYS, *handed_down.get("propagate_attrs", ())})
        rules = read_rules(own, loader, options)
        tree = Tree(own.get("input_cfg"), own.get("tags") or {}, options)
        skip_bad = options.flag("skip_bad", own.get("skip_bad", False))
        verify_audio = options.flag("verify_audio", own.get("verify_audio", True))
        default_dir = Path(AppState().log_dir or "", "checkrail_report")
        report_dir = options.path("report_dir", own.get("report_dir") or default_dir).absolute()
        with options.including():
            count = _token_counter(own, loader, call.get("tokenizer"), options)

    settings = Settings(DropRules(rules, count, loader), skip_bad, verify_audio, report_dir)
    inherited = {key: value for key, value in _LOADER_DEFAULTS.items() if key in _INHERITED_KEYS}
    inherited |= {key: value for key, value in own.items() if key not in _OWN_KEYS}
    cuts, is_tarred = tree.open(inherited, settings)

    # Without an iterable dataset, every rank reads every row and then takes its own batches.
    streams = (is_tarred or own.get("force_iterable_dataset")) and not own.get("force_map_dataset")
    if call.get("global_rank"):
        settings.reports = bool(streams)
    else:
        writer_for(report_dir, logging).begin()
    if loader.get("concurrent_bucketing"):
        # lhotse 1.33 waits forever if its reading thread dies, whatever killed it. This is the
        # loader's private copy of the config; the filter's own thread reads ahead instead.
        call["config"].concurrent_bucketing = False
        if not own.get("metadata_only"):
            cuts = CutSet(Prefetched(cuts))
    return cuts, is_tarred


def _token_counter(
    own: dict[str, Any], loader: dict[str, Any], models: Any, options: Options
) -> TokenCounter:
    prompt_format = loader.get("prompt_format") or own.get("prompt_format")
    if loader and own.get("prompt_format") not in (None, loader.get("prompt_format")):
        problem, remedy = "differs from the loader's", "Set it on the loader alone."
        options.refuse("prompt_format", own["prompt_format"], problem, remedy)
    if models is not None and own.get("tokenizer") is None:
        return TokenCounter(models, prompt_format)
    named = load_tokenizer(model_files(own.get("tokenizer")), prompt_format)
    both_plain = all(type(tokenizer) is SentencePieceTokenizer for tokenizer in (models, named))
    if both_plain and models.vocab != named.vocab:
        problem, remedy = "is not the model's tokenizer", "Remove it; the filter uses the model's."
        options.refuse("tokenizer", own["tokenizer"], problem, remedy)
    return TokenCounter(named if models is None else models, prompt_format)


def _plain(config: Any) -> dict[str, Any]:
    plain: Any = (
        OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config
    )
    return dict(plain)
