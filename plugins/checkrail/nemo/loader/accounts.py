"""Count each of the filter's rows, as kept or under the reason why it is dropped."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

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
from checkrail.nemo.data.manifest import MAX_SECONDS, Row
from checkrail.nemo.data.nemo_tokens import Example
from checkrail.nemo.loader.drop_reasons import DropRules
from checkrail.nemo.loader.rehearsal import Rehearsal
from checkrail.nemo.loader.report_writer import DROPS_FILE, ReportWriter, writer_for
from checkrail.nemo.loader.tally import KEPT, Tally, excess_of_drops
from checkrail.nemo.loader.watched_audio import WatchedRecording, Whereabouts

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
        return f"{self.file}, {'line ' if isinstance(self.line, int) else ''}{self.line}"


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
        return Pass(self, stream, Tally() if self.finite else self.running)


@dataclass(eq=False)
class Accounts:
    """Shared by a filter and its streams.

    Every step between them hands on one example at a time. So a stream can say here where its
    example came from, and nothing has to be written into the example.
    """

    drop_rules: DropRules
    report_dir: Path
    skip_bad: bool
    verify_audio: bool
    tags: Mapping[str, Any]
    removes_all: bool
    """Whether to take out the rows that NeMo would drop anyway, or only the others."""

    needs_mono: bool
    watches_audio: bool
    rehearsal: Rehearsal | None
    streamed: bool = False
    """Whether each rank reads for itself. Otherwise all read the same rows, and one reports."""

    streams: int = 0
    writes: bool = False
    _next: tuple[Pass, Origin] | None = None
    _arrived: bool = True
    _waiting: tuple[Example, Pass, Origin, Finding | None] | None = None
    _warnings: Counter[str] = field(default_factory=Counter)

    @property
    def writer(self) -> ReportWriter:
        return writer_for(self.report_dir, logging)

    def add_stream(self, source: Source) -> int:
        source.streams += 1
        self.streams += 1
        return self.streams

    def expect(self, current: Pass, origin: Origin) -> None:
        self._miss_expected()
        self._next, self._arrived = (current, origin), False

    def admit(self, example: Example) -> bool:
        """Count an example, now or at `settle`, and say whether NeMo is to get it."""
        if self._next is None:
            raise RuntimeError("an example came from none of the filter's streams")
        (current, origin), self._arrived = self._next, True
        finding = self._audio_finding(example, current.source, origin)
        if finding is None or finding.severity != "error":
            if finding is not None:
                self.warn(finding)
            self._watch(example, current.source, origin)
            # Prompts read tags, which NeMo would only attach later.
            attach_tags(example, self.tags)
            if self.drop_rules.can_wait(example):
                self._waiting = example, current, origin, finding
                return True
            try:
                copies, must_remove = self.drop_rules.copies_of(example)
            except Exception as cause:
                finding = codes.not_tokenized(origin.place, cause)
            else:
                self._count(current, origin, example, copies, finding)
                # Lhotse's batches keep a row whose loss is zero.
                is_lost = all(c.reason not in (None, codes.CTC_ZERO_LOSS.name) for c in copies)
                return not (must_remove or (self.removes_all and is_lost))
        if not self.skip_bad:
            raise self.refusal(finding)
        if self.rehearsal is None:
            self.warn(finding.skipped())
        self.lose(current, origin, finding.code, finding)
        return False

    def settle(self) -> None:
        """Count the example that was passed on for NeMo to tokenise."""
        if self._waiting is not None:
            (example, current, origin, finding), self._waiting = self._waiting, None
            copies = self.drop_rules.copies_of(example, tokenized=True)[0]
            self._count(current, origin, example, copies, finding)

    def lose_row(self, current: Pass, row: Row) -> None:
        if row.problem is not None and not self.skip_bad:
            raise self.refusal(row.problem)
        seconds, name = row.fields.get("duration"), row.fields.get("audio_filepath")
        known = seconds if isinstance(seconds, (int, float)) and 0 < seconds < MAX_SECONDS else 0.0
        origin = Origin(row.manifest, row.line, name and str(name), known)
        self.lose(current, origin, row.problem.code if row.problem else "skipme", row.problem)

    def lose(
        self, current: Pass, origin: Origin, reason: str, finding: Finding | None = None
    ) -> None:
        """Count a row that gave no example."""
        if self.rehearsal is not None and finding is not None:
            self.rehearsal.report.reject(finding)
        speeds = self.drop_rules.rules.speeds
        copies = [Copy("", speed, origin.seconds / speed, None, reason) for speed in speeds]
        self._count(current, origin, None, copies, finding)

    def end_pass(self, current: Pass) -> None:
        self._miss_expected()
        source = current.source
        source.finished[current.stream] = current.tally
        if len(source.finished) == source.streams:
            whole = Tally.of(source.finished.values()) if source.finite else source.running
            source.finished, source.last_pass = {}, whole
            if not whole.read or (source.finite and self.rehearsal is None):
                self._check_share(source, whole)
            if self.writes and not source.was_read:
                source.was_read = True
                self.writer.write(always_log=True)

    def refusal(self, finding: Finding) -> BadValueError:
        if self.skip_bad:
            return BadValueError(finding, "It was sound when the loader was built. Start again.")
        return BadValueError(finding, audio.TO_SKIP)

    def _miss_expected(self) -> None:
        if not self._arrived and self._next is not None:
            self._arrived = True
            self.lose(*self._next, "source-filter")

    def _audio_finding(self, example: Example, source: Source, origin: Origin) -> Finding | None:
        is_cut = isinstance(example, Cut)
        for cut in [example] if is_cut else getattr(example, "list_cuts", list)():
            recording = getattr(cut, "recording", None) if source.verify_files else None
            for file in getattr(recording, "sources", ()):
                if file.type == "file" and not os.path.isfile(file.source):
                    return audio.missing(origin.place, file.source)
            if cut.duration <= 0:
                return audio.unreadable(origin.place, origin.name, "it holds no samples there")
            # Speech LLMs mix a conversation's channels down.
            if is_cut and self.needs_mono and type(cut) is not MonoCut and cut.num_channels > 1:
                return audio.several_channels(origin.place, cut.num_channels)
        if is_cut and type(origin.line) is int and example.duration != origin.seconds:
            finding = audio.contradiction(origin.place, origin.seconds, example.duration)
            file = example.recording.sources[0] if finding is not None else None
            if file is not None and file.type == "file":
                # It may be a file that was cut short.
                fields = {"audio_filepath": origin.name, "duration": example.start + origin.seconds}
                cause = audio.inspect_audio(Row(origin.file, origin.line, fields)).finding
                return cause if cause is not None and cause.severity == "error" else finding
            return finding
        return None

    def warn(self, finding: Finding) -> None:
        self._warnings[finding.code] += 1
        if self.rehearsal is not None:
            self.rehearsal.report.add(finding)
        elif self._warnings[finding.code] <= SHOWN_PER_CODE:
            logging.warning(str(finding))

    def _watch(self, example: Example, source: Source, origin: Origin) -> None:
        recording = getattr(example, "recording", None) if self.watches_audio else None
        if type(recording) is Recording and isinstance(example, (MonoCut, MultiCut)):
            row = Whereabouts(
                source.name, origin.place, origin.name, self.report_dir, self.skip_bad
            )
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
        writer = self.writer if self.writes else None
        if self.rehearsal is not None:
            self.rehearsal.on_row(self, source, origin, example, copies)
        for each in copies:
            tally.add(each.reason or KEPT, each.seconds)
            if writer is not None:
                drop = _describe(origin, example, each, finding) if each.reason else None
                writer.count(source.name, each.reason or KEPT, each.seconds, drop)
            is_due = not source.finite and tally.read % _ROWS_BETWEEN_CHECKS == 0
            if is_due and self.rehearsal is None:
                self._check_share(source, tally)

    def _check_share(self, source: Source, tally: Tally) -> None:
        limit = self.drop_rules.rules.max_drop_share
        listed = f"The rows are listed in {self.report_dir / DROPS_FILE}."
        if (finding := excess_of_drops(source.name, tally, limit, listed)) is not None:
            raise BadValueError(finding)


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
) -> dict[str, Any]:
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
