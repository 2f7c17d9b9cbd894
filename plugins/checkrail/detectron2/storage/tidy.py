"""Remove the stores that nobody needs, and never one that a process has open.

An open `Store` holds a shared lock on its file, so one that can be locked exclusively is unused.
"""

from __future__ import annotations

import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from checkrail.core.io.files import lock_file_of, try_lock

MAX_CACHE_BYTES = 20 * 2**30
SUFFIX = ".store"
TEMPORARY_PREFIX = "checkrail-"

# Longer than the moment between a store's last byte and its first reader.
_SETTLED_SECONDS = 600


def remove_unused(store: Path) -> bool:
    """Remove a store with its corrected JSON, drafts and lock files. False if it may be in use."""
    with suppress(OSError), lock_file_of(store).open("ab") as build_lock:
        if not try_lock(build_lock, exclusive=True):
            return False
        if store.exists():
            with store.open("r+b") as file:
                if not try_lock(file, exclusive=True):
                    return False
                store.unlink()
        for companion in [store.with_suffix(".json"), *store.parent.glob(f".{store.stem}.*")]:
            companion.unlink(missing_ok=True)
        return True
    return False


def tidy_cache(new: Path) -> None:
    """Remove what `new` supersedes, and then the least recently used stores over the size limit."""
    origin, total = new.name.partition("-")[0], 0
    with suppress(OSError):
        stores = [(path.stat(), path) for path in new.parent.glob(f"*{SUFFIX}")]
        for status, path in sorted(stores, key=lambda store: -store[0].st_mtime):
            copy = path.with_suffix(".json")
            size = status.st_size + (copy.stat().st_size if copy.exists() else 0)
            unwanted = path.name.startswith(f"{origin}-") or total + size > MAX_CACHE_BYTES
            if path == new or not unwanted or not remove_unused(path):
                total += size


def tidy_temporary_stores() -> None:
    """Remove those that killed processes left behind."""
    for store in Path(tempfile.gettempdir()).glob(f"{TEMPORARY_PREFIX}*/records{SUFFIX}"):
        with suppress(OSError):
            if time.time() - store.stat().st_mtime > _SETTLED_SECONDS and remove_unused(store):
                shutil.rmtree(store.parent)
