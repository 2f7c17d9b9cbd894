"""Measure and read an image as its labeller saw it, which is after its EXIF rotation."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, error, warning
from checkrail.core.io.images import opened, orientation, upright_size
from checkrail.core.report import Report

# Training keeps the upper 8 of 16 bits, so that 14-bit data stays below this.
_DARK = 64


def measure(path: Path, report: Report, *, decode: bool, look: bool) -> tuple[int, int] | None:
    """Height and width, or None if the image is unusable.

    `decode` reads the image to its end, where otherwise the header is enough. `look` decodes a
    16-bit image, to see whether training will find it dark.
    """
    try:
        with opened(path) as image:
            size, bits = upright_size(image), _bits(image)
            if bits > 16:
                problem = f"has {VALUE} bits a value, which OpenCV cannot load for training"
                remedy = "Scale it to 0 to 255, and save it with 8 bits."
                raise BadValueError(error("unreadable-image", path, bits, problem, remedy))
            if bits > 8 and look and (brightest := int(_rgb(image).max())) < _DARK:
                problem = f"uses few of its 16 bits, so training sees at most {VALUE} of 255"
                remedy = "Scale it to the full range, or save it with 8 bits."
                report.add(warning("dark-image", path, brightest, problem, remedy))
            if decode:
                image.draft(None, (1, 1))
                image.load()
    except BadValueError as refusal:
        report.reject(refusal.findings[0])
        return None
    return size


def opencv_may_misread(path: Path) -> bool:
    """OpenCV turns a JPEG as its EXIF data says, but leaves a WebP and fails on a TIFF."""
    with opened(path) as image:
        return image.format not in ("JPEG", "MPO") and orientation(image) != 1


def read_bgr(path: Path) -> NDArray[np.uint8]:
    """The upright image, with its channels in OpenCV's order."""
    with opened(path) as image:
        return np.ascontiguousarray(_rgb(ImageOps.exif_transpose(image))[..., ::-1])


def _bits(image: Image.Image) -> int:
    """The bits of one value in the file. Pillow's mode does not tell them for colour images."""
    if tags := getattr(image, "tag_v2", None):
        return int(np.max(tags.get(ExifTags.Base.BitsPerSample, 1)))
    if image.mode == "F":
        return 32
    return 16 if image.mode.startswith("I") or ";16B" in str(getattr(image, "tile", "")) else 8


def _rgb(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits to 255, where OpenCV keeps the upper 8.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGB"))
