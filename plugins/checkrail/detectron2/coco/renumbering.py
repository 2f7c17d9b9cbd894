"""Give a test set's file the categories of the training set's, matched by name."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from checkrail.core.findings import quoted
from checkrail.core.io.files import reading
from checkrail.core.io.json_stream import JsonStream
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.coco.entries import Id
from checkrail.detectron2.coco.reader import CocoFile
from checkrail.detectron2.coco.rules import Fields


@dataclass(frozen=True)
class Renumbering:
    source: Path
    categories: list[Fields]
    new_ids: dict[Id, Id]
    """By the old id. A category that has no annotation and no match is not in it."""


def class_key(name: object) -> str:
    """Names that differ only in letter case, or in spaces at their ends, are one class."""
    return str(name).strip().casefold()


def renumbering(coco: CocoFile, other_file: Path, report: Report) -> Renumbering:
    categories = _read_categories(other_file, coco, report)
    ids_by_name = defaultdict(list)
    for category in categories:
        ids_by_name[class_key(category["name"])].append(category["id"])
    own_names = [class_key(name) for name in coco.categories.values()]
    if own_names == [class_key(category["name"]) for category in categories]:
        # Equal lists settle even two classes of one name.
        pairs = zip(coco.categories, categories, strict=True)
        return Renumbering(other_file, categories, {old: new["id"] for old, new in pairs})
    new_ids = {}
    for old_id, count in zip(coco.category_order, coco.annotations_by_category(), strict=True):
        name = coco.categories[old_id]
        matches = ids_by_name[class_key(name)]
        if len(matches) == 1:
            new_ids[old_id] = matches[0]
        elif count:
            finding = codes.METADATA_CONFLICT(
                place=other_file,
                problem=f"It has {len(matches)} classes called {quoted(name)}, "
                f"so {count:,} annotations cannot be matched to one.",
                remedy="Give each class one name, which is the same in both files.",
                value=name,
            )
            report.add(finding)
    return Renumbering(other_file, categories, new_ids)


def _read_categories(path: Path, like: CocoFile, report: Report) -> list[Fields]:
    categories: dict[Id, Fields] = {}
    with reading(path), path.open("rb") as file:
        stream = JsonStream(file, path)
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            if stream.peek() != "[":
                stream.value()
                continue
            for position, fields in enumerate(chain.from_iterable(stream.batches())):
                if key == "categories":
                    entry = like.entry_type(fields, path, "category", position, report)
                    categories.setdefault(entry.identifier("id"), fields | {"name": entry.name()})
    return list(categories.values())
