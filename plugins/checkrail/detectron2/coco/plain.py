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


class Plain(Struct, kw_only=True, gc=False):
    """What LVIS and COCO have in common, which is all that LVIS has."""

    id: Annotated[int, _POSITIVE]
    image_id: int
    category_id: int
    area: Size
    bbox: tuple[Number, Number, Size, Size]
    segmentation: list[Annotated[list[Number], Meta(min_length=6)]] | None = None

    def annotation(self) -> dict[str, Any]:
        result = {"bbox": self.bbox, "bbox_mode": XYWH_ABS, "category_id": None}
        if self.segmentation:
            result["segmentation"] = self.segmentation
        return result


class PlainCoco(Plain, kw_only=True, gc=False):
    iscrowd: Literal[0]
    ignore: Literal[0] = 0
    keypoints: Annotated[int, Meta(gt=0, lt=0)] | UnsetType = UNSET
    """Nothing fits this, so the key must be absent."""

    def annotation(self) -> dict[str, Any]:
        result = {"iscrowd": 0, "bbox": self.bbox, "category_id": None}
        if self.segmentation:
            result["segmentation"] = self.segmentation
        result["bbox_mode"] = XYWH_ABS
        return result
