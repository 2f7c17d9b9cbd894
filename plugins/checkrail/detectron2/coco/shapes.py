"""Find boxes, masks and keypoints that are sound alone, but not for their image or the training."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.codes import EMPTY_BOX, Code
from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.coco.entries import Entry
from checkrail.detectron2.coco.plain import Plain

MASK_FORMATS = ("polygon", "bitmask")

_FOR_MASKS = "That is fine for boxes, but fatal for masks:"


class Shapes:
    """A `mask_format` says that masks are trained. Without one, boxes may be all that is needed."""

    def __init__(self, report: Report, mask_format: str | None) -> None:
        self._report, self._mask_format = report, mask_format
        self._bad_mask: Code = codes.COCO_MASK if mask_format else codes.COCO_BOX_ONLY
        self._no_mask: Code = codes.COCO_NO_MASK if mask_format else codes.COCO_BOX_ONLY
        self._boxes = array("d")
        self._mask_sizes: dict[int, tuple[int, int]] = {}
        self._keypoints: int | None = None
        self._needs_bitmask = False
        self.objects = 0
        self._has_masks, self._without_mask = False, array("q")

    def add(self, entry: Entry, annotation: Mapping[str, Any]) -> None:
        mask = annotation.get("segmentation")
        crowd = annotation.get("iscrowd", 0)
        if type(mask) is dict:
            self._add_runs(entry, mask, crowd)
        self._boxes.fromlist(annotation["bbox"][:4])
        self.objects += not crowd
        if mask is not None:
            self._has_masks = True
        elif not crowd:
            self._without_mask.append(len(self._boxes) // 4 - 1)
        if keypoints := annotation.get("keypoints"):
            count = len(keypoints) // 3
            self._keypoints = self._keypoints or count
            if count != self._keypoints:
                self._report.add(
                    codes.COCO_KEYPOINTS(
                        place=entry.place,
                        problem=f"It has {count:,} keypoints, "
                        f"where an earlier one has {self._keypoints:,}.",
                        remedy="Keypoint training needs the same number in each: pad with 0, 0, 0.",
                    )
                )

    def add_plain(self, batch: Sequence[Plain]) -> bool:
        """False, with none added, if they would bring a second number of keypoints."""
        counts = {plain.keypoint_count() for plain in batch} | {self._keypoints or 0}
        if len(counts - {0}) > 1:
            return False
        self._keypoints = max(counts) or None
        numbered = enumerate(batch, len(self._boxes) // 4)
        without_mask = [number for number, plain in numbered if not plain.segmentation]
        self._without_mask.fromlist(without_mask)
        self._has_masks |= len(without_mask) < len(batch)
        self._boxes.fromlist([value for plain in batch for value in plain.bbox])
        self.objects += len(batch)
        return True

    def finish(
        self, image_of: NDArray[Any], sizes: Sequence[tuple[Any, Any]], place: Callable[[int], str]
    ) -> None:
        """`image_of` gives each annotation's place in `sizes`, or -1."""
        if self._has_masks or self._mask_format is not None:
            for number in self._without_mask:
                self._report.add(
                    self._no_mask(
                        place=place(number),
                        problem="It has no segmentation.",
                        remedy=f"{_FOR_MASKS} add one before training them.",
                    )
                )
        for number, size in self._mask_sizes.items():
            if image_of[number] < 0 or not all(sizes[image_of[number]]):
                continue
            if size != sizes[image_of[number]]:
                self._report.add(
                    self._bad_mask(
                        place=place(number),
                        problem=f"Its run-length mask has the size {quoted(list(size))}, "
                        f"but its image has {quoted(list(sizes[image_of[number]]))}.",
                        remedy=f"{_FOR_MASKS} encode it at the image's height and width.",
                        value=list(size),
                    )
                )
        if not sizes:
            return
        boxes = np.frombuffer(self._boxes).reshape(-1, 4)
        limits = np.array(sizes, float)
        # No box is outside an image whose size is not known.
        limits[limits == 0] = np.inf
        heights, widths = limits.T
        outside = (boxes[:, 0] >= widths[image_of]) | (boxes[:, 1] >= heights[image_of])
        outside |= (boxes[:, 0] < -boxes[:, 2]) | (boxes[:, 1] < -boxes[:, 3])
        in_fractions = (boxes[:, :2] + boxes[:, 2:]).max(1, initial=0) <= 1.01
        faults = [
            (
                outside & (image_of >= 0),
                "is outside its image, so training leaves it out",
                "Correct it, or the image's size.",
            ),
            (
                in_fractions & ~outside & (boxes[:, 2:] > 0).all(1),
                "is within its image's first pixel",
                "Give it in pixels, and not in fractions.",
            ),
        ]
        for is_faulty, fault, remedy in faults:
            for number in np.flatnonzero(is_faulty).tolist():
                box = boxes[number].tolist()
                problem = f"The bbox {box} {fault}."
                self._report.add(
                    EMPTY_BOX(place=place(number), problem=problem, remedy=remedy, value=box)
                )

    def _add_runs(self, entry: Entry, mask: Mapping[str, Any], crowd: int) -> None:
        # Training leaves crowds out, so COCO's own run-length masks do no harm.
        if self._mask_format == "polygon" and not crowd:
            self._report.add(
                codes.COCO_MASK(
                    place=entry.place,
                    problem="It has a run-length mask, which the polygon format cannot take.",
                    remedy="Set INPUT.MASK_FORMAT to bitmask.",
                )
            )
            return
        if self._mask_format is None and not crowd and not self._needs_bitmask:
            self._needs_bitmask = True
            self._report.add(
                codes.COCO_RUN_LENGTH(
                    place=entry.place,
                    problem="It is the first with a run-length mask, "
                    "which the polygon format cannot take.",
                    remedy="To train masks, set INPUT.MASK_FORMAT to bitmask.",
                )
            )
        height, width = mask["size"]
        if type(mask["counts"]) is list and (total := sum(mask["counts"])) != height * width:
            self._report.add(
                self._bad_mask(
                    place=entry.place,
                    problem=f"Its run lengths add up to {total:,}, "
                    f"not to its {height * width:,} pixels.",
                    remedy=f"{_FOR_MASKS} encode it again.",
                    value=total,
                )
            )
        else:
            self._mask_sizes[len(self._boxes) // 4] = height, width
