"""Turn a COCO or LVIS file into a store, cached by its content."""

from __future__ import annotations

import gc
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128_hexdigest

from checkrail.core.codes import FILE_CHANGED
from checkrail.core.console.progress import progress
from checkrail.core.findings import printable
from checkrail.core.io.files import content_digest
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.coco.entries import Id
from checkrail.detectron2.coco.reader import CocoFile
from checkrail.detectron2.coco.sizes import file_states
from checkrail.detectron2.coco.spill import Spill
from checkrail.detectron2.codes import logger
from checkrail.detectron2.storage.codec import pack_json
from checkrail.detectron2.storage.locations import cached_store
from checkrail.detectron2.storage.store import Store, write_store
from checkrail.detectron2.storage.summary import Images


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Packing makes millions of lists and no cycles. Looking for them took a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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

    measures_images: bool = True
    """Whether a size of 0 is replaced by the image's own."""

    def cached(self) -> Store:
        """A store that holds sizes from the images has to be built again when one of them changes.

        The store without those sizes depends on the file alone, and tells which images they are.
        """
        digest = content_digest(self.json_file)
        store = replace(self, measures_images=False)._cached(digest, "")
        unsized = store.metadata["unsized_files"]
        if not unsized:
            return store
        return self._cached(digest, xxh3_128_hexdigest(file_states(unsized)))

    def _cached(self, digest: str, images_digest: str) -> Store:
        def build(file: BinaryIO) -> None:
            logger.info(printable(f"Packing {self.json_file} into {os.path.dirname(file.name)}"))
            self.write(file)
            require_unchanged(self.json_file, digest)

        source = str(self.json_file.resolve())
        options = astuple(self)[1:]
        return cached_store(build, source=source, options=options, content=digest + images_digest)

    @_without_garbage_collection()
    def write(self, file: BinaryIO) -> None:
        report = Report(skip_bad=self.skip_bad)
        # The scratch file is larger than the store, and the system's temporary folder may be RAM.
        with tempfile.TemporaryFile(dir=os.path.dirname(file.name), buffering=2**16) as scratch:
            spill = Spill(scratch)
            coco = CocoFile(
                self.json_file,
                report,
                spill,
                self.extra_keys,
                file_format=self.file_format,
                image_root=self.image_root if self.measures_images else None,
            )
            classes = self._classes(coco, report)
            report.raise_errors()

            images = Images()

            def payloads() -> Iterator[bytes]:
                with progress("Packing", len(coco.images), "image") as bar:
                    for record in coco.records(spill, self.image_root, classes):
                        bar.update()
                        images.add(record)
                        yield pack_json(record)

            def metadata() -> dict[str, object]:
                image_of, labels = coco.columns(classes)
                summary = spill.columns.summary(image_of, labels, images, annotated=True)
                sizes = zip(images.files, images.sizes, strict=True)
                return {
                    "source": str(self.json_file.resolve()),
                    "categories": [[name, coco.categories[name]] for name in coco.category_order],
                    "report": report.to_plain(),
                    "misleads_evaluators": coco.misleads_evaluators,
                    "skip_bad": self.skip_bad,
                    "format": self.file_format,
                    "image_root": self.image_root,
                    "unsized_files": [file for file, size in sizes if not all(size)],
                    "lacks_info": coco.lacks_info,
                    **vars(summary),
                }

            write_store(file, payloads(), metadata)

    def _classes(self, coco: CocoFile, report: Report) -> Sequence[Id | None]:
        """The records' `category_id` for each of the file's categories, in the order of ids."""
        if self.class_ids is None and self.contiguous_ids:
            return range(len(coco.categories))
        if self.class_ids is None:
            return coco.category_order
        known: dict[Id, int] = {name: number for number, name in enumerate(self.class_ids)}
        for name, count in zip(coco.category_order, coco.annotations_by_category(), strict=True):
            if count and name not in known:
                report.add(
                    codes.COCO_UNKNOWN_CATEGORY(
                        place=f"{self.json_file}, category id {name}",
                        problem="It is not among detectron2's classes for this dataset's name.",
                        remedy="Declare the file with format: lvis, "
                        "which takes the file's own classes.",
                    )
                )
        return [known.get(name) for name in coco.category_order]


def require_unchanged(path: Path, digest: str) -> None:
    """Otherwise the cache would hold one content under the key of another."""
    if content_digest(path) != digest:
        raise FILE_CHANGED.refusal(
            place=path, problem="It changed while it was being read.", remedy="Run again."
        )
