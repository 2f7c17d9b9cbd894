"""Stream a COCO file into detectron2's records."""

from __future__ import annotations

import json
import os
from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, repeat
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from checkrail.core.codes import EMPTY_BOX
from checkrail.core.console.progress import progress
from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import Finding, quoted
from checkrail.core.io.files import reading
from checkrail.core.io.json_stream import JsonStream
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.coco.entries import (
    KINDS,
    Entry,
    Id,
    Image,
    Name,
    id_order,
    number_as_text,
    place_of,
)
from checkrail.detectron2.coco.lvis import FORMATS
from checkrail.detectron2.coco.plain import Plain
from checkrail.detectron2.coco.rules import Fields
from checkrail.detectron2.coco.shapes import Shapes
from checkrail.detectron2.coco.sizes import measured
from checkrail.detectron2.coco.spill import Spill
from checkrail.detectron2.storage.summary import Integers

T = TypeVar("T")

_EVALUATION = (
    "Training keeps it, and a checkrail/ name is evaluated on a corrected copy. "
    "For other tools, run `checkrail detectron2 repair`."
)
# No corrected copy would differ in these.
_HARMLESS = (
    EMPTY_BOX,
    codes.COCO_BOX_ONLY,
    codes.COCO_CLASS_NAME,
    codes.COCO_KEYPOINTS,
    codes.COCO_RUN_LENGTH,
    codes.COCO_UNKNOWN_IMAGE,
    codes.COCO_UNUSED_CLASS,
    codes.LVIS_FREQUENCY,
)


class CocoFile:
    """Reads and checks the whole file at construction.

    The file's three lists may come in any order, so annotations wait in `spill` until `records`
    joins them to their images. Checking alone needs no `spill`. With an `image_root`, a size
    of 0 is replaced by the image's own.
    """

    def __init__(
        self,
        path: Path,
        report: Report,
        spill: Spill | None = None,
        extra_keys: Sequence[str] = (),
        mask_format: str | None = None,
        file_format: str = "coco",
        image_root: str | None = None,
    ) -> None:
        self.entry_type = FORMATS[file_format]
        self._path, self._report, self._spill, self._extra_keys = path, report, spill, extra_keys
        self._image_root = image_root
        self.images: dict[Id, Image] = {}
        self.categories: dict[Id, Name] = {}
        self._has_info = self._lacks_lists = False
        self._ids: set[int] = set()
        self._clashing: set[Id] = set()
        # The images and categories that had an error, as ("image_id", "7").
        self._refused: set[tuple[str, str]] = set()
        # One item for each annotation.
        self._annotation_ids: list[object] = []
        self._image_ids: list[Id] = []
        self._category_ids: list[Id] = []
        self._positions = array("q")
        self._shapes = Shapes(report, mask_format)
        self._read()
        for image_id in self._clashing:
            del self.images[image_id]
        self._image_order = sorted(self.images, key=id_order)
        self.category_order = sorted(self.categories, key=id_order)
        self._image = self._resolve("image_id", self._image_ids, self._image_order)
        self._category = self._resolve("category_id", self._category_ids, self.category_order)
        self._kept = np.flatnonzero((self._image >= 0) & (self._category >= 0))
        images = [self.images[image_id] for image_id in self._image_order]
        sizes = [(image.height, image.width) for image in images]
        self._shapes.finish(self._image, sizes, self._place)
        self._check_class_names()
        self.largest_id = max(self._ids, default=0)
        self.only_crowds = len(self._kept) > 0 and self._shapes.objects == 0
        del self._shapes, self._ids, self._annotation_ids, self._image_ids, self._category_ids

    @property
    def misleads_evaluators(self) -> bool:
        """Whether pycocotools would fail on the file, or see other annotations than the records."""
        found = {name for _, name in self._report.counts} - {code.name for code in _HARMLESS}
        # LVIS evaluation needs both lists of each image, which training does without.
        return self._lacks_lists or bool(found)

    @property
    def lacks_info(self) -> bool:
        return self.entry_type.needs_info and not self._has_info

    def with_real_size(self, image: Image) -> Image:
        if self._image_root is None or (image.height and image.width):
            return image
        path = self.entry_type.image_path(self._image_root, image.file_name)
        height, width = measured(path, image.height, image.width)
        return image._replace(height=height, width=width)

    def kept_annotations(self) -> Iterator[tuple[int, Id, Id]]:
        """The position in the file, the image's id and the category's id of each."""
        for n in self._kept.tolist():
            image, category = self._image_order[self._image[n]], self._category[n]
            yield self._positions[n], image, self.category_order[category]

    def annotations_by_category(self) -> list[int]:
        return np.bincount(self._category[self._kept], minlength=len(self.categories)).tolist()

    def columns(self, classes: Sequence[Id | None]) -> tuple[Integers, Integers]:
        """Each annotation's image, or -1 if it is left out, and its class."""
        # A file's own ids may be text, and then tell nothing of a model's classes.
        numbers = [name if type(name) is int and abs(name) < 2**31 else 0 for name in classes]
        # The last item is for the category -1, which is that of an annotation that is left out.
        labels = np.array([*numbers, 0], np.int64)[self._category]
        return np.where(self._category >= 0, self._image, -1), labels

    def records(
        self, spill: Spill, image_root: str, classes: Sequence[Id | None]
    ) -> Iterator[Fields]:
        """`classes` gives the records' `category_id` for each of `category_order`."""
        order = self._kept[np.argsort(self._image[self._kept], kind="stable")]
        counts = np.bincount(self._image[order], minlength=len(self.images)).tolist()
        annotations = spill.recall(order, self._category, classes)
        for image_id, count in zip(self._image_order, counts, strict=True):
            image = self.images[image_id]
            yield {
                "file_name": self.entry_type.image_path(image_root, image.file_name),
                "height": image.height,
                "width": image.width,
                **(image.class_lists or {}),
                "image_id": image_id,
                "annotations": list(islice(annotations, count)),
            }

    def _read(self) -> None:
        with reading(self._path):
            file = self._path.open("rb")
        with file, progress("Reading", os.fstat(file.fileno()).st_size, "B") as bar:
            stream = JsonStream(file, self._path, bar.update)
            if stream.peek() == "[":
                raise self._not_coco(problem="It holds a list, as files of detection results do.")
            for key in stream.keys():  # noqa: SIM118 (not a dict)
                self._has_info |= key == "info"
                if stream.peek() == "[":
                    self._read_list(key, stream)
                elif stream.value() is not None and key in KINDS:
                    raise self._not_coco(problem=f"It has no list under {key!r}.")
            if stream.peek():
                raise stream.refusal("more follows the closing brace")
        if stream.has_bom:
            self._report.add(
                codes.COCO_BOM(
                    place=self._path,
                    problem="It starts with a BOM.",
                    remedy="It is ignored here; pycocotools, reading the same file, would fail.",
                )
            )
        if not self.images:
            no_images = self._not_coco(problem="It has no images.")
            raise BadValueError(*self._report.digest("error"), *no_images.findings)

    def _read_list(self, key: str, stream: JsonStream) -> None:
        plain = None
        if key == "annotations" and not self._extra_keys:
            plain = self.entry_type.plain
        position = 0
        for batch in stream.batches(plain):
            first, position = position, position + len(batch)
            if not isinstance(batch[0], Plain):
                if key in KINDS:
                    self._add_entries(KINDS[key], batch, first)
                continue
            # A crowd or another unusual annotation takes the slow path alone.
            for is_usual, group in groupby(batch, self.entry_type.plain.is_usual):
                run = list(group)
                is_added = False
                if is_usual:
                    is_added = self._add_plain(run, first)
                if not is_added:
                    self._add_entries("annotation", json.loads(msgspec.json.encode(run)), first)
                first += len(run)

    def _add_entries(self, kind: str, batch: list[object], first: int) -> None:
        add = {
            "image": self._add_image,
            "category": self._add_category,
            "annotation": self._add_annotation,
        }[kind]
        for position, fields in enumerate(batch, first):
            try:
                add(self.entry_type(fields, self._path, kind, position, self._report))
            except BadValueError as bad:
                self._report.reject(bad.findings[0])
                if kind != "annotation" and type(fields) is dict:
                    self._refused.add((f"{kind}_id", str(fields.get("id")).strip()))

    def _not_coco(self, *, problem: str) -> CheckrailError:
        remedy = "Give a COCO file with the lists images, annotations and categories."
        return codes.NOT_COCO.refusal(place=self._path, problem=problem, remedy=remedy)

    def _add_image(self, entry: Entry) -> None:
        image = entry.image()
        if not (image.height and image.width):
            self._report.add(
                codes.COCO_NO_SIZE(
                    place=entry.place,
                    problem=f"Its size is given as {image.width} x {image.height}.",
                    remedy="Loading takes it from the image, as does `repair --image-root`.",
                )
            )
            image = self.with_real_size(image)
        self._lacks_lists |= any(key not in entry.fields for key in image.class_lists or ())
        clash = self._add_once(self.images, entry, image)
        if clash is not None:
            self._clashing.add(entry.fields["id"])
            raise BadValueError(clash)

    def _add_category(self, entry: Entry) -> None:
        clash = self._add_once(self.categories, entry, entry.name())
        if clash is not None:
            # Skipping it would train its objects under the other category's name.
            self._report.add(clash)

    def _add_once(self, table: dict[Id, T], entry: Entry, value: T) -> Finding | None:
        """Returns the error if another entry has its id."""
        name = entry.identifier("id")
        if name not in table:
            table[name] = value
            return None
        shown = _shown(value)
        if table[name] != value:
            return codes.COCO_ID_CLASH(
                place=entry.place,
                problem=f"{quoted(shown)} has the same id as {quoted(_shown(table[name]))}.",
                remedy="Give each its own id.",
                value=shown,
            )
        self._report.add(
            codes.COCO_REPEATED(
                place=entry.place,
                problem=f"{quoted(shown)} is listed twice, so it is used once.",
                remedy="Remove one.",
                value=shown,
            )
        )
        return None

    def _add_annotation(self, entry: Entry) -> None:
        image_id = entry.identifier("image_id")
        annotation = entry.annotation(self._extra_keys)
        if annotation is None:
            return
        self._add_id(entry)
        lacking = entry.lacks_for_evaluation()
        if lacking:
            self._report.add(
                codes.COCO_EVALUATION(
                    place=entry.place,
                    problem=f"It has no valid {' or '.join(lacking)}, which COCO evaluation needs.",
                    remedy=_EVALUATION,
                )
            )
        self._shapes.add(entry, annotation)
        self._annotation_ids.append(entry.fields.get("id"))
        self._positions.append(entry.position)
        self._image_ids.append(image_id)
        self._category_ids.append(annotation["category_id"])
        if self._spill is not None:
            self._spill.add(annotation)

    def _add_id(self, entry: Entry) -> None:
        given = entry.fields.get("id")
        if not entry.has_sound_id():
            problem = f"COCO evaluation needs an id of 1 or more, not {quoted(given)}."
        elif given in self._ids:
            problem = (
                f"The id {quoted(given)} repeats an earlier one, so COCO evaluation miscounts."
            )
        else:
            self._ids.add(entry.fields["id"])
            return
        finding = codes.COCO_ANNOTATION_ID(
            place=entry.place, problem=problem, remedy=_EVALUATION, value=given
        )
        self._report.add(finding)

    def _add_plain(self, batch: list[Plain], first: int) -> bool:
        """False, with none added, if an id repeats or a second number of keypoints comes up."""
        ids = [plain.id for plain in batch]
        if len(set(ids)) < len(ids) or not self._ids.isdisjoint(ids):
            return False
        if not self._shapes.add_plain(batch):
            return False
        self._ids.update(ids)
        self._annotation_ids += ids
        self._positions.extend(range(first, first + len(batch)))
        self._image_ids += [plain.image_id for plain in batch]
        self._category_ids += [plain.category_id for plain in batch]
        if self._spill is not None:
            self._spill.add_sound([plain.annotation() for plain in batch])
        return True

    def _place(self, number: int) -> str:
        return place_of(
            self._path, "annotation", self._annotation_ids[number], self._positions[number]
        )

    def _resolve(self, key: str, given: list[Id], known: list[Id]) -> Integers:
        """Each annotation's place in `known`, or -1."""
        exact = {name: number for number, name in enumerate(known)}
        as_text = {str(name).strip(): number for name, number in exact.items()}
        numbers = np.fromiter(map(exact.get, given, repeat(-1)), np.int64, len(given))
        clashing = set()
        if key == "image_id":
            clashing = {str(image_id).strip() for image_id in self._clashing}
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
                self._report.add(
                    codes.COCO_UNKNOWN_IMAGE(
                        place=place,
                        problem=f"No listed image has the id {quoted(value)}, "
                        "so the annotation is left out.",
                        remedy="Add the image, or remove the annotation.",
                        value=value,
                    )
                )
            else:
                self._report.reject(
                    codes.COCO_UNKNOWN_CATEGORY(
                        place=place,
                        problem=f"The category_id {quoted(value)} is not among the categories.",
                        remedy="Add the category, or correct the id.",
                        value=value,
                    )
                )
        if clashing and self._report.skip_bad:
            self._report.reject(
                codes.COCO_ID_CLASH(
                    place=self._path,
                    problem="Some images share an id. "
                    f"All are left out, with {unplaced:,} annotations.",
                    remedy="Give each image its own id.",
                    value=unplaced,
                )
            )
        return numbers

    def _check_class_names(self) -> None:
        """Evaluators key their scores by name, so the last class of a name hides the others."""
        last = {self.categories[key]: key for key in self.category_order}
        for key, count in zip(self.category_order, self.annotations_by_category(), strict=True):
            name = self.categories[key]
            if last[name] == key:
                continue
            # Roboflow's exports begin with an unused class that is named after the project.
            code = codes.COCO_CLASS_NAME if count else codes.COCO_UNUSED_CLASS
            self._report.add(
                code(
                    place=place_of(self._path, "category", key, 0),
                    problem=f"It has {count:,} annotations, and the same name, {quoted(name)}, "
                    f"as category id {quoted(last[name])}.",
                    remedy="A checkrail/ name scores each apart. Rename one, or merge the two.",
                    value=name,
                )
            )


def _shown(value: object) -> object:
    return value[:3] if isinstance(value, Image) else value
