"""Which bucket an utterance falls in, or why in none. Imports no framework."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from checkrail.core.options import Options

Bin = tuple[float, float]
"""The caps on input length and on tokens. In 1D bucketing the second is infinite."""

SPEEDS = (1.0, 0.9, 1.1)
"""The copies that NeMo's `perturb_speed` makes of each row."""

FILTER = "checkrail_2d_filter"
FILTER_KEYS = ("bins", "strict", "max_tps", "max_tpt", "max_drop_share")
DEFAULT_DROP_SHARE = 0.5

_ENDLESS: Bin = math.inf, math.inf

REMEDIES = {
    "too-long": "Add a longer bin.",
    "too-many-tokens": "Estimate the bins on this data, with the model's tokenizer.",
    "token-rate": "Check the transcript and the duration, or widen min_tps and max_tps.",
    "min-duration": "Lower min_duration.",
    "max-duration": "Raise max_duration.",
    "missing-from-tar": "Check that the manifests belong to these tar files.",
}


class Buckets:
    def __init__(
        self, bins: Sequence[Bin], strict: bool = True, max_ratio: Sequence[float] = ()
    ) -> None:
        self.bins, self.strict, self.max_ratio = list(bins), strict, list(max_ratio)
        self._lengths, self._tokens = (list(caps) for caps in zip(*bins, strict=True))

    def place(self, length: float, tokens: float) -> int | str:
        """The number of the bucket, or the reason why there is none."""
        first = bisect_left(self._lengths, length)
        if first == len(self.bins):
            return "too-long"
        end = bisect_right(self._lengths, self._lengths[first]) if self.strict else len(self.bins)
        for number in range(first, end):
            if tokens <= self._tokens[number]:
                too_fast = self.max_ratio and length and tokens / length > self.max_ratio[number]
                return "token-rate" if too_fast else number
        return "too-many-tokens"


@dataclass(frozen=True)
class Rules:
    """The buckets, and the limits that NeMo applies before them."""

    buckets: Buckets
    durations: tuple[float, float]
    token_rates: tuple[float, float]
    max_tpt: float
    truncated_to: float
    padded_to: float
    speeds: tuple[float, ...]
    sample_rate: int
    max_drop_share: float
    stock: Rules | None = None
    """The part of these rules that NeMo would apply without the filter."""

    def seconds(self, duration: float, speed: float) -> float:
        """The length that the sampler will see, after NeMo's augmentation."""
        if speed != 1:
            samples = math.floor(round(duration * self.sample_rate, 8) + 0.5)
            rounding = math.ceil(samples / speed - 0.5), math.floor(samples / speed + 0.5)
            duration = rounding[speed > 1] / self.sample_rate
        return max(min(duration, self.truncated_to), self.padded_to)

    def objection(self, seconds: float, tokens: float, lengths: Bin | None = None) -> str | None:
        """Why speech is dropped, or None. `lengths` are for bins that are not in seconds."""
        if not self.durations[0] <= seconds <= self.durations[1]:
            return "min-duration" if seconds < self.durations[0] else "max-duration"
        if not self.token_rates[0] <= tokens / seconds <= self.token_rates[1]:
            return "token-rate"
        verdict = self.buckets.place(*(lengths or (seconds, tokens)))
        return verdict if isinstance(verdict, str) else None

    def for_copies(self, objections: Callable[[Rules], list[str | None]]) -> list[str | None]:
        """The `objections` to the copies that NeMo makes of one row, as they will take effect.

        The copies are made behind the filter, so only NeMo can drop one and keep another. If it
        would keep one that the filter objects to, the whole row has to go.
        """
        reasons = objections(self)
        if any(reasons) and None in reasons:
            for reason, nemos in zip(reasons, objections(self.stock or self), strict=True):
                if reason and not nemos:
                    return [own or reason for own in reasons]
        return reasons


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
    for key in ("cut_into_windows_duration", "cut_text_into_windows_tokens"):
        if loader.get(key) is not None:
            problem, remedy = "makes new rows after the filter", "Cut the rows up beforehand."
            options.refuse(key, loader[key], problem, remedy)
    rules = Rules(
        Buckets(bins or [_ENDLESS], strict, [min(r) for r in zip(*by_bucket, strict=True)]),
        durations=(limit("min_duration", -1), limit("max_duration", math.inf)),
        token_rates=(limit("min_tps", -1), ceilings["max_tps"]),
        max_tpt=ceilings["max_tpt"],
        truncated_to=limit("truncate_duration", math.inf),
        padded_to=limit("pad_min_duration", 0),
        speeds=SPEEDS if loader.get("perturb_speed") else SPEEDS[:1],
        sample_rate=options.integer("sample_rate", loader.get("sample_rate", 16000), minimum=1),
        max_drop_share=options.number(
            "max_drop_share", own.get("max_drop_share", DEFAULT_DROP_SHARE), minimum=0, maximum=1
        ),
    )
    return replace(rules, stock=_without_filter(rules, loader, listed_key))


def _without_filter(rules: Rules, loader: Mapping[str, Any], listed_key: str) -> Rules:
    buckets = Buckets([_ENDLESS])
    if loader.get("bucket_batch_size") is not None:
        bins, strict = rules.buckets.bins, loader.get("bucketing_2d_strict_mode", True)
        listed = loader.get(listed_key)
        heeded = isinstance(listed, (list, tuple)) and strict and bins[0][1] < math.inf
        buckets = Buckets(bins, strict, loader[listed_key] if heeded else ())
    rates = -1.0, math.inf
    if loader.get("pretokenize", True):
        ceiling = loader.get("max_tps")
        rates = rules.token_rates[0], ceiling if isinstance(ceiling, (int, float)) else math.inf
    return replace(rules, buckets=buckets, token_rates=rates)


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
    if not found:
        remedy = "Set the loader's bucket_duration_bins; `checkrail nemo estimate` writes them."
        options.refuse("bins", None, "is not set", remedy)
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
        return [*bins, _ENDLESS]
    return bins


def _one_for_each(name: str, given: Sequence[Any], bins: list[Bin], options: Options) -> bool:
    if bins and len(given) != len(bins):
        problem = f"has {len(given)} entries for {len(bins)} buckets"
        options.refuse(name, given, problem, "Give one for each bucket.")
    return len(given) == len(bins)
