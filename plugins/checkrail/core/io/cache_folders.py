"""Where the cache is, and who may read it."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from checkrail.core.io.outputs import writing

SHARED = "checkrail-shared"


def cache_folder() -> Path:
    chosen = os.environ.get("CHECKRAIL_CACHE")
    if chosen:
        return Path(os.path.expanduser(chosen)).absolute()
    return platformdirs.user_cache_path("checkrail")


def own_folder() -> Path:
    """Each user has one, so several can name the same cache without seeing each other's data."""
    user = os.geteuid() if os.name == "posix" else "user"
    return cache_folder() / f"checkrail-{user}"


def make_own_folder() -> Path:
    folder = own_folder()
    with writing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not is_own(folder):
            raise PermissionError("it belongs to another user")
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    return folder


def shared_folder(sources: Iterable[str] = ()) -> Path | None:
    """The folder that somebody made for sharing, unless a source is for its owner's eyes only."""
    folder = cache_folder() / SHARED
    if not os.path.isdir(folder) or any(map(_is_private, sources)):
        return None
    parent = folder.parent.stat()
    if parent.st_mode & stat.S_IWOTH:
        # In a folder such as /tmp, anybody could have made it to collect other people's data.
        trusted = is_own(folder) or folder.lstat().st_uid == parent.st_uid
        if not trusted:
            return None
    return folder


def is_own(path: Path) -> bool:
    with suppress(OSError):
        return os.name != "posix" or path.lstat().st_uid == os.geteuid()
    return False


def set_mode(path: Path, folder_mode: int) -> None:
    """Give a path the permissions of the cache's folder, whatever the umask. Only its owner can."""
    with suppress(OSError):
        if path.is_dir():
            path.chmod(folder_mode)
        else:
            path.chmod(folder_mode & 0o666)


def _is_private(source: str) -> bool:
    return os.path.exists(source) and not os.stat(source).st_mode & 0o044
