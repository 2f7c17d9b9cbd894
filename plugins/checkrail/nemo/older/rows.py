"""Read the older loader's manifests once: check each row, keep it or say why not, and index it."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from checkrail.core.console.progress import progress
from checkrail.core.findings import Finding, quoted
from checkrail.core.integers import checked_cast
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.data import audio
from checkrail.nemo.data.ctc import CtcFrames
from checkrail.nemo.data.manifest import Row, read_manifest
from checkrail.nemo.loader.tally import KEPT, Tally, excess_of_drops
from checkrail.nemo.older.audio_check import audio_findings
from checkrail.nemo.older.epochs import Indices
from checkrail.nemo.older.row_store import RowStore, Utterance
from checkrail.nemo.older.settings import Settings
from checkrail.nemo.older.tars import TarIndex


@dataclass(frozen=True)
class Reader:
    """What the model makes of a row."""

    encode: Callable[[Row], list[int] | None]
    """Gives None for a row that NeMo's parser leaves out, and raises for one that it fails on."""

    longest: Callable[[float], float]
    """The most seconds that the augmentor makes of a duration."""

    selects_channel: bool = False
    ctc: CtcFrames | None = None
    most_tokens: int | None = None


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    gather: Callable[[Any], list[Any]] = field(default=lambda own: [own])


@dataclass
class Rows:
    """The arrays have an entry for each row of the store."""

    store: RowStore
    manifests: list[str]
    tars: list[str]
    seconds: NDArray[np.float64]
    tokens: NDArray[np.int32]
    source: NDArray[np.int32]
    pieces: list[list[Indices]]
    """For each source, the rows to train on: in one piece, or those of each tar in its order."""

    in_stock: list[int]
    """How many rows of each source NeMo's own dataset would have."""

    drops: list[Tally]

    @property
    def kept(self) -> Indices:
        return np.concatenate(list(chain.from_iterable(self.pieces)))


class _Drop(NamedTuple):
    reason: str
    tokens: int | None = None
    finding: Finding | None = None


@dataclass
class RowScan:
    """`on_drop` gets a source's name, the reason, and the row's entry for `dropped.jsonl`."""

    settings: Settings
    reader: Reader
    report: Report
    on_drop: Callable[[str, str, dict[str, object]], None]
    ranks: Ranks = field(default_factory=Ranks)

    def __post_init__(self) -> None:
        sources = self.settings.sources
        self._manifests: list[str] = []
        self._tars: list[str] = []
        self._drops = [Tally() for _ in sources]
        self._in_stock = [0] * len(sources)
        self._seconds, self._tokens, self._source = array("d"), array("i"), array("i")
        self._members = array("q")

    def run(self, folder: Path, *, open_audio: bool) -> Rows:
        """Errors are left in the report. The store is made in `folder`."""
        with progress("Reading manifests", None, "row") as bar:
            store = RowStore(folder / "rows", self._utterances(bar.update))
        source = np.frombuffer(self._source, np.int32)
        seconds = np.frombuffer(self._seconds, np.float64)
        is_kept = np.ones(len(store), bool)
        if open_audio and not self.settings.streamed:
            is_kept[self._with_bad_audio(store)] = False
        pieces = []
        for number, each in enumerate(self.settings.sources):
            own = checked_cast(np.flatnonzero(is_kept & (source == number)), np.int32)
            if self.settings.streamed:
                pieces.append(self._by_tar(own))
            else:
                pieces.append([own])
            tally = Tally.of([self._drops[number]])
            if len(own):
                tally.add(KEPT, float(seconds[own].sum()), len(own))
            excess = excess_of_drops(each.name, tally, self.settings.section.max_drop_share)
            if excess is not None and not self.report.total("error"):
                self.report.add(excess)
        return Rows(
            store=store,
            manifests=self._manifests,
            tars=self._tars,
            seconds=seconds,
            tokens=np.frombuffer(self._tokens, np.int32),
            source=source,
            pieces=pieces,
            in_stock=self._in_stock,
            drops=self._drops,
        )

    def _utterances(self, on_row: Callable[[], object]) -> Iterator[Utterance]:
        for number, source in enumerate(self.settings.sources):
            index = TarIndex(source.tars) if source.tars else None
            first_tar = len(self._tars)
            self._tars += source.tars
            for path in source.manifests:
                self._manifests.append(path)
                for row in read_manifest(path, older_fields=True):
                    on_row()
                    found = self._admit(number, row, index, first_tar)
                    if isinstance(found, _Drop):
                        self._drop(number, row, found)
                    elif isinstance(found, Finding):
                        self._reject(number, row, found)
                    else:
                        self._seconds.append(self.reader.longest(found.duration))
                        self._tokens.append(len(found.text_tokens))
                        self._source.append(number)
                        if found.member is not None:
                            self._members.extend(found.member[:2])
                        yield found

    def _admit(
        self, source: int, row: Row, index: TarIndex | None, first_tar: int
    ) -> Utterance | _Drop | Finding:
        """The row as NeMo's dataset would hold it, why it is left out, or what is wrong with it."""
        fields, reader = row.fields, self.reader
        # A text does not matter if the limits leave its row out.
        if row.problem is None or row.problem.code == codes.MANIFEST_TEXT.name:
            reason = self._outside_limits(source, row)
            if reason is not None:
                return _Drop(reason)
        if row.problem is not None:
            return row.problem
        if fields["duration"] == 0:
            fields["duration"], finding = audio.rest_of_file(row)
            if finding is not None:
                return finding
        try:
            tokens = reader.encode(row)
        except Exception as cause:
            return codes.not_tokenized(row.place, cause)
        if tokens is None:
            return _Drop(codes.NOT_PARSED.name)
        self._in_stock[source] += 1
        if reader.most_tokens is not None and len(tokens) > reader.most_tokens:
            return codes.past_decoder(row.place, len(tokens), reader.most_tokens)
        if reader.ctc and not reader.ctc.fits(tokens, reader.longest(fields["duration"])):
            return _Drop(codes.CTC_ZERO_LOSS.name, tokens=len(tokens))
        member = None
        if index is not None:
            members = index.find(fields["audio_filepath"], fields.get("shard_id"))
            if not members:
                return _Drop(codes.MISSING_FROM_TAR.name)
            if len(members) > 1:
                return _ambiguous(row, len(members))
            member = (first_tar + members[0].tar, members[0].start, members[0].size)
        return Utterance(
            source=source,
            manifest=len(self._manifests) - 1,
            line=row.line,
            audio=fields["audio_filepath"],
            offset=fields.get("offset"),
            duration=fields["duration"],
            original_rate=fields.get("orig_sample_rate"),
            text_tokens=tokens,
            member=member,
        )

    def _outside_limits(self, source: int, row: Row) -> str | None:
        settings = self.settings
        if row.fields.get("_skipme"):
            return codes.SKIPME.name
        if row.fields["duration"] < settings.durations[0]:
            return codes.MIN_DURATION.name
        if row.fields["duration"] > settings.durations[1]:
            return codes.MAX_DURATION.name
        if settings.max_utts and not settings.streamed:
            taken = self._in_stock[source] if settings.concat else sum(self._in_stock)
            if taken >= settings.max_utts:
                return codes.MAX_UTTS.name
        return None

    def _reject(self, source: int, row: Row, finding: Finding) -> None:
        self.report.reject(finding)
        self._drop(source, row, _Drop(finding.code, finding=finding))

    def _drop(self, source: int, row: Row, drop: _Drop) -> None:
        self._drops[source].add(drop.reason, row.stated_seconds)
        entry: dict[str, object] = {
            "place": row.place,
            "name": row.name,
            "duration": row.stated_seconds,
            "tokens": drop.tokens,
        }
        if drop.finding is not None:
            entry["finding"] = str(drop.finding)
        self.on_drop(self.settings.sources[source].name, drop.reason, entry)

    def _with_bad_audio(self, store: RowStore) -> list[int]:
        """The numbers of the rows whose audio has an error. Each rank opens a share of them."""
        own = range(self.ranks.rank, len(store), self.ranks.count)
        found = audio_findings(store, own, self._manifests, self.reader.selects_channel)
        bad = []
        for number, finding in sorted(chain(*self.ranks.gather(found)), key=lambda pair: pair[0]):
            if finding.severity == "error":
                (row,) = store.read([number])
                self._reject(row.source, row.as_row(self._manifests), finding)
                bad.append(number)
            else:
                self.report.add(finding)
        return bad

    def _by_tar(self, rows: Indices) -> list[Indices]:
        tar, start = np.frombuffer(self._members, np.int64).reshape(-1, 2)[rows].T
        order = np.lexsort((start, tar))
        return np.split(rows[order], np.flatnonzero(np.diff(tar[order])) + 1)


def _ambiguous(row: Row, count: int) -> Finding:
    name = row.fields["audio_filepath"]
    return codes.MANIFEST_AUDIO(
        place=row.place,
        problem=f"The tars have {count:,} files that are named like {quoted(name)}.",
        remedy="Give the row the shard_id of its tar, or the files names of their own.",
        value=name,
    )
