"""Read one YOLO label file."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import error, warning
from checkrail.core.io.files import read_text
from checkrail.core.report import Report

MAX_BYTES = 64 * 2**20

# A box may overhang its image a little; a value past this is in pixels.
_LARGEST_FRACTION = 1.5
_SEPARATOR = re.compile(r"\s*;\s*|\s*,\s+|\s+")

Box = tuple[float, float, float, float, float]


class _BadLineError(Exception):
    """Carries a code, a problem and a remedy."""


def read_labels(path: Path, classes: int, report: Report) -> NDArray[np.float64] | None:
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
            box = _parse(line, classes)
        except _BadLineError as bad:
            code, problem, remedy = bad.args
            report.reject(error(code, place, line, problem, remedy))
            continue
        _, x, y, width, height = box
        if (
            min(width, height) == 0
            or max(abs(x - 0.5) - width / 2, abs(y - 0.5) - height / 2) >= 0.5
        ):
            problem = "covers none of the image, so it is left out"
            report.add(warning("empty-box", place, line, problem, "Correct or delete the line."))
        elif lines_of.setdefault(box, number) != number:
            problem = f"repeats line {lines_of[box]}, so it is used once"
            report.add(warning("duplicate-box", place, line, problem, "Delete the line."))
    return np.array(list(lines_of), dtype=np.float64).reshape(-1, 5)


def _parse(line: str, classes: int) -> Box:
    words = _SEPARATOR.split(line)
    # Commas separate values only where nothing else does; otherwise they are decimal commas.
    words = line.split(",") if len(words) == 1 else [word.replace(",", ".") for word in words]
    form = "Write `class cx cy w h`, or `class x1 y1 x2 y2 x3 y3 ...` for a polygon."
    try:
        label, *values = (float(word.strip("\"'")) for word in words)
    except ValueError:
        raise _BadLineError("label-syntax", "holds something other than numbers", form) from None
    if len(values) < 4 or len(values) % 2:
        raise _BadLineError("label-syntax", f"has {len(words)} values", form)
    if not all(map(math.isfinite, [label, *values])):
        raise _BadLineError("label-not-finite", "holds NaN or infinity", "Correct the line.")
    if not (label.is_integer() and 0 <= label < classes):
        problem = f"has a class that is not one of 0 to {classes - 1}"
        raise _BadLineError("label-class", problem, "Number classes from 0, and name them all.")
    if max(map(abs, values)) > _LARGEST_FRACTION:
        remedy = "Divide x and w by the image's width, and y and h by its height."
        raise _BadLineError("label-pixels", "is in pixels, not in fractions of the image", remedy)
    if len(values) > 4:
        (left, right), (top, bottom) = ((min(v), max(v)) for v in (values[::2], values[1::2]))
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        values = [round(value, 12) for value in values]
    x, y, width, height = values
    if width < 0 or height < 0:
        raise _BadLineError("label-negative-size", "has a negative width or height", form)
    return label, x, y, width, height
