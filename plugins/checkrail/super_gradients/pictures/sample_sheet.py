"""One batch of `checked_yolo_train`, with its boxes and their class names."""

from __future__ import annotations

import logging
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from checkrail.core.console.plots import plot
from checkrail.core.findings import printable
from checkrail.core.io.outputs import Output
from checkrail.super_gradients.loaders import checked_yolo_train

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ROWS, _COLUMNS = 2, 3
_COLOURS = list(TABLEAU_COLORS)
# Room for the name above a box at an image's top.
_GAP_PIXELS = 28
_INCHES_PER_IMAGE = 4
_LONGEST_NAME = 24


def draw_samples(output: Output, data_yaml: Path, names: Sequence[str]) -> None:
    images, targets = training_batch(data_yaml)
    height, width = images.shape[1:3]
    with plot(output, (_COLUMNS * _INCHES_PER_IMAGE, _ROWS * _INCHES_PER_IMAGE)) as axes:
        for number, image in enumerate(images):
            row, column = divmod(number, _COLUMNS)
            left, top = column * (width + _GAP_PIXELS), row * (height + _GAP_PIXELS)
            axes.imshow(image, extent=(left, left + width, top + height, top))
            _draw_boxes(axes, targets[targets[:, 0] == number, 1:], (left, top), names)
        axes.set_xlim(-_GAP_PIXELS, _COLUMNS * (width + _GAP_PIXELS))
        axes.set_ylim(_ROWS * (height + _GAP_PIXELS), -_GAP_PIXELS)
        axes.set_axis_off()


def training_batch(data_yaml: Path) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """RGB images, and rows of `image, class, cx, cy, w, h`. The same data gives the same batch."""
    size = _ROWS * _COLUMNS
    # `check` changes no file, and reports by itself what the loader would log.
    dataset_params = {"data_yaml": str(data_yaml), "cache_images": False}
    loader_params = {"batch_size": size, "min_samples": size, "num_workers": 0, "pin_memory": False}
    logging.disable(logging.WARNING)
    try:
        loader = checked_yolo_train(dataset_params, loader_params)
    finally:
        logging.disable(logging.NOTSET)
    random.seed(0)
    np.random.seed(0)
    images, targets = next(iter(loader))
    bgr = images.permute(0, 2, 3, 1).numpy().astype(np.uint8)
    return bgr[..., ::-1], targets.double().numpy()


def _draw_boxes(
    axes: Axes, boxes: NDArray[np.float64], origin: tuple[int, int], names: Sequence[str]
) -> None:
    """Draw one image's rows of `class, cx, cy, w, h`.

    A name on every box would hide a crowd's objects. So only the largest box of each class is
    named, unless another class in the image has the same colour.
    """
    labels = boxes[:, 0].astype(int).tolist()
    classes_by_colour = Counter(_colour(label) for label in set(labels))
    named = set()
    for row in np.argsort(-boxes[:, 3] * boxes[:, 4], kind="stable"):
        label = labels[row]
        colour = _colour(label)
        _, x, y, width, height = boxes[row]
        left, top = origin[0] + x - width / 2, origin[1] + y - height / 2
        axes.add_patch(Rectangle((left, top), width, height, fill=False, edgecolor=colour))
        if label not in named or classes_by_colour[colour] > 1:
            named.add(label)
            name = printable(names[label])[:_LONGEST_NAME]
            tag = {"facecolor": colour, "linewidth": 0, "pad": 1}
            axes.text(left, top, name, color="white", va="bottom", bbox=tag, in_layout=False)


def _colour(label: int) -> str:
    return _COLOURS[label % len(_COLOURS)]
