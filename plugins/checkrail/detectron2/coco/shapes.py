"""Find boxes, masks and keypoints that are sound alone, but not for their image or the training."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.findings import NO_VALUE, Finding, error, info, warning
from checkrail.core.report import Report
from checkrail.detectron2.coco.entries import Entry
from checkrail.detectron2.coco.plain import Plain

MASK_FORMATS = ("polygon", "bitmask")

_FOR_MASKS = "That is fine for boxes, but fatal for masks:"


class Shapes:
    """With a `mask_format`, what would stop mask training is an error, and otherwise a warning."""

    def __init__(self, report: Report, mask_format: str | None) -> None:
        self._report, self._mask_format = report, mask_format
        self._fatal: Callable[..., Finding] = warning if mask_format is None else error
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
        self._boxes.fromlist(annotation["bbox"])
        self.objects += not crowd
        if mask is not None:
            self._has_masks = True
        elif not crowd:
            self._without_mask.append(len(self._boxes) // 4 - 1)
        if keypoints := annotation.get("keypoints"):
            count = len(keypoints) // 3
            self._keypoints = self._keypoints or count
            if count != self._keypoints:
                problem = f"has {count} keypoints, where an earlier one has {self._keypoints}"
                remedy = "Keypoint training needs the same number in each: pad with 0, 0, 0."
                entry.warn("coco-keypoints", NO_VALUE, problem, remedy)

    def add_plain(self, batch: Sequence[Plain]) -> None:
        numbered = enumerate(batch, len(self._boxes) // 4)
        without_mask = [number for number, plain in numbered if not plain.segmentation]
        self._without_mask.fromlist(without_mask)
        self._has_masks |= len(without_mask) < len(batch)
        self._boxes.fromlist([value for plain in batch for value in plain.bbox])
        self.objects += len(batch)

    def finish(
        self, image_of: NDArray[Any], sizes: Sequence[tuple[Any, Any]], place: Callable[[int], str]
    ) -> None:
        """`image_of` gives each annotation's place in `sizes`, or -1."""
        if self._has_masks or self._mask_format is not None:
            problem, remedy = "has no segmentation", f"{_FOR_MASKS} add one before training them."
            for number in self._without_mask:
                found = self._fatal("coco-no-mask", place(number), NO_VALUE, problem, remedy)
                self._report.add(found)
        for number, size in self._mask_sizes.items():
            if image_of[number] >= 0 and size != (wanted := sizes[image_of[number]]):
                problem = f"has a run-length mask of another size than its image, {list(wanted)}"
                remedy = f"{_FOR_MASKS} encode it at the image's height and width."
                found = self._fatal("coco-mask", place(number), list(size), problem, remedy)
                self._report.add(found)
        if not sizes:
            return
        boxes = np.frombuffer(self._boxes).reshape(-1, 4)
        heights, widths = np.array(sizes, float).T
        outside = (boxes[:, 0] >= widths[image_of]) | (boxes[:, 1] >= heights[image_of])
        outside |= (boxes[:, 0] < -boxes[:, 2]) | (boxes[:, 1] < -boxes[:, 3])
        for number in np.flatnonzero(outside & (image_of >= 0)).tolist():
            problem = "has a bbox outside its image, which detectron2 leaves out of training"
            remedy, box = "Correct it, or the image's size.", boxes[number].tolist()
            self._report.add(warning("empty-box", place(number), box, problem, remedy))

    def _add_runs(self, entry: Entry, mask: Mapping[str, Any], crowd: int) -> None:
        # Training leaves crowds out, so COCO's own run-length masks do no harm.
        if self._mask_format == "polygon" and not crowd:
            problem = "has a run-length mask, which the polygon format cannot take"
            remedy = "Set INPUT.MASK_FORMAT to bitmask."
            self._report.add(error("coco-mask", entry.place, NO_VALUE, problem, remedy))
            return
        if self._mask_format is None and not crowd and not self._needs_bitmask:
            self._needs_bitmask = True
            problem = "is the first with a run-length mask, which the polygon format cannot take"
            remedy = "To train masks, set INPUT.MASK_FORMAT to bitmask."
            self._report.add(info("coco-mask", entry.place, NO_VALUE, problem, remedy))
        height, width = mask["size"]
        if type(mask["counts"]) is list and (total := sum(mask["counts"])) != height * width:
            problem = f"has run lengths that do not add up to its {height * width:,} pixels"
            remedy = f"{_FOR_MASKS} encode it again."
            self._report.add(self._fatal("coco-mask", entry.place, total, problem, remedy))
        else:
            self._mask_sizes[len(self._boxes) // 4] = height, width
