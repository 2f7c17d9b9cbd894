"""Hold the class names to the classes.txt that labelImg and Label Studio write with labels."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from checkrail.core.findings import quoted
from checkrail.core.io.files import read_text
from checkrail.core.report import Report
from checkrail.super_gradients import codes

FILE_NAME = "classes.txt"
_MAX_BYTES = 64 * 2**20


def moved_name(listed: Sequence[str], names: Sequence[str]) -> tuple[int, int] | None:
    """The first class that the two lists number differently: its number in each.

    A name that is in only one of them is no such class, as a user may rename classes.
    """
    numbers = {name.casefold(): number for number, name in enumerate(names)}
    for number, name in enumerate(listed):
        is_in_place = number < len(names) and names[number].casefold() == name.casefold()
        if not is_in_place and name.casefold() in numbers:
            return number, numbers[name.casefold()]
    return None


def check_class_lists(
    root: Path, label_files: Sequence[Path], names: Sequence[str], report: Report
) -> None:
    """Look beside the label files, around a folder called `labels`, and in the dataset's `root`."""
    folders = {root}
    for folder in {path.parent for path in label_files}:
        folders.add(folder)
        if "labels" in (folder.name, folder.parent.name):
            folders.add(folder.parent)
    # An image may be called classes.jpg.
    lists = {folder / FILE_NAME for folder in folders} - set(label_files)
    for path in sorted(lists):
        if path.is_file():
            _check_list(path, names, report)


def _check_list(path: Path, names: Sequence[str], report: Report) -> None:
    lines = read_text(path, _MAX_BYTES).splitlines()
    listed = [line.strip() for line in lines if line.strip()]
    moved = moved_name(listed, names)
    if moved is not None:
        in_file, in_names = moved
        finding = codes.CLASS_ORDER(
            place=path,
            problem=(
                f"It makes {quoted(listed[in_file])} class {in_file}, "
                f"but in the names {quoted(list(names))} that is class {in_names}."
            ),
            remedy="Put the names in this file's order, or delete the file if it is out of date.",
            value=listed[in_file],
        )
        report.add(finding)
    elif any(old != new for old, new in zip(listed, names, strict=False)):
        finding = codes.CLASSES_RENAMED(
            place=path,
            problem=f"It calls the classes {quoted(listed)}.",
            remedy=f"They keep their numbers, and are called {quoted(list(names))}.",
            value=listed,
        )
        report.add(finding)
