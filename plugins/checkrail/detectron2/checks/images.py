"""Which of a dataset's images detectron2's mapper would fail on."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128

from checkrail.core.codes import LABEL_CLASS, MISSING_IMAGE, UNREADABLE_IMAGE
from checkrail.core.console.progress import progress
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding, quoted
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.images import load_if_cut_short, opened, orientation, upright_size
from checkrail.core.io.outputs import atomic_write
from checkrail.detectron2 import codes
from checkrail.detectron2.coco.sizes import file_states, measured
from checkrail.detectron2.codes import logger
from checkrail.detectron2.storage.summary import Summary

_FILE = "verdicts.json"
# Most of the wait is for the disk or the network, and not for the interpreter.
_THREADS, _IMAGES_A_TASK = 8, 256


def all_missing(summary: Summary) -> bool:
    """Whether no image exists. `faulty_images` would spend a kilobyte on each to say so."""
    files = (file for file in summary.files if file is not None)
    return all(_is_local(file) and not os.path.isfile(file) for file in files)


def faulty_images(name: str, summary: Summary) -> dict[int, Finding]:
    """The fault of each image that has one, by the image's number."""

    def fault_of(number: int) -> Finding | None:
        return image_fault(name, Path(str(summary.files[number])), *summary.sizes[number].tolist())

    return _verdicts(name, summary, fault_of, [summary.files])


def faulty_labels(name: str, summary: Summary, classes: int, ignored: int) -> dict[int, Finding]:
    """The same, for the label images of semantic segmentation."""

    def fault_of(number: int) -> Finding | None:
        # `load_sem_seg` gives its records no size, so the labels are held against the image's own.
        size = summary.sizes[number].tolist()
        if not all(size):
            size = measured(summary.files[number] or "", *size)
        path = Path(str(summary.label_files[number]))
        return _label_fault(name, path, size, classes, ignored)

    return _verdicts(
        name, summary, fault_of, [summary.label_files, summary.files], classes, ignored
    )


def _verdicts(
    name: str,
    summary: Summary,
    fault_of: Callable[[int], Finding | None],
    columns: Sequence[Sequence[str | None]],
    *limits: int,
) -> dict[int, Finding]:
    """Checks each image that has a local file in the first of `columns`.

    The result is cached until a file in any of them changes, or a size or one of `limits` does.
    """
    numbers = [n for n, file in enumerate(columns[0]) if _is_local(file)]
    if not numbers:
        return {}
    files = [column[n] or "" for column in columns for n in numbers]

    def faults_from(start: int) -> list[Finding | None]:
        return [fault_of(number) for number in numbers[start : start + _IMAGES_A_TASK]]

    def build(entry: Entry) -> None:
        found: list[Finding | None] = []
        with (
            ThreadPoolExecutor(_THREADS) as pool,
            progress("Checking images", len(numbers), "image") as bar,
        ):
            for faults in pool.map(faults_from, range(0, len(numbers), _IMAGES_A_TASK)):
                found += faults
                bar.update(len(faults))
        verdicts = {n: fault.to_json() for n, fault in zip(numbers, found, strict=True) if fault}
        # Another user, or this one a moment later, may be able to read what this one cannot.
        if any(fault is not None and _is_os_error(fault) for fault in found):
            entry.is_cached = False
        with atomic_write(entry.folder / _FILE) as file:
            file.write(json.dumps(verdicts).encode())

    digest = xxh3_128(ascii((numbers, files, limits)).encode() + summary.sizes[numbers].tobytes())
    digest.update(file_states(files))
    entry = cached(
        "image-verdicts",
        build,
        sources=[name, os.path.abspath(os.path.dirname(files[0])), str(len(limits))],
        content=digest.hexdigest(),
        logger=logger,
    )
    verdicts = json.loads((entry.folder / _FILE).read_bytes())
    return {int(number): Finding(**fields) for number, fields in verdicts.items()}


def _is_local(file: str | None) -> bool:
    return bool(file and "://" not in file)


def _is_os_error(fault: Finding) -> bool:
    return fault.code == UNREADABLE_IMAGE.name and "Errno" in fault.problem


def image_fault(place: str, path: Path, height: float, width: float) -> Finding | None:
    """A height and width of 0 stand for none."""
    name = quoted(str(path))
    if not os.path.isfile(path):
        return MISSING_IMAGE(
            place=place,
            problem=f"{name} does not exist.",
            remedy="Restore the file, or correct file_name or the images' folder.",
            value=str(path),
        )
    try:
        with opened(path) as image:
            real, turned, mode = upright_size(image), orientation(image) != 1, image.mode
            load_if_cut_short(image, path)
    except CheckrailError as refusal:
        return refusal.findings[0]
    if (height or width) and real != (height, width):
        problem = f"{name} is listed as {width} x {height}, but loads as {real[1]} x {real[0]}."
        remedy = "Correct width and height, and check the labels against the image."
        if turned and real == (width, height):
            remedy = "detectron2 applies its EXIF rotation. Remove that, or label the turned image."
        return codes.IMAGE_SIZE(place=place, problem=problem, remedy=remedy, value=str(path))
    # The modes I, I;16 and F are those with 16 or 32 bits a value.
    if mode[0] in "IF":
        return codes.IMAGE_DEPTH(
            place=place,
            problem=f"{name} has over 8 bits a value, which detectron2 clips to white.",
            remedy="Scale it to 8 bits, or read it in a mapper of your own.",
            value=str(path),
        )
    return None


def _label_fault(
    place: str, path: Path, size: Sequence[float], classes: int, ignored: int
) -> Finding | None:
    fault = image_fault(place, path, *size)
    if fault is not None and fault.code == codes.IMAGE_SIZE.name:
        return codes.IMAGE_SIZE(
            place=place,
            problem=f"The labels {quoted(str(path))} do not have their image's size, "
            f"{size[1]} x {size[0]}.",
            remedy="Save them at that size.",
            value=str(path),
        )
    if fault is not None and fault.code != codes.IMAGE_DEPTH.name:
        return fault
    try:
        with opened(path) as image:
            # detectron2 reads them as grey, whatever they hold.
            counts = image.convert("L").histogram()
    except CheckrailError as refusal:
        return refusal.findings[0]
    beyond = [label for label in range(classes, len(counts)) if counts[label] and label != ignored]
    if not beyond:
        return None
    return LABEL_CLASS(
        place=place,
        problem=f"{quoted(str(path))} has the label {beyond[-1]}, but the model has {classes:,} "
        f"classes and ignores {ignored}.",
        remedy="Correct SEM_SEG_HEAD.NUM_CLASSES, or save the class numbers as a grey PNG.",
        value=beyond[-1],
    )
