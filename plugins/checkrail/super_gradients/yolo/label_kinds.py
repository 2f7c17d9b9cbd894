"""Tell a box from what only looks like one.

Pose, prediction and tracking labels all start with a box. Some have as many values as a polygon.
A box's corners are as many as its centre and size. A single line can fit both readings, so such
lines are judged over the whole split.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from checkrail.core.findings import quoted
from checkrail.super_gradients import codes

# How far a box may pass the image's edge, and a keypoint the box's, as a share of that side.
_MARGIN = 0.1
# Keypoints spread over their box. A polygon's points seldom spread over the box it is misread as.
_LEAST_SPREAD = 0.4
_MOST_LINES = 0.8
# So many boxes, and such a share of all, must lie far outside before another reading counts.
_CLEAR_OUTSIDE, _CLEAR_SHARE = 4, 0.05
_EDGE = 1.001
_CORNERS, _CORNER_AND_SIZE = "x1 y1 x2 y2", "x1 y1 w h"


@dataclass(frozen=True)
class Kind:
    name: str
    remedy: str


_CUT = "Keep the first five values of each line."
_POSE = "Give a data.yaml with kpt_shape, such as [17, 3], to train on the boxes."
CONFIDENCE = Kind("a box with a confidence column or a track id", _CUT)
TRACKING = Kind("a tracking label: a box, a confidence and a track id", _CUT)
POSE = Kind("a pose label: a box and keypoints", _POSE)


def other_kind(values: Sequence[float]) -> Kind | None:
    """What the values after the class would be, if the first four of them are a box."""
    (x, y, width, height), rest = values[:4], values[4:]
    if max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) > 0.5 + _MARGIN:
        return None
    if len(rest) == 1:
        return CONFIDENCE
    if len(rest) == 2 and 0 <= rest[0] <= 1 <= rest[1] and rest[1].is_integer():
        return TRACKING
    if len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2}:
        return POSE
    if len(rest) % 2:
        return None
    # An unlabelled keypoint is written as 0 0.
    points = [point for point in zip(rest[::2], rest[1::2], strict=True) if any(point)]
    if not points or min(width, height) <= 0:
        return None
    axes = [[(p[0] - x) / width for p in points], [(p[1] - y) / height for p in points]]
    inside = all(abs(offset) <= 0.5 + _MARGIN for axis in axes for offset in axis)
    spread = max(max(axis) - min(axis) for axis in axes) >= _LEAST_SPREAD
    around = any(min(axis) < 0 < max(axis) for axis in axes)
    # A polygon's second point, misread as the size, would be as near as its others.
    is_apart = abs(width - x) > width / 2 or abs(height - y) > height / 2
    return POSE if inside and ((spread and around) or is_apart) else None


class Doubts:
    """Counts the lines that were read as polygons or boxes, and those that may be neither."""

    def __init__(self) -> None:
        self._polygons = 0
        self._doubtful: Counter[tuple[Kind, int]] = Counter()
        self._first: dict[tuple[Kind, int], tuple[str, str]] = {}
        self._boxes = self._outside = 0
        self._fitting: Counter[str] = Counter()
        self._first_outside: tuple[str, str] | None = None

    def note_polygon(self, values: Sequence[float], place: str, line: str) -> None:
        self._polygons += 1
        if kind := other_kind(values):
            self._doubtful[kind, len(values)] += 1
            self._first.setdefault((kind, len(values)), (place, line))

    def raise_if_no_polygons(self) -> None:
        for (kind, length), count in self._doubtful.most_common(1):
            if count >= _MOST_LINES * self._polygons:
                place, line = self._first[kind, length]
                raise codes.LABEL_KIND.refusal(
                    place=place,
                    problem=(
                        f"{quoted(line)} looks like {kind.name} "
                        f"({count:,} of {self._polygons:,} long lines do)."
                    ),
                    remedy=f"{kind.remedy} For polygons, write `task: segment` in data.yaml.",
                    value=line,
                )

    def note_box(self, values: Sequence[float], place: str, line: str, *, is_outside: bool) -> None:
        a, b, c, d = values
        self._boxes += 1
        if min(a, b) >= 1 - _EDGE:
            self._fitting[_CORNERS] += a <= c <= _EDGE and b <= d <= _EDGE
            self._fitting[_CORNER_AND_SIZE] += a + c <= _EDGE and b + d <= _EDGE
        if is_outside:
            self._outside += 1
            self._first_outside = self._first_outside or (place, line)

    def raise_if_no_centres(self) -> None:
        needed = max(_CLEAR_OUTSIDE, _CLEAR_SHARE * self._boxes)
        if not self._first_outside or self._outside < needed:
            return
        place, line = self._first_outside
        for reading, count in self._fitting.items():
            if count == self._boxes:
                raise codes.LABEL_CORNERS.refusal(
                    place=place,
                    problem=(
                        f"{quoted(line)} lies far outside its image, as {self._outside:,} of the "
                        f"split's {count:,} boxes do, but all fit when read as `class {reading}`."
                    ),
                    remedy="Write `class cx cy w h`. If they are that, clip them to the image.",
                    value=line,
                )
