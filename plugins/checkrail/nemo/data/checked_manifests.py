"""Check a source's manifests before NeMo reads them, and correct a copy of those that need it.

The result is cached by content. The user's files are only read.
"""

from __future__ import annotations

import codecs
import gzip
import io
import json
import locale
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_128

from checkrail.core.console.progress import progress
from checkrail.core.findings import Finding, quoted
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.files import file_digest, reading
from checkrail.core.io.json_stream import MAX_VALUE_CHARS
from checkrail.core.io.outputs import atomic_write
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.data import audio
from checkrail.nemo.data.manifest import Opener, Row, read_manifest
from checkrail.nemo.data.shards import in_braces, shard_number

_RESULT = "result.json"
# These open audio, and Lhotse also remote manifests.
_PACKAGES = ("soundfile", "lhotse", "torchaudio", "torchcodec")


@dataclass(frozen=True)
class ReadOptions:
    """How NeMo is going to read a source, and what is asked of its rows."""

    text_field: str = "text"
    needs_text: bool = True
    tarred: bool = False
    opens_audio: bool = True
    verify_audio: bool = True
    skip_bad: bool = False
    knows_skipme: bool = True
    open_remote: Opener | None = field(default=None, repr=False)
    open_other_audio: Callable[[str], object] | None = field(default=None, repr=False)

    def opener(self, path: str) -> Opener | None:
        if "://" in path or path.startswith("pipe:"):
            return self.open_remote
        return None

    def open(self, path: str) -> BinaryIO:
        opener = self.opener(path)
        if opener is None:
            return open(path, "rb")
        return opener(path)


@dataclass
class CheckedManifest:
    path: str
    reading: ReadOptions
    needs_shard_id: bool
    """Whether the manifest is the only one of several tar files."""

    usable_as_is: bool = True
    """Whether NeMo can take the file as it is."""

    copy: str | None = None
    """The corrected copy. The cache stores its path within the entry, which may move."""

    first: tuple[str, str | None] | None = None
    """The audio's name and the text of the first usable row, by which a shard is recognised."""

    states_rates: bool = False
    bad_audio: dict[int, Finding] = field(default_factory=dict)
    """By the row's number."""

    @property
    def for_nemo(self) -> str:
        return self.copy or self.path

    def rows(self) -> Iterator[Row]:
        """The rows of the user's file. NeMo gets those that are `usable`, in this order."""
        how = self.reading
        rows = read_manifest(self.path, how.text_field, how.opener(self.path), how.needs_text)
        return map(self._with_problem, count(), rows)

    def _with_problem(self, number: int, row: Row) -> Row:
        if number in self.bad_audio:
            return row._replace(problem=self.bad_audio[number])
        if self.needs_shard_id and row.usable and type(row.fields.get("shard_id")) is not int:
            shard = row.fields.get("shard_id")
            found = codes.MANIFEST_ROW(
                place=row.place,
                problem=f"The row's shard_id is {quoted(shard)}, which is not a whole number.",
                remedy="Give the number of its tar file.",
                value=shard,
            )
            return row._replace(problem=found)
        return row


def check_manifests(
    paths: Sequence[str], how: ReadOptions, report: Report
) -> list[CheckedManifest]:
    """Add what is wrong with one source's manifests to `report`, and return them."""
    fresh = [CheckedManifest(path, how, how.tarred and len(paths) == 1) for path in paths]
    content = xxh3_128()
    for path in paths:
        with reading(path), how.open(path) as file:
            content.update(file_digest(file).encode())
    checked, found = _checked(fresh, content.hexdigest(), look_at_audio=False)

    # NeMo opens most audio itself. But its reader does not survive a bad file, it takes rows with
    # a sampling rate on trust, and it cannot find audio that is relative to a copy.
    has_trusted_rows = how.verify_audio and any(manifest.states_rates for manifest in checked)
    needs_copy = not all(manifest.usable_as_is for manifest in checked)
    if how.opens_audio and (how.skip_bad or has_trusted_rows or needs_copy):
        for row in chain.from_iterable(manifest.rows() for manifest in fresh):
            if not row.usable:
                continue
            path = audio.audio_path(row)
            state = audio.state_of(path) if _is_examined(row, how) else "not examined"
            content.update(ascii((path, state)).encode())
        checked, found = _checked(fresh, content.hexdigest(), look_at_audio=True)
    report.merge(found)
    return checked


def _is_examined(row: Row, how: ReadOptions) -> bool:
    """Whether the row's audio is opened before training. Otherwise NeMo opens it when it is due."""
    if not row.usable:
        return False
    if audio.stated_rate(row) is None:
        return how.skip_bad
    return how.verify_audio


def _checked(
    fresh: list[CheckedManifest], content: str, look_at_audio: bool
) -> tuple[list[CheckedManifest], Report]:
    """Of several ranks that miss the cache together, one checks and the others wait."""
    how, paths = fresh[0].reading, [manifest.path for manifest in fresh]

    def build(entry: Entry) -> None:
        found = Report(skip_bad=how.skip_bad)
        with progress(f"Checking {paths[0]}", None, "row") as bar:
            checked = [_check(manifest, look_at_audio, found, bar.update) for manifest in fresh]
        if not found.total("error") and (look_at_audio or not how.opens_audio):
            _write_copies(checked, entry.folder)
        _save(entry.folder, [manifest for manifest, _ in checked], found)
        # The cause may pass while the file stays the same: a permission, an I/O error, no ffmpeg.
        if any(code == codes.UNREADABLE_AUDIO.name for _, code in found.counts):
            entry.is_cached = False

    entry = cached(
        "nemo-manifests",
        build,
        sources=[path if how.opener(path) else os.path.abspath(path) for path in paths],
        options=(paths, how, look_at_audio, locale.getpreferredencoding()),
        content=(content, look_at_audio and shutil.which("ffmpeg") is not None),
        packages=_PACKAGES,
    )
    return _load(entry, fresh)


def _save(folder: Path, checked: list[CheckedManifest], found: Report) -> None:
    manifests = [
        {
            "usable_as_is": manifest.usable_as_is,
            "copy": manifest.copy,
            "first": manifest.first,
            "states_rates": manifest.states_rates,
            "bad_audio": [[number, bad.to_json()] for number, bad in manifest.bad_audio.items()],
        }
        for manifest in checked
    ]
    with atomic_write(folder / _RESULT) as file:
        file.write(json.dumps({"manifests": manifests, "report": found.to_plain()}).encode())


def _load(entry: Entry, fresh: list[CheckedManifest]) -> tuple[list[CheckedManifest], Report]:
    with reading(entry.folder):
        stored = json.loads((entry.folder / _RESULT).read_bytes())
    checked = []
    for manifest, fields in zip(fresh, stored["manifests"], strict=True):
        fields["bad_audio"] = {number: Finding(**bad) for number, bad in fields["bad_audio"]}
        if fields["copy"] is not None:
            # NeMo opens the copy again in every epoch.
            fields["copy"] = str(entry.keep() / fields["copy"])
        checked.append(replace(manifest, **fields))
    return checked, Report.from_plain(stored["report"])


def _check(
    fresh: CheckedManifest, look_at_audio: bool, report: Report, on_row: Callable[[], object]
) -> tuple[CheckedManifest, set[int]]:
    """The result, and the numbers of the rows that NeMo must not take on trust."""
    manifest, how = replace(fresh, bad_audio={}), fresh.reading
    # NeMo would take the brackets of "train (1).json" for a pattern.
    usable_as_is = re.search("[{}]", in_braces(manifest.path)) is None
    untranscribed, distrusted = 0, set()
    as_written = _as_nemo_reads(manifest)
    for number, row in enumerate(fresh.rows()):
        on_row()
        if usable_as_is and next(as_written, None) != row.fields:
            usable_as_is = False
        if row.usable and how.opens_audio:
            _, channels, finding = _audio_of(row, how, look_at_audio)
            if finding is not None and finding.severity == "error":
                manifest.bad_audio[number] = finding
                row = row._replace(problem=finding)
            elif audio.stated_rate(row) is not None:
                manifest.states_rates = True
                if finding is not None or channels > 1:
                    distrusted.add(number)
                # The filter reports a wrong duration when it meets the row.
                if finding is not None and finding.code != codes.DURATION_MISMATCH.name:
                    report.add(finding)
        if row.problem is not None:
            report.reject(row.problem)
        if row.usable:
            text = row.fields.get(how.text_field)
            if manifest.first is None:
                manifest.first = row.fields["audio_filepath"], text
            if text is None:
                untranscribed += 1
        elif row.problem is not None or not how.knows_skipme:
            usable_as_is = False
    if untranscribed:
        report.add(
            codes.NO_TRANSCRIPT(
                place=manifest.path,
                problem=f"It has {untranscribed:,} rows with no {quoted(how.text_field)}.",
                remedy="That suits untranscribed audio. If they have text, set text_field.",
                value=untranscribed,
            )
        )
    # NeMo must also find nothing after the last row, such as a blank line.
    manifest.usable_as_is = usable_as_is and not distrusted and not list(islice(as_written, 1))
    return manifest, distrusted


def _write_copies(checked: list[tuple[CheckedManifest, set[int]]], folder: Path) -> None:
    all_usable = all(manifest.usable_as_is for manifest, _ in checked)
    for number, (manifest, distrusted) in enumerate(checked):
        # NeMo looks for plain audio beside the pattern that it gets, so those shards go together.
        if manifest.usable_as_is and (all_usable or manifest.reading.tarred):
            continue
        # NeMo reads a shard's number from its name.
        shard = shard_number(manifest.path)
        name = "manifest.json" if shard is None else f"manifest_{shard}.json"
        manifest.copy = os.path.join(str(number), name)
        with atomic_write(folder / manifest.copy) as file:
            for fields in _corrected(manifest, distrusted):
                file.write(json.dumps(fields).encode() + b"\n")


def _audio_of(row: Row, how: ReadOptions, look_at_audio: bool) -> audio.Audio:
    if look_at_audio and _is_examined(row, how):
        return audio.inspect_audio(row, how.open_other_audio)
    return audio.Audio(row.fields["duration"], finding=audio.offset_with_rate(row))


def _as_nemo_reads(manifest: CheckedManifest) -> Iterator[object]:
    """The value on each line, in the locale's encoding. None stands for a failure."""
    path, how = manifest.path, manifest.reading
    try:
        with how.open(path) as raw:
            text: codecs.StreamReader | io.TextIOWrapper
            if how.opener(path) is not None:
                text = codecs.getreader("utf-8")(raw)
            elif path.endswith(".gz"):
                text = io.TextIOWrapper(gzip.GzipFile(fileobj=raw))
            else:
                text = io.TextIOWrapper(raw)
            yield from map(json.loads, iter(partial(text.readline, MAX_VALUE_CHARS), ""))
    except (OSError, EOFError, zlib.error, ValueError, RecursionError):
        yield None


def _corrected(manifest: CheckedManifest, distrusted: set[int]) -> Iterator[dict[str, Any]]:
    for number, row in enumerate(manifest.rows()):
        fields = row.fields
        if manifest.reading.tarred:
            if row.usable:
                yield fields
                continue
            has_name = type(fields.get("audio_filepath")) is str
            has_shard = type(fields.get("shard_id")) is int or not manifest.needs_shard_id
            if has_name and has_shard:
                # Its audio is still in the tar, and NeMo stops at a file that has no row.
                known = {
                    key: fields[key] for key in ("audio_filepath", "shard_id") if key in fields
                }
                yield known | {"_skipme": True}
        elif row.usable:
            if number in distrusted:
                # Without a rate, NeMo reads the file's header.
                for key in audio.RATE_KEYS:
                    fields.pop(key, None)
            yield fields | {"audio_filepath": audio.audio_path(row)}
