"""Annotations wait in a scratch file, already encoded, until their images and classes are known."""

from __future__ import annotations

import mmap
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import IO, Any

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from checkrail.core.discovery import require_package
from checkrail.detectron2.storage.codec import pack_json
from checkrail.detectron2.storage.summary import Columns

_CLASS_KEY = pack_json("category_id")
# Only numbers come before this in an annotation, and no run of them encodes to it.
_NO_CLASS = _CLASS_KEY + pack_json(None)


class Spill:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, array("q", [0])
        self.columns = Columns()

    def add(self, annotation: dict[str, Any]) -> None:
        annotation = annotation | {"category_id": None}
        self.columns.add(annotation, runs_are_lists=True)
        mask = annotation.get("segmentation")
        if type(mask) is dict and type(mask["counts"]) is list:
            require_package("pycocotools.mask", extra="detectron2")
            from pycocotools.mask import frPyObjects

            annotation["segmentation"] = frPyObjects(mask, *mask["size"])
        self._write([annotation])

    def add_sound(self, annotations: list[dict[str, Any]]) -> None:
        """Usual annotations, which have no class yet."""
        self.columns.add_sound(annotations)
        self._write(annotations)

    def _write(self, annotations: list[dict[str, Any]]) -> None:
        encoded = list(map(pack_json, annotations))
        self._file.write(b"".join(encoded))
        ends = accumulate(map(len, encoded), initial=self._offsets[-1])
        self._offsets.extend(islice(ends, 1, None))

    def recall(
        self, order: NDArray[Any], categories: NDArray[Any], classes: Sequence[Any]
    ) -> Iterator[Raw]:
        """Each annotation of `order`, with the class that `categories` picks for it."""
        if not len(order):
            return
        self._file.flush()
        offsets = np.frombuffer(self._offsets, np.int64)
        encoded = [_CLASS_KEY + pack_json(name) for name in classes]
        columns = offsets[order], offsets[order + 1], categories[order]
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for start, stop, category in zip(*(column.data for column in columns), strict=True):
                yield Raw(data[start:stop].replace(_NO_CLASS, encoded[category], 1))
