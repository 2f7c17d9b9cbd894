"""How many classes a dataset, and how many predictions an image, may have."""

from __future__ import annotations

MAX_CLASSES = 1_000_000


def prediction_limits(objects: int) -> dict[str, int]:
    """Stock's limits before and after NMS, raised where so many objects would not fit.

    Training has up to 13 anchors predict each object, and all of them enter NMS.
    """
    return {"nms_top_k": max(1024, 30 * objects), "max_predictions": max(300, 3 * objects)}
