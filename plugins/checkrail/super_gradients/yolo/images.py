"""Measure and read an image as its labeller saw it, which is after its EXIF rotation."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from checkrail.core.codes import UNREADABLE_IMAGE
from checkrail.core.errors import BadValueError
from checkrail.core.io.images import opened, orientation, upright_size
from checkrail.core.report import Report
from checkrail.super_gradients import codes

# Training keeps the upper 8 of 16 bits, so that 14-bit data stays below this.
_DARK = 64
_IMAGES_LOOKED_AT = 64


def measure(path: Path, report: Report, *, decode: bool) -> tuple[int, int, int] | None:
    """Height, width and bits a value, or None if the image is unusable.

    `decode` reads the image to its end, where otherwise the header is enough.
    """
    try:
        with opened(path) as image:
            size, bits = upright_size(image), _bits(image)
            if bits > 16:
                raise UNREADABLE_IMAGE.refusal(
                    place=path,
                    problem=f"It has {bits} bits a value, which OpenCV cannot load for training.",
                    remedy="Scale it to 0 to 255, and save it with 8 bits.",
                    value=bits,
                )
            if decode:
                image.draft(None, (1, 1))
                image.load()
    except BadValueError as refusal:
        report.reject(refusal.findings[0])
        return None
    return *size, bits


def check_contrast(deep_images: Sequence[Path], report: Report, *, all_of_them: bool) -> None:
    """Refuse a split's 16-bit images if most use few of their bits, as a 12-bit camera's do.

    One image cannot tell, because a scene may simply be dark.
    """
    sample = deep_images[:: len(deep_images) // _IMAGES_LOOKED_AT + 1]
    dark = {}
    for path in deep_images if all_of_them else sample:
        # A damaged image is refused where it is decoded for use.
        with suppress(BadValueError), opened(path) as image:
            if (brightest := int(_rgb(image).max())) < _DARK:
                dark[path] = brightest
    # The verdict rests on the sample alone, so that `check` and training agree.
    mostly_dark = sum(path in dark for path in sample) > len(sample) / 2
    code = codes.DARK_IMAGE if mostly_dark else codes.DIM_IMAGE
    for path, brightest in dark.items():
        finding = code(
            place=path,
            problem=f"It uses few of its 16 bits, so training sees at most {brightest} of 255.",
            remedy="Scale images of 10 to 14 bits to the full range, or save them with 8 bits.",
            value=brightest,
        )
        report.add(finding)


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
