"""`load_coco_json`, streamed into a cached store."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from checkrail.detectron2.callers import frames
from checkrail.detectron2.callers.read_only import SharedRecords
from checkrail.detectron2.coco.copies import path_for_evaluators
from checkrail.detectron2.datasets.coco_stores import PathLike, coco_store
from checkrail.detectron2.serialized_list import view_of
from checkrail.detectron2.storage.store import Store

# The user's own json_file, by the path of the corrected copy that stands for it.
_original_of: dict[PathLike, PathLike] = {}


def load_coco(
    json_file: PathLike,
    image_root: PathLike,
    dataset_name: str | None = None,
    extra_annotation_keys: Sequence[str] | None = None,
    *,
    skip_bad: bool = False,
) -> Sequence[dict[str, Any]]:
    """The records of `load_coco_json`, checked, cached by content and memory-mapped.

    A write into a record raises. Inside a dataset function, the result is a plain list instead.

    Args:
        json_file: A COCO annotation file.
        image_root: The folder that its file names are relative to.
        dataset_name: As for `load_coco_json`: it sets that dataset's classes in `MetadataCatalog`,
            and numbers the categories from 0.
        extra_annotation_keys: Further keys to keep in each annotation.
        skip_bad: Leave out, count and log the entries that would otherwise raise.

    Examples:
        >>> records = load_coco("data/train/coco.json", "data/train/images")
        >>> records[0]["file_name"]
        'data/train/images/001.png'
    """
    store = coco_store(json_file, image_root, dataset_name, extra_annotation_keys, skip_bad)
    if dataset_name is not None:
        _point_evaluators(dataset_name, store)
    if frames.is_inside_dataset_function():
        return list(view_of(store))
    return SharedRecords(view_of(store))


def _point_evaluators(dataset_name: str, store: Store) -> None:
    """If the dataset's `json_file` is this file, and would be misread, name a corrected copy."""
    from detectron2.data import MetadataCatalog

    metadata = MetadataCatalog.get(dataset_name)
    current = vars(metadata).get("json_file")
    if current is None:
        return
    given = _original_of.get(current, current)
    if str(Path(given).resolve()) != store.metadata["source"]:
        return
    path = path_for_evaluators(given, store.metadata)
    if path != os.fspath(current):
        _original_of[path] = given
        # Metadata refuses a second value for a key.
        del metadata.json_file
        metadata.json_file = path
