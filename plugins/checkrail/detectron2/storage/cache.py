"""Where stores live: the cache, a path that the user chose, or a temporary file."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from checkrail.core.errors import WriteError
from checkrail.core.io.cache_folders import cache_folder
from checkrail.core.io.outputs import locked, writing
from checkrail.detectron2.storage.codec import Decoder
from checkrail.detectron2.storage.store import FORMAT, DamagedStoreError, Store
from checkrail.detectron2.storage.tidy import (
    SUFFIX,
    TEMPORARY_PREFIX,
    tidy_cache,
    tidy_temporary_stores,
)

# A child of detectron2's logger, so that it reaches the console and log.txt.
logger = logging.getLogger("detectron2.checkrail")

Build = Callable[[Path], None]


def stores_folder() -> Path:
    return cache_folder() / "detectron2"


def cached_store(origin: object, key: str, build: Build) -> Store:
    """The store of this key. Of several processes that miss it together, one builds it.

    A new store supersedes those of the same `origin`, which says what it was made from.
    """
    name = f"{xxh3_64_hexdigest(ascii(origin).encode())}-{key}-{FORMAT}{SUFFIX}"
    path = stores_folder() / name
    try:
        if os.path.isfile(path):
            store = Store(path)
            with suppress(OSError):
                # The cache goes by this time when it is full.
                os.utime(path)
            return store
    except DamagedStoreError as damage:
        logger.warning("%s", damage.findings[0].as_warning("Rebuilding."))
    store = _build_once(path, build)
    tidy_cache(path)
    return store


def is_cached(store: Store) -> bool:
    return store.path.parent == stores_folder().resolve()


def discard_if_cached(store: Store) -> None:
    """A damaged record shows only when it is read, so the next start would not notice it."""
    if is_cached(store):
        with suppress(OSError):
            store.path.unlink()


def _build_once(path: Path, build: Build) -> Store:
    try:
        with locked(path):
            try:
                if path.exists():
                    return Store(path)
            except DamagedStoreError:
                with writing(path):
                    path.unlink()
            build(path)
            return Store(path)
    except WriteError as failure:
        outcome = "This process uses a temporary copy; CHECKRAIL_CACHE moves the cache."
        logger.warning("%s", failure.findings[0].as_warning(outcome))
        return temporary_store(build)


def replace_store(path: Path, build: Build, decoder: Decoder) -> Store:
    """Build `path` anew, unless another process does so while this one waits for the lock."""
    before = _version(path)
    with locked(path):
        if _version(path) == before:
            build(path)
        return Store(path, decoder)


def temporary_store(build: Build) -> Store:
    """A store in a private folder, removed when this process lets go of it."""
    tidy_temporary_stores()
    path = _new_folder() / f"records{SUFFIX}"
    try:
        build(path)
        store = Store(path, Decoder(allow_pickle=True))
    except BaseException:
        _remove(path.parent, os.getpid())
        raise
    weakref.finalize(store, _remove, path.parent, os.getpid())
    return store


def temporary_folder(holder: object) -> Path:
    """A private folder, removed when this process lets go of `holder`."""
    folder = _new_folder()
    weakref.finalize(holder, _remove, folder, os.getpid())
    return folder


def _new_folder() -> Path:
    with writing(Path(tempfile.gettempdir())):
        return Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX))


def _remove(folder: Path, owner: int) -> None:
    # A forked worker inherits the finalizer.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
