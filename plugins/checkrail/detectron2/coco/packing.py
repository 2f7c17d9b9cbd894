"""Turn a COCO or LVIS file into a store, cached by its content."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from checkrail.core.console.progress import progress
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.files import content_digest
from checkrail.core.io.outputs import writing
from checkrail.core.report import Report
from checkrail.detectron2.coco.reader import CocoFile
from checkrail.detectron2.coco.spill import Spill
from checkrail.detectron2.storage.cache import cached_store, logger
from checkrail.detectron2.storage.codec import pack_json
from checkrail.detectron2.storage.filter_counts import filter_metadata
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
    file_format: str = "coco"
    class_ids: tuple[int, ...] | None = None
    """The category id of each class, where detectron2 has its own list. By default, the file's."""

    def cached(self) -> Store:
        key = self._key()

        def build(path: Path) -> None:
            logger.info("Packing %s into %s", self.json_file, path)
            self.write(path, key)

        return cached_store((str(self.json_file.resolve()), self._options), key, build)

    def write(self, path: Path, key: str | None = None) -> None:
        """With `key`, refuse to finish if the file has changed since that key was taken."""
        report = Report(skip_bad=self.skip_bad)
        with writing(path), tempfile.TemporaryFile(dir=path.parent, buffering=2**16) as file:
            spill = Spill(file)
            coco = CocoFile(self.json_file, report, spill, self.extra_keys, None, self.file_format)
            classes = self._classes(coco, report)
            report.raise_errors()
            if key is not None and key != self._key():
                problem, remedy = "changed while it was being read", "Run again."
                raise CheckrailError(
                    error("file-changed", self.json_file, NO_VALUE, problem, remedy)
                )

            def payloads() -> Iterator[bytes]:
                with progress("Packing", len(coco.images), "image") as bar:
                    for record in coco.records(spill, self.image_root, classes):
                        bar.update()
                        yield pack_json(record)

            def metadata() -> dict[str, Any]:
                return {
                    "source": str(self.json_file.resolve()),
                    "categories": [[name, coco.categories[name]] for name in coco.category_order],
                    "report": report.to_plain(),
                    "misleads_evaluators": coco.misleads_evaluators,
                    "skip_bad": self.skip_bad,
                    "format": self.file_format,
                    **filter_metadata(
                        True, coco.by_image(spill.objects), coco.by_image(spill.keypoints)
                    ),
                }

            write_store(path, payloads(), metadata)

    def _classes(self, coco: CocoFile, report: Report) -> Sequence[Any]:
        if self.class_ids is None:
            return range(len(coco.categories)) if self.contiguous_ids else coco.category_order
        known = {name: number for number, name in enumerate(self.class_ids)}
        for name, count in zip(coco.category_order, coco.annotations_by_category(), strict=True):
            if count and name not in known:
                place = f"{self.json_file}, category id {name}"
                problem = "is not among detectron2's classes for this dataset's name"
                remedy = "Declare the file with format: lvis, which takes the file's own classes."
                report.add(error("coco-unknown-category", place, NO_VALUE, problem, remedy))
        return [known.get(name) for name in coco.category_order]

    @property
    def _options(self) -> tuple[object, ...]:
        return astuple(self)[1:]

    def _key(self) -> str:
        # The path is part of the key because stored findings name it.
        file = str(self.json_file.resolve()), content_digest(self.json_file)
        return xxh3_128(ascii((_READER_REVISION, file, self._options)).encode()).hexdigest()
