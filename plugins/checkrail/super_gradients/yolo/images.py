"""Measure an image as its labeller saw it, which is after its EXIF rotation."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from checkrail.core.codes import UNREADABLE_IMAGE
from checkrail.core.errors import BadValueError
from checkrail.core.io.images import load_if_cut_short, opened, upright_size
from checkrail.core.report import Report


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
