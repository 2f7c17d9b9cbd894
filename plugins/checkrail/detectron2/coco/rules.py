"""What a sound annotation is, and what detectron2's loaders make of one.

`entries` goes by these to explain a fault, and `plain` to pass the annotations that have none.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from msgspec import UNSET

from checkrail.detectron2.storage.codec import XYWH_ABS

Fields = dict[str, Any]

_THREE_POINTS = 6


def is_sound_id(value: object) -> bool:
    """pycocotools takes an id of 0 for "no match", and keeps ids in arrays of numbers."""
    return type(value) is int and 0 < value < 2**63


def is_count(value: Any) -> bool:
    """For `area` and `num_keypoints`, which only evaluation needs."""
    return type(value) in (int, float) and 0 <= value < math.inf


def has_area(box: Sequence[float]) -> bool:
    return box[2] > 0 and box[3] > 0


def has_three_points(polygon: Sized) -> bool:
    return len(polygon) >= _THREE_POINTS


def is_whole_polygon(polygon: Sized) -> bool:
    values = len(polygon)
    return values >= _THREE_POINTS and values % 2 == 0


def are_whole_keypoints(values: Sized) -> bool:
    return len(values) % 3 == 0


def coco_annotation(
    iscrowd: object,
    box: Sequence[float],
    keypoints: Any,
    category_id: object,
    mask: object,
    extras: Mapping[str, object] | None = None,
) -> Fields:
    """As `load_coco_json` gives it, key for key. `UNSET` stands for a field that the file lacks."""
    result: Fields = {"iscrowd": iscrowd, "bbox": box}
    if iscrowd is UNSET:
        del result["iscrowd"]
    if keypoints:
        # detectron2 moves a keypoint from its pixel's index to that pixel's centre.
        result["keypoints"] = [value + 0.5 for value in keypoints]
        result["keypoints"][2::3] = keypoints[2::3]
    elif keypoints is not UNSET:
        result["keypoints"] = keypoints
    result["category_id"] = category_id
    if extras:
        _add_extras(result, extras)
    if mask:
        result["segmentation"] = mask
    result["bbox_mode"] = XYWH_ABS
    return result


def lvis_annotation(
    box: Sequence[float],
    category_id: object,
    mask: object,
    extras: Mapping[str, object] | None = None,
) -> Fields:
    """As `load_lvis_json` gives it, key for key."""
    result: Fields = {"bbox": box, "bbox_mode": XYWH_ABS, "category_id": category_id}
    if mask:
        result["segmentation"] = mask
    if extras:
        _add_extras(result, extras)
    return result


def _add_extras(annotation: Fields, extras: Mapping[str, object]) -> None:
    for key, value in extras.items():
        annotation.setdefault(key, value)
