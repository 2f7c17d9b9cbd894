"""SuperGradients' twelve layouts of a labelled box, by name."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product, starmap
from typing import Any

import numpy as np

LARGEST_FRACTION = 1.5
"""A box may overhang its image a little. A value past this is in pixels."""


@dataclass(frozen=True)
class Layout:
    """Describes the five columns that follow the image index."""

    class_first: bool
    normalized: bool
    box: str

    @property
    def name(self) -> str:
        box = f"NORMALIZED_{self.box}" if self.normalized else self.box
        return f"LABEL_{box}" if self.class_first else f"{box}_LABEL"

    def classes(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, 1 if self.class_first else 5]

    def coordinates(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, 2:6] if self.class_first else rows[:, 1:5]

    def corners(self, rows: np.ndarray, size: tuple[float, float]) -> np.ndarray:
        """`x1, y1, x2, y2` in pixels, for an image of `size` = (width, height)."""
        values = self.coordinates(rows)
        if self.normalized:
            values = values * np.array(size * 2, dtype=values.dtype)
        if self.box == "XYXY":
            return values
        # The far corner is the near one plus the extent, as in stock, so that it rounds alike.
        extent = values[:, 2:]
        near = values[:, :2]
        if self.box == "CXCYWH":
            near = near - extent / 2
        return np.concatenate([near, near + extent], axis=1)


_ALL = starmap(Layout, product((False, True), (False, True), ("XYXY", "CXCYWH", "XYWH")))
LAYOUTS = {layout.name: layout for layout in _ALL}
STOCK = LAYOUTS["LABEL_CXCYWH"]
"""What stock's losses and metrics read."""


def name_of(target_format: Any) -> Any:
    """The name of one of SuperGradients' format objects. Anything else is returned as it is."""
    if not hasattr(target_format, "bboxes_format") or target_format.num_channels != 5:
        return target_format
    box = target_format.bboxes_format
    name = box.format.format.upper()
    is_class_first = target_format.locations[box.name][0] > 0
    return f"LABEL_{name}" if is_class_first else f"{name}_LABEL"
