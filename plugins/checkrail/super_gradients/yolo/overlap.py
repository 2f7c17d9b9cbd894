"""Find validation images that are also training images."""

from __future__ import annotations

import filecmp
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from checkrail.core.findings import VALUE, warning
from checkrail.core.io.files import reading
from checkrail.core.report import Report

_PIECE_BYTES = 4096


def warn_of_overlap(
    split: str, held_out: Iterable[Path], training: Iterable[Path], report: Report
) -> None:
    """Copies count, under any name. Only files of equal size are opened."""
    sizes = {image: image.stat().st_size for image in held_out if image.is_file()}
    wanted, alike = set(sizes.values()), defaultdict(list)
    for image in training:
        if image.is_file() and (size := image.stat().st_size) in wanted:
            alike[size, _piece(image, size)].append(image)
    wanted = {size for size, _ in alike}
    shared = [
        image
        for image, size in sizes.items()
        if size in wanted
        and any(
            filecmp.cmp(image, other, shallow=False)
            for other in alike.get((size, _piece(image, size)), ())
        )
    ]
    if shared:
        problem = f"shares {VALUE} of its {len(sizes):,} images with train, such as {shared[0]}"
        remedy = "Its scores will be too high. Keep each image in one split."
        place = f"the {split} split"
        report.add(warning("split-overlap", place, len(shared), problem, remedy))


def _piece(path: Path, size: int) -> int:
    with reading(path), path.open("rb") as file:
        file.seek(size // 2)
        return hash(file.read(_PIECE_BYTES))
