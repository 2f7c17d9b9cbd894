"""The one cache. An entry is a folder, which is built once and locked by every job that uses it."""

from __future__ import annotations

import functools
import json
import logging
import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64_hexdigest, xxh3_128, xxh3_128_hexdigest

from checkrail.core import codes
from checkrail.core.errors import WriteError
from checkrail.core.io.cache_folders import (
    is_own,
    make_own_folder,
    own_folder,
    set_mode,
    shared_folder,
)
from checkrail.core.io.locks import exclusively, is_removed, lock, lock_if_free
from checkrail.core.io.outputs import atomic_write, writing
from checkrail.core.report import Logger

MAX_BYTES = 20 * 2**30

# An entry counts as at least this much, which bounds their number too.
_LEAST_BYTES = 2**21
_NAME = re.compile(r"[a-z0-9-]+\.[0-9a-f]{16}\.[0-9a-f]{32}")
_IN_USE, _BUILDING, _RECORD = ".in-use", ".building", ".record"
_TEMPORARY = "checkrail-scratch-"

_logger = logging.getLogger("checkrail")
_kept: dict[Path, Entry] = {}
# The cache folders whose size this process has checked.
_bounded: set[Path] = set()


class Entry:
    """A folder that nobody removes while this object lives, also in a forked worker."""

    def __init__(self, folder: Path, lock_file: BinaryIO, *, is_cached: bool) -> None:
        self.folder = folder
        self.is_cached = is_cached
        """False for a temporary folder. A build sets it to False if its result may soon be wrong,
        as when a file lacked a permission. The result is then moved out of the cache."""

        self.release = weakref.finalize(self, lock_file.close)

    def keep(self) -> Path:
        """The folder, held until this process ends. For a path that is handed to a framework."""
        _kept[self.folder] = self
        return self.folder

    def discard(self) -> None:
        """Have a damaged entry built again when it is next asked for."""
        with suppress(OSError):
            (self.folder / _RECORD).unlink()


@dataclass(frozen=True)
class Listing:
    folder: Path
    size: int
    last_used: float
    sources: list[str] | None
    """None if the entry is unfinished or damaged."""


def cached(
    kind: str,
    build: Callable[[Entry], None],
    *,
    sources: Sequence[str | Path],
    options: object = (),
    content: object,
    packages: Sequence[str] = (),
    logger: Logger = _logger,
) -> Entry:
    """The entry for these inputs. Of several processes that miss it together, one builds it.

    checkrail's own code is part of every key, so no change to it can meet a stale entry.

    Args:
        kind: What the entry holds, such as "coco-store".
        build: Writes files with `atomic_write`. They must not name the folder, which may move.
        sources: The files, or the dataset's name, that it is made from.
        options: Whatever else decides the result. Its `ascii` is hashed.
        content: Changes when the sources do. A new entry supersedes those of other content.
        packages: The distributions whose version may change the result.
        logger: Gets the warning if the cache cannot be written.
    """
    names = [str(source) for source in sources]
    origin = ascii((_own_code(), names, options, [_version(name) for name in packages]))
    digests = xxh3_64_hexdigest(origin.encode()), xxh3_128_hexdigest(ascii(content).encode())
    name = ".".join([kind, *digests])
    shared = shared_folder(names)
    if shared is not None:
        with suppress(WriteError):
            return _open_or_build(shared / name, names, build)
    try:
        return _open_or_build(make_own_folder() / name, names, build)
    except WriteError as failure:
        finding = codes.CACHE_UNUSABLE(
            place=failure.findings[0].place,
            problem=f"{failure.findings[0].problem} This run uses a temporary folder.",
            remedy="To keep results between runs, set CHECKRAIL_CACHE to another folder.",
        )
        logger.warning(str(finding))
    entry = temporary()
    build(entry)
    return entry


def temporary() -> Entry:
    """A private folder outside the cache, which goes when the entry does."""
    parent = Path(tempfile.gettempdir())
    for abandoned in parent.glob(f"{_TEMPORARY}*"):
        if is_own(abandoned):
            remove_unused(abandoned)
    folder = parent / f"{_TEMPORARY}{secrets.token_hex(8)}"
    with writing(parent):
        entry = Entry(folder, _hold(folder, 0o700), is_cached=False)
    weakref.finalize(entry, _remove_if_made_by, os.getpid(), folder)
    return entry


def entry_at(folder: Path) -> Entry | None:
    """Hold an entry that is known only by its path, as in a worker. None for any other folder."""
    try:
        in_use = (folder / _IN_USE).open("rb")
    except OSError:
        return None
    lock(in_use, shared=True)
    return Entry(folder, in_use, is_cached=not folder.name.startswith(_TEMPORARY))


def listings() -> list[Listing]:
    """This user's entries, and the shared ones."""
    found = _listings(own_folder())
    shared = shared_folder()
    if shared is not None:
        found += _listings(shared)
    return found


def remove_unused(folder: Path) -> bool:
    """Remove an entry. False if a job may be using it, or if it is not ours to remove."""
    # Rename it first, so that a job that starts now does not find a half-removed entry.
    doomed = folder.with_name(folder.name[:-16] + secrets.token_hex(8))
    with suppress(OSError), (folder / _IN_USE).open("ab") as file:
        if lock_if_free(file) and not is_removed(file):
            folder.rename(doomed)
    if not os.path.exists(doomed):
        return False
    shutil.rmtree(doomed, ignore_errors=True)
    return True


def _open_or_build(folder: Path, sources: list[str], build: Callable[[Entry], None]) -> Entry:
    with writing(folder):
        mode = folder.parent.stat().st_mode & 0o2777
        entry = Entry(folder, _hold(folder, mode), is_cached=True)
    if _sources_if_whole(folder) is not None:
        with suppress(OSError):
            os.utime(folder / _IN_USE)
        return entry
    try:
        result = _build_once(entry, sources, build, mode)
    except BaseException:
        entry.release()
        remove_unused(folder)
        raise
    if result is not entry:
        entry.release()
        remove_unused(folder)
    else:
        _make_room(folder)
    return result


def _build_once(
    entry: Entry, sources: list[str], build: Callable[[Entry], None], mode: int
) -> Entry:
    folder = entry.folder
    with writing(folder):
        building = (folder / _BUILDING).open("ab")
    with building, exclusively(building):
        set_mode(folder / _BUILDING, mode)
        if _sources_if_whole(folder) is not None:
            return entry
        build(entry)
        with writing(folder):
            if not entry.is_cached:
                return _move_out_of_cache(folder)
            _write_record(folder, sources, mode)
    return entry


def _move_out_of_cache(folder: Path) -> Entry:
    moved = temporary()
    for path in folder.glob("[!.]*"):
        shutil.move(path, moved.folder)
    return moved


def _write_record(folder: Path, sources: list[str], mode: int) -> None:
    """Mark an entry as finished. Its files' sizes later show whether it is still whole."""
    sizes = {}
    for path in folder.rglob("[!.]*"):
        set_mode(path, mode)
        if path.is_file():
            sizes[str(path.relative_to(folder))] = path.stat().st_size
    with atomic_write(folder / _RECORD) as file:
        set_mode(Path(file.name), mode)
        file.write(json.dumps({"sources": sources, "sizes": sizes}).encode())


def _hold(folder: Path, mode: int) -> BinaryIO:
    """Make the folder if need be, and take its shared lock. Start again if it is being removed."""
    path = folder / _IN_USE
    while True:
        with suppress(FileExistsError):
            folder.mkdir(mode)
            set_mode(folder, mode)
        try:
            if not path.exists():
                path.touch()
                set_mode(path, mode)
            file = path.open("rb")
        except FileNotFoundError:
            if folder.is_symlink():
                raise
            continue
        lock(file, shared=True)
        if not is_removed(file):
            return file
        file.close()


def _sources_if_whole(folder: Path) -> list[str] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / _RECORD).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in record["sizes"].items()):
            return record["sources"]
    return None


def _make_room(new: Path) -> None:
    """Remove what `new` supersedes, and then the least recently used entries over the limit."""
    for older in new.parent.glob(f"{new.stem}.*"):
        if older != new:
            remove_unused(older)
    # A config may have thousands of small sources, and each size check reads the whole cache.
    if new.parent in _bounded and _size(new) < _LEAST_BYTES:
        return
    _bounded.add(new.parent)
    total = 0
    for found in _listings(new.parent):
        size = max(found.size, _LEAST_BYTES)
        unwanted = found.sources is None or total + size > MAX_BYTES
        if unwanted and found.folder != new and remove_unused(found.folder):
            continue
        total += size


def _listings(parent: Path) -> list[Listing]:
    """The most recently used come first."""
    found = []
    with suppress(OSError):
        for folder in parent.iterdir():
            with suppress(OSError):
                if _NAME.fullmatch(folder.name):
                    used = max(path.stat().st_mtime for path in (folder, *folder.glob(_IN_USE)))
                    found.append(Listing(folder, _size(folder), used, _sources_if_whole(folder)))
    return sorted(found, key=lambda listing: -listing.last_used)


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            if path.is_file():
                total += path.stat().st_size
    return total


def _remove_if_made_by(process: int, folder: Path) -> None:
    # A forked worker inherits the finalizer.
    if os.getpid() == process:
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _own_code() -> str:
    digest = xxh3_128()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
