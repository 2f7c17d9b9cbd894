"""Read the bucket rules from a NeMo loader's config and the filter's own keys."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from checkrail.core.findings import warning
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo.buckets.rules import ENDLESS, SPEEDS, Bin, Buckets, Rules

FILTER = "checkrail_2d_filter"
FILTER_KEYS = ("bins", "strict", "max_tps", "max_tpt", "max_drop_share")
DEFAULT_DROP_SHARE = 0.5


def read_rules(own: Mapping[str, Any], loader: Mapping[str, Any], options: Options) -> Rules:
    """From the filter's `own` keys and the data loader's. Neither need repeat the other."""

    def limit(key: str, default: float) -> float:
        value = loader.get(key)
        return default if value in (None, math.inf) else options.number(key, value)

    bins = _agreed_bins(own, loader, options)
    strict = loader.get("bucketing_2d_strict_mode", True)
    if "strict" in own and options.flag("strict", own["strict"]) != strict:
        if loader.get("bucket_batch_size") is not None and not own["strict"]:
            problem = "would pass rows that the strict sampler then drops"
            options.refuse("strict", False, problem, "Set bucketing_2d_strict_mode to false.")
        strict = own["strict"]

    # A list of rates applies to whichever unit the bins are in.
    listed_key = "max_tpt" if loader.get("use_multimodal_sampling") else "max_tps"
    ceilings, by_bucket = {"max_tps": math.inf, "max_tpt": math.inf}, []
    for key in ceilings:
        for given in (own.get(key), loader.get(key)):
            if not isinstance(given, (list, tuple)):
                if given not in (None, math.inf):
                    ceilings[key] = min(ceilings[key], options.number(key, given, above=0))
            elif key != listed_key:
                problem = "is a list, which NeMo would ignore in this sampling mode"
                options.refuse(key, given, problem, f"Give one number, or use {listed_key}.")
            elif _one_for_each(key, given, bins, options):
                by_bucket.append(options.numbers(key, given, minimum=0))
    buckets = Buckets(bins or [ENDLESS], strict, [min(r) for r in zip(*by_bucket, strict=True)])
    width = limit("cut_into_windows_duration", 0)
    text_limits = ("min_tokens", "max_tokens")
    measures_tokens = (
        buckets.has_limits or ceilings["max_tpt"] < math.inf or any(map(loader.get, text_limits))
    )
    rules = Rules(
        buckets,
        durations=(limit("min_duration", -1), limit("max_duration", math.inf)),
        token_rates=(limit("min_tps", -1), ceilings["max_tps"]),
        tokens_per_token=(limit("min_tpt", -1), ceilings["max_tpt"]),
        truncated_to=limit("truncate_duration", math.inf),
        padded_to=limit("pad_min_duration", 0),
        window=(width, limit("cut_into_windows_hop", 0) or width) if width else None,
        measures_tokens=bool(loader.get("use_multimodal_sampling")) and measures_tokens,
        speeds=SPEEDS if loader.get("perturb_speed") else SPEEDS[:1],
        sample_rate=options.integer("sample_rate", loader.get("sample_rate", 16000), minimum=1),
        max_drop_share=options.number(
            "max_drop_share", own.get("max_drop_share", DEFAULT_DROP_SHARE), minimum=0, maximum=1
        ),
    )
    return replace(rules, stock=_without_filter(rules, loader, listed_key))


def _without_filter(rules: Rules, loader: Mapping[str, Any], listed_key: str) -> Rules:
    buckets = Buckets([ENDLESS])
    if loader.get("bucket_batch_size") is not None:
        bins, strict = rules.buckets.bins, loader.get("bucketing_2d_strict_mode", True)
        listed = loader.get(listed_key)
        heeded = isinstance(listed, (list, tuple)) and strict and bins[0][1] < math.inf
        buckets = Buckets(bins, strict, loader[listed_key] if heeded else ())

    def rates(lowest: float, key: str) -> tuple[float, float]:
        if not loader.get("pretokenize", True):
            return -1.0, math.inf
        return lowest, loader[key] if isinstance(loader.get(key), (int, float)) else math.inf

    return replace(
        rules,
        buckets=buckets,
        token_rates=rates(rules.token_rates[0], "max_tps"),
        tokens_per_token=rates(rules.tokens_per_token[0], "max_tpt"),
    )


def without_token_rates(loader: Mapping[str, Any], report: Report) -> dict[str, Any]:
    """The settings of a loader that has no tokenizer, and so ignores its limits on token rates."""
    keys = ("min_tps", "max_tps", "min_tpt", "max_tpt")
    for key in keys:
        if loader.get(key) not in (None, -1, math.inf):
            problem, remedy = "has no effect without a tokenizer", "Remove it."
            report.add(warning("option-ignored", key, loader[key], problem, remedy))
    return {key: value for key, value in loader.items() if key not in keys}


def read_bins(name: str, given: Any, options: Options) -> list[Bin]:
    bins = []
    entries = options.sequence(name, given)
    pairs = bool(entries) and isinstance(entries[0], Sequence) and not isinstance(entries[0], str)
    for number, entry in enumerate(entries):
        place = f"{name}[{number}]"
        if not pairs:
            bins.append((options.number(place, entry, above=0), math.inf))
        elif len(caps := options.numbers(place, entry, minimum=0)) == 2:
            bins.append((caps[0], caps[1]))
        elif caps:
            options.refuse(place, entry, "is not a pair", "Give [seconds, tokens].")
    for number, (before, after) in enumerate(pairwise(bins), start=1):
        if after < before:
            remedy = "Sort the bins by duration, then by tokens."
            options.refuse(f"{name}[{number}]", list(after), f"is below {list(before)}", remedy)
    return bins


def _agreed_bins(own: Mapping[str, Any], loader: Mapping[str, Any], options: Options) -> list[Bin]:
    stated = {"bins": own.get("bins"), "bucket_duration_bins": loader.get("bucket_duration_bins")}
    found = {
        key: read_bins(key, value, options) for key, value in stated.items() if value is not None
    }
    sampler_bins = found.get("bucket_duration_bins", [])
    bins = found.get("bins", sampler_bins)
    if sampler_bins and bins != sampler_bins:
        problem, remedy = "differ from bucket_duration_bins", "Remove bins; the filter uses those."
        options.refuse("bins", stated["bins"], problem, remedy)

    sizes = loader.get("bucket_batch_size")
    if sizes is not None:
        sizes = options.sequence("bucket_batch_size", sizes)
        _one_for_each("bucket_batch_size", sizes, bins, options)
        for number, size in enumerate(sizes):
            options.integer(f"bucket_batch_size[{number}]", size, minimum=1)
    elif sampler_bins and sampler_bins[0][1] < math.inf:
        problem = "cannot size the batches of 2D bins"
        remedy = "Give bucket_batch_size, with one size for each bin."
        options.refuse("batch_duration", loader.get("batch_duration"), problem, remedy)
    elif sampler_bins and "bins" not in found:
        # With batch_duration, 1D bins are the edges between buckets, and the last has no end.
        return [*bins, ENDLESS]
    return bins


def _one_for_each(name: str, given: Sequence[Any], bins: list[Bin], options: Options) -> bool:
    if len(given) != len(bins) and (bins or name != "bucket_batch_size"):
        problem = f"has {len(given)} entries for {len(bins)} buckets"
        options.refuse(name, given, problem, "Give one for each bucket.")
    return len(given) == len(bins)
