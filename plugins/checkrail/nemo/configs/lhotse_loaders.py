"""The config of a Lhotse loader, with checkrail's parts put in or taken out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from checkrail.nemo.buckets.config import FILTER, FILTER_KEYS
from checkrail.nemo.buckets.plans import Plan
from checkrail.nemo.buckets.section import ROW_KEYS, SECTION, Section
from checkrail.nemo.data.config_files import InputEntry, LoaderConfig
from checkrail.nemo.data.manifest import MAX_SECONDS

# Under multi_config, NeMo gives every part the top level's value of these.
_SHARED_KEYS = (
    *("seed", "shard_seed", "shuffle", "num_workers", "metadata_only", "force_finite"),
    *("use_lhotse", "sampler_fusion", "sampler_weights"),
)
_OF_THE_FILTER = (*FILTER_KEYS, *ROW_KEYS, "tokenizer", "prompt_format")
_LONGER_BINS = (1.5, 3)
# Lhotse adds the epoch, the worker and the rank to a seed.
_SEEDS_APART = 1_000_003


def parts_of(loader: LoaderConfig) -> dict[str, LoaderConfig]:
    """The settings of each sampler: by name under `multi_config`, and otherwise under ""."""
    if not loader.get("multi_config"):
        return {"": dict(loader)}
    shared = {key: loader[key] for key in _SHARED_KEYS if key in loader}
    return {
        name: part | shared
        for name, part in loader.items()
        if isinstance(part, dict) and name != "sampler_weights"
    }


def filters_in(entries: object) -> Iterator[InputEntry]:
    """The filter's entries in an `input_cfg`, at any depth. Those in a file are not found."""
    if not isinstance(entries, list):
        return
    for entry in entries:
        if not isinstance(entry, dict):
            continue
        if entry.get("type") == FILTER:
            yield entry
        else:
            yield from filters_in(entry.get("input_cfg"))


def has_filter(loader: LoaderConfig) -> bool:
    return any(any(filters_in(part.get("input_cfg"))) for part in parts_of(loader).values())


def behind_filter(part: LoaderConfig, entries: object) -> LoaderConfig:
    """The keys to change so that `entries`, or else the loader's own paths, pass the filter."""
    if entries is None:
        return {"input_cfg": [{"type": FILTER}]}
    changes: LoaderConfig = {"input_cfg": [{"type": FILTER, "input_cfg": entries}]}
    # NeMo takes one temperature for each level of input_cfg, and the filter is a level.
    temperatures = part.get("reweight_temperature")
    if isinstance(temperatures, list):
        changes["reweight_temperature"] = [1.0, *temperatures]
    return changes


def without_checkrail(loader: LoaderConfig) -> LoaderConfig:
    """A loader of the same data for stock NeMo. This takes one of the older loader too."""

    def plain(part: LoaderConfig) -> LoaderConfig:
        if part.pop(SECTION, None) is not None and not part.get("use_lhotse"):
            part.pop("defer_setup", None)
        entries = list(filters_in(part.get("input_cfg")))
        if entries and entries[0].get("input_cfg") is None:
            del part["input_cfg"]
        elif entries:
            part["input_cfg"] = _as_groups(part["input_cfg"])
        return part

    return _each_part(loader, plain)


def with_plans(
    loader: LoaderConfig, most_tokens: int | None, few_rows: int | None = None
) -> LoaderConfig | None:
    """The loader with the batches of its `checkrail` section, or None if it has no such plan.

    Longer bins are added, so that the plan drops no row which the config would train on. A stream
    of only `few_rows` gets smaller batches and buffers, which would else hold each row many times.
    """

    def planned(part: LoaderConfig) -> LoaderConfig:
        known = Section.of(part | {"use_lhotse": True}, "model.train_ds").plan
        part.pop(SECTION, None)
        if known is None:
            return part
        seconds = max(duration for duration, _ in known.bins)
        tokens = max(cap for _, cap in known.bins)
        longer = [(seconds * factor, tokens * factor) for factor in _LONGER_BINS]
        longer.append((max(MAX_SECONDS, longer[-1][0]), tokens * MAX_SECONDS))
        sizes = [*known.sizes, *known.sizes_of(longer)]
        buffers = {"bucket_buffer_size": max(part.get("bucket_buffer_size") or 10_000, sum(sizes))}
        if few_rows is not None:
            largest = max(few_rows // (2 * len(known.sizes)), 1)
            sizes = [min(size, largest) for size in sizes]
            buffers = {"bucket_buffer_size": max(few_rows, sum(sizes)), "shuffle_buffer_size": 0}
        bins = [*known.bins, *longer]
        if most_tokens is not None and tokens < math.inf:
            bins = [(duration, min(cap, most_tokens)) for duration, cap in bins]
        return without_bins(part) | {
            **Plan(bins).settings(sizes),
            "use_bucketing": True,
            "bucketing_2d_strict_mode": False,
            "batch_duration": None,
            "quadratic_duration": None,
            # Otherwise each bucket loses its last batch, or none ever fills.
            "drop_last": False,
            **buffers,
        }

    parts = parts_of(loader).values()
    if all(Section.of(part, "model.train_ds").plan is None for part in parts):
        return None
    return _each_part(loader, planned)


def without_bins(part: LoaderConfig) -> LoaderConfig:
    """One sampler's settings, without the bins that a plan replaces."""
    replaced = {"bucket_duration_bins", "bucket_batch_size"}
    # A list of rates belongs to the bins that it came with.
    replaced |= {key for key in ("max_tps", "max_tpt") if isinstance(part.get(key), list)}
    return {key: value for key, value in part.items() if key not in replaced}


def reseeded(loader: LoaderConfig, steps: int) -> LoaderConfig | None:
    """The loader with seeds for a run that resumes after `steps`, or None if it draws its own.

    Lhotse does not resume. With the same seed, each job would train on the same first batches.
    """
    if loader.get("shard_seed", "trng") == "trng":
        return None
    seeds = {"seed": loader.get("seed", 0), "shard_seed": loader["shard_seed"]}
    moved = {key: (n + _SEEDS_APART * steps) % 2**31 for key, n in seeds.items() if type(n) is int}
    return {**loader, **moved}


def _each_part(
    loader: LoaderConfig, change: Callable[[LoaderConfig], LoaderConfig]
) -> LoaderConfig:
    if not loader.get("multi_config"):
        return change(dict(loader))
    return {**loader, **{name: change(dict(loader[name])) for name in parts_of(loader)}}


def _as_groups(entries: object) -> object:
    """An `input_cfg` in which each filter has become a plain group."""
    if not isinstance(entries, list):
        return entries
    groups = []
    for entry in entries:
        if entry.get("type") == FILTER:
            entry = {key: value for key, value in entry.items() if key not in _OF_THE_FILTER}
            entry["type"] = "group"
        if entry.get("input_cfg") is not None:
            entry = entry | {"input_cfg": _as_groups(entry["input_cfg"])}
        groups.append(entry)
    return groups
