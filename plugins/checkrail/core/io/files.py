"""Read a user's files, and refuse clearly where that fails."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from checkrail.core import codes


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn a failure to read `path` into a refusal."""
    try:
        yield
    except OSError as cause:
        raise codes.READ_FAILED.refusal(
            place=path,
            problem=f"It cannot be read ({cause.strerror or cause}).",
            remedy="Check the path and its permissions.",
        ) from cause
    except UnicodeError as cause:
        raise codes.BAD_ENCODING.refusal(
            place=path,
            problem=f"It is not UTF-8 text ({cause}).",
            remedy="Save it as UTF-8.",
            value=str(cause),
        ) from cause


def encoding_of(head: bytes) -> str:
    """The encoding of a text that begins with `head`: UTF-8, unless a BOM says UTF-16."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"


def read_text(path: Path, max_bytes: int) -> str:
    with reading(path), path.open("rb") as file:
        data = read_bounded(file, max_bytes, path)
        return data.decode(encoding_of(data))


def read_bounded(file: BinaryIO, max_bytes: int, place: object) -> bytes:
    """All of an open file, which may be a member of an archive, if it is within the limit."""
    data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise codes.FILE_TOO_LARGE.refusal(
            place=place,
            problem=f"It is larger than the limit of {max_bytes:,} bytes for such a file.",
            remedy="Check that this is the right file.",
        )
    return data


def content_digest(path: Path) -> str:
    with reading(path), path.open("rb", buffering=0) as file:
        return file_digest(file)


def file_digest(file: BinaryIO) -> str:
    digest = xxh3_128()
    while block := file.read(2**18):
        digest.update(block)
    return digest.hexdigest()
