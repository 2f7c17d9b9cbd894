"""Measure and read an image as its labeller saw it, which is after its EXIF rotation."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, error, warning
from checkrail.core.report import Report

_QUARTER_TURNS = (5, 6, 7, 8)
# Training keeps the upper 8 of 16 bits, so that 14-bit data stays below this.
_DARK = 64


def measure(path: Path, report: Report, *, decode: bool, look: bool) -> tuple[int, int] | None:
    """Height and width, or None if the image is unusable.

    `decode` reads the image to its end, where otherwise the header is enough. `look` decodes a
    16-bit image, to see whether training will find it dark.
    """
    try:
        with _opened(path) as image:
            size, bits = _upright_size(image), _bits(image)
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
    with _opened(path) as image:
        return image.format not in ("JPEG", "MPO") and _orientation(image) != 1


def read_bgr(path: Path) -> NDArray[np.uint8]:
    """The upright image, with its channels in OpenCV's order."""
    with _opened(path) as image:
        return np.ascontiguousarray(_rgb(ImageOps.exif_transpose(image))[..., ::-1])


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # From a file object, as Pillow would memory-map a turned TIFF with its sides swapped.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except BadValueError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as cause:
        unknown = isinstance(cause, UnidentifiedImageError)
        reason = "no known kind of image" if unknown else str(cause)
        remedy = "Replace the file, or move it out of the dataset."
        found = error("unreadable-image", path, reason, "cannot be read", remedy)
        raise BadValueError(found) from cause


def _orientation(image: Image.Image) -> int:
    # The base method, because PNG's own decodes the whole image to look for EXIF data.
    return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation) or 1)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    width, height = image.size
    if tags := getattr(image, "tag_v2", None):
        # Whether a TIFF's size is already turned depends on Pillow's version.
        width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
    return (width, height) if _orientation(image) in _QUARTER_TURNS else (height, width)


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
