"""Measure an image as its labeller saw it, which is after its EXIF rotation."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from checkrail.core.codes import UNREADABLE_IMAGE
from checkrail.core.errors import BadValueError
from checkrail.core.io.images import load_if_cut_short, opened, upright_size
from checkrail.core.report import Report


class Measures(NamedTuple):
    height: int
    width: int
    bits: int
    """Of one value in the file."""


def measure(path: Path, report: Report, *, decode: bool) -> Measures | None:
    """None if the image is unusable.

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
    return Measures(*size, bits)


def look_alike(first: Path, second: Path) -> bool:
    """Whether two files show the same picture. True if one is damaged, which `measure` refuses."""
    small = []
    for path in (first, second):
        with suppress(BadValueError), opened(path) as image:
            thumbnail = ImageOps.exif_transpose(image).convert("L").resize((16, 16))
            small.append(np.asarray(thumbnail, int))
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
    tags = getattr(image, "tag_v2", None)
    if tags:
        return int(np.max(tags.get(ExifTags.Base.BitsPerSample, 1)))
    if image.mode == "F":
        return 32
    is_deep_grey = image.mode.startswith("I")
    is_deep_colour = ";16B" in str(getattr(image, "tile", ""))
    return 16 if is_deep_grey or is_deep_colour else 8
