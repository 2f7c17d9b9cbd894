"""Check single images, categories and annotations of a COCO file."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import UNSET

from checkrail.core.codes import EMPTY_BOX
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding, quoted
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.coco import rules
from checkrail.detectron2.coco.plain import Plain, PlainCoco
from checkrail.detectron2.coco.rules import Fields

Id = int | float | str
Name = str | int
"""Of a class. detectron2 also takes a number."""

KINDS = {"images": "image", "categories": "category", "annotations": "annotation"}

_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "": 0, "none": 0}


class Image(NamedTuple):
    file_name: str
    height: float
    width: float
    class_lists: Mapping[str, Sequence[Id]] | None
    """LVIS's lists of the category ids that are absent, or not labelled in full."""


class Entry:
    """One JSON object of the file, with its place for messages.

    A method raises BadValueError if the entry cannot be used.
    """

    # Some versions of pycocotools fail without this key at the top of the file.
    needs_info = True
    plain: type[Plain] = PlainCoco

    def __init__(
        self, fields: object, file: object, kind: str, position: int, report: Report
    ) -> None:
        self._file = file
        self._kind = kind
        self._report = report
        self.position = position
        self.fields: Fields = {}
        if type(fields) is not dict:
            raise codes.COCO_FIELD.refusal(
                place=self.place,
                problem=f"{quoted(fields)} is not an object.",
                remedy="Correct or remove it.",
                value=fields,
            )
        self.fields = fields

    @property
    def place(self) -> str:
        return place_of(self._file, self._kind, self.fields.get("id"), self.position)

    def invalid(self, key: str, value: object, *, remedy: str) -> CheckrailError:
        problem = f"It has no {key}." if value is None else f"{quoted(value)} is no valid {key}."
        return codes.COCO_FIELD.refusal(
            place=self.place, problem=problem, remedy=remedy, value=value
        )

    def identifier(self, key: str) -> Id:
        value = self.fields.get(key)
        if (
            type(value) is int
            or type(value) is str
            or (type(value) is float and value.is_integer())
        ):
            return value
        raise self.invalid(key, value, remedy="Give a whole number.")

    def text(self, key: str) -> str:
        value = self.fields.get(key)
        if not isinstance(value, str) or not value:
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

    def name(self) -> Name:
        """Of a category."""
        value = self.fields.get("name")
        return value if type(value) is int else self.text("name")

    def pixels(self, key: str) -> float:
        """0 stands for a size that the image itself has to give."""
        value = self.fields.get(key)
        if value is not None:
            (value,) = self.numbers(key, [value])
        if value is None or value < 0 or value != int(value):
            raise self.invalid(key, value, remedy="Give it in whole pixels.")
        return value

    def numbers(self, key: str, values: object) -> list[float]:
        """Numbers that are written as text are read as meant. Their sum tests all at once."""
        if type(values) is not list:
            raise self.invalid(key, values, remedy="Give a list of numbers.")
        try:
            try:
                total = sum(values)
            except TypeError:
                values = list(map(_as_number, values))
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

    def flag(self, key: str) -> int:
        value = self.fields[key]
        if value in (0, 1):
            return value
        meant = _FLAGS.get(str(value).strip().lower())
        if meant is None:
            raise self.invalid(key, value, remedy="Give 0 or 1.")
        self._report.add(number_as_text(self.place, key, value))
        return meant

    def annotation(self, extra_keys: Sequence[str]) -> Fields | None:
        """The annotation as `load_coco_json` gives it, or None if it marks nothing."""
        fields = self.fields
        if "ignore" in fields and self.flag("ignore"):
            raise codes.COCO_IGNORE.refusal(
                place=self.place,
                problem="It is marked with ignore, which detectron2 refuses.",
                remedy="Remove the annotation, or mark it with iscrowd.",
            )
        iscrowd = self.flag("iscrowd") if "iscrowd" in fields else UNSET
        box = self._box()
        keypoints = fields.get("keypoints", UNSET)
        if keypoints:
            keypoints = self._keypoints()
        category_id = self.identifier("category_id")
        mask = self._mask()
        if self._marks_nothing(box, mask):
            return None
        extras = self._extras(extra_keys)
        return rules.coco_annotation(iscrowd, box, keypoints, category_id, mask, extras)

    def has_sound_id(self) -> bool:
        return rules.is_sound_id(self.fields.get("id"))

    def lacks_for_evaluation(self) -> list[str]:
        """The fields that training does without, but on which pycocotools would fail."""
        fields, lacking = self.fields, []
        if not rules.is_count(fields.get("area")):
            lacking.append("area")
        if fields.get("keypoints") and not rules.is_count(fields.get("num_keypoints")):
            lacking.append("num_keypoints")
        if "iscrowd" not in fields:
            lacking.append("iscrowd")
        return lacking

    def _extras(self, keys: Sequence[str]) -> Fields:
        return {key: self.fields[key] for key in keys if key in self.fields}

    def _box(self) -> list[float]:
        box = self.numbers("bbox", self.fields.get("bbox"))
        if len(box) not in (4, 5) or box[2] < 0 or box[3] < 0:
            raise codes.COCO_BBOX.refusal(
                place=self.place,
                problem=f"The bbox {quoted(box)} is impossible.",
                remedy="Give [x, y, width, height] and perhaps an angle, with no negative size.",
                value=box,
            )
        if not rules.has_area(box):
            self._report.add(
                EMPTY_BOX(
                    place=self.place,
                    problem=f"The bbox {quoted(box)} has no area, so training leaves it out.",
                    remedy="Correct or remove it.",
                    value=box,
                )
            )
        return box

    def _keypoints(self) -> list[float]:
        values = self.numbers("keypoints", self.fields["keypoints"])
        if not rules.are_whole_keypoints(values):
            raise self.invalid("keypoints", values, remedy="Give x, y and visibility for each.")
        return values

    def _mask(self) -> Fields | list[list[float]] | None:
        """None if it has none, and an empty list if its polygons are broken."""
        given = self.fields.get("segmentation")
        if not given:
            return None
        return self._rle(given) if type(given) is dict else self._polygons(given)

    @staticmethod
    def _marks_nothing(box: list[float], mask: object) -> bool:
        return mask == [] and not rules.has_area(box)

    def _polygons(self, given: object) -> list[list[float]]:
        if type(given) is not list or type(given[0]) is not list:
            remedy = "Give a list of polygons, as in [[x1, y1, x2, y2, x3, y3]]."
            raise self.invalid("segmentation", given, remedy=remedy)
        whole = []
        for polygon in given:
            polygon = self.numbers("segmentation", polygon)
            if rules.is_whole_polygon(polygon):
                whole.append(polygon)
        if len(whole) == len(given):
            return whole
        if whole and sum(map(rules.has_three_points, given)) == len(whole):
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

    def _rle(self, rle: Fields) -> Fields:
        size, counts = self.numbers("mask size", rle.get("size")), rle.get("counts")
        sound = len(size) == 2 and min(size) > 0
        if sound and type(counts) is not str:
            counts = self.numbers("mask counts", counts)
            sound = min(counts, default=-1) >= 0 and sum(counts) <= size[0] * size[1] < 2**32
        if not sound:
            remedy = "Give size as [height, width], and counts that add up to its area."
            raise self.invalid("run-length mask", rle, remedy=remedy)
        return {**rle, "size": size, "counts": counts}


def place_of(file: object, kind: str, name: object, position: int) -> str:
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


def id_order(value: Id) -> tuple[bool, Id]:
    """A key for sorting ids, of which some may be numbers and others text."""
    return isinstance(value, str), value


def _as_number(value: Any) -> Any:
    """Text becomes a number. Anything else is left as it is."""
    if type(value) is not str:
        return value
    if "_" in value:
        raise ValueError("only Python reads 1_0 as ten")
    try:
        return int(value)
    except ValueError:
        return float(value)
