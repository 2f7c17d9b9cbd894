"""Count each of the filter's rows, as kept or under the reason why it is dropped."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lhotse import Recording
from lhotse.cut import Cut, MonoCut, MultiCut
from nemo.collections.common.data.lhotse.cutset import attach_tags
from nemo.utils import logging

from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import Finding
from checkrail.core.report import SHOWN_PER_CODE
from checkrail.nemo import codes
from checkrail.nemo.buckets.rules import Copy
from checkrail.nemo.data import audio
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.data.nemo_tokens import Example, cuts_in
from checkrail.nemo.loader.drop_reasons import DropRules
from checkrail.nemo.loader.dry_run import DryRun
from checkrail.nemo.loader.report_writer import DROPS_FILE, ReportWriter, writer_for
from checkrail.nemo.loader.tally import KEPT, Tally, excess_of_drops
from checkrail.nemo.loader.watched_audio import RowOrigin, WatchedRecording

# A source that never ends cannot be judged as a whole.
_ROWS_BETWEEN_CHECKS = 10_000


class Origin(NamedTuple):
    file: str
    line: int | str
    """The line's number, or words that say which entry."""

    name: str | None
    seconds: float
    """What the source claims."""

    @classmethod
    def of(cls, row: Row) -> Origin:
        return cls(row.manifest, row.line, row.fields["audio_filepath"], row.fields["duration"])

    @property
    def place(self) -> str:
        if isinstance(self.line, int):
            return f"{self.file}, line {self.line}"
        return f"{self.file}, {self.line}"


class Pass(NamedTuple):
    """One pass over one of a source's streams."""

    source: Source
    stream: int
    tally: Tally


@dataclass(eq=False)
class Source:
    """What the report lists under one name. NeMo may read it in several streams."""

    name: str
    finite: bool = True
    """Whether a pass over each stream shows the whole source."""

    verify_files: bool = False
    most_rows: int | None = None
    streams: int = 0
    finished: dict[int, Tally] = field(default_factory=dict)
    running: Tally = field(default_factory=Tally)
    last_pass: Tally = field(default_factory=Tally)
    was_read: bool = False

    def new_pass(self, stream: int) -> Pass:
        if self.finite:
            return Pass(self, stream, Tally())
        return Pass(self, stream, self.running)


@dataclass(eq=False)
class FilterDiagnostics:
    """Counts kept and discarded rows by reason, as Lhotse's `SamplingDiagnostics` does for cuts.

    A filter and its streams share one.

    Every step between them hands on one example at a time. So a stream can say here where its
    example came from, and nothing has to be written into the example.
    """

    drop_rules: DropRules
    report_dir: Path
    skip_bad: bool
    verify_audio: bool
    tags: Mapping[str, object]
    removes_all: bool
    """Whether to take out the rows that NeMo would drop anyway, or only the others."""

    needs_mono: bool
    watches_audio: bool
    dry_run: DryRun | None
    streamed: bool = False
    """Whether each rank reads for itself. Otherwise all read the same rows, and one reports."""

    streams: int = 0
    writes: bool = False
    _next: tuple[Pass, Origin] | None = None
    _arrived: bool = True
    _pending: tuple[Example, Pass, Origin, Finding | None] | None = None
    _warnings: Counter[str] = field(default_factory=Counter)

    @property
    def writer(self) -> ReportWriter:
        return writer_for(self.report_dir, logging)

    def add_stream(self, source: Source) -> int:
        source.streams += 1
        self.streams += 1
        return self.streams

    def expect(self, current: Pass, origin: Origin) -> None:
        """A stream calls this just before it yields an example."""
        self._discard_missed()
        self._next = current, origin
        self._arrived = False

    def admit(self, example: Example) -> bool:
        """Count an example, now or in `count_pending`, and say whether NeMo is to get it."""
        if self._next is None:
            raise RuntimeError("an example came from none of the filter's streams")
        current, origin = self._next
        self._arrived = True
        finding = self._audio_finding(example, current.source, origin)
        if finding is not None:
            if finding.severity == "error":
                self._skip_or_refuse(current, origin, finding)
                return False
            self.warn(finding)
        self._watch(example, current.source, origin)
        # Prompts read tags, which NeMo would only attach later.
        attach_tags(example, self.tags)
        if self.drop_rules.can_wait(example):
            self._pending = example, current, origin, finding
            return True
        try:
            copies, must_remove = self.drop_rules.copies_of(example)
        except Exception as cause:
            finding = codes.not_tokenized(origin.place, cause)
        else:
            self._count(current, origin, example, copies, finding)
            # Lhotse's batches keep a row whose loss is zero.
            is_lost = all(copy.reason not in (None, codes.CTC_ZERO_LOSS.name) for copy in copies)
            return not (must_remove or (self.removes_all and is_lost))
        self._skip_or_refuse(current, origin, finding)
        return False

    def _skip_or_refuse(self, current: Pass, origin: Origin, finding: Finding) -> None:
        if not self.skip_bad:
            raise self.refusal(finding)
        if self.dry_run is None:
            self.warn(finding.skipped())
        self.discard(current, origin, finding.code, finding)

    def count_pending(self) -> None:
        """Count the example that was passed on for NeMo to tokenise."""
        if self._pending is None:
            return
        example, current, origin, finding = self._pending
        self._pending = None
        copies, _ = self.drop_rules.copies_of(example, tokenized=True)
        self._count(current, origin, example, copies, finding)

    def discard_row(self, current: Pass, row: Row) -> None:
        """Count a manifest's row that is bad or has `_skipme`. NeMo never sees it."""
        origin = Origin(row.manifest, row.line, row.name, row.stated_seconds)
        if row.problem is None:
            self.discard(current, origin, codes.SKIPME.name)
        elif self.skip_bad:
            self.discard(current, origin, row.problem.code, row.problem)
        else:
            raise self.refusal(row.problem)

    def discard(
        self, current: Pass, origin: Origin, reason: str, finding: Finding | None = None
    ) -> None:
        """Count a row that gave no example."""
        if self.dry_run is not None and finding is not None:
            self.dry_run.report.reject(finding)
        speeds = self.drop_rules.rules.speeds
        copies = [Copy("", speed, origin.seconds / speed, None, reason) for speed in speeds]
        self._count(current, origin, None, copies, finding)

    def end_pass(self, current: Pass) -> None:
        """A stream has ended. Once all of a source's have, the source is judged as a whole."""
        self._discard_missed()
        source = current.source
        source.finished[current.stream] = current.tally
        if len(source.finished) != source.streams:
            return
        whole = source.running
        if source.finite:
            whole = Tally.of(source.finished.values())
        source.finished = {}
        source.last_pass = whole
        if not whole.read or (source.finite and self.dry_run is None):
            self._check_share(source, whole)
        if self.writes and not source.was_read:
            source.was_read = True
            self.writer.write(always_log=True)

    def refusal(self, finding: Finding) -> BadValueError:
        if self.skip_bad:
            return BadValueError(finding, "It was sound when the loader was built. Start again.")
        return BadValueError(finding, audio.TO_SKIP)

    def _discard_missed(self) -> None:
        """An example that left its stream and never came to the filter was dropped in between."""
        if not self._arrived and self._next is not None:
            self._arrived = True
            self.discard(*self._next, "source-filter")

    def _audio_finding(self, example: Example, source: Source, origin: Origin) -> Finding | None:
        is_cut = isinstance(example, Cut)
        for cut in cuts_in(example):
            if source.verify_files:
                recording = getattr(cut, "recording", None)
                for file in getattr(recording, "sources", ()):
                    if file.type == "file" and not os.path.isfile(file.source):
                        return audio.missing(origin.place, file.source)
            if cut.duration <= 0:
                return audio.unreadable(origin.place, origin.name, "it holds no samples there")
            # Speech LLMs mix a conversation's channels down.
            if is_cut and self.needs_mono and type(cut) is not MonoCut and cut.num_channels > 1:
                return audio.several_channels(origin.place, cut.num_channels)
        if is_cut and example.duration != origin.seconds:
            return _duration_finding(example, origin)
        return None

    def warn(self, finding: Finding) -> None:
        self._warnings[finding.code] += 1
        if self.dry_run is not None:
            self.dry_run.report.add(finding)
        elif self._warnings[finding.code] <= SHOWN_PER_CODE:
            logging.warning(str(finding))

    def _watch(self, example: Example, source: Source, origin: Origin) -> None:
        if not self.watches_audio:
            return
        recording = getattr(example, "recording", None)
        if type(recording) is Recording and isinstance(example, (MonoCut, MultiCut)):
            row = RowOrigin(source.name, origin.place, origin.name, self.report_dir, self.skip_bad)
            example.recording = WatchedRecording(**vars(recording), row=row)

    def _count(
        self,
        current: Pass,
        origin: Origin,
        example: Example | None,
        copies: list[Copy],
        finding: Finding | None,
    ) -> None:
        source, _, tally = current
        if self.dry_run is not None:
            self.dry_run.on_row(self, source, origin, example, copies)
        for each in copies:
            tally.add(each.reason or KEPT, each.seconds)
            if self.writes:
                drop = None
                if each.reason:
                    drop = _describe(origin, example, each, finding)
                self.writer.count(source.name, each.reason or KEPT, each.seconds, drop)
            is_due = not source.finite and tally.read % _ROWS_BETWEEN_CHECKS == 0
            if is_due and self.dry_run is None:
                self._check_share(source, tally)

    def _check_share(self, source: Source, tally: Tally) -> None:
        limit = self.drop_rules.rules.max_drop_share
        listed = f"The rows are listed in {self.report_dir / DROPS_FILE}."
        finding = excess_of_drops(source.name, tally, limit, listed)
        if finding is not None:
            raise BadValueError(finding)


def _duration_finding(cut: Cut, origin: Origin) -> Finding | None:
    """For a cut whose duration is not the one that its manifest's row claims."""
    if not isinstance(origin.line, int):
        return None
    mismatch = audio.contradiction(origin.place, origin.seconds, cut.duration)
    if mismatch is None or cut.recording.sources[0].type != "file":
        return mismatch
    # The file may be cut short, which is an error and not just a wrong duration.
    fields = {"audio_filepath": origin.name, "duration": cut.start + origin.seconds}
    cause = audio.inspect_audio(Row(origin.file, origin.line, fields)).finding
    if cause is not None and cause.severity == "error":
        return cause
    return mismatch


@contextmanager
def reading_source(name: str) -> Iterator[None]:
    """Turn whatever NeMo or Lhotse raises over a source into a refusal that names it."""
    try:
        yield
    # One clause: a stream may be closed at exit, when this module's names are gone.
    except Exception as cause:
        if isinstance(cause, CheckrailError):
            raise
        raise codes.SOURCE_FAILED.refusal(
            place=name,
            problem=f"It cannot be read ({type(cause).__name__}: {cause}).",
            remedy="Correct the source, or its input_cfg entry.",
        ) from cause


def _describe(
    origin: Origin, example: Example | None, copy: Copy, finding: Finding | None
) -> dict[str, object]:
    seconds = getattr(example, "duration", origin.seconds)
    drop = {
        "place": origin.place + copy.part,
        "name": origin.name,
        "duration": seconds,
        "tokens": copy.tokens,
    }
    if copy.speed != 1:
        drop["speed"] = copy.speed
    if finding is not None:
        drop["finding"] = str(finding)
    return drop
