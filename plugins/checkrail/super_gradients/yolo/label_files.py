"""Read one YOLO label file."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from checkrail.core.codes import EMPTY_BOX, LABEL_CLASS, ErrorCode
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.core.io.files import read_text
from checkrail.core.report import Report
from checkrail.super_gradients import codes
from checkrail.super_gradients.boxes.layouts import LARGEST_FRACTION
from checkrail.super_gradients.yolo.label_kinds import LabelEvidence, other_kind

MAX_BYTES = 64 * 2**20

_MOST_OUTSIDE = 0.25
_SEPARATOR = re.compile(r"\s*;\s*|\s*,\s+|\s+")
_HOW = "Write `class cx cy w h`, or `class x1 y1 x2 y2 x3 y3 ...` for a polygon."

Box = tuple[float, float, float, float, float]


@dataclass(frozen=True)
class LabelFormat:
    """What is known of a dataset's lines. data.yaml may say what follows the box."""

    classes: int
    keypoint_values: int = 0
    polygons: bool = False


def read_labels(
    path: Path, form: LabelFormat, report: Report, evidence: LabelEvidence
) -> NDArray[np.float64] | None:
    """Rows of `class, cx, cy, w, h` in fractions of the image; None if the file is unreadable."""
    try:
        text = read_text(path, MAX_BYTES)
    except CheckrailError as refusal:
        report.reject(refusal.findings[0])
        return None
    lines_of: dict[Box, int] = {}
    # Files that were joined end to end keep their byte-order marks.
    for number, raw in enumerate(text.replace("\ufeff", "").splitlines(), start=1):
        line = raw.partition("#")[0].strip(" \t\xa0;,")
        if not line:
            continue
        place = f"{path}, line {number}"
        try:
            label, values = _parse(line, place, form)
        except CheckrailError as refusal:
            report.reject(refusal.findings[0])
            continue
        box = _box(label, values)
        _, x, y, width, height = box
        outside = 1 - _share_inside(x, width) * _share_inside(y, height)
        if len(values) == 4 and min(width, height) > 0:
            evidence.note_box(values, place, line, is_outside=outside > _MOST_OUTSIDE)
        elif len(values) > 4 and not form.polygons:
            evidence.note_polygon(values, place, line)
        if outside == 1:
            finding = EMPTY_BOX(
                place=place,
                problem=f"{quoted(line)} covers none of the image, so it is left out.",
                remedy="Correct or delete the line.",
                value=line,
            )
        elif box in lines_of:
            finding = codes.DUPLICATE_BOX(
                place=place,
                problem=f"{quoted(line)} repeats line {lines_of[box]}, so it is used once.",
                remedy="Delete the line.",
                value=line,
            )
        elif outside > _MOST_OUTSIDE:
            lines_of[box] = number
            finding = codes.BOX_OUTSIDE(
                place=place,
                problem=f"{quoted(line)} is clipped, as {outside:.0%} of its box is off the image.",
                remedy="Check that the values are a centre and a size, and not two corners.",
                value=line,
            )
        else:
            lines_of[box] = number
            continue
        report.add(finding)
    return np.array(list(lines_of), dtype=np.float64).reshape(-1, 5)


def _share_inside(centre: float, extent: float) -> float:
    if 0 < extent / 2 <= centre <= 1 - extent / 2:
        return 1
    inside = min(centre + extent / 2, 1) - max(centre - extent / 2, 0)
    return inside / extent if inside > 0 else 0


def _words(line: str) -> list[str]:
    """Commas separate values only where nothing else does. Otherwise they are decimal commas."""
    words = _SEPARATOR.split(line)
    if len(words) == 1:
        return line.split(",")
    return [word.replace(",", ".") for word in words]


def _parse(line: str, place: str, form: LabelFormat) -> tuple[float, list[float]]:
    """The class, and the values of a box or a polygon."""

    def refusal(code: ErrorCode, *, problem: str, remedy: str = _HOW) -> CheckrailError:
        return code.refusal(place=place, problem=problem, remedy=remedy, value=line)

    words = _words(line)
    try:
        # Python would read 1_0 as 10.
        label, *values = (float(word.strip("\"'").replace("_", "?")) for word in words)
    except ValueError:
        raise refusal(
            codes.LABEL_SYNTAX, problem=f"{quoted(line)} holds something other than numbers."
        ) from None
    if form.keypoint_values and len(values) != 4:
        meant = 5 + form.keypoint_values
        if len(words) != meant:
            raise refusal(
                codes.LABEL_SYNTAX,
                problem=f"{quoted(line)} has {len(words)} values, where kpt_shape means {meant}.",
                remedy="Correct the line, or kpt_shape.",
            )
        values = values[:4]
    if not all(map(math.isfinite, [label, *values])):
        raise refusal(
            codes.LABEL_NOT_FINITE,
            problem=f"{quoted(line)} holds NaN or infinity.",
            remedy="Correct the line.",
        )
    in_pixels = bool(values) and max(map(abs, values)) > LARGEST_FRACTION
    if len(values) > 4 and (len(values) % 2 or in_pixels):
        # It cannot be a polygon, so say what it is.
        kind = other_kind(values)
        if kind is not None:
            problem = f"{quoted(line)} is {kind.name}."
            raise refusal(codes.LABEL_SYNTAX, problem=problem, remedy=kind.remedy)
    if len(values) < 4 or len(values) % 2:
        raise refusal(codes.LABEL_SYNTAX, problem=f"{quoted(line)} has {len(words):,} values.")
    if not (label.is_integer() and 0 <= label < form.classes):
        raise refusal(
            LABEL_CLASS,
            problem=f"{quoted(line)} has a class that is not one of 0 to {form.classes - 1}.",
            remedy="Number classes from 0, and name them all.",
        )
    if in_pixels:
        raise refusal(
            codes.LABEL_PIXELS,
            problem=f"{quoted(line)} is in pixels, not in fractions of the image.",
            remedy="Divide x and w by the image's width, and y and h by its height.",
        )
    if len(values) == 4 and min(values[2:]) < 0:
        raise refusal(
            codes.LABEL_NEGATIVE_SIZE, problem=f"{quoted(line)} has a negative width or height."
        )
    return label, values


def _box(label: float, values: list[float]) -> Box:
    """A polygon gives its bounding box."""
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        left, right, top, bottom = min(xs), max(xs), min(ys), max(ys)
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        values = [round(value, 12) for value in values]
    x, y, width, height = values
    return label, x, y, width, height
