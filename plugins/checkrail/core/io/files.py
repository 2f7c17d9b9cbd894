"""Where checkrail keeps files, and how it reads and writes them."""

from __future__ import annotations

import codecs
import glob
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs
from filelock import FileLock
from xxhash import xxh3_128

from checkrail.core.errors import CheckrailError, WriteError
from checkrail.core.findings import NO_VALUE, error


def cache_folder() -> Path:
    chosen = os.environ.get("CHECKRAIL_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("checkrail")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename at the end, so that a failure leaves the old file whole."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
    finally:
        with suppress(OSError):
            draft.unlink()


def lock_file_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def try_lock(file: BinaryIO, *, exclusive: bool) -> bool | None:
    """Lock an open file until it is closed. False if it is taken; None where there are no locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of `path`, and remove the drafts of writers that were killed.

    On a file system without locks, writers may duplicate work, which `atomic_write` makes safe.
    """
    path = path.resolve()
    lock = FileLock(lock_file_of(path))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # There, filelock would wait for ever or raise.
        with lock_file_of(path).open("ab") as probe:
            lockable = sys.platform == "win32" or try_lock(probe, exclusive=False) is not None
        if lockable:
            lock.acquire()
    try:
        if lockable:
            for draft in path.parent.glob(f".{glob.escape(path.name)}.????????.part"):
                draft.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a refusal."""
    try:
        yield
    except OSError as cause:
        remedy = "Check the folder's permissions and free space, or choose another path."
        raise WriteError(
            error("write-failed", path, str(cause), "was not written", remedy)
        ) from cause


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn a failure to read `path` into a refusal."""
    try:
        yield
    except OSError as cause:
        problem = f"cannot be read ({cause.strerror or cause})"
        remedy = "Check the path and its permissions."
        raise CheckrailError(error("read-failed", path, NO_VALUE, problem, remedy)) from cause
    except UnicodeError as cause:
        remedy = "Save it as UTF-8."
        raise CheckrailError(
            error("bad-encoding", path, str(cause), "is not UTF-8 text", remedy)
        ) from cause


def encoding_of(head: bytes) -> str:
    """The encoding of a text that begins with `head`: UTF-8, unless a BOM says UTF-16."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: Path, max_bytes: int) -> str:
    with reading(path):
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            problem = f"is larger than the limit of {max_bytes:,} bytes for such a file"
            remedy = "Check that this is the right file."
            raise CheckrailError(error("file-too-large", path, NO_VALUE, problem, remedy))
        return data.decode(encoding_of(data))


def content_digest(path: Path) -> str:
    with reading(path), path.open("rb", buffering=0) as file:
        return file_digest(file)


def file_digest(file: BinaryIO) -> str:
    digest = xxh3_128()
    while block := file.read(2**18):
        digest.update(block)
    return digest.hexdigest()
