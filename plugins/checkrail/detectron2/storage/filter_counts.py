"""What detectron2's training filters ask of each image, counted while its store is written."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.integers import checked_cast


def usable(annotation: Mapping[str, Any]) -> tuple[int, int]:
    """Whether it is an object and no crowd, and its visible keypoints."""
    points = annotation.get("keypoints")
    visible = (
        0 if points is None or not np.ndim(points) else int((np.asarray(points)[2::3] > 0).sum())
    )
    return int(annotation.get("iscrowd", 0) == 0), visible


def filter_metadata(annotated: bool, objects: Any, keypoints: Any) -> dict[str, Any]:
    return {
        "annotated": annotated,
        "objects": checked_cast(objects, np.uint32),
        "visible_keypoints": checked_cast(keypoints, np.uint32),
    }


class FilterCounts:
    def __init__(self) -> None:
        self._annotated: bool | None = None
        self._objects, self._keypoints = array("q"), array("q")

    def add(self, record: Any) -> None:
        annotations = record.get("annotations") if isinstance(record, Mapping) else None
        if self._annotated is None:
            self._annotated = annotations is not None
        objects = keypoints = 0
        for annotation in annotations or ():
            more_objects, more_keypoints = usable(annotation)
            objects, keypoints = objects + more_objects, keypoints + more_keypoints
        self._objects.append(objects)
        self._keypoints.append(keypoints)

    def metadata(self) -> dict[str, Any]:
        return filter_metadata(bool(self._annotated), self._objects, self._keypoints)


def kept_images(
    metadata: Mapping[str, Any], filter_empty: bool, min_keypoints: int
) -> NDArray[Any]:
    """The numbers of the images that detectron2 would keep."""
    keep = metadata["visible_keypoints"] >= max(min_keypoints, 0)
    if filter_empty:
        keep &= metadata["objects"] > 0
    return checked_cast(np.flatnonzero(keep), np.uint32, what="image numbers")
