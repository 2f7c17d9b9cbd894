"""Find boxes, masks and keypoints that are sound alone, but not for their image or the training."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence

import numpy as np

from checkrail.core.codes import EMPTY_BOX, Code
from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.coco.entries import Entry
from checkrail.detectron2.coco.plain import Plain
from checkrail.detectron2.coco.rules import Fields
from checkrail.detectron2.storage.summary import FIRST_PIXEL, Integers

Size = tuple[float, float]

MASK_FORMATS = ("polygon", "bitmask")

_FOR_MASKS = "That is fine for boxes, but fatal for masks:"


class Shapes:
    """Collects the annotations' boxes and masks, to check them once their images are known.

    A `mask_format` says that masks are trained. Without one, a faulty mask is only a warning.
    """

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

    def add(self, entry: Entry, annotation: Fields) -> None:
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
        if annotation.get("keypoints"):
            count = len(annotation["keypoints"]) // 3
            if self._keypoints is None:
                self._keypoints = count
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
        counts = {plain.keypoint_count() for plain in batch} - {0}
        if self._keypoints is not None:
            counts.add(self._keypoints)
        if len(counts) > 1:
            return False
        self._keypoints = max(counts, default=None)
        numbered = enumerate(batch, len(self._boxes) // 4)
        without_mask = [number for number, plain in numbered if not plain.segmentation]
        self._without_mask.fromlist(without_mask)
        self._has_masks |= len(without_mask) < len(batch)
        self._boxes.fromlist([value for plain in batch for value in plain.bbox])
        self.objects += len(batch)
        return True

    def finish(
        self, image_of: Integers, sizes: Sequence[Size], place: Callable[[int], str]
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
        if sizes:
            self._check_boxes(image_of, sizes, place)

    def _check_boxes(
        self, image_of: Integers, sizes: Sequence[Size], place: Callable[[int], str]
    ) -> None:
        boxes = np.frombuffer(self._boxes).reshape(-1, 4)
        limits = np.array(sizes, float)
        # No box is outside an image whose size is not known.
        limits[limits == 0] = np.inf
        heights, widths = limits.T
        outside = (boxes[:, 0] >= widths[image_of]) | (boxes[:, 1] >= heights[image_of])
        outside |= (boxes[:, 0] < -boxes[:, 2]) | (boxes[:, 1] < -boxes[:, 3])
        for number in np.flatnonzero(outside & (image_of >= 0)).tolist():
            box = boxes[number].tolist()
            finding = EMPTY_BOX(
                place=place(number),
                problem=f"The bbox {box} is outside its image, so training leaves it out.",
                remedy="Correct it, or the image's size.",
                value=box,
            )
            self._report.add(finding)
        in_fractions = (boxes[:, :2] + boxes[:, 2:]).max(1, initial=0) <= FIRST_PIXEL
        has_area = (boxes[:, 2:] > 0).all(1)
        for number in np.flatnonzero(in_fractions & has_area & ~outside).tolist():
            box = boxes[number].tolist()
            finding = EMPTY_BOX(
                place=place(number),
                problem=f"The bbox {box} is within its image's first pixel.",
                remedy="Give it in pixels, and not in fractions.",
                value=box,
            )
            self._report.add(finding)

    def _add_runs(self, entry: Entry, mask: Fields, crowd: int) -> None:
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
        if type(mask["counts"]) is list and sum(mask["counts"]) != height * width:
            total = sum(mask["counts"])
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
