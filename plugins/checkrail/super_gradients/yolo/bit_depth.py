"""How many bits of a 16-bit file count. Cameras of 10, 12 and 14 bits write such files too.

Training takes the upper 8 of those bits. The number must be the same for every image, or a dark
frame would come out brighter than a light one. Dark 16-bit images look just like light 12-bit ones,
so only values that need all 16 bits settle it. Otherwise the user is asked.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from checkrail.core.errors import BadValueError
from checkrail.core.io.images import opened
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.super_gradients import codes

ALL_BITS = 16

_USUAL_DEPTHS = (8, 10, 12, 14, ALL_BITS)
_LEAST_GREY_LEVELS = 16
_IMAGES_LOOKED_AT = 64
# The brightest thousandth of an image may be a sensor's hot pixels.
_BRIGHT_QUANTILE = 0.999


@dataclass(frozen=True)
class _Values:
    low: int
    bright: int
    high: int
    is_grey: bool


def checked_image_bits(given: object, options: Options) -> int | None:
    if given is None:
        return None
    return options.integer("image_bits", given, minimum=8, maximum=ALL_BITS)


def check_bit_depth(
    images: Sequence[Path], image_bits: int | None, report: Report, *, read_all: bool = False
) -> None:
    """Refuse a split's 16-bit `images` if their depth is unknown, wrong or leaves no contrast."""
    if not read_all:
        images = images[:: len(images) // _IMAGES_LOOKED_AT + 1]
    values = {}
    for path in images:
        # A damaged image is refused where it is decoded for use.
        with suppress(BadValueError):
            values[path] = _values_of(path)
    if values and _check_brightest(values, image_bits, report):
        _check_contrast(values, image_bits or ALL_BITS, report)


def check_one_image(path: Path, image_bits: int | None, report: Report) -> None:
    """The contrast is not checked, because one scene may simply be plain."""
    _check_brightest({path: _values_of(path)}, image_bits, report)


def _values_of(path: Path) -> _Values:
    with opened(path) as image:
        is_grey = image.mode.startswith("I")
        if is_grey:
            pixels = np.asarray(image)
        else:
            # Of a colour image, Pillow gives the upper 8 bits.
            pixels = np.asarray(image.convert("RGB")).astype(np.uint16) << 8
    bright = np.quantile(pixels, _BRIGHT_QUANTILE, method="lower")
    return _Values(int(pixels.min()), int(bright), int(pixels.max()), is_grey)


def _check_brightest(
    values: Mapping[Path, _Values], image_bits: int | None, report: Report
) -> bool:
    """Returns whether the depth is known and holds the values."""
    path = max(values, key=lambda path: values[path].bright)
    bright = values[path].bright
    needed = next(bits for bits in _USUAL_DEPTHS if bright < 2**bits)
    if image_bits is None and needed < ALL_BITS:
        problem = (
            f"It is a 16-bit file whose values fit in {needed} bits, and none that was read is "
            f"brighter. It may be from a camera of {needed} bits, or be a dark image."
        )
    elif image_bits is not None and bright >= 2**image_bits:
        problem = f"Its values reach {bright:,}, which is more than {image_bits} bits hold."
    else:
        return True
    finding = codes.IMAGE_BITS(
        place=path,
        problem=problem,
        remedy=(
            f"Give the camera's depth, such as `image_bits: {needed}`, in data.yaml or "
            "dataset_params, and the same to load_image."
        ),
        value=bright,
    )
    report.add(finding)
    return False


def _check_contrast(values: Mapping[Path, _Values], image_bits: int, report: Report) -> None:
    """Refuse images of which most lie in a narrow band, as a thermal camera's do."""
    flat = [
        path
        for path, own in values.items()
        if own.is_grey and (own.high - own.low) >> (image_bits - 8) < _LEAST_GREY_LEVELS
    ]
    if len(flat) > len(values) / 2:
        first = values[flat[0]]
        finding = codes.FLAT_IMAGE(
            place=flat[0],
            problem=(
                f"Its values run only from {first.low:,} to {first.high:,}, which is under "
                f"{_LEAST_GREY_LEVELS} grey levels in 8 bits. "
                f"So it is for {len(flat):,} of {len(values):,} images."
            ),
            remedy="Scale the range that matters to 0 to 255, and save the images with 8 bits.",
            value=[first.low, first.high],
        )
        report.add(finding)
