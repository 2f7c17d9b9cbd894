"""Open each row's audio before training starts. Verdicts are cached until a file changes."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from xxhash import xxh3_128

from checkrail.core.console.progress import progress
from checkrail.core.findings import Finding
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.files import reading
from checkrail.core.io.outputs import atomic_write
from checkrail.nemo import codes
from checkrail.nemo.data import audio
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.older.row_store import RowStore

Result = TypeVar("Result")

_FINDINGS = "findings.json"
_THREADS = 8
_ROWS_PER_TASK = 256


def audio_findings(
    store: RowStore, numbers: range, manifests: list[str], selects_channel: bool
) -> list[tuple[int, Finding]]:
    """What is wrong with the audio of these rows of the store, by their number."""

    def each_row(label: str, work: Callable[[Row], Result]) -> Iterator[Result]:
        """Threads hide the wait for a network's file system."""

        def task(some: range) -> list[Result]:
            return [work(utterance.as_row(manifests)) for utterance in store.read(some)]

        starts = range(0, len(numbers), _ROWS_PER_TASK)
        tasks = (numbers[start : start + _ROWS_PER_TASK] for start in starts)
        with ThreadPoolExecutor(_THREADS) as pool, progress(label, len(numbers), "row") as bar:
            # A few tasks at a time, since `map` would hold the results of all.
            while some := list(islice(tasks, 4 * _THREADS)):
                for results in pool.map(task, some):
                    bar.update(len(results))
                    yield from results

    def inspect(row: Row) -> Finding | None:
        _, channels, finding = audio.inspect_audio(row)
        if channels > 1 and not selects_channel:
            return audio.several_channels(row.place, channels)
        return finding

    def build(entry: Entry) -> None:
        pairs = zip(numbers, each_row("Opening audio", inspect), strict=True)
        found = [(number, finding) for number, finding in pairs if finding is not None]
        # The cause may pass while the file stays the same, as an I/O error does.
        if any(finding.code == codes.UNREADABLE_AUDIO.name for _, finding in found):
            entry.is_cached = False
        with atomic_write(entry.folder / _FINDINGS) as file:
            file.write(json.dumps([(n, finding.to_json()) for n, finding in found]).encode())

    content = xxh3_128()
    for state in each_row("Finding audio", _state_of):
        content.update(state)
    entry = cached(
        "nemo-audio",
        build,
        sources=[os.path.abspath(path) for path in manifests],
        options=(manifests, numbers.start, numbers.step, selects_channel),
        content=content.hexdigest(),
        packages=["soundfile"],
    )
    with reading(entry.folder):
        stored = json.loads((entry.folder / _FINDINGS).read_bytes())
    return [(number, Finding(**fields)) for number, fields in stored]


def _state_of(row: Row) -> bytes:
    return ascii((row.place, row.fields, audio.state_of(audio.audio_path(row)))).encode()
