"""Say where each example of one of NeMo's readers came from, and which rows never came."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import PurePath

from lhotse import Recording
from lhotse.cut import Cut
from lhotse.lazy import LazyFilter
from nemo.collections.common.data.lhotse.nemo_adapters import LazyNeMoTarredIterator

from checkrail.nemo import codes
from checkrail.nemo.data.audio import inspect_audio
from checkrail.nemo.data.checked_manifests import CheckedManifest
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.data.nemo_tokens import Example
from checkrail.nemo.data.shards import shard_number, whole_file
from checkrail.nemo.loader.diagnostics import (
    FilterDiagnostics,
    Origin,
    Pass,
    Source,
    reading_source,
)
from checkrail.nemo.loader.filtering import always

Traced = Iterator[tuple[Example, Origin]]
_RowKey = tuple[str, float | None, str | None]
"""What a cut from a tar shares with its row: the file's name, the offset and the text."""


class Stream(LazyFilter):
    """Passes on a reader's examples. As a LazyFilter, it can be checkpointed on Lhotse 2."""

    def __init__(
        self, reader: Iterable[Example], source: Source, diagnostics: FilterDiagnostics
    ) -> None:
        super().__init__(reader, always)
        self.source, self._diagnostics = source, diagnostics
        self._number = diagnostics.add_stream(source)

    def __iter__(self) -> Iterator[Example]:
        diagnostics, current = self._diagnostics, self.source.new_pass(self._number)
        with reading_source(self.source.name):
            traced = self._trace(super().__iter__(), current)
            for example, origin in islice(traced, self.source.most_rows):
                diagnostics.expect(current, origin)
                yield example
            if next(traced, None) is not None:
                finding = codes.ROWS_SAMPLED(
                    place=self.source.name,
                    problem=f"It is judged by its first {self.source.most_rows:,} rows.",
                    remedy="Shuffle it if it is sorted.",
                    value=self.source.most_rows,
                )
                diagnostics.warn(finding)
        diagnostics.end_pass(current)

    def _trace(self, examples: Iterable[Example], current: Pass) -> Traced:
        for number, example in enumerate(examples):
            yield example, self._by_id(example, number)

    def _by_id(self, example: Example, number: int = 0) -> Origin:
        name = getattr(example, "id", None)
        where = f"entry {number}" if name is None else f"id {name}"
        return Origin(self.source.name, where, name, getattr(example, "duration", 0.0))


class ManifestStream(Stream):
    """Reads the user's manifests in step with NeMo, which makes one cut of each usable row."""

    def __init__(
        self,
        reader: Iterable[Cut],
        source: Source,
        diagnostics: FilterDiagnostics,
        manifests: list[CheckedManifest],
    ) -> None:
        super().__init__(reader, source, diagnostics)
        self._manifests, self._text_field = manifests, manifests[0].reading.text_field

    def _usable(self, manifest: CheckedManifest, current: Pass) -> Iterator[Row]:
        for row in manifest.rows():
            if row.usable:
                yield row
            else:
                self._diagnostics.discard_row(current, row)

    def _trace(self, examples: Iterable[Cut], current: Pass) -> Traced:
        unread = list(self._manifests)
        rows: Iterator[Row] = iter(())
        try:
            for cut in examples:
                row = next(rows, None)
                if row is None:
                    begun = _manifest_starting_with(cut, unread)
                    if begun is not None:
                        unread.remove(begun)
                        rows = self._usable(begun, current)
                        row = next(rows, None)
                if row is None or cut.supervisions[0].text != row.fields.get(self._text_field):
                    # The file has changed, or the stream was resumed in the middle.
                    rows, unread = iter(()), []
                    yield cut, self._by_id(cut)
                else:
                    yield cut, Origin.of(row)
        except Exception:
            upcoming = [rows, *(self._usable(manifest, current) for manifest in unread)]
            self._blame_audio(chain.from_iterable(islice(each, 1) for each in upcoming))
            raise
        # Read to the end, to count the bad rows after the last usable one.
        for _ in chain(rows, *(self._usable(manifest, current) for manifest in unread)):
            pass

    def _blame_audio(self, suspects: Iterable[Row]) -> None:
        """NeMo's own error names neither the manifest nor the line."""
        if not self._manifests[0].reading.opens_audio:
            return
        for row in suspects:
            finding = inspect_audio(row, Recording.from_file).finding
            if finding is not None and finding.severity == "error":
                raise self._diagnostics.refusal(finding) from None


class TarStream(ManifestStream):
    """Matches cuts to rows a shard at a time, since they come in the tar's order."""

    def __init__(
        self,
        reader: LazyNeMoTarredIterator,
        source: Source,
        diagnostics: FilterDiagnostics,
        manifests: list[CheckedManifest],
    ) -> None:
        super().__init__(reader, source, diagnostics, manifests)
        self._shard_of = {tar: shard for shard, tar in reader.shard_id_to_tar_path.items()}

    def _trace(self, examples: Iterable[Cut], current: Pass) -> Traced:
        unread: dict[int | None, Iterable[tuple[_RowKey, Origin]]] = {}
        if len(self._manifests) > 1:
            for manifest in self._manifests:
                unread[shard_number(manifest.path)] = map(
                    self._keyed, self._usable(manifest, current)
                )
        else:
            by_shard = defaultdict(list)
            for row in self._usable(self._manifests[0], current):
                by_shard[row.fields.get("shard_id")].append(self._keyed(row))
            unread.update(by_shard)
        tar = None
        awaited: dict[_RowKey, list[Origin]] = defaultdict(list)
        for cut in examples:
            custom = cut.custom
            # Before 2.4, NeMo yields these too.
            if custom.get("_skipme"):
                continue
            if custom["tar_origin"] != tar:
                self._miss(chain.from_iterable(awaited.values()), current)
                tar, awaited = custom["tar_origin"], defaultdict(list)
                for key, origin in unread.pop(self._shard_of[tar], ()):
                    awaited[key].append(origin)
            same = awaited[cut.recording_id, custom.get("offset"), cut.supervisions[0].text]
            if not same:
                yield cut, self._by_id(cut)
                continue
            # NeMo has named the corrected copy here, if it was given one.
            custom["manifest_origin"] = same[0].file
            yield cut, same.pop(0)
        self._miss(chain.from_iterable(awaited.values()), current)
        self._miss((origin for rows in unread.values() for _, origin in rows), current)

    def _keyed(self, row: Row) -> tuple[_RowKey, Origin]:
        member = whole_file(row.fields["audio_filepath"])
        return (member, row.fields.get("offset"), row.fields.get(self._text_field)), Origin.of(row)

    def _miss(self, origins: Iterable[Origin], current: Pass) -> None:
        # With slice_length, most rows are left out on purpose.
        if not self.source.finite:
            return
        for origin in origins:
            self._diagnostics.discard(current, origin, codes.MISSING_FROM_TAR.name)


def _manifest_starting_with(cut: Cut, manifests: list[CheckedManifest]) -> CheckedManifest | None:
    """NeMo may shuffle the shards, so each is recognised by its first row."""
    names = cut.recording_id, PurePath(cut.recording_id).stem
    for manifest in manifests:
        if manifest.first is not None:
            audio_name, text = manifest.first
            if cut.supervisions[0].text == text and PurePath(audio_name).stem in names:
                return manifest
    return None
