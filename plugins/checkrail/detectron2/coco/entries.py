"""Check single images, categories and annotations of a COCO file."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from checkrail.core.codes import EMPTY_BOX
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding, quoted
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.coco.plain import Plain, PlainCoco, at_pixel_centres

KINDS = {"images": "image", "categories": "category", "annotations": "annotation"}

_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "": 0, "none": 0}


class Image(NamedTuple):
    file_name: str
    height: Any
    width: Any
    more: dict[str, Any] | None
    """Further fields of its record."""


class Entry:
    """One JSON object of the file, with its place for messages.

    A method raises BadValueError if the entry cannot be used.
    """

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
            raise codes.COCO_FIELD.refusal(
                place=self.place,
                problem=f"{quoted(fields)} is not an object.",
                remedy="Correct or remove it.",
                value=fields,
            )

    @property
    def place(self) -> str:
        return place_of(self._file, self._kind, self.fields.get("id"), self.position)

    def invalid(self, key: str, value: object, *, remedy: str) -> CheckrailError:
        problem = f"It has no {key}." if value is None else f"{quoted(value)} is no valid {key}."
        return codes.COCO_FIELD.refusal(
            place=self.place, problem=problem, remedy=remedy, value=value
        )

    def identifier(self, key: str) -> Any:
        value = self.fields.get(key)
        if type(value) not in (int, str) and not (type(value) is float and value.is_integer()):
            raise self.invalid(key, value, remedy="Give a whole number.")
        return value

    def text(self, key: str) -> str:
        if not isinstance(value := self.fields.get(key), str) or not value:
            raise self.invalid(key, value, remedy="Give it as text.")
        return value

    def image(self) -> Image:
        if "file_name" not in self.fields and "coco_url" in self.fields:
            raise codes.COCO_FIELD.refusal(
                place=self.place,
                problem="It has a coco_url, but no file_name.",
                remedy="If this is an LVIS file, give its format as lvis.",
            )
        return Image(self.text("file_name"), self.pixels("height"), self.pixels("width"), None)

    @staticmethod
    def image_path(root: str, name: str) -> str:
        return os.path.join(root, name)

    def name(self) -> Any:
        """A category's name, which stock also takes as a number."""
        value = self.fields.get("name")
        return value if type(value) is int else self.text("name")

    def pixels(self, key: str) -> Any:
        value = self.fields.get(key)
        if value is not None:
            (value,) = self.numbers(key, [value])
        if value is None or value < 1 or value != int(value):
            raise self.invalid(key, value, remedy="Give it in whole pixels.")
        return value

    def numbers(self, key: str, values: Any) -> list[Any]:
        if type(values) is not list:
            raise self.invalid(key, values, remedy="Give a list of numbers.")
        try:
            try:
                total = sum(values)
            except TypeError:
                values = [_number(value) if type(value) is str else value for value in values]
                total = sum(values)
                self._report.add(number_as_text(self.place, key, values))
            if math.isfinite(total):
                return values
        except (TypeError, ValueError, OverflowError):
            raise self.invalid(key, values, remedy="Give numbers only.") from None
        raise codes.COCO_NOT_FINITE.refusal(
            place=self.place,
            problem=f"Its {key} {quoted(values)} holds NaN or infinity.",
            remedy="Correct or remove it.",
            value=values,
        )

    def flag(self, key: str) -> Any:
        value = self.fields[key]
        if value in (0, 1):
            return value
        if (meant := _FLAGS.get(str(value).strip().lower())) is None:
            raise self.invalid(key, value, remedy="Give 0 or 1.")
        self._report.add(number_as_text(self.place, key, value))
        return meant

    def annotation(self, extra_keys: Sequence[str]) -> dict[str, Any] | None:
        """The annotation as `load_coco_json` gives it, or None where that leaves it out."""
        fields = self.fields
        if "ignore" in fields and self.flag("ignore"):
            raise codes.COCO_IGNORE.refusal(
                place=self.place,
                problem="It is marked with ignore, which detectron2 refuses.",
                remedy="Remove the annotation, or mark it with iscrowd.",
            )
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
        if len(box) not in (4, 5) or box[2] < 0 or box[3] < 0:
            raise codes.COCO_BBOX.refusal(
                place=self.place,
                problem=f"The bbox {quoted(box)} is impossible.",
                remedy="Give [x, y, width, height] and perhaps an angle, with no negative size.",
                value=box,
            )
        if not (box[2] and box[3]):
            self._report.add(
                EMPTY_BOX(
                    place=self.place,
                    problem=f"The bbox {quoted(box)} has no area, so training leaves it out.",
                    remedy="Correct or remove it.",
                    value=box,
                )
            )
        return box

    def _keypoints(self) -> list[Any]:
        values = self.numbers("keypoints", self.fields["keypoints"])
        if len(values) % 3:
            raise self.invalid("keypoints", values, remedy="Give x, y and visibility for each.")
        return at_pixel_centres(values)

    def _add_mask(self, annotation: dict[str, Any]) -> bool:
        """False if it marks nothing: its polygons are broken, and its box has no area."""
        if not (given := self.fields.get("segmentation")):
            return True
        mask = self._rle(given) if type(given) is dict else self._polygons(given)
        if mask:
            annotation["segmentation"] = mask
        return bool(mask or (annotation["bbox"][2] and annotation["bbox"][3]))

    def _polygons(self, given: Any) -> list[list[Any]]:
        if type(given) is not list or type(given[0]) is not list:
            remedy = "Give a list of polygons, as in [[x1, y1, x2, y2, x3, y3]]."
            raise self.invalid("segmentation", given, remedy=remedy)
        whole = []
        for polygon in given:
            polygon = self.numbers("segmentation", polygon)
            if len(polygon) >= 6 and len(polygon) % 2 == 0:
                whole.append(polygon)
        if len(whole) == len(given):
            return whole
        if whole and sum(len(polygon) >= 6 for polygon in given) == len(whole):
            finding = codes.COCO_STRAY_POINTS(
                place=self.place,
                problem=f"{quoted(given)} has a polygon of under three points, which is left out.",
                remedy="Redraw or remove that polygon.",
                value=given,
            )
            self._report.add(finding)
            return whole
        finding = codes.COCO_POLYGON(
            place=self.place,
            problem=f"{quoted(given)} has a polygon that is not three or more whole points.",
            remedy="Its box is used, with no mask. Redraw it before training masks.",
            value=given,
        )
        self._report.add(finding)
        return []

    def _rle(self, rle: dict[str, Any]) -> dict[str, Any]:
        size, counts = self.numbers("mask size", rle.get("size")), rle.get("counts")
        sound = len(size) == 2 and min(size) > 0
        if sound and type(counts) is not str:
            counts = self.numbers("mask counts", counts)
            sound = min(counts, default=-1) >= 0 and sum(counts) <= size[0] * size[1] < 2**32
        if not sound:
            remedy = "Give size as [height, width], and counts that add up to its area."
            raise self.invalid("run-length mask", rle, remedy=remedy)
        return {**rle, "size": size, "counts": counts}


def place_of(file: object, kind: str, name: Any, position: int) -> str:
    if name is None:
        return f"{file}, {kind} at position {position}"
    return f"{file}, {kind} id {str(name)[:80]}"


def number_as_text(place: str, key: str, value: object) -> Finding:
    return codes.NUMBER_AS_TEXT(
        place=place,
        problem=f"Its {key} {quoted(value)} is not written as a number.",
        remedy="It is read as a number here; pycocotools, reading the same file, would not.",
        value=value,
    )


def is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _number(text: str) -> float:
    if "_" in text:
        raise ValueError("only Python reads 1_0 as ten")
    try:
        return int(text)
    except ValueError:
        return float(text)
