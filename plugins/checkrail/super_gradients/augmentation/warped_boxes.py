"""Where boxes are after an affine warp, and which of them still show enough."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The corners of `x1, y1, x2, y2`, in order round the box.
_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]
# A box is a sliver only if less than this share of it is inside the frame.
_MOSTLY = 0.5
# A narrow object is plain to see if it is this many times longer than the least side.
_LINE_ASPECT = 4
# A part of so many pixels each way is plain to see, however large the rest was.
_PLAIN_SIDE = 11


@dataclass(frozen=True)
class WarpedBoxes:
    """The same boxes three times, as rows of `x1, y1, x2, y2`."""

    original: Floats
    whole: Floats
    visible: Floats
    """Around the part that is inside the frame. Of no area if there is none."""

    @classmethod
    def of(cls, boxes: np.ndarray, matrix: Floats, width: int, height: int) -> WarpedBoxes:
        original = boxes.astype(np.float64)
        corners = original[:, _CORNERS] @ matrix[:, :2].T + matrix[:, 2]
        whole = np.concatenate([corners.min(1), corners.max(1)], axis=1)
        return cls(original, whole, _visible_part(corners, np.array([width, height], np.float64)))

    def clear_enough(
        self, least_side: float, least_area: float, most_aspect: float
    ) -> NDArray[np.bool_]:
        """Stock's three limits, applied only to specks and to what the frame cuts away.

        Stock compares areas across the zoom, so a whole object that shrank loses its box. It also
        takes a whole thin object for a sliver. Both are then trained as background.
        https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/transforms/transforms.py
        """
        original, whole, visible = _sides(self.original), _sides(self.whole), _sides(self.visible)
        area = visible.prod(1)
        short_side, long_side = visible.min(1), visible.max(1)

        is_remnant = area <= least_area * np.minimum(original.prod(1), whole.prod(1))
        is_remnant &= short_side < _PLAIN_SIDE

        is_narrow = short_side <= least_side
        is_speck = is_narrow & (long_side <= _LINE_ASPECT * least_side)

        is_cut = area < _MOSTLY * whole.prod(1)
        made_narrow = is_narrow & (whole.min(1) > least_side)
        was_thin = whole.max(1) >= most_aspect * whole.min(1)
        made_thin = (long_side >= most_aspect * short_side) & ~was_thin
        is_sliver = is_cut & (made_narrow | made_thin)
        return ~(is_remnant | is_speck | is_sliver)


def _sides(boxes: Floats) -> Floats:
    return boxes[:, 2:] - boxes[:, :2]


def _visible_part(corners: Floats, frame: Floats) -> Floats:
    """The bounds of each quadrilateral's part inside the frame.

    Clipping the whole one's bounds would leave a turned, thin object a box several times too wide.
    """
    frame_corners = np.array([0, 0, *frame])[_CORNERS]
    edges = np.roll(corners, -1, axis=1) - corners
    # Each edge runs from 0 to 1. It is inside from its last entry to its first exit.
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = np.stack([-corners / edges, (frame - corners) / edges])
    # NaN is an edge that lies on the frame's border, which does not limit it.
    enters = np.fmax.reduce(crossings.min(0), axis=2, initial=0).clip(max=2)[..., None]
    leaves = np.fmin.reduce(crossings.max(0), axis=2, initial=1).clip(min=-1)[..., None]
    crosses = enters <= leaves

    # A corner of the frame is inside a quadrilateral if it is on the same side of all its edges.
    offsets = frame_corners[:, None] - corners[:, None]
    sides = edges[:, None, :, 0] * offsets[..., 1] - edges[:, None, :, 1] * offsets[..., 0]
    covered = ((sides > 0).all(2) | (sides < 0).all(2))[..., None]

    ends = [corners + enters * edges, corners + leaves * edges]
    points = np.concatenate([*ends, np.broadcast_to(frame_corners, corners.shape)], axis=1)
    inside = np.concatenate([crosses, crosses, covered], axis=1)
    near = np.where(inside, points, frame).min(1).clip(0, frame)
    far = np.where(inside, points, 0).max(1).clip(near, frame)
    return np.concatenate([near, far], axis=1)
