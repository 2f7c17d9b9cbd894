"""Run one transform on a sample.

A stock transform stays in the dataset's list and holds the parameters, so a callback can still
close it. The functions here do its work, and draw the same random numbers in the same order.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from functools import lru_cache
from threading import get_ident
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from super_gradients.training.samples import DetectionSample
from super_gradients.training.transforms import transforms as stock
from super_gradients.training.transforms.detection import AbstractDetectionTransform as Transform
from super_gradients.training.utils.detection_utils import get_mosaic_coordinate

from checkrail.super_gradients.augmentation.recycling import empty_floats
from checkrail.super_gradients.augmentation.warped_boxes import WarpedBoxes

Image = NDArray[np.uint8]
Size = tuple[int, int]


def apply(
    transform: Transform,
    sample: DetectionSample,
    following: Transform | None,
    input_dim: Size | None,
) -> DetectionSample:
    """`sample.additional_samples` holds the further images that the transform asked for."""
    if _is_affine(transform):
        return _affine(transform, sample, input_dim)
    if all(_is_plain(each.image) for each in [sample, *sample.additional_samples]):
        if type(transform) is stock.DetectionMosaic:
            is_warped = following is not None and _is_affine(following) and following.enable
            return _mosaic(transform, sample, is_warped=is_warped)
        if type(transform) in _FASTER:
            return _FASTER[type(transform)](transform, sample)
    return transform.apply_to_sample(sample)


def _is_affine(transform: Transform) -> bool:
    """Stock's affine step, or a subclass that inherits its method and so its faults."""
    method = getattr(type(transform), "apply_to_sample", None)
    return method is stock.DetectionRandomAffine.apply_to_sample


def _is_plain(image: object) -> bool:
    """Whether it is 8-bit, with three channels last, which the faster steps assume."""
    return isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)


def _affine(
    affine: stock.DetectionRandomAffine, sample: DetectionSample, input_dim: Size | None
) -> DetectionSample:
    if not affine.enable:
        return sample
    # Stock documents (rows, columns), but gives OpenCV that pair as (width, height).
    # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/transforms/transforms.py
    height, width = affine.target_size or sample.image.shape[:2]
    if affine.target_size and input_dim is not None and (width, height) == tuple(input_dim):
        # The user has turned the pair round to make up for that.
        height, width = input_dim
    ranges = affine.degrees, affine.translate, affine.scale, affine.shear
    matrix = stock.get_affine_matrix(sample.image.shape[:2], (height, width), *ranges)
    # Boxes count from a pixel's corner, and OpenCV from its centre.
    by_centres = matrix.copy()
    by_centres[:, 2] += (matrix[:, :2].sum(1) - 1) / 2
    border = (affine.border_value,) * 3
    image = cv2.warpAffine(sample.image, by_centres, (width, height), borderValue=border)

    boxes = WarpedBoxes.of(sample.bboxes_xyxy, matrix, width, height)
    kept = np.ones(len(boxes.visible), bool)
    if affine.filter_box_candidates:
        kept = boxes.clear_enough(affine.wh_thr, affine.area_thr, affine.ar_thr)
    visible = boxes.visible[kept].astype(sample.bboxes_xyxy.dtype)
    return DetectionSample(image, visible, sample.labels[kept], sample.is_crowd[kept])


@lru_cache(maxsize=4)
def _reused_canvas(shape: tuple[int, ...], thread: int) -> Image:
    """Touching new memory takes longer than painting the mosaic."""
    return np.empty(shape, np.uint8)


def _mosaic(
    mosaic: stock.DetectionMosaic, sample: DetectionSample, *, is_warped: bool
) -> DetectionSample:
    if not sample.additional_samples or not mosaic.enable_mosaic:
        return sample
    height, width = mosaic.input_dim
    middle_y = int(random.uniform(0.5 * height, 1.5 * height))
    middle_x = int(random.uniform(0.5 * width, 1.5 * width))
    shape = 2 * height, 2 * width, 3
    # A warp that follows makes a new image, so the canvas is free again after it.
    canvas = _reused_canvas(shape, get_ident()) if is_warped else np.empty(shape, np.uint8)
    canvas[:] = mosaic.border_value
    tiles = [sample, *sample.additional_samples]
    boxes = []
    for number, tile in enumerate(tiles):
        image, scale = _fitted(tile.image, height, width)
        (left, top, right, bottom), (x1, y1, x2, y2) = get_mosaic_coordinate(
            number, middle_x, middle_y, image.shape[1], image.shape[0], height, width
        )
        canvas[top:bottom, left:right] = image[y1:y2, x1:x2]
        boxes.append(tile.bboxes_xyxy * scale + [left - x1, top - y1] * 2)
    return _joined(canvas, boxes, tiles)


def _mixup(mixup: stock.DetectionMixup, sample: DetectionSample) -> DetectionSample:
    if not sample.additional_samples or not mixup.enable_mixup:
        return sample
    other = _flip(mixup.maybe_flip, sample.additional_samples[0])
    height, width = sample.image.shape[:2]
    frame = mixup.input_dim or (height, width)
    zoom = random.uniform(*mixup.mixup_scale)
    image, scale = _fitted(other.image, frame[0] * zoom, frame[1] * zoom)

    # The other image lies in the corner of a grey frame. A window of the sample's size is put
    # anywhere on that frame, and is black where the frame ends.
    frame_height, frame_width = (int(side * zoom) for side in frame)
    top = _random_offset(frame_height - height)
    left = _random_offset(frame_width - width)
    window = np.zeros((height, width, 3), np.uint8)
    window[: frame_height - top, : frame_width - left] = mixup.border_value
    part = image[top : top + height, left : left + width]
    window[: part.shape[0], : part.shape[1]] = part

    cv2.addWeighted(sample.image, 0.5, window, 0.5, 0, dst=window)
    moved = other.bboxes_xyxy * scale - [left, top] * 2
    return _joined(window, [sample.bboxes_xyxy, moved], [sample, other])


def _random_offset(room: int) -> int:
    if room <= 0:
        return 0
    return random.randint(0, room - 1)


def _hsv(hsv: stock.DetectionHSV, sample: DetectionSample) -> DetectionSample:
    if tuple(hsv.bgr_channels) != (0, 1, 2):
        return hsv.apply_to_sample(sample)
    if random.random() >= hsv.prob:
        return sample
    gains = np.random.uniform(-1, 1, 3) * [hsv.hgain, hsv.sgain, hsv.vgain]
    shifts = (gains * np.random.randint(0, 2, 3)).astype(int).tolist()
    if not any(shifts):
        return sample
    image = cv2.cvtColor(sample.image, cv2.COLOR_BGR2HSV)
    # Channel by channel, as OpenCV has no fast path for a table or a signed shift of three.
    channels = cv2.split(image)
    hue, *others = channels
    if shifts[0]:
        cv2.LUT(hue, ((np.arange(256) + shifts[0]) % 180).astype(np.uint8), dst=hue)
    for channel, shift in zip(others, shifts[1:], strict=True):
        if shift > 0:
            cv2.add(channel, float(shift), dst=channel)
        else:
            cv2.subtract(channel, float(-shift), dst=channel)
    cv2.merge(channels, dst=image)
    sample.image = cv2.cvtColor(image, cv2.COLOR_HSV2BGR, dst=image)
    return sample


def _flip(flip: stock.DetectionHorizontalFlip, sample: DetectionSample) -> DetectionSample:
    if random.random() >= flip.prob:
        return sample
    boxes = sample.bboxes_xyxy.copy()
    boxes[:, [0, 2]] = sample.image.shape[1] - boxes[:, [2, 0]]
    return DetectionSample(cv2.flip(sample.image, 1), boxes, sample.labels, sample.is_crowd)


def _padded_rescale(
    rescale: stock.DetectionPaddedRescale, sample: DetectionSample
) -> DetectionSample:
    if tuple(rescale.swap) != (2, 0, 1):
        return rescale.apply_to_sample(sample)
    height, width = rescale.input_dim
    image, scale = _fitted(sample.image, height, width)
    planes = empty_floats((3, height, width))
    padding = np.reshape(rescale.pad_value, (-1, 1, 1))
    planes[:, image.shape[0] :] = padding
    planes[:, :, image.shape[1] :] = padding
    for plane, channel in zip(planes, cv2.split(image), strict=True):
        plane[: image.shape[0], : image.shape[1]] = channel
    # A new sample would clip its boxes to the first two axes, which are no longer rows and columns.
    sample.image, sample.bboxes_xyxy = planes, (sample.bboxes_xyxy * scale).astype(np.float32)
    return sample


def _fitted(image: Image, height: float, width: float) -> tuple[Image, float]:
    """The image as large as fits, and its scale."""
    rows, columns = image.shape[:2]
    scale = min(height / rows, width / columns)
    size = max(int(columns * scale), 1), max(int(rows * scale), 1)
    if size != (columns, rows):
        image = cv2.resize(image, size)
    return image, scale


def _joined(
    image: Image, boxes: Sequence[np.ndarray], samples: Sequence[DetectionSample]
) -> DetectionSample:
    """A new sample clips its boxes to the image, and drops those that are then empty."""
    labels = np.concatenate([sample.labels for sample in samples])
    is_crowd = np.concatenate([sample.is_crowd for sample in samples])
    return DetectionSample(image, np.concatenate(boxes), labels, is_crowd)


_FASTER: dict[type, Callable[[Any, DetectionSample], DetectionSample]] = {
    stock.DetectionMixup: _mixup,
    stock.DetectionHSV: _hsv,
    stock.DetectionHorizontalFlip: _flip,
    stock.DetectionPaddedRescale: _padded_rescale,
}
