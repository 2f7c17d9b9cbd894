"""Build a store in the cache, in a temporary folder, or at a path that the user chose."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from checkrail.core.io.cache import Entry, cached, temporary
from checkrail.core.io.outputs import FileKind, Output, atomic_write
from checkrail.detectron2 import codes
from checkrail.detectron2.codes import DamagedStoreError, logger
from checkrail.detectron2.storage.codec import Decoder
from checkrail.detectron2.storage.store import MAGIC, Store

STORE = FileKind.starting_with("a store", MAGIC)

Build = Callable[[BinaryIO], None]
"""Writes a store to a regular file, whose folder can take scratch files too."""

_FILE = "records.store"


def cached_store(build: Build, *, source: str, options: object = (), content: str) -> Store:
    """`source` is an absolute path or a dataset's name, and `content` a digest of its data."""

    def find_entry() -> Entry:
        return cached(
            "detectron2-store",
            partial(_build_in, build),
            sources=[source],
            options=options,
            content=content,
            logger=logger,
        )

    entry = find_entry()
    try:
        return Store(entry.folder / _FILE, entry=entry)
    except DamagedStoreError as damage:
        found = damage.findings[0]
        remedy = "Rebuilding it. If this happens again, check the cache's disk."
        logger.warning(codes.STORE_REBUILT(place=found.place, problem=found.problem, remedy=remedy))
    entry.discard()
    entry = find_entry()
    return Store(entry.folder / _FILE, entry=entry)


def temporary_store(build: Build) -> Store:
    """A store in a private folder, which goes when the store does."""
    entry = temporary()
    _build_in(build, entry)
    return Store(entry.folder / _FILE, Decoder(allow_pickle=True), entry)


def output_store(build: Build, output: Output, decoder: Decoder | None = None) -> Store:
    """A pipe cannot be read back, so it gets the bytes of a temporary store, which is returned."""
    if output.is_stream:
        store = temporary_store(build)
        with output.open() as stream, store.path.open("rb") as file:
            shutil.copyfileobj(file, stream)
        return store
    with output.open() as draft:
        build(draft)
    return Store(output.path, decoder)


def _build_in(build: Build, entry: Entry) -> None:
    with atomic_write(entry.folder / _FILE) as file:
        build(file)
