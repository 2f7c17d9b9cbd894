"""Images for `model.predict`."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

from checkrail.core.options import Options
from checkrail.super_gradients.pixels.decoding import read_rgb


def load_image(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    """An image as training and validation see it, in the RGB order that `model.predict` takes.

    Given a path, `predict` ignores the EXIF rotation and sees a 16-bit image as white.

    Args:
        path: An image file.

    Example:
        >>> load_image("data/valid/images/001.png").shape
        (128, 128, 3)
    """
    with Options("load_image") as options:
        file = options.path("path", path)
    return read_rgb(file)
