"""Pair a split's images with their label files, and read both."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from checkrail.core.console.progress import progress
from checkrail.core.report import Report
from checkrail.super_gradients import codes
from checkrail.super_gradients.yolo import class_lists
from checkrail.super_gradients.yolo.bit_depth import check_bit_depth
from checkrail.super_gradients.yolo.images import look_alike, measure
from checkrail.super_gradients.yolo.label_files import LabelFormat, read_labels
from checkrail.super_gradients.yolo.label_kinds import LabelEvidence

_IMAGE_SUFFIXES = set(".bmp .jpeg .jpg .jp2 .pgm .png .ppm .tif .tiff .webp".split())
# Files that tools leave among the images.
_COMPANIONS = {".txt", ".cache", ".npy", ".json", ".xml", ".yaml", ".db", ".ini"}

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
    candidates = {
        path: labels / path.relative_to(images).with_suffix(".txt")
        for path in _files(images)
        if path.suffix.lower() not in _COMPANIONS
    }
    label_files = {path for path in _files(labels) if path.suffix.lower() == ".txt"}
    claimed = {
        label for path, label in candidates.items() if path.suffix.lower() in _IMAGE_SUFFIXES
    }
    orphans = label_files - claimed
    pairs = []
    for path, label in candidates.items():
        # A file with labels of its own is meant as an image. It is refused if it does not decode.
        if path.suffix.lower() in _IMAGE_SUFFIXES or label in orphans:
            pairs.append((path, label))
            orphans.discard(label)
        else:
            finding = codes.NOT_AN_IMAGE(
                place=path,
                problem="It is of no known image type and has no labels, so it is left out.",
                remedy="If it is an image, convert it to JPEG.",
            )
            report.add(finding)
    if not pairs:
        problem, remedy = "It is not a folder.", "Check the path."
        if images.is_dir():
            problem = "It holds no images."
        elif images.is_file():
            remedy = "Name a list of images in a data.yaml."
        raise codes.NO_IMAGES.refusal(place=images, problem=problem, remedy=remedy)
    if not orphans:
        return pairs
    misnamed = _report_orphans(sorted(orphans), pairs, report)
    return [(image, label) for image, label in pairs if image not in misnamed]


def _report_orphans(orphans: list[Path], pairs: list[Pair], report: Report) -> set[Path]:
    """Returns the images whose labels are among the orphans. They must not pass for background."""
    unlabelled: dict[tuple[Path | None, str], Pair] = {}
    for image, label in pairs:
        if not os.path.lexists(label):
            # Folders of video frames repeat file names. So if the label's folder exists, only an
            # orphan in that folder counts. Otherwise one in any folder does.
            folder = label.parent if label.parent.is_dir() else None
            for name in (image.stem, image.name):
                unlabelled[folder, _normalized(name)] = image, label
    misnamed = set()
    for orphan in orphans:
        name = _normalized(orphan.stem)
        pair = unlabelled.get((orphan.parent, name)) or unlabelled.get((None, name))
        if pair is not None:
            image, label = pair
            misnamed.add(image)
            finding = codes.LABEL_MISNAMED(
                place=orphan,
                problem=f"It has no image, and {image} has no label file.",
                remedy=f"Move it to {label}, or put an empty file there if they are unrelated.",
            )
            report.reject(finding)
        elif orphan.name != class_lists.FILE_NAME:
            finding = codes.ORPHAN_LABEL(
                place=orphan,
                problem="It has no image, so it is left out.",
                remedy="Restore or rename the image.",
            )
            report.add(finding)
    return misnamed


def _normalized(name: str) -> str:
    """Without what exports change: letter case, accents' encoding, `%20` and Label Studio's id."""
    plain = unicodedata.normalize("NFC", unquote(name)).lower()
    return re.sub(r"^[0-9a-f]{8}(-|__)", "", plain)


def _without_namesakes(pairs: Sequence[Pair], report: Report) -> list[Pair]:
    """`a.jpg` and `a.png` share `a.txt`, which is right only if they show the same."""
    first: dict[Path, Path] = {}
    doubtful = set()
    for image, label in pairs:
        other = first.setdefault(label, image)
        if other != image and os.path.lexists(label) and not look_alike(other, image):
            doubtful.add(label)
            finding = codes.LABEL_MISNAMED(
                place=label,
                problem=f"It would label both {other.name} and {image.name}, which differ.",
                remedy="Rename one of them.",
            )
            report.reject(finding)
    return [(image, label) for image, label in pairs if label not in doubtful]


def read_split(
    pairs: Sequence[Pair],
    form: LabelFormat,
    report: Report,
    *,
    image_bits: int | None,
    decode: bool = False,
) -> list[Sample]:
    """`decode` reads each image to its end, where otherwise its header is enough."""
    if pairs and not any(os.path.lexists(label) for _, label in pairs):
        raise codes.NO_LABELS.refusal(
            place=pairs[0][1].parent,
            problem=f"It has a label file for none of the {len(pairs):,} images.",
            remedy="Give each image a .txt file of the same name there.",
        )
    samples = []
    deep_images = []
    evidence = LabelEvidence()
    errors_before = report.total("error")
    pairs = _without_namesakes(pairs, report)
    with progress("Reading labels", len(pairs), "image") as bar:
        for image, label_file in pairs:
            bar.update()
            measures = measure(image, report, decode=decode)
            boxes = _boxes(image, label_file, form, report, evidence)
            if measures is not None and boxes is not None:
                height, width, bits = measures
                samples.append(Sample(image, label_file, height, width, boxes))
                if bits > 8:
                    deep_images.append(image)
    evidence.raise_if_no_polygons()
    evidence.raise_if_no_centres()
    # Errors in the lines say better why no box is left.
    has_boxes = any(len(sample.boxes) for sample in samples)
    if samples and not has_boxes and report.total("error") == errors_before:
        raise codes.NO_LABELS.refusal(
            place=pairs[0][1].parent,
            problem=f"It has no usable box for any of the {len(samples):,} images.",
            remedy=(
                "Export the labels again. To add images with no objects, list their folder "
                "beside a labelled one in data.yaml."
            ),
        )
    check_bit_depth(deep_images, image_bits, report, read_all=decode)
    return samples


def _boxes(
    image: Path, label_file: Path, form: LabelFormat, report: Report, evidence: LabelEvidence
) -> NDArray[np.float64] | None:
    # A broken link is a label file that cannot be read, and not a missing one.
    if not os.path.lexists(label_file):
        finding = codes.MISSING_LABEL(
            place=image,
            problem="It has no label file, so it is used with no boxes.",
            remedy=f"If it shows no object, say so with an empty {label_file.name}.",
        )
        report.add(finding)
        return np.zeros((0, 5))
    findings_before = report.counts.total()
    boxes = read_labels(label_file, form, report, evidence)
    if boxes is not None and len(boxes) == 0 and report.counts.total() == findings_before:
        finding = codes.BACKGROUND_IMAGE(
            place=label_file, problem="It is empty.", remedy="The image is used with no boxes."
        )
        report.add(finding)
    return boxes


def _files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)
