"""Write a COCO file in which pycocotools sees the annotations that training sees."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from checkrail.core.discovery import require_package
from checkrail.core.findings import NO_VALUE, VALUE, info
from checkrail.core.io.files import reading
from checkrail.core.io.json_stream import JsonStream
from checkrail.core.io.outputs import atomic_write
from checkrail.core.report import Report
from checkrail.detectron2.coco.entries import KINDS, BadEntryError, Entry
from checkrail.detectron2.coco.reader import CocoFile

Fields = dict[str, Any]


def write_repaired(source: Path, target: Path, report: Report, file_format: str) -> None:
    """Adds the source's findings and each change to `report`. Other fields are copied."""
    coco = CocoFile(source, report, file_format=file_format)
    report.raise_errors()
    repair = _Repair(source, coco, report)
    with reading(source):
        file = source.open("rb")
    with file, atomic_write(target) as output:
        stream = JsonStream(file, source)
        keys: set[str] = set()
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            output.write(b"%b%b: " % (b",\n" if keys else b"{", json.dumps(key).encode()))
            keys.add(key)
            if stream.peek() == "[":
                entries = chain.from_iterable(stream.batches())
                _write_list(output, repair.entries(key, entries) if key in KINDS else entries)
            else:
                value = stream.value()
                output.write(json.dumps([] if key in KINDS else value).encode())
        output.write(b"}\n" if "info" in keys else b',\n"info": {}}\n')


def _write_list(output: BinaryIO, entries: Iterator[Any]) -> None:
    output.write(b"[")
    for number, entry in enumerate(entries):
        output.write((b",\n" if number else b"\n") + json.dumps(entry).encode())
    output.write(b"]")


class _Repair:
    def __init__(self, source: Path, coco: CocoFile, report: Report) -> None:
        self._source, self._report = source, report
        self._images, self._categories = dict(coco.images), dict(coco.categories)
        self._entry_type = coco.entry_type
        self._kept = coco.kept_annotations()
        self._next_kept = next(self._kept, None)
        self._ids: set[int] = set()
        self._new_ids = count(coco.largest_id + 1)

    def entries(self, key: str, given: Iterator[Any]) -> Iterator[Fields]:
        correct = {"images": self._image, "categories": self._category}.get(key, self._annotation)
        # CocoFile has reported the entries' faults already.
        unused = Report()
        for position, fields in enumerate(given):
            place = f"{self._source}, {KINDS[key]} at position {position}"
            try:
                changes = correct(
                    self._entry_type(fields, self._source, KINDS[key], position, unused)
                )
            except BadEntryError:
                changes = None
            if changes is None:
                remedy = "Training leaves it out too."
                self._report.add(info("coco-removed", place, NO_VALUE, "is removed", remedy))
                continue
            for name, value in changes.items():
                if name not in fields or fields[name] != value:
                    was = f"It was {fields[name]!r:.80}." if name in fields else "It had none."
                    problem = f"now has the {name} {VALUE}"
                    self._report.add(info("coco-changed", place, value, problem, was))
            yield fields | changes

    def _image(self, entry: Entry) -> Fields | None:
        image = entry.image()
        first = _take(self._images, entry.identifier("id"), image)
        changes = {"height": image.height, "width": image.width, **(image.more or {})}
        return changes if first else None

    def _category(self, entry: Entry) -> Fields | None:
        return {} if _take(self._categories, entry.identifier("id"), entry.name()) else None

    def _annotation(self, entry: Entry) -> Fields | None:
        if self._next_kept is None or self._next_kept[0] != entry.position:
            return None
        (_, image_id, category_id), self._next_kept = self._next_kept, next(self._kept, None)
        fields = entry.fields
        sound = entry.has_sound_id() and fields["id"] not in self._ids
        name = fields["id"] if sound else next(self._new_ids)
        self._ids.add(name)
        changes: Fields = entry.annotation(()) or {}
        changes.pop("bbox_mode", None)
        changes |= {"id": name, "image_id": image_id, "category_id": category_id}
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


def _take(remaining: dict[Any, Any], name: Any, value: Any) -> bool:
    """Whether this entry is the one that the reader used for its id."""
    return remaining.get(name) == value and remaining.pop(name) is not None


def _stated_area(entry: Entry) -> float:
    try:
        return max(entry.numbers("area", [entry.fields.get("area")])[0], 0)
    except BadEntryError:
        return 0


def _measured_area(annotation: Mapping[str, Any]) -> float:
    """The area of the mask, as COCO defines it, or else that of the box."""
    mask = annotation.get("segmentation")
    if not mask:
        return annotation["bbox"][2] * annotation["bbox"][3]
    if isinstance(mask, list):
        outlines = (np.reshape(polygon, (-1, 2)).T.astype(float) for polygon in mask)
        return float(sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in outlines))
    if isinstance(mask["counts"], list):
        return sum(mask["counts"][1::2])
    require_package("pycocotools.mask", extra="detectron2")
    from pycocotools.mask import area

    return int(area(mask))
