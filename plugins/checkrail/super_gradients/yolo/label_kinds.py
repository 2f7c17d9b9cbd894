"""Tell a box that is followed by something else from a polygon.

Pose, prediction and tracking labels all start with a box. Some have as many values as a polygon,
and a single line can fit both readings, so such lines are judged over the whole split.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from checkrail.core.errors import BadValueError
from checkrail.core.findings import error

# How far a box may pass the image's edge, and a keypoint the box's, as a share of that side.
_MARGIN = 0.1
# Keypoints spread over their box. A polygon's points seldom spread over the box it is misread as.
_LEAST_SPREAD = 0.4
_MOST_LINES = 0.8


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
    return POSE if inside and spread and around else None


class Doubts:
    """Counts the lines that were read as polygons, and those among them that may be none."""

    def __init__(self) -> None:
        self._polygons = 0
        self._doubtful: Counter[tuple[Kind, int]] = Counter()
        self._first: dict[tuple[Kind, int], tuple[str, str]] = {}

    def note(self, values: Sequence[float], place: str, line: str) -> None:
        self._polygons += 1
        if kind := other_kind(values):
            self._doubtful[kind, len(values)] += 1
            self._first.setdefault((kind, len(values)), (place, line))

    def raise_if_no_polygons(self) -> None:
        for (kind, length), count in self._doubtful.most_common(1):
            if count >= _MOST_LINES * self._polygons:
                place, line = self._first[kind, length]
                problem = f"looks like {kind.name} ({count:,} of {self._polygons:,} long lines do)"
                remedy = f"{kind.remedy} If they are polygons, write `task: segment` in data.yaml."
                raise BadValueError(error("label-kind", place, line, problem, remedy))
