"""The one way in which checkrail writes a file."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from checkrail.core import codes
from checkrail.core.errors import CheckrailError
from checkrail.core.io.files import reading
from checkrail.core.io.locks import exclusively, is_removed, lock, lock_if_free

_DRAFT = ".checkrail-{}.part"
# The shell may have connected these to a regular file, which is still not ours to replace.
_OPEN_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/\d+")


@dataclass(frozen=True)
class FileKind:
    """What a command writes, and how to tell an earlier result from a user's other files."""

    name: str
    """With its article, as in "a bucket plan"."""

    matches: Callable[[Path], bool]
    """Gets a regular file that is not empty. A refusal counts as False."""

    @classmethod
    def starting_with(cls, name: str, *starts: bytes) -> FileKind:
        def matches(path: Path) -> bool:
            with path.open("rb") as file:
                return file.read(max(map(len, starts))).startswith(starts)

        return cls(name, matches)


class Output:
    """A file that the user asked for. Make it before the work, so that a refusal comes first.

    `inputs` are the files and folders that the run reads, and its other outputs.
    """

    def __init__(self, path: Path, kind: FileKind, inputs: Iterable[str | Path] = ()) -> None:
        self.path, self._kind = path, kind
        self._inputs = [Path(given) for given in inputs]
        with writing(path):
            self._check()
            if not self.is_stream:
                folder = next(p for p in _real(path).parents if p.exists())
                tempfile.TemporaryFile(dir=folder).close()

    @property
    def is_stream(self) -> bool:
        """Whether it is a pipe or a device, which is written through and never replaced."""
        if _OPEN_DESCRIPTOR.fullmatch(os.path.abspath(self.path)):
            return True
        return self.path.is_fifo() or self.path.is_char_device()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with writing(self.path):
            # Another file may have taken the path while the work went on.
            self._check()
            if self.is_stream:
                with self.path.open("ab") as file:
                    yield file
            else:
                with atomic_write(self.path) as file:
                    yield file

    def write(self, text: str) -> None:
        with self.open() as file:
            file.write(text.encode())

    def _check(self) -> None:
        if self.path.is_char_device():
            return
        for source in self._inputs:
            if _is_within(self.path, source):
                raise self._taken(f"It would change {source}, which this run also uses.")
        if self.is_stream:
            return
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return
        if not stat.S_ISREG(status.st_mode):
            raise self._taken("It is a folder, or something else that is not a file.")
        # The mode is looked at too, because root may write any file.
        if not status.st_mode & 0o222 or not os.access(self.path, os.W_OK):
            raise self._taken("The file there is read-only.")
        if status.st_size and not self._is_own_kind():
            raise self._taken(f"The file there is not {self._kind.name}, so it is not replaced.")

    def _is_own_kind(self) -> bool:
        try:
            with reading(self.path):
                return self._kind.matches(self.path)
        except CheckrailError:
            return False

    def _taken(self, problem: str) -> CheckrailError:
        return codes.OUTPUT_TAKEN.refusal(
            place=f"the output {self.path}", problem=problem, remedy="Choose another path."
        )


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename at the end, so that a failure leaves the old file whole.

    This is for checkrail's own files. A path that a user chose goes through `Output`.
    """
    path = _real(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(path.parent)
        with _new_draft(path) as file:
            try:
                if path.exists():
                    _copy_permissions(path, Path(file.name))
                yield file
                file.flush()
                os.fsync(file.fileno())
                os.replace(file.name, path)
            finally:
                Path(file.name).unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of `path`.

    On a file system without locks, writers may duplicate work, which `atomic_write` makes safe.
    """
    path = _real(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.with_name(f".{path.name}.lock").open("ab")
    with file, exclusively(file):
        yield


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into a refusal."""
    try:
        yield
    except OSError as cause:
        raise codes.WRITE_FAILED.refusal(
            place=path,
            problem=f"It cannot be written ({cause.strerror or cause}).",
            remedy="Check the folder's permissions and free space, or choose another path.",
            value=str(cause),
        ) from cause


def _real(path: Path) -> Path:
    # Path.resolve raises RuntimeError on a loop of links.
    return Path(os.path.realpath(path))


def _is_within(path: Path, source: Path) -> bool:
    with suppress(OSError):
        if path.samefile(source):
            return True
    return _real(path).is_relative_to(_real(source))


def _new_draft(path: Path) -> BinaryIO:
    """An empty, locked file. The lock tells other writers that the draft is not abandoned."""
    # Nobody may open the draft of a private file before it has that file's permissions.
    mode = 0o600 if path.exists() else 0o666
    while True:
        name = path.with_name(_DRAFT.format(secrets.token_hex(8)))
        file = open(name, "xb", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        lock(file)
        if not is_removed(file):
            return file
        file.close()


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(_DRAFT.format("?" * 16)):
        with suppress(OSError), draft.open("r+b") as file:
            if lock_if_free(file):
                draft.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        # Only root may give a file away, and Windows has no such call.
        with suppress(OSError, AttributeError):
            os.chown(new, *owner)
    # Some file systems have no permissions. The draft then stays as private as it was made.
    with suppress(OSError):
        # Unlike copymode, this also copies an access control list.
        shutil.copystat(old, new)
        if new.stat().st_gid != status.st_gid:
            new.chmod(status.st_mode & ~stat.S_IRWXG)
