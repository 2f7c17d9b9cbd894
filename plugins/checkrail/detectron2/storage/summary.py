"""What the filters, the checks and a mix ask of each image. It is kept in a store's metadata."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.integers import checked_cast

# Traits: what an image's objects are like, as bits. Crowds are not trained on, and have none.
NO_MASK = 1
HAS_MASK = 2
RUN_LENGTH = 4
BAD_MASK = 8
ROTATED = 16
BROKEN = 32

# A box that ends here at the latest is probably in fractions of its image.
FIRST_PIXEL = 1.01

_LARGEST = 2**31 - 1
# The values of BoxMode. detectron2 converts no relative box.
_XYXY, _XYWH, _XYWHA = 0, 1, 4
_MODES_IN_PIXELS = (_XYXY, _XYWH, _XYWHA)

Integers = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Summary:
    """Each array has a row for each image."""

    annotated: bool
    objects: Integers
    visible_keypoints: Integers
    traits: Integers
    label_range: Integers
    keypoint_range: Integers
    """The least and the most of any object. With no object, the least is above the most."""

    class_counts: Integers
    classes: Integers
    """The distinct classes of each image in turn, of which `class_counts` gives the number."""

    sizes: Integers
    """Height and width, or 0 where the record has none."""

    files: list[str | None]
    label_files: list[str | None]
    """Those of semantic segmentation. Empty if no record has one."""

    image_ids: list[str | None]

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> Summary:
        return cls(**{name: metadata[name] for name in cls.__dataclass_fields__})

    def kept(self, filter_empty: bool, min_keypoints: int) -> NDArray[np.bool_]:
        """Which images detectron2's filters would keep."""
        if not self.annotated:
            return np.ones(len(self.files), bool)
        keep = self.visible_keypoints >= max(min_keypoints, 0)
        if filter_empty:
            keep &= self.objects > 0
        return keep

    def repeat_factors(self, kept: NDArray[np.bool_], threshold: float) -> NDArray[np.float64]:
        """`RepeatFactorTrainingSampler`'s for the kept images, without reading a record."""
        image = np.repeat(np.arange(len(kept)), self.class_counts)
        image, classes = image[kept[image]], self.classes[kept[image]]
        _, which, counts = np.unique(classes, return_inverse=True, return_counts=True)
        factors = np.ones(len(kept))
        np.maximum.at(factors, image, np.sqrt(threshold * kept.sum() / counts)[which])
        return factors[kept]


class Columns:
    """Collects what a `Summary` needs of the annotations, with one item for each."""

    def __init__(self) -> None:
        self.is_object, self.traits = array("b"), array("B")
        self.keypoints, self.visible = array("i"), array("i")
        self._mask_sizes: dict[int, list[int]] = {}

    def add(self, annotation: Mapping[str, Any], *, runs_are_lists: bool = False) -> None:
        """Only a COCO file may list its run lengths, as they are compressed on reading."""
        is_object = annotation.get("iscrowd", 0) == 0
        mask, traits = annotation.get("segmentation"), 0
        if is_object:
            traits = _box_traits(annotation.get("bbox")) | _mask_traits(mask, runs_are_lists)
        if isinstance(mask, np.ndarray):
            self._mask_sizes[len(self.traits)] = list(mask.shape)
        elif traits & RUN_LENGTH:
            self._mask_sizes[len(self.traits)] = list(annotation["segmentation"].get("size", ()))
        keypoints = visible = 0
        if annotation.get("keypoints") is not None:
            values = np.ravel(annotation["keypoints"])
            keypoints = len(values) // 3
            if keypoints:
                visible = int(np.count_nonzero(values[2::3] > 0))
        self.is_object.append(bool(is_object))
        self.traits.append(traits)
        self.keypoints.append(keypoints)
        self.visible.append(visible)

    def add_sound(self, annotations: Sequence[Mapping[str, Any]]) -> None:
        """Many at once, if all are objects with a sound box and no mask but whole polygons."""
        points = [annotation.get("keypoints", ()) for annotation in annotations]
        self.is_object.fromlist([1] * len(annotations))
        self.traits.fromlist([HAS_MASK if "segmentation" in a else NO_MASK for a in annotations])
        if any(points):
            self.keypoints.fromlist([len(values) // 3 for values in points])
            self.visible.fromlist([len([v for v in values[2::3] if v > 0]) for values in points])
        else:
            self.keypoints.fromlist([0] * len(annotations))
            self.visible.fromlist([0] * len(annotations))

    def summary(
        self, image_of: Integers, labels: Integers, images: Images, annotated: bool
    ) -> Summary:
        """`image_of` and `labels` have an item for each annotation. Image -1 leaves it out."""
        count, sizes = len(images.files), np.array(images.sizes, np.int64).reshape(-1, 2)
        traits, kept = np.array(self.traits, np.uint8), image_of >= 0
        for number, size in self._mask_sizes.items():
            listed = sizes[image_of[number]].tolist()
            if all(listed) and size != listed:
                traits[number] |= BAD_MASK
        objects = kept & np.array(self.is_object, bool)
        by_image = np.zeros(count, np.uint8)
        for bit in (NO_MASK, HAS_MASK, RUN_LENGTH, BAD_MASK, ROTATED, BROKEN):
            by_image[image_of[objects & (traits & bit > 0)]] |= bit
        # Each distinct pair of an image and a class, in the high and the low half of one integer.
        pairs = np.unique(image_of[kept].astype(np.int64) << 32 | labels[kept] & 0xFFFFFFFF)
        visible = np.bincount(image_of[kept], np.array(self.visible)[kept], count)
        return Summary(
            annotated=annotated,
            objects=checked_cast(np.bincount(image_of[objects], minlength=count), np.uint32),
            visible_keypoints=checked_cast(visible, np.uint32),
            traits=by_image,
            label_range=_ranges(image_of[objects], labels[objects], count),
            keypoint_range=_ranges(image_of[objects], np.array(self.keypoints)[objects], count),
            class_counts=np.bincount(pairs >> 32, minlength=count).astype(np.int32),
            classes=pairs.astype(np.int32),
            sizes=sizes.astype(np.int32),
            files=images.files,
            label_files=images.label_files if any(images.label_files) else [],
            image_ids=images.ids,
        )


class Images:
    """Collects what a `Summary` needs of the images."""

    def __init__(self) -> None:
        self.files: list[str | None] = []
        self.label_files: list[str | None] = []
        self.ids: list[str | None] = []
        self.sizes: list[list[int]] = []

    def add(self, record: Mapping[str, Any]) -> None:
        image_id = record.get("image_id")
        self.files.append(_path(record.get("file_name")))
        self.label_files.append(_path(record.get("sem_seg_file_name")))
        self.ids.append(None if image_id is None else str(image_id))
        self.sizes.append([_whole(record.get("height")) or 0, _whole(record.get("width")) or 0])


def summary_of(records: Sequence[object]) -> Summary:
    """Of a dataset function's records, which may be anything."""
    columns, images, image_of, labels = Columns(), Images(), array("q"), array("q")
    unannotated = []
    for number, record in enumerate(map(_as_mapping, records)):
        images.add(record)
        annotations = record.get("annotations")
        if not isinstance(annotations, (list, tuple)):
            unannotated.append(number)
            continue
        for annotation in map(_as_mapping, annotations):
            label = _whole(annotation.get("category_id"))
            columns.add(annotation)
            if label is None or annotation.get("bbox_mode") not in _MODES_IN_PIXELS:
                columns.traits[-1] |= BROKEN
            image_of.append(number)
            labels.append(label or 0)
    # As in stock, the first record decides whether the dataset has objects.
    annotated = bool(images.files) and 0 not in unannotated[:1]
    summary = columns.summary(np.array(image_of), np.array(labels), images, annotated)
    if annotated:
        summary.traits[unannotated] |= BROKEN
    return summary


def lost_objects(records: Sequence[Any], summary: Summary) -> int:
    """How many boxes cover none of their image, or only its first pixel, as fractions would."""
    lost = 0
    has_sound_boxes = (summary.objects > 0) & (summary.traits & (BROKEN | ROTATED) == 0)
    for number in np.flatnonzero(has_sound_boxes).tolist():
        height, width = summary.sizes[number].tolist()
        for annotation in records[number]["annotations"]:
            if annotation.get("iscrowd"):
                continue
            x, y, right, bottom = annotation["bbox"]
            if annotation["bbox_mode"] == _XYWH:
                right, bottom = x + right, y + bottom
            if width:
                right = min(right, width)
            if height:
                bottom = min(bottom, height)
            if right <= max(x, 0) or bottom <= max(y, 0) or max(right, bottom) <= FIRST_PIXEL:
                lost += 1
    return lost


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _path(name: object) -> str | None:
    return str(name) if isinstance(name, (str, PurePath)) else None


def _whole(value: Any) -> int | None:
    try:
        return int(value) if int(value) == value and abs(value) < _LARGEST else None
    except (TypeError, ValueError, OverflowError):
        return None


def _box_traits(box: Any) -> int:
    try:
        if math.isfinite(sum(box)):
            return {4: 0, 5: ROTATED}.get(len(box), BROKEN)
    except (TypeError, OverflowError):
        pass
    return BROKEN


def _mask_traits(mask: object, runs_are_lists: bool) -> int:
    if isinstance(mask, Mapping):
        counts = mask.get("counts")
        is_sound = isinstance(counts, (str, bytes))
        if runs_are_lists and isinstance(counts, list):
            is_sound = sum(counts) == math.prod(mask["size"])
        if not is_sound:
            return HAS_MASK | RUN_LENGTH | BAD_MASK
        return HAS_MASK | RUN_LENGTH
    if isinstance(mask, np.ndarray):
        return HAS_MASK
    if not isinstance(mask, (list, tuple)) or not mask:
        return NO_MASK
    for polygon in mask:
        is_flat = type(polygon) is list and polygon and type(polygon[0]) in (int, float)
        values = len(polygon) if is_flat else np.size(polygon)
        if values < 6 or values % 2:
            return HAS_MASK | BAD_MASK
    return HAS_MASK


def _ranges(image_of: Integers, values: Integers, images: int) -> NDArray[np.int32]:
    least, most = np.full(images, _LARGEST, np.int32), np.full(images, -_LARGEST, np.int32)
    np.minimum.at(least, image_of, values.astype(np.int32))
    np.maximum.at(most, image_of, values.astype(np.int32))
    return np.stack([least, most], axis=1)
