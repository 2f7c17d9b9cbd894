"""Some export tools write a width and a height of 0. The image itself then gives its size."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from checkrail.core.errors import CheckrailError
from checkrail.core.io.images import opened, upright_size


def measured(path: str | os.PathLike[str], height: float, width: float) -> tuple[float, float]:
    """The size, with each 0 replaced. An image that cannot be read is left to the image check."""
    if not os.path.isfile(path):
        return height, width
    try:
        with opened(Path(path)) as image:
            real_height, real_width = upright_size(image)
    except CheckrailError:
        return height, width
    return height or real_height, width or real_width


def file_states(files: Iterable[str]) -> bytes:
    """For a cache key: it changes when one of the files does."""
    states = []
    for file in files:
        try:
            status = os.stat(file)
            states.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except (OSError, ValueError):
            states.append((-1, -1, -1))
    return np.array(states, np.int64).tobytes()
