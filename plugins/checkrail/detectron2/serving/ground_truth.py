"""The `json_file` that evaluators get: the user's own if it is sound, or else a corrected copy."""

from __future__ import annotations

import json
import os
from pathlib import Path

import numpy as np

from checkrail.core.errors import CheckrailError
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.images import opened, upright_size
from checkrail.core.io.outputs import atomic_write
from checkrail.detectron2.checks.images import faulty_images
from checkrail.detectron2.coco.copies import path_for_evaluators
from checkrail.detectron2.codes import logger
from checkrail.detectron2.datasets.coco_stores import PathLike, coco_store
from checkrail.detectron2.datasets.datasets_file import Mix, Wrapped
from checkrail.detectron2.datasets.sources import (
    SOURCES,
    Record,
    data,
    has_own_loader,
    open_store,
    registered_metadata,
    skips_bad,
)
from checkrail.detectron2.serialized_list import view_of
from checkrail.detectron2.storage.store import Store
from checkrail.detectron2.storage.summary import Summary

_FILE = "converted.json"
_SCRATCH_NAME = "checkrail-is-converting"


def json_file_of(name: str, given: PathLike | None) -> str | None:
    """None leaves the registered value, or its absence, as it is."""
    source = SOURCES[name]
    if isinstance(source, Mix):
        return None
    if given is None:
        if isinstance(source, Wrapped) and source.dataset in data().DatasetCatalog:
            return _converted(name)
        return None
    if "://" not in str(given) and not os.path.exists(given):
        return None
    if has_own_loader(name):
        return _beside_own_loader(name, given)
    store = open_store(name)
    return path_for_evaluators(given, store.metadata, _skipped(name, store))


def _beside_own_loader(name: str, json_file: PathLike) -> str | None:
    metadata, skipped = registered_metadata(name), []
    if skips_bad(name):
        skipped = _skipped(name, open_store(name))
    kind = "lvis" if metadata.get("evaluator_type") == "lvis" else "coco"
    try:
        store = coco_store(json_file, metadata.get("image_root") or "", None, file_format=kind)
        return path_for_evaluators(json_file, store.metadata, skipped)
    except CheckrailError:
        # Its own loader and evaluator may still be able to read such a file.
        return None


def _skipped(name: str, store: Store) -> list[str]:
    """The ids of the images that `skip_bad` leaves out. They must not count as missed."""
    if not skips_bad(name):
        return []
    summary = Summary.of(store.metadata)
    return [str(summary.image_ids[number]) for number in faulty_images(name, summary)]


def _converted(name: str) -> str | None:
    """The records as a COCO file, cached by their content.

    detectron2's `convert_to_coco_json` reuses an earlier file of the same name, however stale:
    https://github.com/facebookresearch/detectron2/blob/v0.6/detectron2/data/datasets/coco.py
    """
    from detectron2.data.datasets.coco import convert_to_coco_dict

    store, metadata = open_store(name), registered_metadata(name)
    summary, skipped = Summary.of(store.metadata), _skipped(name, store)
    keys = ("thing_classes", "thing_dataset_id_to_contiguous_id")
    classes = {key: metadata[key] for key in keys if key in metadata}
    if "thing_classes" not in classes:
        class_count = summary.classes.max(initial=0) + 1
        classes["thing_classes"] = [str(number) for number in range(class_count)]

    def build(entry: Entry) -> None:
        kept = np.flatnonzero(~np.isin(np.array(summary.image_ids, object), skipped))
        # The conversion takes a name, and the dataset's own has the model's further classes.
        data().DatasetCatalog.register(_SCRATCH_NAME, lambda: map(_with_size, view_of(store, kept)))
        data().MetadataCatalog.get(_SCRATCH_NAME).set(**classes)
        try:
            content = convert_to_coco_dict(_SCRATCH_NAME)
        finally:
            data().DatasetCatalog.remove(_SCRATCH_NAME)
            data().MetadataCatalog.remove(_SCRATCH_NAME)
        with atomic_write(entry.folder / _FILE) as file:
            file.write(json.dumps(content, default=lambda value: value.tolist()).encode())

    if not summary.annotated:
        return None
    content = store.identity, classes, skipped
    entry = cached("coco-converted", build, sources=[name], content=content, logger=logger)
    return str(Path(entry.keep(), _FILE))


def _with_size(record: Record) -> Record:
    """detectron2's mapper fills in a missing size, but its conversion does not."""
    if "height" in record and "width" in record:
        return record
    with opened(Path(record["file_name"])) as image:
        height, width = upright_size(image)
    return {"height": height, "width": width} | record
