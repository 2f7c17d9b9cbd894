"""Measure an image as its labeller saw it, which is after its EXIF rotation."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from checkrail.core.codes import UNREADABLE_IMAGE
from checkrail.core.errors import BadValueError
from checkrail.core.io.images import load_if_cut_short, opened, upright_size
from checkrail.core.report import Report
from checkrail.super_gradients import codes

_LEAST_LEVELS = 16
_IMAGES_LOOKED_AT = 64


def measure(path: Path, report: Report, *, decode: bool) -> tuple[int, int, int] | None:
    """Height, width and bits a value, or None if the image is unusable.

    `decode` reads the image to its end. Otherwise only one that may be cut short is read.
    """
    try:
        with opened(path) as image:
            size, bits = upright_size(image), _checked_bits(image, path)
            if decode:
                image.draft(None, (1, 1))
                image.load()
            else:
                # OpenCV paints the missing part of a JPEG grey, and its boxes would still train.
                load_if_cut_short(image, path)
    except BadValueError as refusal:
        report.reject(refusal.findings[0])
        return None
    return *size, bits


def look_alike(first: Path, second: Path) -> bool:
    """As one picture does in two formats. A damaged image is refused where it is measured."""
    small = []
    for path in (first, second):
        with suppress(BadValueError), opened(path) as image:
            small.append(
                np.asarray(ImageOps.exif_transpose(image).convert("L").resize((16, 16)), int)
            )
    return len(small) < 2 or bool(np.abs(small[0] - small[1]).max() <= 8)


def _checked_bits(image: Image.Image, path: Path) -> int:
    bits = bits_of(image)
    if bits > 16:
        raise UNREADABLE_IMAGE.refusal(
            place=path,
            problem=f"It has {bits} bits a value, which OpenCV cannot load for training.",
            remedy="Scale it to 0 to 255, and save it with 8 bits.",
            value=bits,
        )
    return bits


def bits_of(image: Image.Image) -> int:
    """The bits of one value in the file. Pillow's mode does not tell them for colour images."""
    if tags := getattr(image, "tag_v2", None):
        return int(np.max(tags.get(ExifTags.Base.BitsPerSample, 1)))
    if image.mode == "F":
        return 32
    return 16 if image.mode.startswith("I") or ";16B" in str(getattr(image, "tile", "")) else 8


def spare_bits(brightest: int) -> int:
    """The upper bits that a 16-bit image leaves unused, if it is of 8, 10, 12, 14 or 16 bits.

    The image alone decides, so that training, validation and `load_image` give the same pixels.
    """
    return min((16 - brightest.bit_length()) // 2 * 2, 8)


def check_contrast(deep_images: Sequence[Path], report: Report) -> None:
    """Refuse a split's 16-bit images if most lie in a narrow band, as a thermal camera's do.

    One image cannot tell, because a scene may simply be plain.
    """
    sample = deep_images[:: len(deep_images) // _IMAGES_LOOKED_AT + 1]
    flat = {}
    for path in sample:
        # A damaged image is refused where it is decoded for use.
        with suppress(BadValueError), opened(path) as image:
            if image.mode.startswith("I"):
                values = np.asarray(image)
                low, high = int(values.min()), int(values.max())
                if (high - low) >> (8 - spare_bits(high)) < _LEAST_LEVELS:
                    flat[path] = low, high
    if len(flat) > len(sample) / 2:
        path, (low, high) = next(iter(flat.items()))
        finding = codes.FLAT_IMAGE(
            place=path,
            problem=(
                f"Its values run only from {low:,} to {high:,}, which is under {_LEAST_LEVELS} "
                f"grey levels in 8 bits. So it is for {len(flat):,} of {len(sample):,} images."
            ),
            remedy="Scale the range that matters to 0 to 255, and save the images with 8 bits.",
            value=[low, high],
        )
        report.add(finding)
