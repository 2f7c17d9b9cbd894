"""Stream a COCO file into detectron2's records."""

from __future__ import annotations

import io
import marshal
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from checkrail.core.console.progress import progress
from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error, info, warning
from checkrail.core.io.files import reading
from checkrail.core.io.json_stream import JsonStream
from checkrail.core.report import Report
from checkrail.detectron2.coco.entries import BadEntryError, Entry, number_as_text
from checkrail.detectron2.coco.shapes import Shapes
from checkrail.detectron2.storage.codec import XYWH_ABS

_EVALUATION = (
    "Training keeps it, and a checkrail/ name is evaluated on a corrected copy. "
    "For other tools, run `checkrail detectron2 repair`."
)
# No corrected copy would differ in these.
_HARMLESS = {
    "empty-box",
    "coco-class-name",
    "coco-keypoints",
    "coco-mask",
    "coco-no-mask",
    "coco-unknown-image",
}


class CocoFile:
    """Reads and checks the whole file at construction.

    The file's three lists may come in any order, so annotations wait in `spill`, a private
    scratch file, until `records` joins them to their images. Checking alone needs no `spill`.
    """

    def __init__(
        self,
        path: Path,
        report: Report,
        spill: IO[bytes] | None = None,
        extra_keys: Sequence[str] = (),
        mask_format: str | None = None,
    ) -> None:
        self._path, self._report, self._spill, self._extra_keys = path, report, spill, extra_keys
        self.images: dict[Any, tuple[str, Any, Any]] = {}
        self.categories: dict[Any, Any] = {}
        self._has_info = False
        self._ids: set[Any] = set()
        self._clashing: set[Any] = set()
        self._refused: set[tuple[str, str]] = set()
        # One item for each annotation.
        self._names: list[Any] = []
        self._image_ids: list[Any] = []
        self._category_ids: list[Any] = []
        self._positions, self._offsets = array("q"), array("q", [0])
        self._shapes = Shapes(report, mask_format)
        self._read()
        for image_id in self._clashing:
            del self.images[image_id]
        self._image_order = sorted(self.images, key=_sort_key)
        self.category_order = sorted(self.categories, key=_sort_key)
        self._image = self._resolve("image_id", self._image_ids, self._image_order)
        self._category = self._resolve("category_id", self._category_ids, self.category_order)
        self._kept = np.flatnonzero((self._image >= 0) & (self._category >= 0))
        sizes = [self.images[image_id][1:] for image_id in self._image_order]
        self._shapes.finish(self._image, sizes, self._place)
        for name, count in Counter(self.categories.values()).items():
            if count > 1:
                problem = f"has {count} categories named {VALUE}"
                remedy = "Scores by class will hide all but one of them. Rename the others."
                report.add(warning("coco-class-name", path, name, problem, remedy))
        self.largest_id = max(self._ids, default=0)
        self.only_crowds = len(self._kept) > 0 and self._shapes.objects == 0
        del self._shapes, self._ids, self._names, self._image_ids, self._category_ids

    @property
    def misleads_evaluators(self) -> bool:
        """Whether pycocotools would fail on the file, or see other annotations than the records."""
        # Some versions of pycocotools need the key "info".
        return not self._has_info or any(code not in _HARMLESS for _, code in self._report.counts)

    def kept_annotations(self) -> Iterator[tuple[int, Any, Any]]:
        """The position in the file, the image's id and the category's id of each."""
        for n in self._kept.tolist():
            image, category = self._image_order[self._image[n]], self._category[n]
            yield self._positions[n], image, self.category_order[category]

    def annotations_by_category(self) -> list[int]:
        return np.bincount(self._category[self._kept], minlength=len(self.categories)).tolist()

    def records(self, image_root: str, contiguous_ids: bool) -> Iterator[dict[str, Any]]:
        if self._spill is None:
            raise RuntimeError("records need a spill file")
        self._spill.flush()
        # Reads are scattered, so a buffer would only be filled in vain.
        spill = io.FileIO(self._spill.fileno(), closefd=False)
        order = self._kept[np.argsort(self._image[self._kept], kind="stable")]
        starts = np.searchsorted(self._image[order], np.arange(len(self.images) + 1)).tolist()
        category_ids = range(len(self.categories)) if contiguous_ids else self.category_order
        for number, image_id in enumerate(self._image_order):
            own = order[starts[number] : starts[number + 1]]
            annotations = [self._recall(spill, position) for position in own.tolist()]
            for annotation, category in zip(annotations, self._category[own].tolist(), strict=True):
                annotation["category_id"] = category_ids[category]
                annotation["bbox_mode"] = XYWH_ABS
            file_name, height, width = self.images[image_id]
            yield {
                "file_name": os.path.join(image_root, file_name),
                "height": height,
                "width": width,
                "image_id": image_id,
                "annotations": annotations,
            }

    def _read(self) -> None:
        readers: dict[str, tuple[str, Callable[[Entry], None]]] = {
            "images": ("image", self._add_image),
            "categories": ("category", self._add_category),
            "annotations": ("annotation", self._add_annotation),
        }
        with reading(self._path):
            file = self._path.open("rb")
        with file, progress("Reading", os.fstat(file.fileno()).st_size, "B") as bar:
            stream = JsonStream(file, self._path, bar.update)
            if stream.peek() == "[":
                raise self._not_coco("holds a list, as files of detection results do")
            for key in stream.keys():  # noqa: SIM118 (not a dict)
                self._has_info |= key == "info"
                if stream.peek() != "[":
                    if stream.value() is not None and key in readers:
                        raise self._not_coco(f"has no list under {key!r}")
                    continue
                for position, _ in enumerate(stream.entries()):
                    fields = stream.value()
                    if key in readers:
                        kind, add = readers[key]
                        try:
                            add(Entry(fields, self._path, kind, position, self._report))
                        except BadEntryError as bad:
                            self._report.reject(bad.finding)
                            if key != "annotations" and type(fields) is dict:
                                self._refused.add((f"{kind}_id", str(fields.get("id")).strip()))
            if stream.peek():
                raise stream.refusal("more follows the closing brace")
        if stream.has_bom:
            remedy = "It is ignored here; pycocotools, reading the same file, would fail."
            self._report.add(info("coco-bom", self._path, NO_VALUE, "starts with a BOM", remedy))
        if not self.images:
            raise BadValueError(
                *self._report.digest("error"), *self._not_coco("has no images").args
            )

    def _not_coco(self, problem: str) -> BadValueError:
        remedy = "Give a COCO file with the lists images, annotations and categories."
        return BadValueError(error("not-coco", self._path, NO_VALUE, problem, remedy))

    def _add_image(self, entry: Entry) -> None:
        image = entry.text("file_name"), entry.pixels("height"), entry.pixels("width")
        try:
            _add_once(self.images, entry, image)
        except BadEntryError as bad:
            if bad.finding.code == "coco-id-clash":
                self._clashing.add(entry.fields["id"])
            raise

    def _add_category(self, entry: Entry) -> None:
        _add_once(self.categories, entry, entry.name())

    def _add_annotation(self, entry: Entry) -> None:
        image_id, name = entry.identifier("image_id"), entry.fields.get("id")
        if (annotation := entry.annotation(self._extra_keys)) is None:
            return
        if not entry.has_sound_id():
            problem = "has no id of 1 or more, which COCO evaluation needs"
            entry.warn("coco-annotation-id", name, problem, _EVALUATION)
        elif name in self._ids:
            problem = "repeats an earlier id, so COCO evaluation miscounts"
            entry.warn("coco-annotation-id", name, problem, _EVALUATION)
        else:
            self._ids.add(name)
        if lacking := entry.lacks_for_evaluation():
            problem = f"has no valid {' or '.join(lacking)}, which COCO evaluation needs"
            self._report.add(info("coco-evaluation", entry.place, NO_VALUE, problem, _EVALUATION))
        self._shapes.add(entry, annotation)
        self._names.append(name)
        self._positions.append(entry.position)
        self._image_ids.append(image_id)
        self._category_ids.append(annotation["category_id"])
        if self._spill is not None:
            # Version 2 does not look for shared objects, so it is faster.
            size = self._spill.write(marshal.dumps(annotation, 2))
            self._offsets.append(self._offsets[-1] + size)

    def _recall(self, spill: IO[bytes], position: int) -> dict[str, Any]:
        start = spill.seek(self._offsets[position])
        return marshal.loads(spill.read(self._offsets[position + 1] - start))

    def _place(self, number: int) -> str:
        return f"{self._path}, annotation id {str(self._names[number])[:80]}"

    def _resolve(self, key: str, given: list[Any], known: list[Any]) -> Any:
        """Each annotation's place in `known`, or -1."""
        exact = {name: number for number, name in enumerate(known)}
        as_text = {str(name).strip(): number for name, number in exact.items()}
        numbers = np.fromiter((exact.get(name, -1) for name in given), np.int64, len(given))
        clashing = {str(name).strip() for name in self._clashing if key == "image_id"}
        unplaced = 0
        for position in np.flatnonzero(numbers < 0).tolist():
            value, place = given[position], self._place(position)
            numbers[position] = as_text.get(str(value).strip(), -1)
            if numbers[position] >= 0:
                self._report.add(number_as_text(place, key, value))
            elif not self._report.skip_bad and (key, str(value).strip()) in self._refused:
                # That entry's own error stops the load, and says it all.
                continue
            elif str(value).strip() in clashing:
                unplaced += 1
            elif key == "image_id":
                problem = "belongs to no listed image, so it is left out"
                remedy = "Add the image, or remove the annotation."
                self._report.add(warning("coco-unknown-image", place, value, problem, remedy))
            else:
                problem = "has a category_id that is not among the categories"
                remedy = "Add the category, or correct the id."
                self._report.reject(error("coco-unknown-category", place, value, problem, remedy))
        if clashing and self._report.skip_bad:
            problem = f"has images that share an id. All are left out, with {VALUE} annotations"
            remedy = "Give each image its own id."
            self._report.add(warning("coco-id-clash", self._path, unplaced, problem, remedy))
        return numbers


def _add_once(table: dict[Any, Any], entry: Entry, value: Any) -> None:
    name = entry.identifier("id")
    if name not in table:
        table[name] = value
    elif table[name] == value:
        entry.warn("coco-repeated", value, "is listed twice, so it is used once", "Remove one.")
    else:
        problem = f"has the same id as {table[name]!r}"
        raise entry.bad("coco-id-clash", value, problem, "Give each its own id.")


def _sort_key(name: Any) -> tuple[bool, Any]:
    return isinstance(name, str), name
