"""Every key of the older loader: kept with its meaning, replaced by the buckets, or refused."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding, quoted
from checkrail.core.options import Options
from checkrail.nemo import codes
from checkrail.nemo.buckets.section import SECTION, Section
from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.data.shards import expand_shards

READ_BY_NEMO = (
    *("sample_rate", "int_values", "augmentor", "trim_silence", "channel_selector"),
    *("use_start_end_token", "labels", "parser", "normalize_transcripts"),
    *("blank_index", "unk_index"),
)
"""These go to NeMo's own dataset, which makes a row's audio and tokens."""

_READ_HERE = (
    *("manifest_filepath", "is_tarred", "tarred_audio_filepaths", "batch_size", "shuffle", "seed"),
    *("min_duration", "max_duration", "max_utts", "num_workers", "pin_memory", "drop_last"),
    *("is_concat", "concat_sampling_technique", "concat_sampling_temperature", "concat_shuffle"),
    *("concat_sampling_probabilities", "concat_sampling_scale", "concat_sampling_seed"),
    *("bucketing_batch_size", "bucketing_weights", "num_buckets", "defer_setup", SECTION),
)
# These only say which rows share a batch, a worker or a rank.
_REPLACED = (
    *("shuffle_n", "bucketing_strategy", "tarred_shard_strategy", "shard_strategy"),
    *("shard_manifests", "use_semi_sorted_batching", "randomization_factor"),
    "semi_sort_sampler_seed",
)
_OTHER_DATASETS = ("use_dali", "is_code_switched", "hf_data_cfg", "text_data", "return_sample_id")
_DEFAULTS = (("text_field", "text"), ("lang_field", "lang"))
_TECHNIQUES = ("temperature", "random", "round-robin")
_DEFAULT_BUCKETS = 30


@dataclass(frozen=True)
class Source:
    name: str
    manifests: list[str]
    tars: list[str]
    batch_size: int
    """That of the stock loader."""

    repeats: int = 1


@dataclass(frozen=True)
class Concat:
    """How `is_concat` draws from the sources."""

    temperature: float
    probabilities: tuple[float, ...] | None
    scale: float

    def shares(self, rows: list[int]) -> list[float]:
        weights = self.probabilities or [count ** (1 / self.temperature) for count in rows]
        return [weight / sum(weights) for weight in weights]


@dataclass(frozen=True)
class Settings:
    place: str
    sources: list[Source]
    section: Section
    concat: Concat | None
    durations: tuple[float, float]
    max_utts: int
    shuffle: bool
    seed: int | None
    drop_last: bool
    buckets: int
    workers: int

    @property
    def streamed(self) -> bool:
        return bool(self.sources[0].tars)

    @classmethod
    def readable(cls, loader: LoaderConfig, keys: str) -> Settings:
        """Like `of`, but a config that is not adopted may have any keys, and no batch size."""
        if loader.get(SECTION) is not None:
            return cls.of(loader, keys)
        known = {key: value for key, value in loader.items() if key in _READ_HERE}
        if not isinstance(known.get("batch_size"), int):
            known["batch_size"] = 1
        return cls.of(known, keys)

    @classmethod
    def of(cls, loader: LoaderConfig, keys: str) -> Settings:
        """`keys` is the loader's path in the config, as in `model.train_ds`."""
        refused = _refused_keys(loader, keys)
        if refused:
            raise BadValueError(*refused)
        given = {key: value for key, value in loader.items() if value not in (None, "???")}
        if "manifest_filepath" not in given:
            raise BAD_CONFIG.refusal(
                place=keys,
                problem="It names no data.",
                remedy=f"Add {keys}.manifest_filepath=PATH to the command.",
            )
        with Options(keys) as options:
            is_concat = options.flag("is_concat", given.get("is_concat", False))
            sources = _sources(given, is_concat, options)
            shuffle = options.flag("shuffle", given.get("shuffle", True))
            if is_concat and not given.get("is_tarred"):
                shuffle = options.flag("concat_shuffle", given.get("concat_shuffle", True))
            seed = given.get("seed")
            if seed is None and is_concat:
                seed = given.get("concat_sampling_seed")
            longest = given.get("max_duration", math.inf)
            if longest != math.inf:
                longest = options.number("max_duration", longest)
            buckets = given.get("num_buckets", _DEFAULT_BUCKETS)
            return cls(
                place=keys,
                sources=sources,
                section=Section.of(loader, keys),
                concat=_concat(given, len(sources), options) if is_concat else None,
                durations=(options.number("min_duration", given.get("min_duration", 0)), longest),
                max_utts=options.integer("max_utts", given.get("max_utts", 0)),
                shuffle=shuffle,
                seed=None if seed is None else options.integer("seed", seed),
                drop_last=options.flag("drop_last", given.get("drop_last", False)),
                buckets=options.integer("num_buckets", buckets, minimum=1),
                workers=options.integer("num_workers", given.get("num_workers", 0)),
            )


def _refused_keys(loader: LoaderConfig, keys: str) -> list[Finding]:
    found = []
    for key, value in loader.items():
        if key in (*READ_BY_NEMO, *_READ_HERE, *_REPLACED) or value is None or value is False:
            continue
        if key == "code_switched" or (key, value) in _DEFAULTS:
            continue
        if key in _OTHER_DATASETS:
            problem = f"With {quoted(value)}, NeMo makes batches that cannot be bucketed."
        else:
            problem = f"It is {quoted(value)}, but without use_lhotse NeMo does not read this key."
        remedy = f"To train without it, remove that line, or add '~{keys}.{key}' to the command."
        found.append(
            codes.OPTION_LOST(place=f"{keys}.{key}", problem=problem, remedy=remedy, value=value)
        )
    return found


def _sources(given: LoaderConfig, is_concat: bool, options: Options) -> list[Source]:
    is_tarred = options.flag("is_tarred", given.get("is_tarred", False))
    size = options.integer("batch_size", given.get("batch_size"), minimum=1)
    manifests = _paths("manifest_filepath", given["manifest_filepath"], options)
    if not is_tarred:
        if is_concat:
            return [Source(",".join(group), group, [], size) for group in _apart(manifests)]
        return [Source(path, [path], [], size) for group in manifests for path in group]

    tars = _paths("tarred_audio_filepaths", given.get("tarred_audio_filepaths"), options)
    if is_concat:
        manifests, tars = _apart(manifests), _apart(tars)
    if tars and len(tars) != len(manifests):
        options.refuse(
            "tarred_audio_filepaths",
            tars,
            problem=f"{quoted(tars)} does not pair with the {len(manifests):,} manifests.",
            remedy="Give one for each manifest.",
        )
    count = len(manifests)
    if count > 1 and given.get("bucketing_strategy") == "fixed_order" and not is_concat:
        options.refuse(
            "bucketing_strategy",
            "fixed_order",
            problem="'fixed_order' trains on one source after another, and buckets mix them.",
            remedy="Set it to fully_randomized.",
        )
    sizes, repeats = [size] * count, [1] * count
    if not is_concat and given.get("bucketing_weights"):
        repeats = _one_each("bucketing_weights", given["bucketing_weights"], count, options)
    adaptive = given.get("bucketing_batch_size")
    if adaptive is not None and count > 1 and not is_concat:
        if isinstance(adaptive, int):
            # NeMo scales one number linearly, from the shortest source to the longest.
            adaptive = [adaptive * (sum(repeats) - number) for number in range(count)]
        sizes = _one_each("bucketing_batch_size", adaptive, count, options)
    return [
        Source(",".join(rows), _expanded(rows), _expanded(audio), size, times)
        for rows, audio, size, times in zip(manifests, tars, sizes, repeats, strict=False)
    ]


def _paths(name: str, given: object, options: Options) -> list[list[str]]:
    """Paths with commas or in a list are one group. A list of lists has a group in each."""
    if isinstance(given, str):
        given = [given]
    groups = options.sequence(name, given)
    if not all(isinstance(item, list) for item in groups):
        groups = [groups]
    return [[part for path in group for part in _split(name, path, options)] for group in groups]


def _split(name: str, path: object, options: Options) -> list[str]:
    if not isinstance(path, str):
        options.refuse(
            name, path, problem=f"{quoted(path)} is not a path.", remedy="Give a path as text."
        )
        return []
    # A comma inside braces belongs to a pattern of shards.
    parts = [path] if "{" in path else path.split(",")
    return [os.path.expanduser(part.strip()) for part in parts if part.strip()]


def _apart(groups: list[list[str]]) -> list[list[str]]:
    """Under `is_concat`, each path of a single group is a source."""
    if len(groups) == 1:
        return [[path] for path in groups[0]]
    return groups


def _expanded(patterns: list[str]) -> list[str]:
    return [path for pattern in patterns for path in expand_shards(pattern)]


def _one_each(name: str, given: object, count: int, options: Options) -> list[int]:
    numbers = [options.integer(name, each, minimum=1) for each in options.sequence(name, given)]
    if len(numbers) != count:
        options.refuse(
            name,
            given,
            problem=f"{quoted(given)} does not pair with the {count:,} sources.",
            remedy="Give one for each.",
        )
    return numbers


def _concat(given: LoaderConfig, count: int, options: Options) -> Concat:
    key = "concat_sampling_technique"
    technique = options.choice(key, given.get(key, _TECHNIQUES[0]), _TECHNIQUES)
    probabilities = None if technique == "temperature" else (1.0,) * count
    key = "concat_sampling_probabilities"
    if technique == "random" and key in given:
        probabilities = options.numbers(key, given[key], minimum=0)
        if len(probabilities) != count or not math.isclose(sum(probabilities), 1, abs_tol=1e-6):
            options.refuse(
                key,
                given[key],
                problem=f"{quoted(given[key])} are not the shares of {count:,} sources.",
                remedy="Give one for each, with a sum of 1.",
            )
    key = "concat_sampling_temperature"
    temperature = options.number(key, given.get(key, 5), above=0)
    key = "concat_sampling_scale"
    scale = options.number(key, given.get(key, 1), above=0)
    return Concat(temperature, probabilities, scale)
