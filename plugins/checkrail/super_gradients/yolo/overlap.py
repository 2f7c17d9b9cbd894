"""Find training images that are also in another split."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path

from checkrail.core.errors import CheckrailError
from checkrail.core.io.files import content_digest

_PIECE_BYTES = 4096


def copies_among(training: Iterable[Path], held_out: Iterable[Path]) -> dict[Path, Path]:
    """Each training image that has the bytes of a held-out one, under any name, with that one."""
    # Each step reads more of a file than the last, and only of those that are still alike.
    for fingerprint in (os.path.getsize, _middle, content_digest):
        ours, theirs = _fingerprints(training, fingerprint), _fingerprints(held_out, fingerprint)
        shared = set(ours.values()) & set(theirs.values())
        training = [image for image, mark in ours.items() if mark in shared]
        held_out = [image for image, mark in theirs.items() if mark in shared]
    originals = {mark: image for image, mark in theirs.items()}
    return {image: originals[ours[image]] for image in training}


def _fingerprints(
    images: Iterable[Path], fingerprint: Callable[[Path], Hashable]
) -> dict[Path, Hashable]:
    found = {}
    for image in images:
        # An image that cannot be read is refused by its own split.
        with suppress(OSError, CheckrailError):
            if image.is_file():
                found[image] = fingerprint(image)
    return found


def _middle(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return hash(file.read(_PIECE_BYTES))
