"""Turn a COCO file into a store, cached by its content."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from checkrail.core.console.progress import progress
from checkrail.core.discovery import require_package
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.files import content_digest, writing
from checkrail.core.report import Report
from checkrail.detectron2.coco.reader import CocoFile
from checkrail.detectron2.storage.cache import cached_store, logger
from checkrail.detectron2.storage.codec import pack_plain
from checkrail.detectron2.storage.filter_counts import FilterCounts
from checkrail.detectron2.storage.store import Store, write_store

# Raise this when the same file and options would give other records or findings.
_READER_REVISION = 2


@dataclass(frozen=True)
class CocoSource:
    json_file: Path
    image_root: str
    contiguous_ids: bool = True
    extra_keys: tuple[str, ...] = ()
    skip_bad: bool = False

    def cached(self) -> Store:
        key = self._key()

        def build(path: Path) -> None:
            logger.info("Packing %s into %s", self.json_file, path)
            self.write(path, key)

        return cached_store((str(self.json_file.resolve()), self._options), key, build)

    def write(self, path: Path, key: str | None = None) -> None:
        """With `key`, refuse to finish if the file has changed since that key was taken."""
        report, filter_counts = Report(skip_bad=self.skip_bad), FilterCounts()
        with writing(path), tempfile.TemporaryFile(dir=path.parent, buffering=2**16) as spill:
            coco = CocoFile(self.json_file, report, spill, self.extra_keys)
            report.raise_errors()
            if key is not None and key != self._key():
                problem, remedy = "changed while it was being read", "Run again."
                raise CheckrailError(
                    error("file-changed", self.json_file, NO_VALUE, problem, remedy)
                )

            def payloads() -> Iterator[bytes]:
                with progress("Packing", len(coco.images), "image") as bar:
                    for record in coco.records(self.image_root, self.contiguous_ids):
                        _compress_masks(record)
                        filter_counts.add(record)
                        bar.update()
                        yield pack_plain(record)

            def metadata() -> dict[str, Any]:
                return {
                    "source": str(self.json_file.resolve()),
                    "categories": [[name, coco.categories[name]] for name in coco.category_order],
                    "report": report.to_plain(),
                    "misleads_evaluators": coco.misleads_evaluators,
                    "skip_bad": self.skip_bad,
                    **filter_counts.metadata(),
                }

            write_store(path, payloads(), metadata)

    @property
    def _options(self) -> tuple[object, ...]:
        return self.image_root, self.contiguous_ids, self.extra_keys, self.skip_bad

    def _key(self) -> str:
        # The path is part of the key because stored findings name it.
        file = str(self.json_file.resolve()), content_digest(self.json_file)
        return xxh3_128(ascii((_READER_REVISION, file, self._options)).encode()).hexdigest()


def _compress_masks(record: dict[str, Any]) -> None:
    for annotation in record["annotations"]:
        mask = annotation.get("segmentation")
        if type(mask) is dict and type(mask["counts"]) is list:
            require_package("pycocotools.mask", extra="detectron2")
            from pycocotools.mask import frPyObjects

            annotation["segmentation"] = frPyObjects(mask, *mask["size"])
