"""Have NeMo's own parsers read and mix an `input_cfg`, with a step added to each stream.

A stream is one of NeMo's readers, below whatever repeats, mixes or converts its examples.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from lhotse import CutSet, Recording, lazy
from lhotse.serialization import load_yaml, open_best
from nemo.collections.common.data.lhotse import cutset
from nemo.collections.common.data.lhotse.nemo_adapters import expand_sharded_filepaths
from omegaconf import DictConfig, OmegaConf

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.data.checked_manifests import CheckedManifest, Reading, check_manifests
from checkrail.nemo.data.manifest import MANIFEST_TYPES, shard_number
from checkrail.nemo.data.nemo_version import nemo_is_at_least
from checkrail.nemo.loader.context import plain
from checkrail.nemo.loader.filtering import Accounts, Source, reading_source
from checkrail.nemo.loader.streams import ManifestStream, Stream, TarStream

Parsed = tuple[CutSet, bool]
"""The examples, and whether each worker is to stream them for itself."""

_LEAF = f"{FILTER}.leaf"
_PATH_KEYS = ("cuts_path", "shar_path", "manifest_filepath", "paths", "source_paths", "data_dir")
_ENDLESS_TYPES = ("multi_speaker_simulator",)

_COMBINATORS = (
    lazy.LazyRepeater,
    lazy.LazyIteratorMultiplexer,
    lazy.LazyInfiniteApproximateMultiplexer,
    lazy.LazyMapper,
    lazy.LazyFilter,
)
# Lhotse 1 calls a node's children `iterator` or `iterators`, and Lhotse 2 `source` or `sources`.
_CHILDREN = ("iterator", "iterators", "source", "sources")

_leaf_parser: ContextVar[Callable[[dict[str, Any]], Parsed]] = ContextVar(_LEAF)


@cutset.data_type_parser(_LEAF)
def _parse_leaf(entry: DictConfig) -> Parsed:
    return _leaf_parser.get()(plain(entry))


def _with_leaves(parser: Callable[[dict[str, Any]], Parsed], parse: Callable[[], Parsed]) -> Parsed:
    token = _leaf_parser.set(parser)
    try:
        return parse()
    finally:
        _leaf_parser.reset(token)


def inherited_defaults() -> dict[str, Any]:
    """The keys that this version of NeMo hands from a loader down to each entry."""
    found: dict[str, Any] = {}

    def note(entry: dict[str, Any]) -> Parsed:
        found.update(entry)
        return CutSet(), False

    _with_leaves(note, lambda: cutset.read_cutset_from_config({"input_cfg": [{"type": _LEAF}]}))
    del found["type"]
    return found


def mark_leaves(name: str, entries: Any, options: Options, converted: bool = False) -> list[Any]:
    """A copy of an `input_cfg` whose leaves NeMo will hand back, with their inherited options."""
    if isinstance(entries, str):
        with reading_source(entries):
            entries = plain(OmegaConf.create(load_yaml(entries)))
    known = [kind for kind in cutset.get_known_config_data_types() if not kind.startswith(FILTER)]
    marked = []
    for number, given in enumerate(options.sequence(name, entries)):
        place = f"{name}[{number}]"
        entry = options.mapping(place, given)
        kind = options.choice(f"{place}.type", entry.get("type"), known)
        if kind == "group" or (entry.get("input_cfg") and _is_nemos(kind)):
            inner = entry.get("input_cfg"), options, converted or kind != "group"
            entry["input_cfg"] = mark_leaves(f"{place}.input_cfg", *inner)
        else:
            if kind in MANIFEST_TYPES and not entry.get("manifest_filepath"):
                options.path(f"{place}.manifest_filepath", None)
            entry |= {"type": _LEAF, "leaf_type": kind, "leaf_converted": converted}
        marked.append(entry)
    return marked


@dataclass
class SourceOpener:
    """Opens the leaves of one filter. `report` collects what is wrong with their manifests."""

    accounts: Accounts
    needs_text: bool
    report: Report = field(default_factory=Report)
    streams: int = 0

    def open(self, marked: list[Any], inherited: Mapping[str, Any]) -> Parsed:
        entries = OmegaConf.create(marked)
        try:
            return _with_leaves(
                self._open_leaf, lambda: cutset.parse_and_combine_datasets(entries, dict(inherited))
            )
        finally:
            # Bad rows of all sources are reported together.
            self.report.raise_errors()

    def _open_leaf(self, entry: dict[str, Any]) -> Parsed:
        kind = entry["type"] = entry.pop("leaf_type")
        needs_text = not entry.pop("leaf_converted") and self.needs_text
        name = str(next((entry[key] for key in _PATH_KEYS if entry.get(key)), kind))
        with reading_source(name):
            if kind in MANIFEST_TYPES:
                return self._open_manifests(entry, needs_text)
            cuts, streamed = _parse(entry)
            finite = _is_nemos(kind) and kind not in _ENDLESS_TYPES
            source = Source(name, finite and not entry.get("slice_length"))
            source.verify_files = self.accounts.verify_audio and not entry.get("metadata_only")
            return self._with_steps(cuts, lambda r: Stream(r, source, self.accounts)), streamed

    def _open_manifests(self, entry: dict[str, Any], needs_text: bool) -> Parsed:
        given, tars = entry["manifest_filepath"], entry.get("tarred_audio_filepaths")
        skip_bad, metadata_only = self.accounts.skip_bad, bool(entry.get("metadata_only"))
        _check_entry(entry, skip_bad)
        how = Reading(
            entry.get("text_field", "text"),
            needs_text,
            tarred=tars is not None and not metadata_only,
            opens_audio=tars is None and not metadata_only,
            verify_audio=self.accounts.verify_audio,
            skip_bad=skip_bad,
            knows_skipme=nemo_is_at_least(2, 4),
            open_remote=_open_remote,
            open_other_audio=Recording.from_file,
        )
        # Each item of a list is a path, [path] or [path, weight].
        is_list = isinstance(given, list)
        items = [
            item if isinstance(item, list) else [item] for item in (given if is_list else [given])
        ]
        checked = {
            pattern: check_manifests(expand_sharded_filepaths(pattern), how, self.report)
            for pattern, *_ in items
        }
        if self.report.total("error"):
            return CutSet(), tars is not None
        if how.tarred:
            return self._open_tars(entry, items, checked), True

        def open_one(pattern: str) -> tuple[CutSet, int]:
            manifests, source = checked[pattern], Source(pattern)
            path = _pattern_of(pattern, manifests)
            cuts = _parse(entry | {"manifest_filepath": path})[0]
            size = len(cuts) if is_list else 0
            return self._with_steps(
                cuts, lambda r: ManifestStream(r, source, self.accounts, manifests)
            ), size

        if not is_list:
            return open_one(given)[0], tars is not None
        # NeMo's parser takes weights only in a list of tarred manifests, and 2.2 no other list.
        parts, sizes = zip(*(open_one(item[0]) for item in items), strict=True)
        weights = [
            item[1] if item[1:] else max(size, 1) for item, size in zip(items, sizes, strict=True)
        ]
        finite = bool(entry.get("force_finite")) or metadata_only
        if len(parts) == 1:
            return parts[0] if finite else parts[0].repeat(preserve_id=True), tars is not None
        options = {"max_open_streams": entry.get("max_open_streams"), "seed": entry["shard_seed"]}
        return cutset.mux(*parts, weights=weights, force_finite=finite, **options), tars is not None

    def _open_tars(
        self,
        entry: dict[str, Any],
        items: list[list[Any]],
        checked: dict[str, list[CheckedManifest]],
    ) -> CutSet:
        is_list = isinstance(entry["manifest_filepath"], list)
        split = is_list and entry.get("max_open_streams") is not None
        paths = [
            _pattern_of(pattern, checked[pattern], by_number=not split) for pattern, *_ in items
        ]
        own: dict[str, Any] = {"manifest_filepath": paths[0]}
        if is_list:
            own["manifest_filepath"] = [
                [path, *item[1:]] for path, item in zip(paths, items, strict=True)
            ]
            tars = entry["tarred_audio_filepaths"]
            own["tarred_audio_filepaths"] = [t if isinstance(t, list) else [t] for t in tars]
        # A line that was skipped as bad may leave its audio without a row.
        if self.accounts.skip_bad or entry.get("tarred_random_access"):
            own["skip_missing_manifest_entries"] = True
        sources = {name: Source(name, not entry.get("slice_length")) for name in checked}
        by_path = {m.for_nemo: (sources[name], m) for name in checked for m in checked[name]}

        def step(reader: Any) -> Stream:
            for tar in reader.tar_paths:
                if ":" not in tar and not os.path.isfile(tar):
                    remedy = "Restore it, or correct tarred_audio_filepaths."
                    raise BadValueError(
                        error("missing-audio", tar, NO_VALUE, "does not exist", remedy)
                    )
            manifests = [by_path[path][1] for path in dict.fromkeys(reader.paths)]
            return TarStream(reader, by_path[reader.paths[0]][0], self.accounts, manifests)

        return self._with_steps(_parse(entry | own)[0], step)

    def _with_steps(self, cuts: CutSet, step: Callable[[Any], Stream]) -> CutSet:
        """The graph that NeMo's parser built, copied with `step` around each of its readers."""

        def rebuild(node: Any) -> Iterable[Any]:
            if isinstance(node, list):
                return [rebuild(child) for child in node]
            if isinstance(node, CutSet) and node.is_lazy:
                return CutSet(rebuild(node.data))
            if not isinstance(node, _COMBINATORS):
                self.streams += 1
                return step(node)
            node = copy.copy(node)
            for name in filter(vars(node).__contains__, _CHILDREN):
                vars(node)[name] = rebuild(vars(node)[name])
            return node

        return rebuild(cuts) if cuts.is_lazy else CutSet(rebuild(cuts))


def _parse(entry: dict[str, Any]) -> Parsed:
    return cutset.get_parser_fn(entry["type"])(OmegaConf.create(entry))


def _is_nemos(kind: str) -> bool:
    return cutset.get_parser_fn(kind).__module__ == cutset.__name__


def _check_entry(entry: Mapping[str, Any], skip_bad: bool) -> None:
    manifests, tars = entry["manifest_filepath"], entry.get("tarred_audio_filepaths")
    with Options(f"{FILTER}, {manifests}") as options:
        if skip_bad and entry.get("extra_fields"):
            problem, remedy = "would lose step with skipped rows", "Turn off skip_bad."
            options.refuse("extra_fields", entry["extra_fields"], problem, remedy)
        if isinstance(manifests, list) and tars is not None and len(tars) != len(manifests):
            remedy = "Give one for each manifest."
            options.refuse("tarred_audio_filepaths", tars, "do not pair with the manifests", remedy)


def _pattern_of(given: str, manifests: list[CheckedManifest], by_number: bool = False) -> str:
    """What NeMo gets: the user's own pattern, unless a copy has to take a manifest's place."""
    paths = [manifest.for_nemo for manifest in manifests]
    if by_number and len(paths) > 1 and None not in (numbers := list(map(shard_number, paths))):
        # NeMo looks a shard's manifest up by position, and fails unless they are numbered from 0.
        known = dict(zip(numbers, paths, strict=True))
        if (last := max(filter(None, numbers), default=0)) >= len(paths):
            paths = [known.get(number, paths[0]) for number in range(last + 1)]
    if paths == [manifest.path for manifest in manifests]:
        return given
    return paths[0] if len(paths) == 1 else "{" + ",".join(paths) + "}"


def _open_remote(path: str) -> BinaryIO:
    return open_best(path, "rb")
