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
# A split is refused if this share of its long lines looks like one other kind.
_MOST_LINES = 0.8
# So many boxes, and such a share of all, must lie far outside before another reading counts.
_CLEAR_OUTSIDE, _CLEAR_SHARE = 4, 0.05
# The image's far edge, with room for rounding.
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
    if len(rest) % 2 == 0 and _are_keypoints_of_box(rest, x, y, width, height):
        return POSE
    return None


def _are_keypoints_of_box(
    values: Sequence[float], x: float, y: float, width: float, height: float
) -> bool:
    """Whether pairs of `values` are keypoints in that box, rather than the rest of a polygon."""
    # An unlabelled keypoint is written as 0 0.
    points = [point for point in zip(values[::2], values[1::2], strict=True) if any(point)]
    if not points or min(width, height) <= 0:
        return False
    # From the box's centre, as shares of its sides.
    across = [(point_x - x) / width for point_x, _ in points]
    down = [(point_y - y) / height for _, point_y in points]
    if any(abs(offset) > 0.5 + _MARGIN for offset in across + down):
        return False
    is_spread = any(max(axis) - min(axis) >= _LEAST_SPREAD for axis in (across, down))
    surrounds_centre = any(min(axis) < 0 < max(axis) for axis in (across, down))
    # In a polygon, `width, height` would be the second point, and lie as near as the others.
    second_point_is_apart = abs(width - x) > width / 2 or abs(height - y) > height / 2
    return (is_spread and surrounds_centre) or second_point_is_apart


class LabelEvidence:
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
        kind = other_kind(values)
        if kind is not None:
            self._doubtful[kind, len(values)] += 1
            self._first.setdefault((kind, len(values)), (place, line))

    def raise_if_no_polygons(self) -> None:
        """Refuse a split in which most long lines are of one other kind and length."""
        if not self._doubtful:
            return
        (kind, length), count = self._doubtful.most_common(1)[0]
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
        left, top, third, fourth = values
        self._boxes += 1
        if min(left, top) >= 1 - _EDGE:
            self._fitting[_CORNERS] += left <= third <= _EDGE and top <= fourth <= _EDGE
            self._fitting[_CORNER_AND_SIZE] += left + third <= _EDGE and top + fourth <= _EDGE
        if is_outside:
            self._outside += 1
            if self._first_outside is None:
                self._first_outside = place, line

    def raise_if_no_centres(self) -> None:
        """Refuse a split whose boxes often leave the image, but all fit if read from a corner."""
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
