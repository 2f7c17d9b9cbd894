"""Decode an image as its labeller saw it: upright, in 8 bits, with OpenCV's order of channels."""

from __future__ import annotations

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from checkrail.core.io.images import opened, orientation, upright_size
from checkrail.core.report import Report
from checkrail.super_gradients.yolo.bit_depth import ALL_BITS, check_one_image
from checkrail.super_gradients.yolo.images import bits_of, measure

_JPEG = ("JPEG", "MPO")
_REDUCED = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
}


def read_rgb(path: Path, image_bits: int | None) -> NDArray[np.uint8]:
    """An image that is in no dataset, and so has not been checked yet."""
    report = Report()
    measures = measure(path, report, decode=False)
    if measures is not None and measures.bits > 8:
        check_one_image(path, image_bits, report)
    report.raise_errors()
    return np.ascontiguousarray(read_bgr(path, image_bits)[..., ::-1])


def read_bgr(
    path: Path, image_bits: int | None, least_height: int | None = None
) -> NDArray[np.uint8]:
    """Of a 16-bit file, this gives the upper 8 of its `image_bits`, which default to 16.

    With `least_height`, a JPEG is decoded at as little as an eighth, if that is enough.
    """
    with opened(path) as header:
        is_jpeg, is_upright = header.format in _JPEG, orientation(header) == 1
        height = upright_size(header)[0]
    mode = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    if is_jpeg and least_height is not None:
        for divisor, reduced_mode in _REDUCED.items():
            if height >= divisor * least_height:
                mode = reduced_mode
                break
    # OpenCV turns a JPEG as its EXIF data says, but leaves a WebP and fails on a TIFF.
    pixels = None
    if is_jpeg or is_upright:
        pixels = cv2.imread(str(path), mode)
    if pixels is None:
        pixels = _read_with_pillow(path)
    if pixels.dtype == np.uint8:
        return pixels
    dropped_bits = (image_bits or ALL_BITS) - 8
    return (pixels >> dropped_bits).clip(max=255).astype(np.uint8)


def _read_with_pillow(path: Path) -> np.ndarray:
    with opened(path) as image:
        is_deep, upright = bits_of(image) > 8, ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):
            return np.dstack([np.asarray(upright).astype(np.uint16)] * 3)
        pixels = np.ascontiguousarray(np.asarray(upright.convert("RGB"))[..., ::-1])
    if is_deep:
        # Of a 16-bit colour image, Pillow gives the upper 8 bits.
        return pixels.astype(np.uint16) << 8
    return pixels
