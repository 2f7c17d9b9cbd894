"""Check single images, categories and annotations of a COCO file."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from checkrail.core.findings import NO_VALUE, Finding, error, info, warning
from checkrail.core.report import Report
from checkrail.detectron2.coco.plain import Plain, PlainCoco

KINDS = {"images": "image", "categories": "category", "annotations": "annotation"}

_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "": 0, "none": 0}


class Image(NamedTuple):
    file_name: str
    height: Any
    width: Any
    more: dict[str, Any] | None
    """Further fields of its record."""


class BadEntryError(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class Entry:
    """One JSON object of the file, with its place for messages."""

    # Some versions of pycocotools fail without this key at the top of the file.
    needs_info = True
    plain: type[Plain] = PlainCoco

    def __init__(self, fields: Any, file: object, kind: str, position: int, report: Report) -> None:
        self._file = file
        self._kind = kind
        self._report = report
        self.position = position
        self.fields: dict[str, Any] = fields
        if type(fields) is not dict:
            self.fields = {}
            raise self.bad("coco-field", fields, "is not an object", "Correct or remove it.")

    @property
    def place(self) -> str:
        return place_of(self._file, self._kind, self.fields.get("id"), self.position)

    def bad(self, code: str, value: object, problem: str, remedy: str) -> BadEntryError:
        return BadEntryError(error(code, self.place, value, problem, remedy))

    def identifier(self, key: str) -> Any:
        value = self.fields.get(key)
        if type(value) not in (int, str) and not (type(value) is float and value.is_integer()):
            raise self.bad("coco-field", value, f"has no valid {key}", "Give a whole number.")
        return value

    def text(self, key: str) -> str:
        if not isinstance(value := self.fields.get(key), str) or not value:
            raise self.bad("coco-field", value, f"has no valid {key}", "Give it as text.")
        return value

    def image(self) -> Image:
        if "file_name" not in self.fields and "coco_url" in self.fields:
            remedy = "If this is an LVIS file, give its format as lvis."
            raise self.bad("coco-field", NO_VALUE, "has a coco_url, but no file_name", remedy)
        return Image(self.text("file_name"), self.pixels("height"), self.pixels("width"), None)

    @staticmethod
    def image_path(root: str, name: str) -> str:
        return os.path.join(root, name)

    def name(self) -> Any:
        """A category's name, which stock also takes as a number."""
        value = self.fields.get("name")
        return value if type(value) is int else self.text("name")

    def pixels(self, key: str) -> Any:
        (value,) = self.numbers(key, [self.fields.get(key)])
        if value < 1 or value != int(value):
            raise self.bad("coco-field", value, f"has no valid {key}", "Give it in whole pixels.")
        return value

    def numbers(self, key: str, values: Any) -> list[Any]:
        if type(values) is not list:
            raise self.bad(
                "coco-field", values, f"has no list for {key}", "Give a list of numbers."
            )
        try:
            try:
                total = sum(values)
            except TypeError:
                values = [_number(value) if type(value) is str else value for value in values]
                total = sum(values)
                self.note_text(key, values)
            if math.isfinite(total):
                return values
        except (TypeError, ValueError, OverflowError):
            problem = f"has something other than numbers in {key}"
            raise self.bad("coco-field", values, problem, "Give numbers.") from None
        problem = f"has NaN or infinity in {key}"
        raise self.bad("coco-not-finite", values, problem, "Correct or remove it.")

    def flag(self, key: str) -> Any:
        value = self.fields[key]
        if value in (0, 1):
            return value
        if (meant := _FLAGS.get(str(value).strip().lower())) is None:
            raise self.bad("coco-field", value, f"has no valid {key}", "Give 0 or 1.")
        self.note_text(key, value)
        return meant

    def note_text(self, key: str, value: object) -> None:
        self._report.add(number_as_text(self.place, key, value))

    def warn(self, code: str, value: object, problem: str, remedy: str) -> None:
        self._report.add(warning(code, self.place, value, problem, remedy))

    def annotation(self, extra_keys: Sequence[str]) -> dict[str, Any] | None:
        """The annotation as `load_coco_json` gives it, or None where that leaves it out."""
        fields = self.fields
        if "ignore" in fields and self.flag("ignore"):
            remedy = "Remove the annotation, or mark it with iscrowd."
            raise self.bad("coco-ignore", NO_VALUE, "is ignored, which detectron2 refuses", remedy)
        result = {"iscrowd": self.flag("iscrowd")} if "iscrowd" in fields else {}
        result["bbox"] = self._box()
        if "keypoints" in fields:
            result["keypoints"] = fields["keypoints"] and self._keypoints()
        result["category_id"] = self.identifier("category_id")
        for key in extra_keys:
            if key in fields:
                result.setdefault(key, fields[key])
        return result if self._add_mask(result) else None

    def has_sound_id(self) -> bool:
        """pycocotools takes an id of 0 for "no match", and keeps ids in arrays of numbers."""
        name = self.fields.get("id")
        return type(name) is int and 0 < name < 2**63

    def lacks_for_evaluation(self) -> list[str]:
        """The fields that training does without, but on which pycocotools would fail."""
        fields = self.fields
        lacking = [] if is_count(fields.get("area")) else ["area"]
        if fields.get("keypoints") and not is_count(fields.get("num_keypoints")):
            lacking.append("num_keypoints")
        return lacking if "iscrowd" in fields else [*lacking, "iscrowd"]

    def _box(self) -> list[Any]:
        box = self.numbers("bbox", self.fields.get("bbox"))
        if len(box) != 4 or box[2] < 0 or box[3] < 0:
            remedy = "Give [x, y, width, height], with no negative size."
            raise self.bad("coco-bbox", box, "has an impossible bbox", remedy)
        if not (box[2] and box[3]):
            problem = "has a bbox of no area, which detectron2 leaves out of training"
            self.warn("empty-box", box, problem, "Correct or remove it.")
        return box

    def _keypoints(self) -> list[Any]:
        values = self.numbers("keypoints", self.fields["keypoints"])
        if len(values) % 3:
            remedy = "Give x, y and visibility for each."
            raise self.bad("coco-field", values, "has incomplete keypoints", remedy)
        # detectron2 moves pixel indices to pixel centres.
        return [value if i % 3 == 2 else value + 0.5 for i, value in enumerate(values)]

    def _add_mask(self, annotation: dict[str, Any]) -> bool:
        """False if it has polygons, and none of them is whole."""
        if not (given := self.fields.get("segmentation")):
            return True
        mask = self._rle(given) if type(given) is dict else self._polygons(given)
        annotation["segmentation"] = mask
        return bool(mask)

    def _polygons(self, given: Any) -> list[list[Any]]:
        if type(given) is not list or type(given[0]) is not list:
            remedy = "Give a list of polygons, as in [[x1, y1, x2, y2, x3, y3]]."
            raise self.bad("coco-field", given, "has no valid segmentation", remedy)
        whole = []
        for polygon in given:
            polygon = self.numbers("segmentation", polygon)
            if len(polygon) >= 6 and len(polygon) % 2 == 0:
                whole.append(polygon)
        if len(whole) < len(given):
            lost = "that polygon" if whole else "the annotation"
            problem = f"has a polygon without three whole points, so {lost} is left out"
            self.warn("coco-polygon", given, problem, "Redraw it, or remove the segmentation.")
        return whole

    def _rle(self, rle: dict[str, Any]) -> dict[str, Any]:
        size, counts = self.numbers("the mask's size", rle.get("size")), rle.get("counts")
        sound = len(size) == 2 and min(size) > 0
        if sound and type(counts) is not str:
            counts = self.numbers("the mask's counts", counts)
            sound = min(counts, default=-1) >= 0 and sum(counts) <= size[0] * size[1] < 2**32
        if not sound:
            remedy = "Give size as [height, width], and counts that add up to its area."
            raise self.bad("coco-field", rle, "has an impossible run-length mask", remedy)
        return {**rle, "size": size, "counts": counts}


def place_of(file: object, kind: str, name: Any, position: int) -> str:
    if name is None:
        return f"{file}, {kind} at position {position}"
    return f"{file}, {kind} id {str(name)[:80]}"


def number_as_text(place: str, key: str, value: object) -> Finding:
    remedy = "It is read as a number here; pycocotools, reading the same file, would not."
    return info("number-as-text", place, value, f"does not write {key} as a number", remedy)


def is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _number(text: str) -> float:
    try:
        return int(text)
    except ValueError:
        return float(text)
