"""The usual annotation, which msgspec can vouch for as it parses, several times faster.

These types give no findings. Whatever does not fit them goes to `Entry`, which has the rules, so
they only have to be stricter than it is. A test holds them to that.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from checkrail.detectron2.storage.codec import XYWH_ABS

_LIMIT = 2**53
_ANY, _POSITIVE = Meta(ge=-_LIMIT, le=_LIMIT), Meta(gt=0, le=_LIMIT)

# msgspec parses no NaN or infinity.
Number = Annotated[int, _ANY] | float
Size = Annotated[int, _POSITIVE] | Annotated[float, _POSITIVE]


def at_pixel_centres(keypoints: list[Any]) -> list[Any]:
    """detectron2 moves a keypoint from its pixel's index to that pixel's centre."""
    moved = [value + 0.5 for value in keypoints]
    moved[2::3] = keypoints[2::3]
    return moved


class Plain(Struct, kw_only=True, gc=False):
    """What LVIS and COCO have in common, which is all that LVIS has."""

    id: Annotated[int, _POSITIVE]
    image_id: int
    category_id: int
    area: Size
    bbox: tuple[Number, Number, Size, Size]
    segmentation: list[Annotated[list[Number], Meta(min_length=6)]] | dict[str, Any] | None = None

    def is_usual(self) -> bool:
        """What a type cannot say. The others fit only so that their batch still parses."""
        mask = self.segmentation
        if isinstance(mask, dict) or not self.has_usual_fields():
            return False
        return not (mask and [polygon for polygon in mask if len(polygon) % 2])

    def has_usual_fields(self) -> bool:
        return True

    def points(self) -> list[Any]:
        return []

    def annotation(self) -> dict[str, Any]:
        result = {"bbox": self.bbox, "bbox_mode": XYWH_ABS, "category_id": None}
        if self.segmentation:
            result["segmentation"] = self.segmentation
        return result


class PlainCoco(Plain, kw_only=True, gc=False):
    iscrowd: Literal[0, 1]
    ignore: Literal[0] = 0
    keypoints: Annotated[list[Number], Meta(min_length=3)] | UnsetType = UNSET
    num_keypoints: Annotated[int, Meta(ge=0, le=_LIMIT)] | UnsetType = UNSET

    def has_usual_fields(self) -> bool:
        if self.keypoints is UNSET:
            return not self.iscrowd
        return not self.iscrowd and self.num_keypoints is not UNSET and not len(self.keypoints) % 3

    def points(self) -> list[Any]:
        return self.keypoints or []

    def annotation(self) -> dict[str, Any]:
        result: dict[str, Any] = {"iscrowd": 0, "bbox": self.bbox}
        if self.keypoints:
            result["keypoints"] = at_pixel_centres(self.keypoints)
        result["category_id"] = None
        if self.segmentation:
            result["segmentation"] = self.segmentation
        result["bbox_mode"] = XYWH_ABS
        return result
