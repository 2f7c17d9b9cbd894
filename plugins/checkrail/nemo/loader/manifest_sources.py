"""Open an entry of NeMo manifests: check them, and give NeMo's parser those that it can read."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, BinaryIO

from lhotse import CutSet, Recording
from lhotse.serialization import open_best
from nemo.collections.common.data.lhotse import cutset

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.data.checked_manifests import CheckedManifest, Reading, check_manifests
from checkrail.nemo.data.nemo_version import nemo_is_at_least
from checkrail.nemo.data.shards import expand_shards, shard_number
from checkrail.nemo.loader.accounts import Accounts, Source
from checkrail.nemo.loader.graph import Parsed, parse, with_steps
from checkrail.nemo.loader.streams import ManifestStream, Stream, TarStream


def open_manifests(
    entry: dict[str, Any], needs_text: bool, accounts: Accounts, report: Report
) -> Parsed:
    given, tars = entry["manifest_filepath"], entry.get("tarred_audio_filepaths")
    skip_bad, metadata_only = accounts.skip_bad, bool(entry.get("metadata_only"))
    _check_entry(
        entry, skip_bad if accounts.rehearsal is None else accounts.rehearsal.report.skip_bad
    )
    how = Reading(
        entry.get("text_field", "text"),
        needs_text,
        tarred=tars is not None and not metadata_only,
        opens_audio=tars is None and not metadata_only,
        verify_audio=accounts.verify_audio,
        skip_bad=skip_bad,
        knows_skipme=nemo_is_at_least(2, 4),
        open_remote=_open_remote,
        open_other_audio=Recording.from_file,
    )
    # Each item of a list is a path, [path] or [path, weight].
    is_list = isinstance(given, list)
    items = [item if isinstance(item, list) else [item] for item in (given if is_list else [given])]
    checked = {
        pattern: check_manifests(expand_shards(pattern), how, report) for pattern, *_ in items
    }
    if report.total("error"):
        return CutSet(), tars is not None
    if how.tarred:
        return _open_tars(entry, items, checked, accounts), True

    def open_one(pattern: str) -> tuple[CutSet, int]:
        manifests, source = checked[pattern], Source(pattern)
        path = _pattern_of(pattern, manifests)
        cuts = parse(entry | {"manifest_filepath": path})[0]
        size = len(cuts) if is_list else 0
        step = partial(ManifestStream, source=source, accounts=accounts, manifests=manifests)
        return with_steps(cuts, step), size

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
    entry: dict[str, Any],
    items: list[list[Any]],
    checked: dict[str, list[CheckedManifest]],
    accounts: Accounts,
) -> CutSet:
    is_list = isinstance(entry["manifest_filepath"], list)
    split = is_list and entry.get("max_open_streams") is not None
    paths = [_pattern_of(pattern, checked[pattern], by_number=not split) for pattern, *_ in items]
    own: dict[str, Any] = {"manifest_filepath": paths[0]}
    if is_list:
        own["manifest_filepath"] = [
            [path, *item[1:]] for path, item in zip(paths, items, strict=True)
        ]
        tars = entry["tarred_audio_filepaths"]
        own["tarred_audio_filepaths"] = [t if isinstance(t, list) else [t] for t in tars]
    # A line that was skipped as bad may leave its audio without a row.
    if accounts.skip_bad or entry.get("tarred_random_access"):
        own["skip_missing_manifest_entries"] = True
    sources = {name: Source(name, not entry.get("slice_length")) for name in checked}
    by_path = {m.for_nemo: (sources[name], m) for name in checked for m in checked[name]}

    def step(reader: Any) -> Stream:
        for tar in reader.tar_paths:
            if ":" not in tar and not os.path.isfile(tar):
                raise codes.MISSING_AUDIO.refusal(
                    place=tar,
                    problem="The tar file does not exist.",
                    remedy="Restore it, or correct tarred_audio_filepaths.",
                )
        manifests = [by_path[path][1] for path in dict.fromkeys(reader.paths)]
        return TarStream(reader, by_path[reader.paths[0]][0], accounts, manifests)

    return with_steps(parse(entry | own)[0], step)


def _check_entry(entry: Mapping[str, Any], skip_bad: bool) -> None:
    manifests, tars = entry["manifest_filepath"], entry.get("tarred_audio_filepaths")
    with Options(f"{FILTER}, {manifests}") as options:
        if skip_bad and (fields := entry.get("extra_fields")):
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
