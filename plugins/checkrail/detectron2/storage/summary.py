"""What the filters, the checks and a mix ask of each image. It is kept in a store's metadata."""

from __future__ import annotations

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.integers import checked_cast

# What an image's objects are like, as bits. Crowds are not trained on, and have none.
NO_MASK, HAS_MASK, RUN_LENGTH, BAD_MASK, ROTATED, BROKEN = (1 << bit for bit in range(6))

_LARGEST = 2**31 - 1
# The values of BoxMode. detectron2 converts no relative box.
_XYXY, _XYWH, _XYWHA = _MODES_IN_PIXELS = 0, 1, 4


@dataclass(frozen=True)
class Summary:
    """Each array has a row for each image."""

    annotated: bool
    objects: NDArray[Any]
    visible_keypoints: NDArray[Any]
    traits: NDArray[Any]
    label_range: NDArray[Any]
    keypoint_range: NDArray[Any]
    """The least and the most of any object. With no object, the least is above the most."""

    class_counts: NDArray[Any]
    classes: NDArray[Any]
    """The distinct classes of each image in turn, of which `class_counts` gives the number."""

    sizes: NDArray[Any]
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
        return keep & (self.objects > 0) if filter_empty else keep

    def repeat_factors(self, kept: NDArray[np.bool_], threshold: float) -> NDArray[np.float64]:
        """`RepeatFactorTrainingSampler`'s for the kept images, without reading a record."""
        image = np.repeat(np.arange(len(kept)), self.class_counts)
        image, classes = image[kept[image]], self.classes[kept[image]]
        _, which, counts = np.unique(classes, return_inverse=True, return_counts=True)
        factors = np.ones(len(kept))
        np.maximum.at(factors, image, np.sqrt(threshold * kept.sum() / counts)[which])
        return factors[kept]


class Columns:
    """One item for each annotation."""

    def __init__(self) -> None:
        self.is_object, self.traits = array("b"), array("B")
        self.keypoints, self.visible = array("i"), array("i")
        self._mask_sizes: dict[int, list[Any]] = {}

    def add(self, annotation: Mapping[str, Any], *, runs_are_lists: bool = False) -> None:
        """Only a COCO file may list its run lengths, as they are compressed on reading."""
        is_object, points = annotation.get("iscrowd", 0) == 0, annotation.get("keypoints")
        points = () if points is None else np.ravel(points)
        mask, traits = annotation.get("segmentation"), 0
        if is_object:
            traits = _box_traits(annotation.get("bbox")) | _mask_traits(mask, runs_are_lists)
        if traits & RUN_LENGTH or isinstance(mask, np.ndarray):
            size = mask.shape if isinstance(mask, np.ndarray) else mask.get("size", ())  # type: ignore[union-attr]
            self._mask_sizes[len(self.traits)] = list(size)
        self.is_object.append(bool(is_object))
        self.traits.append(traits)
        self.keypoints.append(len(points) // 3)
        self.visible.append(int(np.sum(np.greater(points[2::3], 0))) if len(points) > 2 else 0)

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
        self, image_of: NDArray[Any], labels: NDArray[Any], images: Images, annotated: bool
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


def summary_of(records: Sequence[Any]) -> Summary:
    """Of a dataset function's records, which may be anything."""
    columns, images, image_of, labels = Columns(), Images(), array("q"), array("q")
    unannotated = []
    for number, record in enumerate(records):
        record = record if isinstance(record, Mapping) else {}
        images.add(record)
        annotations = record.get("annotations")
        if not isinstance(annotations, (list, tuple)):
            unannotated.append(number)
            continue
        for annotation in annotations:
            annotation = annotation if isinstance(annotation, Mapping) else {}
            label = _whole(annotation.get("category_id"))
            columns.add(annotation)
            if label is None or annotation.get("bbox_mode") not in _MODES_IN_PIXELS:
                columns.traits[-1] |= BROKEN
            image_of.append(number)
            labels.append(label or 0)
    # As in stock, the first record decides whether the dataset has objects.
    annotated = bool(images.files) and unannotated[:1] != [0]
    summary = columns.summary(np.array(image_of), np.array(labels), images, annotated)
    if annotated:
        summary.traits[unannotated] |= BROKEN
    return summary


def lost_objects(records: Sequence[Any], summary: Summary) -> int:
    """How many boxes cover none of their image, or only its first pixel, as fractions would."""
    lost = 0
    for number in np.flatnonzero(summary.objects * (summary.traits & (BROKEN | ROTATED) == 0)):
        height, width = summary.sizes[number].tolist()
        for annotation in records[int(number)]["annotations"]:
            if not annotation.get("iscrowd"):
                x, y, right, bottom = annotation["bbox"]
                if annotation["bbox_mode"] == _XYWH:
                    right, bottom = x + right, y + bottom
                right, bottom = min(right, width or right), min(bottom, height or bottom)
                lost += right <= max(x, 0) or bottom <= max(y, 0) or max(right, bottom) <= 1.01
    return int(lost)


def _path(name: Any) -> str | None:
    return str(name) if isinstance(name, str) or hasattr(name, "parts") else None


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


def _mask_traits(mask: Any, runs_are_lists: bool) -> int:
    if isinstance(mask, Mapping):
        counts = mask.get("counts")
        is_sound = isinstance(counts, (str, bytes))
        if runs_are_lists and isinstance(counts, list):
            is_sound = sum(counts) == math.prod(mask["size"])
        return HAS_MASK | RUN_LENGTH | (0 if is_sound else BAD_MASK)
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


def _ranges(image_of: NDArray[Any], values: NDArray[Any], images: int) -> NDArray[np.int32]:
    least, most = np.full(images, _LARGEST, np.int32), np.full(images, -_LARGEST, np.int32)
    np.minimum.at(least, image_of, values.astype(np.int32))
    np.maximum.at(most, image_of, values.astype(np.int32))
    return np.stack([least, most], axis=1)
