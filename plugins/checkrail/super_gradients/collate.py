"""A collate function whose batches are safe to train on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from super_gradients.common.environment.device_utils import device_config
from super_gradients.training.datasets.data_formats.formats import ConcatenatedTensorFormat
from super_gradients.training.utils.collate_fn.detection_collate_fn import DetectionCollateFN
from torch.utils.data import default_collate, get_worker_info

from checkrail.core.integers import checked_cast
from checkrail.core.options import Options
from checkrail.super_gradients import codes
from checkrail.super_gradients.augmentation.recycling import empty_floats
from checkrail.super_gradients.boxes.layouts import LARGEST_FRACTION, LAYOUTS, STOCK, name_of

_USUAL_COLUMNS = 5


class CheckedDetectionCollateFN(DetectionCollateFN):
    """`DetectionCollateFN` that gives the loss and the metrics the targets that they expect.

    Give it to a loader as `collate_fn`. Targets come out as floats, in `LABEL_CXCYWH`.

    Args:
        target_format: What the dataset yields, as one of SuperGradients' twelve formats or its
            name. A dataset with no `DetectionTargetsFormatTransform` yields `XYXY_LABEL`.
        channels_last: Whether images keep stock's memory order, which is faster on a GPU and can
            crash the backward pass on a CPU. By default, only if SuperGradients' device is a GPU.

    Examples:
        >>> import numpy as np
        >>> sample = np.zeros((64, 64, 3), np.uint8), np.array([[27, 27, 37, 37, 2]])
        >>> images, targets = CheckedDetectionCollateFN(target_format="XYXY_LABEL")([sample])
        >>> targets.tolist()
        [[0.0, 2.0, 32.0, 32.0, 10.0, 10.0]]
    """

    def __init__(
        self,
        target_format: str | ConcatenatedTensorFormat = "LABEL_CXCYWH",
        *,
        channels_last: bool | None = None,
    ) -> None:
        super().__init__()
        with Options("CheckedDetectionCollateFN") as options:
            self._layout = LAYOUTS[options.choice("target_format", name_of(target_format), LAYOUTS)]
            if channels_last is not None:
                options.flag("channels_last", channels_last)
        self._channels_last = channels_last

    def __call__(self, data: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        images, targets = super().__call__(data)
        channels_last = self._channels_last
        if channels_last is None:
            channels_last = str(device_config.device).startswith("cuda")
        if not channels_last:
            images = images.contiguous()
        if self._layout != STOCK:
            size = images.shape[3], images.shape[2]
            targets = torch.from_numpy(self._converted(targets.numpy(), size))
        return images, targets

    def _converted(self, rows: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        layout = self._layout
        remedy = (
            "Give the collate function the format that the dataset yields. After a "
            "DetectionTargetsFormatTransform, that is the transform's output_format."
        )
        if rows.shape[1] != 1 + _USUAL_COLUMNS:
            columns = rows.shape[1] - 1
            raise codes.TARGET_SHAPE.refusal(
                place="the labels",
                problem=f"They have {columns} columns, where {layout.name} has {_USUAL_COLUMNS}.",
                remedy=remedy,
                value=columns,
            )
        classes, corners = layout.classes(rows), layout.corners(rows, size)
        extents = corners[:, 2:] - corners[:, :2]
        swapped = (classes != np.floor(classes)) | (extents < 0).any(1)
        too_large = (np.abs(layout.coordinates(rows)) > 2 * LARGEST_FRACTION).any(1)
        for code, bad, reason in (
            (codes.SWAPPED_LAYOUT, swapped, "its class would be a fraction or its size negative"),
            (codes.TARGET_NOT_NORMALIZED, too_large & layout.normalized, "it is in pixels"),
        ):
            if bad.any():
                image, *row = rows[bad][0].tolist()
                raise code.refusal(
                    place=f"labels of image {image:.0f} of the batch",
                    problem=f"The row {row} is not {layout.name}, as {reason}.",
                    remedy=remedy,
                    value=row,
                )
        return np.column_stack([rows[:, 0], classes, corners[:, :2] + extents / 2, extents])

    @staticmethod
    def _format_images(images_batch: Sequence[np.ndarray | torch.Tensor]) -> torch.Tensor:
        images = [_as_tensor(image) for image in images_batch]
        for number, image in enumerate(images):
            if image.ndim != 3 or image.shape != images[0].shape:
                shape, first = tuple(image.shape), tuple(images[0].shape)
                raise codes.IMAGE_SHAPE.refusal(
                    place=f"image {number} of the batch",
                    problem=f"It is shaped {shape}, but needs three axes and image 0's {first}.",
                    remedy="End the dataset's transforms with DetectionPaddedRescale.",
                    value=shape,
                )
        batch = _stacked(images)
        if batch.shape[3] == 3:
            return batch.permute(0, 3, 1, 2).float()
        if batch.dtype == torch.uint8:
            # Stock leaves channels-first bytes as they are, and the model's first layer then fails.
            # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/utils/collate_fn/detection_collate_fn.py
            return batch.float()
        return batch

    @staticmethod
    def _format_targets(labels_batch: Sequence[ArrayLike]) -> torch.Tensor:
        arrays = {number: np.asarray(labels) for number, labels in enumerate(labels_batch)}
        filled = {number: labels for number, labels in arrays.items() if labels.size}
        columns = _column_count((filled or arrays).values())
        # Stock gives the image index the labels' type, and uint8 turns 299 into 43.
        dtype = np.float64 if any(a.dtype == np.float64 for a in filled.values()) else np.float32
        rows = [np.empty((0, 1 + columns), dtype)]
        for number, labels in filled.items():
            place = f"labels of image {number} of the batch"
            if labels.ndim != 2 or labels.shape[1] != columns:
                raise codes.TARGET_SHAPE.refusal(
                    place=place,
                    problem=f"They are shaped {labels.shape}, and not [boxes, {columns}].",
                    remedy="Return one row for each box.",
                    value=labels.shape,
                )
            rows.append(np.insert(checked_cast(labels, dtype, what=place), 0, number, axis=1))
        return torch.from_numpy(np.concatenate(rows))


def _as_tensor(image: np.ndarray | torch.Tensor) -> torch.Tensor:
    if torch.is_tensor(image):
        return image
    # Flips leave negative strides, which torch refuses.
    return torch.from_numpy(np.ascontiguousarray(image))


def _column_count(labels_by_image: Iterable[np.ndarray]) -> int:
    """That of the first table. Empty labels may have any shape."""
    for labels in labels_by_image:
        if labels.ndim == 2:
            return labels.shape[1] or _USUAL_COLUMNS
    return _USUAL_COLUMNS


def _stacked(images: list[torch.Tensor]) -> torch.Tensor:
    """Most of the time goes into touching the batch's new memory, so it is allocated with care."""
    if get_worker_info() is not None:
        # This stacks straight into shared memory, where the batch would otherwise be copied.
        return default_collate(images)
    if images[0].dtype != torch.float32 or images[0].is_cuda:
        return torch.stack(images)
    batch = torch.from_numpy(empty_floats((len(images), *images[0].shape)))
    return torch.stack(images, out=batch)
