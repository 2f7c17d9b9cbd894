"""Read the bucket rules from a NeMo loader's config and the filter's own keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.nemo.buckets.rules import ENDLESS, SPEEDS, Bin, Buckets, Rules
from checkrail.nemo.data.config_files import InputEntry, LoaderConfig
from checkrail.nemo.data.manifest import MAX_SECONDS

FILTER = "checkrail_2d_filter"
FILTER_KEYS = ("bins", "strict", "max_tps", "max_tpt", "max_drop_share")
SHORTEST_SECONDS = 0.001

_LARGEST_CAP = 10**12


def read_rules(own: InputEntry, loader: LoaderConfig, options: Options) -> Rules:
    """From the filter's `own` keys and the data loader's. Neither need repeat the other."""

    def limit(key: str, default: float, **bounds: float) -> float:
        value = loader.get(key)
        if value in (None, math.inf):
            return default
        return options.number(key, value, **bounds)

    bins = _agreed_bins(own, loader, options)
    strict = loader.get("bucketing_2d_strict_mode", True)
    if "strict" in own and options.flag("strict", own["strict"]) != strict:
        if loader.get("bucket_batch_size") is not None and not own["strict"]:
            options.refuse(
                "strict",
                False,
                problem="False would pass rows that the strict sampler then drops.",
                remedy="Set bucketing_2d_strict_mode to false.",
            )
        strict = own["strict"]

    # A list of rates applies to whichever unit the bins are in.
    listed_key = "max_tpt" if loader.get("use_multimodal_sampling") else "max_tps"
    ceilings = {"max_tps": math.inf, "max_tpt": math.inf}
    by_bucket = []
    for key in ceilings:
        for given in (own.get(key), loader.get(key)):
            if not isinstance(given, (list, tuple)):
                if given not in (None, math.inf):
                    ceilings[key] = min(ceilings[key], options.number(key, given, above=0))
            elif key != listed_key:
                options.refuse(
                    key,
                    given,
                    problem=f"NeMo would ignore the list {quoted(given)} in this sampling mode.",
                    remedy=f"Give one number, or use {listed_key}.",
                )
            elif _one_for_each(key, given, bins, options):
                by_bucket.append(options.numbers(key, given, minimum=0))
    # Where both the filter and the loader give a list, the lower rate of each bucket holds.
    max_ratio = [min(rates) for rates in zip(*by_bucket, strict=True)]
    buckets = Buckets(bins or [ENDLESS], strict, max_ratio)
    seconds = {"minimum": SHORTEST_SECONDS, "maximum": MAX_SECONDS}
    width = limit("cut_into_windows_duration", 0, **seconds)
    window = None
    if width:
        window = width, limit("cut_into_windows_hop", width, **seconds)
    text_limits = ("min_tokens", "max_tokens")
    measures_tokens = (
        buckets.has_limits or ceilings["max_tpt"] < math.inf or any(map(loader.get, text_limits))
    )
    rules = Rules(
        buckets,
        durations=(limit("min_duration", -1), limit("max_duration", math.inf)),
        token_rates=(limit("min_tps", -1), ceilings["max_tps"]),
        tokens_per_token=(limit("min_tpt", -1), ceilings["max_tpt"]),
        truncated_to=limit("truncate_duration", math.inf, minimum=SHORTEST_SECONDS),
        padded_to=limit("pad_min_duration", 0, maximum=MAX_SECONDS),
        window=window,
        measures_tokens=bool(loader.get("use_multimodal_sampling")) and measures_tokens,
        speeds=SPEEDS if loader.get("perturb_speed") else SPEEDS[:1],
        sample_rate=options.integer("sample_rate", loader.get("sample_rate", 16000), minimum=1),
        max_drop_share=read_drop_share(own, options),
    )
    return replace(rules, stock=_without_filter(rules, loader, listed_key))


def _without_filter(rules: Rules, loader: LoaderConfig, listed_key: str) -> Rules:
    """The part of `rules` that NeMo applies by itself."""
    buckets = Buckets([ENDLESS])
    if loader.get("bucket_batch_size") is not None:
        bins = rules.buckets.bins
        strict = loader.get("bucketing_2d_strict_mode", True)
        max_ratio = loader.get(listed_key)
        # NeMo heeds a list of rates only in strict 2D bucketing.
        if not (isinstance(max_ratio, (list, tuple)) and strict and rules.buckets.is_2d):
            max_ratio = ()
        buckets = Buckets(bins, strict, max_ratio)

    def rates(lowest: float, key: str) -> tuple[float, float]:
        if not loader.get("pretokenize", True):
            return -1.0, math.inf
        if isinstance(loader.get(key), (int, float)):
            return lowest, loader[key]
        return lowest, math.inf

    return replace(
        rules,
        buckets=buckets,
        token_rates=rates(rules.token_rates[0], "max_tps"),
        tokens_per_token=rates(rules.tokens_per_token[0], "max_tpt"),
    )


def read_bins(name: str, given: object, options: Options) -> list[Bin]:
    bins = []
    entries = options.sequence(name, given)
    pairs = bool(entries) and isinstance(entries[0], Sequence) and not isinstance(entries[0], str)
    for number, entry in enumerate(entries):
        place = f"{name}[{number}]"
        if not pairs:
            length = options.number(place, entry, minimum=SHORTEST_SECONDS, maximum=_LARGEST_CAP)
            bins.append((length, math.inf))
            continue
        caps = options.sequence(place, entry)
        if len(caps) == 2:
            length = options.number(place, caps[0], minimum=SHORTEST_SECONDS, maximum=_LARGEST_CAP)
            tokens = options.number(place, caps[1], minimum=0, maximum=_LARGEST_CAP)
            bins.append((length, tokens))
        elif caps:
            problem = f"{quoted(entry)} is not a pair."
            options.refuse(place, entry, problem=problem, remedy="Give [seconds, tokens].")
    for number, (before, after) in enumerate(pairwise(bins), start=1):
        if after < before:
            options.refuse(
                f"{name}[{number}]",
                list(after),
                problem=f"{list(after)} is below the bin before it, {list(before)}.",
                remedy="Sort the bins by duration, then by tokens.",
            )
    return bins


def read_sizes(given: object, bins: list[Bin], options: Options) -> list[int]:
    sizes = options.sequence("bucket_batch_size", given)
    _one_for_each("bucket_batch_size", sizes, bins, options)
    return [
        options.integer(f"bucket_batch_size[{number}]", size, minimum=1)
        for number, size in enumerate(sizes)
    ]


def read_drop_share(own: InputEntry, options: Options) -> float | None:
    if own.get("max_drop_share") is None:
        return None
    return options.number("max_drop_share", own["max_drop_share"], minimum=0, maximum=1)


def _agreed_bins(own: InputEntry, loader: LoaderConfig, options: Options) -> list[Bin]:
    stated = {"bins": own.get("bins"), "bucket_duration_bins": loader.get("bucket_duration_bins")}
    found = {
        key: read_bins(key, value, options) for key, value in stated.items() if value is not None
    }
    sampler_bins = found.get("bucket_duration_bins", [])
    bins = found.get("bins", sampler_bins)
    if sampler_bins and bins != sampler_bins:
        options.refuse(
            "bins",
            stated["bins"],
            problem=f"The bins {quoted(stated['bins'])} differ from bucket_duration_bins.",
            remedy="Remove bins; the filter uses those.",
        )

    sizes = loader.get("bucket_batch_size")
    if sizes is not None:
        read_sizes(sizes, bins, options)
    elif sampler_bins and sampler_bins[0][1] < math.inf:
        seconds = loader.get("batch_duration")
        options.refuse(
            "batch_duration",
            seconds,
            problem=f"A batch_duration of {quoted(seconds)} cannot size the batches of 2D bins.",
            remedy="Give bucket_batch_size, with one size for each bin.",
        )
    elif sampler_bins and "bins" not in found:
        # With batch_duration, 1D bins are the edges between buckets, and the last has no end.
        return [*bins, ENDLESS]
    return bins


def _one_for_each(name: str, given: Sequence[object], bins: list[Bin], options: Options) -> bool:
    if len(given) != len(bins) and (bins or name != "bucket_batch_size"):
        options.refuse(
            name,
            given,
            problem=f"{quoted(given)} has {len(given):,} entries for {len(bins):,} buckets.",
            remedy="Give one for each bucket.",
        )
    return len(given) == len(bins)
