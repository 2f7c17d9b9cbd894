"""Where stores live: the cache, a path that the user chose, or a temporary file."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from checkrail.core.errors import WriteError
from checkrail.core.io.files import cache_folder, locked, writing
from checkrail.detectron2.storage.codec import Decoder
from checkrail.detectron2.storage.store import FORMAT, DamagedStoreError, Store

# A child of detectron2's logger, so that it reaches the console and log.txt.
logger = logging.getLogger("detectron2.checkrail")

SUFFIX = ".store"

Build = Callable[[Path], None]


def stores_folder() -> Path:
    return cache_folder() / "detectron2"


def cached_store(key: str, build: Build) -> Store:
    """The store of this key. Of several processes that miss it together, one builds it."""
    path = stores_folder() / f"{key}-{FORMAT}{SUFFIX}"
    try:
        return Store(path) if os.path.isfile(path) else _build_once(path, build)
    except DamagedStoreError as damage:
        logger.warning("%s", damage.findings[0].as_warning("Rebuilding."))
        return _build_once(path, build)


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
        return Path(tempfile.mkdtemp(prefix="checkrail-"))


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
