"""The usual annotation, which msgspec parses several times faster than `Entry` reads it.

The types say only how a field is written. An annotation that is written in another way, or that
breaks one of `rules`, goes to `Entry`, which reports it.
"""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from checkrail.detectron2.coco.rules import (
    Fields,
    are_whole_keypoints,
    coco_annotation,
    has_area,
    is_count,
    is_sound_id,
    is_whole_polygon,
    lvis_annotation,
)

# A float holds each of these integers exactly. msgspec parses no NaN or infinity.
Integer = Annotated[int, Meta(ge=-(2**53), le=2**53)]
Number = Integer | float


class Plain(Struct, kw_only=True, gc=False):
    """What LVIS and COCO have in common, which is all that LVIS has."""

    id: Integer
    image_id: int
    category_id: int
    area: Number
    bbox: tuple[Number, Number, Number, Number]
    segmentation: list[list[Number]] | dict[str, Any] | None = None

    def is_usual(self) -> bool:
        """Whether it is a sound object, with polygons or with no mask."""
        mask = self.segmentation
        if mask is not None and (type(mask) is dict or not all(map(is_whole_polygon, mask))):
            return False
        return is_sound_id(self.id) and is_count(self.area) and has_area(self.bbox)

    def keypoint_count(self) -> int:
        return 0

    def annotation(self) -> Fields:
        """Its class is filled in later."""
        return lvis_annotation(self.bbox, None, self.segmentation)


class PlainCoco(Plain, kw_only=True, gc=False):
    iscrowd: Integer
    ignore: Integer = 0
    keypoints: list[Number] | UnsetType = UNSET
    num_keypoints: Number | UnsetType = UNSET

    def is_usual(self) -> bool:
        if self.iscrowd or self.ignore:
            return False
        keypoints = self.keypoints
        if keypoints and not (are_whole_keypoints(keypoints) and is_count(self.num_keypoints)):
            return False
        return Plain.is_usual(self)

    def keypoint_count(self) -> int:
        return len(self.keypoints) // 3 if self.keypoints else 0

    def annotation(self) -> Fields:
        return coco_annotation(self.iscrowd, self.bbox, self.keypoints, None, self.segmentation)
