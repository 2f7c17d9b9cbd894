"""Where each audio file lies in a source's tar files."""

from __future__ import annotations

import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import soundfile
from xxhash import xxh3_64_intdigest

from checkrail.core.codes import READ_FAILED
from checkrail.core.console.progress import progress
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.files import reading
from checkrail.core.io.outputs import atomic_write
from checkrail.nemo import codes
from checkrail.nemo.data.shards import whole_file

_TABLE = "members.npy"
_MEMBER = np.dtype([("key", "u8"), ("tar", "i8"), ("start", "i8"), ("size", "i8")])
_AUDIO = {f".{name.lower()}" for name in (*soundfile.available_formats(), "mp3", "opus")}
_TAR_NUMBER = re.compile(r"(\d+)\D*$")


class Member(NamedTuple):
    tar: int
    """Its place in the source's list."""

    start: int
    size: int


class TarIndex:
    """Made from the tars' headers alone, and cached until one of the files changes."""

    def __init__(self, paths: Sequence[str]) -> None:
        def build(entry: Entry) -> None:
            tables = []
            with progress("Listing tar files", len(paths), "file") as bar:
                for number, path in enumerate(paths):
                    tables.append(np.fromiter(_members(number, path), _MEMBER))
                    bar.update()
            table = np.concatenate(tables)
            with atomic_write(entry.folder / _TABLE) as file:
                np.save(file, table[np.argsort(table["key"], kind="stable")])

        self._paths = paths
        states = [_state_of(path) for path in paths]
        absolute = [os.path.abspath(path) for path in paths]
        entry = cached("nemo-tars", build, sources=absolute, content=states)
        with reading(entry.folder):
            self._table = np.load(entry.folder / _TABLE)
        self._keys = np.ascontiguousarray(self._table["key"])

    def find(self, audio: str, shard: object) -> list[Member]:
        """The members that a row may mean. Where there are several, its `shard_id` chooses."""
        found = self._named(audio) or self._named(whole_file(audio))
        if len(found) > 1:
            return [each for each in found if _number_of(self._paths[each.tar]) == shard] or found
        return found

    def _named(self, audio: str) -> list[Member]:
        key = np.uint64(_key(audio))
        first, end = self._keys.searchsorted(key), self._keys.searchsorted(key, "right")
        return [Member(*fields[1:]) for fields in self._table[first:end].tolist()]


def _key(name: str) -> int:
    """NeMo matches a row to its audio by the name without folder and suffix."""
    return xxh3_64_intdigest(os.fsencode(os.path.splitext(os.path.basename(name))[0]))


def _number_of(path: str) -> int | None:
    found = _TAR_NUMBER.search(os.path.basename(path))
    return None if found is None else int(found[1])


def _state_of(path: str) -> tuple[int, int]:
    if not os.path.isfile(path):
        raise codes.MISSING_AUDIO.refusal(
            place=path,
            problem="The tar file is not on this machine.",
            remedy="Correct tarred_audio_filepaths. For remote files, set use_lhotse: true.",
        )
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _members(number: int, path: str) -> Iterator[tuple[int, int, int, int]]:
    try:
        with reading(path), tarfile.open(path, "r:") as archive:
            for member in archive:
                if member.isfile() and os.path.splitext(member.name)[1].lower() in _AUDIO:
                    yield _key(member.name), number, member.offset_data, member.size
    except tarfile.TarError as cause:
        raise READ_FAILED.refusal(
            place=path,
            problem=f"It is cut short, compressed, or no tar file ({cause}).",
            remedy="Copy it again, or decompress it.",
            value=str(cause),
        ) from None
