"""Survey a loader for `check` and `estimate`, whose command line may name other data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.configs.lhotse_loaders import filters_in
from checkrail.nemo.configs.training_config import Loader
from checkrail.nemo.data.config_files import InputEntry
from checkrail.nemo.data.manifest import read_manifest
from checkrail.nemo.data.shards import expand_shards
from checkrail.nemo.loader.pitfalls import SOURCE_KEYS
from checkrail.nemo.older.settings import Settings
from checkrail.nemo.planning.survey import Survey, Surveyor

_OF_BOTH_LOADERS = ("min_duration", "max_duration")


def survey_of(
    surveyor: Surveyor, loader: Loader, manifests: Sequence[str], given: Mapping[str, object]
) -> Survey:
    """`given` are keys of a loader. If only Lhotse has one of them, Lhotse reads the data."""
    settings = {**loader.settings, **given}
    entries = [_entry_of(path) for path in manifests]
    if not loader.uses_lhotse:
        if manifests:
            paths = [path for pattern in manifests for path in expand_shards(pattern)]
            settings |= {"manifest_filepath": paths, "is_tarred": False, "is_concat": False}
        older = Settings.readable(settings, ".".join(loader.keys))
        is_plain = all(entry.keys() == {"type", "manifest_filepath"} for entry in entries)
        if is_plain and given.keys() <= set(_OF_BOTH_LOADERS):
            return surveyor.of_older(loader, older)
        paths = [path for source in older.sources for path in source.manifests]
        entries = entries or [_entry_of(path) for path in paths]
    if entries:
        own = next(filters_in(settings.get("input_cfg")), {"type": FILTER})
        settings |= dict.fromkeys([*SOURCE_KEYS, "reweight_temperature"])
        settings |= {"input_cfg": [own | {"input_cfg": entries}], "force_finite": True}
    return surveyor.of_lhotse(replace(loader, settings=settings))


def _entry_of(pattern: str) -> InputEntry:
    """An `input_cfg` entry for a manifest. Its first row tells its type."""
    with closing(read_manifest(expand_shards(pattern)[0], cuts_too=True)) as rows:
        first = next((row.fields for row in rows if row.usable), {})
    if "supervisions" in first:
        return {"type": "lhotse", "cuts_path": pattern}
    entry: InputEntry = {"type": "nemo", "manifest_filepath": pattern}
    if "shard_id" in first:
        # The audio of a tarred manifest is inside its tar files.
        entry["metadata_only"] = True
    return entry
