"""Read one YOLO label file."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import error, warning
from checkrail.core.io.files import read_text
from checkrail.core.report import Report
from checkrail.super_gradients.yolo.label_kinds import Doubts, other_kind

MAX_BYTES = 64 * 2**20

# A box may overhang its image a little; a value past this is in pixels.
_LARGEST_FRACTION = 1.5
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


class _BadLineError(Exception):
    """Carries a code, a problem and a remedy."""


def read_labels(
    path: Path, form: LabelFormat, report: Report, doubts: Doubts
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
        if not (line := raw.partition("#")[0].strip(" \t\xa0;,")):
            continue
        place = f"{path}, line {number}"
        try:
            label, values = _parse(line, form)
            box = _box(label, values)
        except _BadLineError as bad:
            code, problem, remedy = bad.args
            report.reject(error(code, place, line, problem, remedy))
            continue
        if len(values) > 4 and not form.polygons:
            doubts.note(values, place, line)
        _, x, y, width, height = box
        inside = _share_inside(x, width) * _share_inside(y, height)
        if inside == 0:
            problem = "covers none of the image, so it is left out"
            report.add(warning("empty-box", place, line, problem, "Correct or delete the line."))
        elif lines_of.setdefault(box, number) != number:
            problem = f"repeats line {lines_of[box]}, so it is used once"
            report.add(warning("duplicate-box", place, line, problem, "Delete the line."))
        elif 1 - inside > _MOST_OUTSIDE:
            problem = f"has {1 - inside:.0%} of its box outside the image, so it is clipped"
            remedy = "Check that the values are a centre and a size, and not two corners."
            report.add(warning("box-outside", place, line, problem, remedy))
    return np.array(list(lines_of), dtype=np.float64).reshape(-1, 5)


def _share_inside(centre: float, extent: float) -> float:
    if 0 < extent / 2 <= centre <= 1 - extent / 2:
        return 1
    inside = min(centre + extent / 2, 1) - max(centre - extent / 2, 0)
    return inside / extent if inside > 0 else 0


def _parse(line: str, form: LabelFormat) -> tuple[float, list[float]]:
    """The class, and the values of a box or a polygon."""
    words = _SEPARATOR.split(line)
    # Commas separate values only where nothing else does; otherwise they are decimal commas.
    words = line.split(",") if len(words) == 1 else [word.replace(",", ".") for word in words]
    try:
        label, *values = (float(word.strip("\"'")) for word in words)
    except ValueError:
        raise _BadLineError("label-syntax", "holds something other than numbers", _HOW) from None
    if form.keypoint_values and len(values) != 4:
        if len(values) != 4 + form.keypoint_values:
            problem = f"has {len(words)} values, where kpt_shape means {5 + form.keypoint_values}"
            raise _BadLineError("label-syntax", problem, "Correct the line, or kpt_shape.")
        values = values[:4]
    if not all(map(math.isfinite, [label, *values])):
        raise _BadLineError("label-not-finite", "holds NaN or infinity", "Correct the line.")
    in_pixels = bool(values) and max(map(abs, values)) > _LARGEST_FRACTION
    if len(values) > 4 and (len(values) % 2 or in_pixels) and (kind := other_kind(values)):
        raise _BadLineError("label-syntax", f"is {kind.name}", kind.remedy)
    if len(values) < 4 or len(values) % 2:
        raise _BadLineError("label-syntax", f"has {len(words)} values", _HOW)
    if not (label.is_integer() and 0 <= label < form.classes):
        problem = f"has a class that is not one of 0 to {form.classes - 1}"
        raise _BadLineError("label-class", problem, "Number classes from 0, and name them all.")
    if in_pixels:
        remedy = "Divide x and w by the image's width, and y and h by its height."
        raise _BadLineError("label-pixels", "is in pixels, not in fractions of the image", remedy)
    return label, values


def _box(label: float, values: list[float]) -> Box:
    if len(values) > 4:
        (left, right), (top, bottom) = ((min(v), max(v)) for v in (values[::2], values[1::2]))
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        values = [round(value, 12) for value in values]
    x, y, width, height = values
    if width < 0 or height < 0:
        raise _BadLineError("label-negative-size", "has a negative width or height", _HOW)
    return label, x, y, width, height
