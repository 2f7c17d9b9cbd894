"""A split's resized images in one file of the cache, which all workers and ranks map."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from checkrail.core.console.progress import progress
from checkrail.core.io import cache
from checkrail.core.io.files import reading
from checkrail.core.io.outputs import atomic_write

logger = logging.getLogger(__name__)

Image = NDArray[np.uint8]

# A training and a validation split fit into the cache together.
MAX_BYTES = cache.MAX_BYTES // 2
_SHARE_OF_FREE_SPACE = 0.25
_FILE = "pixels"
_THREADS = min(os.cpu_count() or 1, 16)
_IMAGES_IN_FLIGHT = 4 * _THREADS


class ResizedImages:
    """Holds as many of the first images as there is room for.

    Args:
        shapes: The height and width of each image once it is resized, by its path.
        read: Gives those pixels from a path.
        source: The dataset's file or folder.
        options: Whatever else decides the pixels, or tells this split from another.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, int]],
        read: Callable[[str], Image],
        source: Path,
        options: object,
    ) -> None:
        self._numbers = {path: number for number, path in enumerate(shapes)}
        self._shapes = np.array(list(shapes.values()), np.int64)
        self._ends = np.cumsum(3 * self._shapes.prod(1))
        with reading(source):
            files = {path: os.stat(path) for path in shapes}
        versions = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in files.items()]
        # One image that only its owner may read keeps the entry out of a shared cache.
        private = [path for path, status in files.items() if not status.st_mode & 0o044][:1]
        entry = cache.cached(
            "resized-images",
            lambda entry: self._write(entry.folder, read),
            sources=[source.absolute(), *private],
            options=(options, cv2.__version__),
            content=xxh3_128_hexdigest(ascii(versions).encode()),
            logger=logger,
        )
        self._open(entry)
        held = int(np.searchsorted(self._ends, len(self._pixels), "right"))
        message = "%s of %s resized images are in the cache, in %s MB."
        logger.info(message, f"{held:,}", f"{len(shapes):,}", f"{len(self._pixels) / 1e6:,.0f}")

    def __contains__(self, path: str) -> bool:
        return path in self._numbers and int(self._ends[self._numbers[path]]) <= len(self._pixels)

    def __getitem__(self, path: str) -> Image:
        """A copy, which a transform may write into."""
        number = self._numbers[path]
        height, width = self._shapes[number]
        end = self._ends[number]
        return np.array(self._pixels[end - 3 * height * width : end]).reshape(height, width, 3)

    def _write(self, folder: Path, read: Callable[[str], Image]) -> None:
        room = min(MAX_BYTES, _SHARE_OF_FREE_SPACE * shutil.disk_usage(folder).free)
        paths = list(self._numbers)[: np.searchsorted(self._ends, room, "right")]
        with (
            atomic_write(folder / _FILE) as file,
            ThreadPoolExecutor(_THREADS) as pool,
            progress("Caching images", len(paths), "image") as bar,
        ):
            for start in range(0, len(paths), _IMAGES_IN_FLIGHT):
                for image in pool.map(read, paths[start : start + _IMAGES_IN_FLIGHT]):
                    file.write(image.tobytes())
                    bar.update()

    def _open(self, entry: cache.Entry | None) -> None:
        self._entry = entry
        self._pixels = np.empty(0, np.uint8)
        if entry is not None and (entry.folder / _FILE).stat().st_size:
            self._pixels = np.memmap(entry.folder / _FILE, mode="r")

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the file again, and gets no copy of it."""
        folder = None if self._entry is None else self._entry.folder
        return vars(self) | {"_entry": folder, "_pixels": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        folder = state["_entry"]
        self._open(None if folder is None else cache.entry_at(folder))
