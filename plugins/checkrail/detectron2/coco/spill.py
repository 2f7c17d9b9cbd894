"""Annotations wait in a scratch file, already encoded, until their images and classes are known."""

from __future__ import annotations

import mmap
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import IO

import numpy as np
from msgspec import Raw

from checkrail.core.discovery import require_package
from checkrail.detectron2.coco.entries import Id
from checkrail.detectron2.coco.rules import Fields
from checkrail.detectron2.storage.codec import pack_each, pack_json
from checkrail.detectron2.storage.summary import Columns, Integers

_CLASS_KEY = pack_json("category_id")
# `recall` puts the class in by replacing these bytes. They cannot occur earlier in an annotation:
# only numbers come before them, and no run of numbers encodes to them.
_NO_CLASS = _CLASS_KEY + pack_json(None)


class Spill:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._offsets = file, array("q", [0])
        self.columns = Columns()

    def add(self, annotation: Fields) -> None:
        annotation = annotation | {"category_id": None}
        self.columns.add(annotation, runs_are_lists=True)
        mask = annotation.get("segmentation")
        if type(mask) is dict and type(mask["counts"]) is list:
            require_package("pycocotools.mask", extra="detectron2")
            from pycocotools.mask import frPyObjects

            annotation["segmentation"] = frPyObjects(mask, *mask["size"])
        self._write([annotation])

    def add_sound(self, annotations: list[Fields]) -> None:
        """Usual annotations, which have no class yet."""
        self.columns.add_sound(annotations)
        self._write(annotations)

    def _write(self, annotations: list[Fields]) -> None:
        encoded = pack_each(annotations)
        self._file.write(b"".join(encoded))
        ends = accumulate(map(len, encoded), initial=self._offsets[-1])
        self._offsets.extend(islice(ends, 1, None))

    def recall(
        self, order: Integers, categories: Integers, classes: Sequence[Id | None]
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
