"""Rows in a file, so that memory does not grow with the corpus."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from checkrail.core.io.outputs import writing
from checkrail.nemo.data.manifest import Row


class Utterance(msgspec.Struct, array_like=True, gc=False):
    """What NeMo's dataset would hold of a row, and where the row is written."""

    source: int
    manifest: int
    line: int
    audio: str
    offset: float | None
    duration: float
    original_rate: Any
    text_tokens: list[int]
    member: tuple[int, int, int] | None
    """The number of its tar file, and the audio's start and size there."""

    def as_row(self, manifests: list[str]) -> Row:
        fields: dict[str, Any] = {"audio_filepath": self.audio, "duration": self.duration}
        if self.offset is not None:
            fields["offset"] = self.offset
        return Row(manifests[self.manifest], self.line, fields)


class RowStore:
    def __init__(self, path: Path, rows: Iterable[Utterance]) -> None:
        self._path, self._ends = path, array("q", [0])
        with writing(path), path.open("wb") as file:
            for row in rows:
                self._ends.append(self._ends[-1] + file.write(msgspec.msgpack.encode(row)))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def read(self, numbers: Iterable[int]) -> Iterator[Utterance]:
        decoder = msgspec.msgpack.Decoder(Utterance)
        with self._path.open("rb", buffering=0) as file:
            for number in numbers:
                file.seek(self._ends[number])
                yield decoder.decode(file.read(self._ends[number + 1] - self._ends[number]))
