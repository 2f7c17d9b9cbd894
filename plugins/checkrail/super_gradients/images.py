"""Images for `model.predict`."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

from checkrail.core.options import Options
from checkrail.super_gradients.pixels.decoding import read_rgb
from checkrail.super_gradients.yolo.bit_depth import checked_image_bits


def load_image(path: str | os.PathLike[str], image_bits: int | None = None) -> NDArray[np.uint8]:
    """An image as training and validation see it, in the RGB order that `model.predict` takes.

    Given a path, `predict` ignores the EXIF rotation and sees a 16-bit image as white.

    Args:
        path: An image file.
        image_bits: For a 16-bit file, the dataset's `image_bits`. It may be left out only if the
            image's values need all 16 bits.

    Examples:
        >>> load_image("data/valid/images/001.png").shape
        (128, 128, 3)
    """
    with Options("load_image") as options:
        file = options.path("path", path)
        image_bits = checked_image_bits(image_bits, options)
    # `predict` opens a path with Pillow, and neither turns it nor scales it.
    # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/utils/media/image.py
    return read_rgb(file, image_bits)
