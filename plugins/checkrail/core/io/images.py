"""Open an image, and tell its size from its header."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

from checkrail.core import codes
from checkrail.core.errors import BadValueError

_QUARTER_TURNS = (5, 6, 7, 8)
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Turns a failure to read the image, also inside the block, into a refusal."""
    try:
        # From a file object, as Pillow would memory-map a turned TIFF with its sides swapped.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except BadValueError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as cause:
        unknown = isinstance(cause, UnidentifiedImageError)
        reason = "no known kind of image" if unknown else str(cause)
        raise codes.UNREADABLE_IMAGE.refusal(
            place=path,
            problem=f"The image cannot be read ({reason}).",
            remedy="Replace the file, or move it out of the dataset.",
            value=reason,
        ) from cause


def orientation(image: Image.Image) -> int:
    # The base method, because PNG's own decodes the whole image to look for EXIF data.
    return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation) or 1)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width after the EXIF rotation."""
    width, height = image.size
    tags = getattr(image, "tag_v2", None)
    if tags:
        # Whether a TIFF's size is already turned depends on Pillow's version.
        width, height = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
    if orientation(image) in _QUARTER_TURNS:
        return width, height
    return height, width


def load_if_cut_short(image: Image.Image, path: Path) -> None:
    """Raise if an image is cut short. Only a file that lacks its format's ending is decoded."""
    ending = _ENDINGS.get(str(image.format))
    if ending is not None:
        with path.open("rb") as file:
            file.seek(-len(ending), os.SEEK_END)
            if file.read() == ending:
                return
    image.draft(None, (1, 1))
    image.load()
