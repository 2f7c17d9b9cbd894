"""The report that all workers and ranks of a run add to."""

from __future__ import annotations

import json
import os
import re
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path

from checkrail.core.codes import OUTPUT_TAKEN
from checkrail.core.findings import Finding, printable
from checkrail.core.io.outputs import FileKind, Output, locked, writing
from checkrail.core.report import Logger
from checkrail.nemo.loader.tally import KEPT, Tally

FORMAT = 1
SUMMARY_FILE = "summary.json"
DROPS_FILE = "dropped.jsonl"

_SECONDS_BETWEEN_WRITES = 30
_MOST_PENDING_DROPS = 10_000

_SUMMARY = FileKind.starting_with("a filter's summary", b'{\n  "format": 1,\n  "sources": {')
_DROP = re.compile(rb'\{"source": ".*", "reason": "[a-z-]+", "place": "')

_writers: dict[tuple[int, Path], ReportWriter] = {}


def writer_for(folder: Path, logger: Logger) -> ReportWriter:
    """This process's writer. A forked worker starts its own, so nothing is counted twice."""
    key = os.getpid(), folder
    if key not in _writers:
        _writers[key] = ReportWriter(folder, logger)
        # Unlike atexit, this also runs when a data loader's worker ends.
        Finalize(None, _writers[key].close, exitpriority=0)
    return _writers[key]


def _lists_drops(path: Path) -> bool:
    with path.open("rb") as file:
        return _DROP.match(file.readline(2**20)) is not None


_DROPS = FileKind("a filter's list of dropped rows", _lists_drops)


class ReportWriter:
    """Counts in memory, and adds to the folder's two files under a lock now and then."""

    def __init__(self, folder: Path, logger: Logger) -> None:
        self._summary, self._drops = folder / SUMMARY_FILE, folder / DROPS_FILE
        self._logger = logger
        self._guard = threading.RLock()
        self._pending: defaultdict[str, Tally] = defaultdict(Tally)
        self._pending_drops: list[dict[str, object]] = []
        self._listed: set[int] = set()
        self._listed_bytes = 0
        self._written_at = time.monotonic()
        self._logged: dict[str, Tally] = {}
        self.before_closing: set[Callable[[], None]] = set()

    def begin(self, sources: Sequence[str], *, is_new: bool) -> None:
        """Call this before a row is read. A run's first process empties an earlier run's report."""
        inputs = [path for path in sources if os.path.isfile(path)]
        with locked(self._summary):
            summary = Output(self._summary, _SUMMARY, [*inputs, self._drops])
            drops = Output(self._drops, _DROPS, [*inputs, self._summary])
            if summary.is_stream or drops.is_stream:
                raise OUTPUT_TAKEN.refusal(
                    place=f"the report in {self._summary.parent}",
                    problem="One of its files is a pipe or a device, which cannot be read back.",
                    remedy="Choose another report_dir.",
                )
            if is_new:
                summary.write(_as_summary({}))
                drops.write("")
            with writing(self._drops):
                self._drops.touch()
            _hide_like(self._drops, sources)

    def count(
        self,
        source: str,
        outcome: str,
        seconds: float,
        drop: dict[str, object] | None = None,
        rows: int = 1,
    ) -> None:
        with self._guard:
            self._pending[source].add(outcome, seconds, rows)
            if drop is not None:
                self.list_drop(source, outcome, drop)
            if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
                self.write()

    def add(self, source: str, tally: Tally) -> None:
        for outcome, rows in tally.rows.items():
            self.count(source, outcome, tally.seconds[outcome], rows=rows)

    def list_drop(self, source: str, reason: str, drop: dict[str, object]) -> None:
        with self._guard:
            self._pending_drops.append({"source": source, "reason": reason, **drop})
            if len(self._pending_drops) >= _MOST_PENDING_DROPS:
                self.write()

    def take_back(self, source: str, finding: Finding, name: str | None, seconds: float) -> None:
        """Count a row as dropped that was counted as kept, since its audio failed to load."""
        drop: dict[str, object] = {
            "place": finding.place,
            "name": name,
            "duration": seconds,
            "tokens": None,
        }
        self.count(source, KEPT, -seconds, rows=-1)
        self.count(source, finding.code, seconds, drop | {"finding": str(finding)})
        self.write()

    def write(self, always_log: bool = False) -> None:
        """Add what is pending. A source's totals are logged at first, and when its drops double."""
        with self._guard:
            self._written_at = time.monotonic()
            if not (self._pending or self._pending_drops or (always_log and self._logged)):
                return
            with locked(self._summary), writing(self._summary):
                self._list_drops()
                totals = self._add_to_summary()
            for source, total in totals.items():
                last = self._logged.get(source)
                if (
                    last is None
                    or total.dropped > 2 * last.dropped
                    or (always_log and total.read > last.read)
                ):
                    self._logged[source] = total
                    self._log(source, total)

    def close(self) -> None:
        if self._summary.parent.is_dir():
            while self.before_closing:
                self.before_closing.pop()()
            self.write(always_log=True)

    def _log(self, source: str, total: Tally) -> None:
        line = printable(f"checkrail: {source}: {total}")
        if total.dropped:
            self._logger.warning(f"{line}. Dropped rows are listed in {self._drops}")
        else:
            self._logger.info(line)

    def _add_to_summary(self) -> dict[str, Tally]:
        totals, self._pending = self._pending, defaultdict(Tally)
        output = Output(self._summary, _SUMMARY)
        text = self._summary.read_bytes() if self._summary.exists() else b""
        if text:
            for source, plain in json.loads(text)["sources"].items():
                totals[source].add_plain(plain)
        output.write(_as_summary(totals))
        return totals

    def _list_drops(self) -> None:
        """Each dropped row is listed once, however many epochs and workers meet it."""
        with self._drops.open("a+b") as file:
            file.seek(self._listed_bytes)
            self._listed.update(map(hash, file))
            for drop in self._pending_drops:
                line = json.dumps(drop).encode() + b"\n"
                if hash(line) not in self._listed:
                    self._listed.add(hash(line))
                    file.write(line)
            self._listed_bytes = file.tell()
        self._pending_drops.clear()


def _as_summary(totals: dict[str, Tally]) -> str:
    sources = {source: total.to_plain() for source, total in totals.items()}
    return json.dumps({"format": FORMAT, "sources": sources}, indent=2)


def _hide_like(drops: Path, sources: Sequence[str]) -> None:
    """The list of drops quotes the manifests, so make it no more readable than they are."""
    hidden = 0
    for path in filter(os.path.exists, sources):
        mode = os.stat(path).st_mode
        if not mode & stat.S_IROTH:
            hidden |= stat.S_IRWXO
            if not mode & stat.S_IRGRP:
                hidden |= stat.S_IRWXG
    # Some file systems have no permissions.
    with suppress(OSError):
        drops.chmod(drops.stat().st_mode & 0o777 & ~hidden)
