"""Put the filter at each leaf of a nested `input_cfg`, and leave the mixing to NeMo."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lhotse import CutSet
from lhotse.serialization import load_yaml
from nemo.collections.common.data.lhotse import cutset
from omegaconf import DictConfig, OmegaConf

from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.loader.filtering import FilteredSource, Settings
from checkrail.nemo.loader.readers import ExampleReader, ManifestReader, TarReader, reading_source

_LEAF = f"{FILTER}.leaf"
_MANIFEST_TYPES = ("nemo", "nemo_tarred")
_PATH_KEYS = ("cuts_path", "shar_path", "manifest_filepath", "paths", "source_paths", "data_dir")
_ROWS_CHECKED_AHEAD = 1_000_000


class Tree:
    """A copy of an `input_cfg` whose leaves NeMo will hand back, with their inherited options."""

    def __init__(self, input_cfg: Any, tags: Mapping[str, Any], options: Options) -> None:
        self._options = options
        self._nodes = self._rewrite("input_cfg", input_cfg, tags)

    def open(self, inherited: dict[str, Any], settings: Settings) -> tuple[CutSet, bool]:
        opening = _Opening(settings, Report(), _ROWS_CHECKED_AHEAD)
        nodes = OmegaConf.create(self._nodes, flags={"allow_objects": True})
        result = cutset.parse_and_combine_datasets(nodes, {**inherited, _LEAF: _Handle(opening)})
        opening.report.raise_errors()
        return result

    def _rewrite(self, name: str, entries: Any, tags: Mapping[str, Any]) -> list[dict[str, Any]]:
        if isinstance(entries, (str, Path)):
            entries = OmegaConf.to_container(OmegaConf.create(load_yaml(entries)), resolve=True)
        known = [
            kind for kind in cutset.get_known_config_data_types() if not kind.startswith(FILTER)
        ]
        nodes = []
        for number, entry in enumerate(self._options.sequence(name, entries)):
            place = f"{name}[{number}]"
            node = self._options.mapping(place, entry)
            kind = self._options.choice(f"{place}.type", node.get("type"), known)
            # As in NeMo, an outer group's tag replaces an inner one.
            own_tags = {**(node.get("tags") or {}), **tags}
            if kind == "group":
                node["input_cfg"] = self._rewrite(
                    f"{place}.input_cfg", node.get("input_cfg"), own_tags
                )
            else:
                if kind in _MANIFEST_TYPES and not node.get("manifest_filepath"):
                    self._options.path(f"{place}.manifest_filepath", None)
                node |= {"type": _LEAF, "leaf_type": kind, "leaf_tags": own_tags}
            nodes.append(node)
        return nodes


@dataclass
class _Opening:
    settings: Settings
    report: Report
    rows_to_check: int


class _Handle:
    """Carries an object down NeMo's config tree; OmegaConf would take a dataclass apart."""

    def __init__(self, opening: _Opening) -> None:
        self.opening = opening

    def __deepcopy__(self, memo: object) -> _Handle:
        return self


@cutset.data_type_parser(_LEAF)
def _read_leaf(node: DictConfig) -> tuple[CutSet, bool]:
    config: Any = OmegaConf.to_container(node)
    opening: _Opening = config.pop(_LEAF).opening
    config["type"], tags = config.pop("leaf_type"), config.pop("leaf_tags")
    name = str(next((config[key] for key in _PATH_KEYS if config.get(key)), config["type"]))
    with reading_source(name):
        if config["type"] in _MANIFEST_TYPES:
            return _read_manifests(config, tags, opening)
        return _read_other(name, config, tags, opening.settings)


def _read_manifests(config: dict[str, Any], tags: Any, opening: _Opening) -> tuple[CutSet, bool]:
    settings, manifests = opening.settings, config["manifest_filepath"]
    tars = config.get("tarred_audio_filepaths")
    finite = bool(config.get("force_finite") or config.get("metadata_only"))

    def open_one(manifest: Any, tar: Any) -> tuple[ManifestReader, CutSet]:
        own = {**config, "manifest_filepath": manifest, "tarred_audio_filepaths": tar}
        if tar is None or config.get("metadata_only"):
            reader = ManifestReader(own, settings.verify_audio)
        else:
            reader = TarReader(own, settings.skip_bad)
        if not settings.skip_bad:
            _check_ahead(reader, opening)
        return reader, CutSet(FilteredSource(reader.name, reader, tags, settings))

    with Options(f"{FILTER}, {manifests}") as options:
        if settings.skip_bad and config.get("extra_fields"):
            problem, remedy = "would lose step with skipped rows", "Turn off skip_bad."
            options.refuse("extra_fields", config["extra_fields"], problem, remedy)
        if isinstance(manifests, list) and tars is not None and len(tars) != len(manifests):
            remedy = "Give one for each manifest."
            options.refuse("tarred_audio_filepaths", tars, "do not pair with the manifests", remedy)
    if not isinstance(manifests, list):
        cuts = open_one(manifests, tars)[1]
        return cuts if finite or tars is None else cuts.repeat(preserve_id=True), tars is not None

    # Each entry is a path, [path] or [path, weight]. The weight defaults to the number of rows.
    streams, weights = [], []
    for entry, tar in zip(manifests, tars or [None] * len(manifests), strict=True):
        manifest, *weight = entry if isinstance(entry, list) else [entry]
        reader, cuts = open_one(manifest, tar[0] if isinstance(tar, list) else tar)
        streams.append(cuts)
        weights += weight or [sum(1 for path in reader.paths for _ in reader.rows(path))]
    mixed = cutset.mux(
        *streams,
        weights=weights,
        max_open_streams=config.get("max_open_streams"),
        seed=config.get("shard_seed", "trng"),
        force_finite=finite,
    )
    return mixed, tars is not None


def _check_ahead(reader: ManifestReader, opening: _Opening) -> None:
    """Find bad rows now, all together, and not one at a time hours into training."""
    rows = (row for path in reader.paths for row in reader.rows(path))
    for row in islice(rows, opening.rows_to_check):
        opening.rows_to_check -= 1
        if row.problem is not None:
            opening.report.add(row.problem)


def _read_other(
    name: str, config: dict[str, Any], tags: Any, settings: Settings
) -> tuple[CutSet, bool]:
    # One pass at a time can be counted, but a weighted list of sources has to run on endlessly.
    one_pass = not any(
        isinstance(config.get(key), list) for key in ("shar_path", "manifest_filepath")
    )
    parse = cutset.get_parser_fn(config["type"])
    examples, streamed = parse(
        OmegaConf.create({**config, "force_finite": True} if one_pass else config)
    )
    reader = ExampleReader(
        name, examples, settings.verify_audio and not config.get("metadata_only")
    )
    cuts = CutSet(FilteredSource(name, reader, tags, settings))
    endless = (
        one_pass and streamed and not (config.get("force_finite") or config.get("metadata_only"))
    )
    return cuts.repeat(preserve_id=True) if endless else cuts, streamed
