"""Have NeMo's own parsers read and mix an `input_cfg`, with a step added to each stream.

A stream is one of NeMo's readers, below whatever repeats, mixes or converts its examples.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lhotse import CutSet
from lhotse.serialization import load_yaml
from nemo.collections.common.data.lhotse import cutset
from omegaconf import DictConfig, OmegaConf

from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.data.config_files import InputEntry, LoaderConfig, as_text, read_input_cfg
from checkrail.nemo.data.manifest import MANIFEST_TYPES
from checkrail.nemo.data.shards import paths_in
from checkrail.nemo.loader.context import plain
from checkrail.nemo.loader.diagnostics import FilterDiagnostics, Source, reading_source
from checkrail.nemo.loader.graph import Parsed, parse, with_steps
from checkrail.nemo.loader.manifest_sources import open_manifests
from checkrail.nemo.loader.streams import Stream

_LEAF = f"{FILTER}.leaf"
_PATH_KEYS = ("cuts_path", "shar_path", "manifest_filepath", "paths", "source_paths", "data_dir")
_ENDLESS_TYPES = ("multi_speaker_simulator",)
# Text can be vast, and some types never end.
_MOST_ROWS_OF_A_DRY_RUN = 200_000

_leaf_parser: ContextVar[Callable[[InputEntry], Parsed]] = ContextVar(_LEAF)


@cutset.data_type_parser(_LEAF)
def _parse_leaf(entry: DictConfig) -> Parsed:
    return _leaf_parser.get()(plain(entry))


def _with_leaves(parser: Callable[[InputEntry], Parsed], run: Callable[[], Parsed]) -> Parsed:
    token = _leaf_parser.set(parser)
    try:
        return run()
    finally:
        _leaf_parser.reset(token)


def inherited_defaults() -> InputEntry:
    """The keys that this version of NeMo hands from a loader down to each entry."""
    found: InputEntry = {}

    def note(entry: InputEntry) -> Parsed:
        found.update(entry)
        return CutSet(), False

    _with_leaves(note, lambda: cutset.read_cutset_from_config({"input_cfg": [{"type": _LEAF}]}))
    del found["type"]
    return found


def entries_of(given: object) -> object:
    """An `input_cfg`, which may be given as the path of its file."""
    if not isinstance(given, str):
        return given
    with reading_source(given):
        if os.path.isfile(given) and not given.endswith(".gz"):
            content = read_input_cfg(Path(given))
        else:
            content = load_yaml(given)
        return plain(OmegaConf.create(content))


def own_sources(loader: LoaderConfig) -> list[InputEntry] | None:
    """An `input_cfg` that says what a loader's own paths do, in the order in which NeMo looks."""
    for key, kind in {"shar_path": "lhotse_shar", "cuts_path": "lhotse"}.items():
        if loader.get(key) is not None:
            return [{"type": kind, key: loader[key]}]
    keys = ("manifest_filepath", "tarred_audio_filepaths")
    paths = {key: loader[key] for key in keys if loader.get(key) is not None}
    if not paths:
        return None
    return [{"type": "nemo", **paths}]


def mark_leaves(
    name: str, entries: object, options: Options, converted: bool = False
) -> list[InputEntry]:
    """A copy of an `input_cfg` whose leaves NeMo will hand back, with their inherited options."""
    known = [kind for kind in cutset.get_known_config_data_types() if not kind.startswith(FILTER)]
    marked = []
    for number, given in enumerate(options.sequence(name, entries_of(entries))):
        place = f"{name}[{number}]"
        entry = options.mapping(place, given)
        kind = options.choice(f"{place}.type", entry.get("type"), known)
        if kind == "group" or (entry.get("input_cfg") and _is_nemos(kind)):
            entry["input_cfg"] = mark_leaves(
                f"{place}.input_cfg", entry.get("input_cfg"), options, converted or kind != "group"
            )
        else:
            if kind in MANIFEST_TYPES and not entry.get("manifest_filepath"):
                options.path(f"{place}.manifest_filepath", None)
            entry |= {"type": _LEAF, "leaf_type": kind, "leaf_converted": converted}
        marked.append(entry)
    return marked


@dataclass
class SourceOpener:
    """Opens the leaves of one filter. `report` collects what is wrong with their manifests."""

    diagnostics: FilterDiagnostics
    needs_text: bool
    report: Report = field(default_factory=Report)
    paths: list[str] = field(default_factory=list)
    """Those of the leaves that were opened."""

    def open(self, marked: list[InputEntry], inherited: Mapping[str, Any]) -> Parsed:
        entries = OmegaConf.create(as_text(marked))
        try:
            return _with_leaves(
                self._open_leaf, lambda: cutset.parse_and_combine_datasets(entries, dict(inherited))
            )
        finally:
            # Bad rows of all sources are reported together.
            self.report.raise_errors()

    def _open_leaf(self, entry: InputEntry) -> Parsed:
        kind = entry["type"] = entry.pop("leaf_type")
        needs_text = not entry.pop("leaf_converted") and self.needs_text
        name = str(next((entry[key] for key in _PATH_KEYS if entry.get(key)), kind))
        # Only to refuse a pattern that is too large. NeMo would expand one of any size.
        paths_in([entry.get("tarred_audio_filepaths"), entry.get("target_paths")])
        self.paths += paths_in([entry.get(key) for key in _PATH_KEYS])
        is_dry_run = self.diagnostics.dry_run is not None
        if is_dry_run and (entry.get("tarred_audio_filepaths") or entry.get("shar_path")):
            entry["metadata_only"] = True
        with reading_source(name):
            if kind in MANIFEST_TYPES:
                return open_manifests(entry, needs_text, self.diagnostics, self.report)
            cuts, streamed = parse(entry)
            finite = _is_nemos(kind) and kind not in _ENDLESS_TYPES
            source = Source(name, finite and not entry.get("slice_length"))
            source.verify_files = self.diagnostics.verify_audio and not entry.get("metadata_only")
            if is_dry_run and kind not in ("lhotse", "lhotse_shar"):
                source.most_rows = _MOST_ROWS_OF_A_DRY_RUN
            return with_steps(
                cuts, lambda reader: Stream(reader, source, self.diagnostics)
            ), streamed


def _is_nemos(kind: str) -> bool:
    return cutset.get_parser_fn(kind).__module__ == cutset.__name__
