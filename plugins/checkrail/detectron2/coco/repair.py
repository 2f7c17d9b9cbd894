"""Write a COCO file in which pycocotools sees the annotations that training sees."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from xxhash import xxh3_64

from checkrail.core.discovery import require_package
from checkrail.core.errors import BadValueError
from checkrail.core.findings import quoted
from checkrail.core.io.files import reading
from checkrail.core.io.json_stream import JsonStream
from checkrail.core.io.outputs import FileKind
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.coco.entries import KINDS, Entry, Id
from checkrail.detectron2.coco.reader import CocoFile
from checkrail.detectron2.coco.renumbering import Renumbering, renumbering
from checkrail.detectron2.coco.rules import Fields

T = TypeVar("T")

_SEAL_BYTES = 64


def write_repaired(
    source: Path,
    output: BinaryIO,
    report: Report,
    file_format: str,
    *,
    image_root: str | None = None,
    classes_of: Path | None = None,
    without: Collection[str] = (),
) -> None:
    """Adds the source's findings and each change to `report`. Other fields are copied.

    Args:
        source: A COCO or LVIS file.
        output: Gets the corrected file.
        report: Gets the findings.
        file_format: "coco" or "lvis".
        image_root: The images' folder, which is needed only where the file gives a size of 0.
        classes_of: A file whose categories replace the source's, matched by name.
        without: The ids of images to leave out, with their annotations.
    """
    coco = CocoFile(source, report, file_format=file_format, image_root=image_root)
    if image_root is None and report.counts["info", codes.COCO_NO_SIZE.name]:
        raise codes.COCO_FIELD.refusal(
            place=source,
            problem="Some images have a width or a height of 0.",
            remedy="Give --image-root, so that their sizes can be read.",
        )
    classes = None
    if classes_of is not None:
        classes = renumbering(coco, classes_of, report)
    report.raise_errors()
    checksum = xxh3_64()
    for piece in _pieces(source, _Repair(source, coco, report, set(without), classes)):
        data = piece.encode()
        checksum.update(data)
        output.write(data)
    output.write(_seal(checksum.intdigest()))


def _seal(checksum: int) -> bytes:
    """A checksum's bits as spaces and tabs, which JSON allows after the closing brace.

    It tells a result of `repair` from other COCO files. A field could not: it would change the
    data, and stay in files that the user edits or derives from this one.
    """
    return f"{checksum:064b}".replace("0", " ").replace("1", "\t").encode()


def _is_sealed(path: Path) -> bool:
    checksum, remaining = xxh3_64(), path.stat().st_size - _SEAL_BYTES
    with path.open("rb") as file:
        while remaining > 0:
            block = file.read(min(remaining, 2**18))
            if not block:
                return False
            checksum.update(block)
            remaining -= len(block)
        return file.read() == _seal(checksum.intdigest())


REPAIRED = FileKind("an unedited result of repair", _is_sealed)


def _pieces(source: Path, repair: _Repair) -> Iterator[str]:
    """The text of the corrected file, with one entry on each line."""
    keys: set[str] = set()
    with reading(source), source.open("rb") as file:
        stream = JsonStream(file, source)
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            yield (",\n" if keys else "{") + f"{json.dumps(key)}: "
            keys.add(key)
            if stream.peek() != "[":
                value = stream.value()
                yield json.dumps([] if key in KINDS else value)
                continue
            entries: Iterator[object] = chain.from_iterable(stream.batches())
            if key in KINDS:
                entries = repair.entries(key, entries)
            yield "["
            for number, entry in enumerate(entries):
                yield (",\n" if number else "\n") + json.dumps(entry)
            yield "]"
    yield "}\n" if "info" in keys else ',\n"info": {}}\n'


class _Repair:
    """Each kind of entry has a method that gives its new values, or None to remove it."""

    def __init__(
        self,
        source: Path,
        coco: CocoFile,
        report: Report,
        without: set[str],
        classes: Renumbering | None,
    ) -> None:
        self._source, self._report, self._without = source, report, without
        self._coco, self._classes = coco, classes
        self._images, self._categories = dict(coco.images), dict(coco.categories)
        self._kept = coco.kept_annotations()
        self._next_kept = next(self._kept, None)
        self._ids: set[int] = set()
        self._new_ids = count(coco.largest_id + 1)

    def entries(self, key: str, given: Iterator[object]) -> Iterator[Fields]:
        if key == "categories" and self._classes is not None:
            finding = codes.COCO_CHANGED(
                place=f"{self._source}, categories",
                problem=f"They are now those of {self._classes.source}.",
                remedy=f"There were {len(list(given)):,}.",
            )
            self._report.add(finding)
            yield from self._classes.categories
            return
        correct = {
            "images": self._image,
            "categories": self._category,
            "annotations": self._annotation,
        }[key]
        # CocoFile has reported the entries' faults already.
        unused = Report()
        for position, fields in enumerate(given):
            place = f"{self._source}, {KINDS[key]} at position {position}"
            try:
                entry = self._coco.entry_type(fields, self._source, KINDS[key], position, unused)
                changes = correct(entry)
            except BadValueError:
                changes = None
            if changes is None:
                self._report.add(
                    codes.COCO_REMOVED(
                        place=place, problem="It is removed.", remedy="Training leaves it out too."
                    )
                )
                continue
            self._report_changes(place, entry.fields, changes)
            yield entry.fields | changes

    def _report_changes(self, place: str, fields: Fields, changes: Fields) -> None:
        for key, value in changes.items():
            if key not in fields:
                before = "It had none."
            elif fields[key] != value:
                before = f"It was {fields[key]!r:.80}."
            else:
                continue
            problem = f"Its {key} is now {quoted(value)}."
            finding = codes.COCO_CHANGED(place=place, problem=problem, remedy=before, value=value)
            self._report.add(finding)

    def _image(self, entry: Entry) -> Fields | None:
        image = self._coco.with_real_size(entry.image())
        image_id = entry.identifier("id")
        if not _take(self._images, image_id, image) or str(image_id) in self._without:
            return None
        changes: Fields = {"height": image.height, "width": image.width}
        for key, category_ids in (image.class_lists or {}).items():
            if self._classes is not None:
                new_ids = self._classes.new_ids
                category_ids = [new_ids[old] for old in category_ids if old in new_ids]
            changes[key] = category_ids
        return changes

    def _category(self, entry: Entry) -> Fields | None:
        if not _take(self._categories, entry.identifier("id"), entry.name()):
            return None
        return {}

    def _annotation(self, entry: Entry) -> Fields | None:
        if self._next_kept is None or self._next_kept[0] != entry.position:
            return None
        _, image_id, category_id = self._next_kept
        self._next_kept = next(self._kept, None)
        if str(image_id) in self._without:
            return None
        if self._classes is not None:
            category_id = self._classes.new_ids[category_id]
        fields = entry.fields
        if entry.has_sound_id() and fields["id"] not in self._ids:
            annotation_id = fields["id"]
        else:
            annotation_id = next(self._new_ids)
        self._ids.add(annotation_id)
        changes: Fields = entry.annotation(()) or {}
        changes.pop("bbox_mode", None)
        if fields.get("segmentation"):
            changes.setdefault("segmentation", [])
        changes |= {"id": annotation_id, "image_id": image_id, "category_id": category_id}
        if "ignore" in fields:
            changes["ignore"] = entry.flag("ignore")
        if changes.get("keypoints"):
            # A record's keypoints are moved by half a pixel; the file's are not.
            changes["keypoints"] = entry.numbers("keypoints", fields["keypoints"])
        lacking = entry.lacks_for_evaluation()
        if "num_keypoints" in lacking:
            changes["num_keypoints"] = sum(seen > 0 for seen in changes["keypoints"][2::3])
        if "iscrowd" in lacking:
            changes["iscrowd"] = 0
        if "area" in lacking:
            changes["area"] = _stated_area(entry) or _measured_area(changes)
        return changes


def _take(remaining: dict[Id, T], entry_id: Id, value: T) -> bool:
    """Whether this entry is the one that the reader used for its id. Only the first such is."""
    if remaining.get(entry_id) != value:
        return False
    del remaining[entry_id]
    return True


def _stated_area(entry: Entry) -> float:
    try:
        return max(entry.numbers("area", [entry.fields.get("area")])[0], 0)
    except BadValueError:
        return 0


def _measured_area(annotation: Fields) -> float:
    """The area of the mask, as COCO defines it, or else that of the box."""
    mask = annotation.get("segmentation")
    if not mask:
        return annotation["bbox"][2] * annotation["bbox"][3]
    if isinstance(mask, list):
        # The shoelace formula.
        outlines = (np.reshape(polygon, (-1, 2)).T.astype(float) for polygon in mask)
        return float(sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in outlines))
    if isinstance(mask["counts"], list):
        return sum(mask["counts"][1::2])
    require_package("pycocotools.mask", extra="detectron2")
    from pycocotools.mask import area

    return int(area(mask))
