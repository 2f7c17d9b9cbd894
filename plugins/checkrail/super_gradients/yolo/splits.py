"""Pair a split's images with their label files, and read both."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from checkrail.core.console.progress import progress
from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error, info, warning
from checkrail.core.report import Report
from checkrail.super_gradients.yolo.images import measure
from checkrail.super_gradients.yolo.label_files import LabelFormat, read_labels
from checkrail.super_gradients.yolo.label_kinds import Doubts

_IMAGE_SUFFIXES = {
    ".bmp",
    ".jpeg",
    ".jpg",
    ".jp2",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_COMPANIONS = {".txt", ".cache", ".npy", ".json", ".xml", ".yaml", ".db", ".ini"}
_IMAGES_LOOKED_AT = 64

Pair = tuple[Path, Path]


@dataclass(frozen=True)
class Sample:
    image: Path
    label_file: Path
    height: int
    width: int
    boxes: NDArray[np.float64]


def pair_folders(images: Path, labels: Path, report: Report) -> list[Pair]:
    """Each image under `images`, in order of name, with the label file that it should have."""
    pairs = []
    for path in _files(images):
        if path.suffix.lower() in _IMAGE_SUFFIXES:
            pairs.append((path, labels / path.relative_to(images).with_suffix(".txt")))
        elif path.suffix.lower() not in _COMPANIONS:
            problem, remedy = "is of no known image type, so it is left out", "Convert it to JPEG."
            report.add(warning("not-an-image", path, NO_VALUE, problem, remedy))
    if not pairs:
        problem = "holds no images" if images.is_dir() else "is not a folder"
        remedy = "Name a list of images in a data.yaml." if images.is_file() else "Check the path."
        raise BadValueError(error("no-images", images, NO_VALUE, problem, remedy))
    expected = {label for _, label in pairs}
    for path in _files(labels):
        if path.suffix.lower() == ".txt" and path not in expected and path.name != "classes.txt":
            problem, remedy = "has no image, so it is left out", "Restore or rename the image."
            report.add(warning("orphan-label", path, NO_VALUE, problem, remedy))
    return pairs


def read_split(
    pairs: Sequence[Pair], form: LabelFormat, report: Report, *, decode: bool = False
) -> list[Sample]:
    """`decode` reads each image to its end, where otherwise headers and a sample are enough."""
    if not any(label.exists() for _, label in pairs):
        problem = f"has a label file for none of the {len(pairs):,} images"
        remedy = "Give each image a .txt file of the same name there."
        raise BadValueError(error("no-labels", pairs[0][1].parent, NO_VALUE, problem, remedy))
    samples, doubts = [], Doubts()
    step = 1 if decode else len(pairs) // _IMAGES_LOOKED_AT + 1
    with progress("Reading labels", len(pairs), "image") as bar:
        for number, (image, label_file) in enumerate(pairs):
            bar.update()
            size = measure(image, report, decode=decode, look=number % step == 0)
            boxes: NDArray[np.float64] | None = np.zeros((0, 5))
            if not label_file.exists():
                problem = "has no label file, so it is used with no boxes"
                remedy = f"If it shows no object, say so with an empty {label_file.name}."
                report.add(warning("missing-label", image, NO_VALUE, problem, remedy))
            else:
                before = report.counts.total()
                boxes = read_labels(label_file, form, report, doubts)
                if boxes is not None and len(boxes) == 0 and report.counts.total() == before:
                    problem, remedy = "is empty", "The image is used with no boxes."
                    report.add(info("background-image", label_file, NO_VALUE, problem, remedy))
            if size is not None and boxes is not None:
                samples.append(Sample(image, label_file, *size, boxes))
    doubts.raise_if_no_polygons()
    return samples


def _files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)
