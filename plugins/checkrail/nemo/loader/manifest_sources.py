"""Open an entry of NeMo manifests: check them, and give NeMo's parser those that it can read."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, BinaryIO

from lhotse import CutSet, Recording
from lhotse.serialization import open_best
from nemo.collections.common.data.lhotse import cutset
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoTarredIterator

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.data.checked_manifests import CheckedManifest, ReadOptions, check_manifests
from checkrail.nemo.data.config_files import InputEntry, as_list
from checkrail.nemo.data.nemo_version import nemo_is_at_least
from checkrail.nemo.data.shards import expand_shards, shard_number
from checkrail.nemo.loader.diagnostics import FilterDiagnostics, Source
from checkrail.nemo.loader.graph import Parsed, parse, with_steps
from checkrail.nemo.loader.streams import ManifestStream, Stream, TarStream


def open_manifests(
    entry: InputEntry, needs_text: bool, diagnostics: FilterDiagnostics, report: Report
) -> Parsed:
    given, tars = entry["manifest_filepath"], entry.get("tarred_audio_filepaths")
    skip_bad, metadata_only = diagnostics.skip_bad, bool(entry.get("metadata_only"))
    if diagnostics.dry_run is None:
        _check_entry(entry, skip_bad)
    else:
        # A dry run always skips bad rows. What counts here is whether training will.
        _check_entry(entry, diagnostics.dry_run.report.skip_bad)
    how = ReadOptions(
        entry.get("text_field", "text"),
        needs_text,
        tarred=tars is not None and not metadata_only,
        opens_audio=tars is None and not metadata_only,
        verify_audio=diagnostics.verify_audio,
        skip_bad=skip_bad,
        knows_skipme=nemo_is_at_least(2, 4),
        open_remote=_open_remote,
        open_other_audio=Recording.from_file,
    )
    # Each item of a list is a path, [path] or [path, weight].
    is_list = isinstance(given, list)
    items = [as_list(item) for item in as_list(given)]
    checked = {
        pattern: check_manifests(expand_shards(pattern), how, report) for pattern, *_ in items
    }
    if report.total("error"):
        return CutSet(), tars is not None
    if how.tarred:
        return _open_tars(entry, items, checked, diagnostics), True

    def open_one(pattern: str) -> tuple[CutSet, int]:
        manifests, source = checked[pattern], Source(pattern)
        path = _pattern_of(pattern, manifests)
        cuts = parse(entry | {"manifest_filepath": path})[0]
        size = len(cuts) if is_list else 0
        step = partial(ManifestStream, source=source, diagnostics=diagnostics, manifests=manifests)
        return with_steps(cuts, step), size

    if not is_list:
        return open_one(given)[0], tars is not None
    # NeMo's parser takes weights only in a list of tarred manifests, and 2.2 no other list.
    parts, weights = [], []
    for pattern, *weight in items:
        cuts, size = open_one(pattern)
        parts.append(cuts)
        weights.append(weight[0] if weight else max(size, 1))
    finite = bool(entry.get("force_finite")) or metadata_only
    if len(parts) > 1:
        cuts = cutset.mux(
            *parts,
            weights=weights,
            force_finite=finite,
            max_open_streams=entry.get("max_open_streams"),
            seed=entry["shard_seed"],
        )
    elif finite:
        cuts = parts[0]
    else:
        cuts = parts[0].repeat(preserve_id=True)
    return cuts, tars is not None


def _open_tars(
    entry: InputEntry,
    items: list[list[Any]],
    checked: dict[str, list[CheckedManifest]],
    diagnostics: FilterDiagnostics,
) -> CutSet:
    is_list = isinstance(entry["manifest_filepath"], list)
    split = is_list and entry.get("max_open_streams") is not None
    paths = [_pattern_of(pattern, checked[pattern], by_number=not split) for pattern, *_ in items]
    own: dict[str, object] = {"manifest_filepath": paths[0]}
    if is_list:
        own["manifest_filepath"] = [
            [path, *item[1:]] for path, item in zip(paths, items, strict=True)
        ]
        tars = entry["tarred_audio_filepaths"]
        own["tarred_audio_filepaths"] = [as_list(each) for each in tars]
    # A line that was skipped as bad may leave its audio without a row.
    if diagnostics.skip_bad or entry.get("tarred_random_access"):
        own["skip_missing_manifest_entries"] = True
    sources = {name: Source(name, not entry.get("slice_length")) for name in checked}
    by_path = {}
    for name, manifests in checked.items():
        for manifest in manifests:
            by_path[manifest.for_nemo] = sources[name], manifest

    def step(reader: LazyNeMoTarredIterator) -> Stream:
        for tar in reader.tar_paths:
            if ":" not in tar and not os.path.isfile(tar):
                raise codes.MISSING_AUDIO.refusal(
                    place=tar,
                    problem="The tar file does not exist.",
                    remedy="Restore it, or correct tarred_audio_filepaths.",
                )
        manifests = [by_path[path][1] for path in dict.fromkeys(reader.paths)]
        return TarStream(reader, by_path[reader.paths[0]][0], diagnostics, manifests)

    return with_steps(parse(entry | own)[0], step)


def _check_entry(entry: InputEntry, skip_bad: bool) -> None:
    manifests, tars = entry["manifest_filepath"], entry.get("tarred_audio_filepaths")
    with Options(f"{FILTER}, {manifests}") as options:
        fields = entry.get("extra_fields")
        if skip_bad and fields:
            options.refuse(
                "extra_fields",
                fields,
                problem=f"{quoted(fields)} would lose step with skipped rows.",
                remedy="Turn off skip_bad.",
            )
        if isinstance(manifests, list) and tars is not None and len(tars) != len(manifests):
            options.refuse(
                "tarred_audio_filepaths",
                tars,
                problem=f"{quoted(tars)} does not pair with the {len(manifests):,} manifests.",
                remedy="Give one for each manifest.",
            )


def _pattern_of(given: str, manifests: list[CheckedManifest], by_number: bool = False) -> str:
    """What NeMo gets: the user's own pattern, unless a copy has to take a manifest's place."""
    paths = [manifest.for_nemo for manifest in manifests]
    numbers = [shard_number(path) for path in paths]
    if by_number and len(paths) > 1 and None not in numbers:
        # NeMo looks a shard's manifest up as paths[shard_id], and so fails unless they are numbered
        # from 0. Fill the gaps with any other manifest.
        # https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/common/data/lhotse/nemo_adapters.py#L521
        known = dict(zip(numbers, paths, strict=True))
        last = max(number or 0 for number in numbers)
        if last >= len(paths):
            paths = [known.get(number, paths[0]) for number in range(last + 1)]
    if paths == [manifest.path for manifest in manifests]:
        return given
    if len(paths) == 1:
        return paths[0]
    return "{" + ",".join(paths) + "}"


def _open_remote(path: str) -> BinaryIO:
    return open_best(path, "rb")
