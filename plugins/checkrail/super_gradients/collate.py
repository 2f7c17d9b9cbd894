"""A collate function whose batches are safe to train on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from super_gradients.training.utils.collate_fn.detection_collate_fn import DetectionCollateFN

from checkrail.core.errors import BadValueError
from checkrail.core.findings import error
from checkrail.core.integers import checked_cast

_USUAL_COLUMNS = 5


class CheckedDetectionCollateFN(DetectionCollateFN):
    """`DetectionCollateFN` with contiguous images, and targets that are always floats.

    It takes no arguments. Give it to a loader as `collate_fn`.

    Example:
        >>> import numpy as np
        >>> sample = np.zeros((64, 64, 3), np.uint8), np.array([[2, 32, 32, 10, 10]])
        >>> images, targets = CheckedDetectionCollateFN()([sample])
        >>> targets.tolist()
        [[0.0, 2.0, 32.0, 32.0, 10.0, 10.0]]
    """

    @staticmethod
    def _format_images(images_batch: Sequence[Any]) -> torch.Tensor:
        # Flips leave negative strides, which torch refuses.
        images = [
            image if torch.is_tensor(image) else torch.from_numpy(np.ascontiguousarray(image))
            for image in images_batch
        ]
        for number, image in enumerate(images):
            if image.ndim != 3 or image.shape != images[0].shape:
                place, shape = f"image {number} of the batch", tuple(image.shape)
                problem = f"must have three axes and the shape of image 0, {tuple(images[0].shape)}"
                remedy = "End the dataset's transforms with DetectionPaddedRescale."
                raise BadValueError(error("image-shape", place, shape, problem, remedy))
        batch = torch.stack(images)
        if batch.shape[3] == 3:
            # Stock leaves this view channels-last, which can crash the backward pass on a CPU.
            batch = batch.permute(0, 3, 1, 2).contiguous().float()
        return batch

    @staticmethod
    def _format_targets(labels_batch: Sequence[Any]) -> torch.Tensor:
        arrays = {number: np.asarray(labels) for number, labels in enumerate(labels_batch)}
        filled = {number: labels for number, labels in arrays.items() if labels.size}
        tables = [labels for labels in (filled or arrays).values() if labels.ndim == 2]
        columns = (tables and tables[0].shape[1]) or _USUAL_COLUMNS
        # The image index shares the labels' type, and uint8 would turn 299 into 43.
        dtype = np.float64 if any(a.dtype == np.float64 for a in filled.values()) else np.float32
        rows = [np.empty((0, 1 + columns), dtype)]
        for number, labels in filled.items():
            place = f"labels of image {number} of the batch"
            if labels.ndim != 2 or labels.shape[1] != columns:
                problem = f"are not shaped [boxes, {columns}]"
                remedy = "Return one row for each box."
                raise BadValueError(error("target-shape", place, labels.shape, problem, remedy))
            rows.append(np.insert(checked_cast(labels, dtype, what=place), 0, number, axis=1))
        return torch.from_numpy(np.concatenate(rows))
