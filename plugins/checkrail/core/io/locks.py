"""Advisory file locks. The system lets go of them when a process is killed."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO


def lock(file: BinaryIO, *, shared: bool = False) -> bool:
    """Wait for a lock, which lasts until the file is closed. False where there are no locks."""
    return _flock(file, "LOCK_SH" if shared else "LOCK_EX")


def lock_if_free(file: BinaryIO) -> bool:
    """Take the exclusive lock at once. False if it is held, or if there is no telling."""
    return _flock(file, "LOCK_EX", "LOCK_NB")


@contextmanager
def exclusively(file: BinaryIO) -> Iterator[None]:
    lock(file)
    try:
        yield
    finally:
        # Closing is not enough, because a worker that was forked meanwhile has the file open too.
        _flock(file, "LOCK_UN")


def is_removed(file: BinaryIO) -> bool:
    """Whether an open file has lost its name, as it may between opening and locking it."""
    try:
        return not os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    except FileNotFoundError:
        return True


def _flock(file: BinaryIO, *flags: str) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, sum(getattr(fcntl, flag) for flag in flags))
    except OSError:
        return False
    return True
