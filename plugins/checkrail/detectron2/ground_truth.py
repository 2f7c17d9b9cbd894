"""The `json_file` that evaluators get: the user's own if it is sound, or else a corrected copy."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from checkrail.core.errors import CheckrailError
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.images import opened, upright_size
from checkrail.core.io.outputs import atomic_write
from checkrail.detectron2.checks.images import faulty_images
from checkrail.detectron2.coco.copies import path_for_evaluators
from checkrail.detectron2.coco_loader import coco_store
from checkrail.detectron2.codes import logger
from checkrail.detectron2.datasets_file import Mix, Wrapped
from checkrail.detectron2.serialized_list import view_of
from checkrail.detectron2.sources import SOURCES, data, file_format, open_store
from checkrail.detectron2.storage.store import Store
from checkrail.detectron2.storage.summary import Summary

_FILE = "converted.json"
_SCRATCH_NAME = "checkrail-is-converting"


def json_file_of(name: str, given: Any) -> str | None:
    """None leaves the registered value, or its absence, as it is."""
    source = SOURCES[name]
    if isinstance(source, Mix):
        return None
    metadata = data().MetadataCatalog.get(name).as_dict()
    has_own_loader = isinstance(source, Wrapped) and file_format(source.dataset) is None
    if given is None:
        is_registered = isinstance(source, Wrapped) and source.dataset in data().DatasetCatalog
        return _converted(name, metadata) if is_registered else None
    if "://" not in str(given) and not os.path.exists(given):
        return None
    if not has_own_loader:
        store = open_store(name)
        return path_for_evaluators(given, store.metadata, _skipped(name, store))
    skipped = _skipped(name, open_store(name)) if source.skip_bad else []
    kind = "lvis" if metadata.get("evaluator_type") == "lvis" else "coco"
    # Only its own loader and evaluator may be able to read such a file.
    with suppress(CheckrailError):
        about = coco_store(given, metadata.get("image_root") or "", None, file_format=kind).metadata
        return path_for_evaluators(given, about, skipped)
    return None


def _skipped(name: str, store: Store) -> list[Any]:
    """The ids of the images that `skip_bad` leaves out. They must not count as missed."""
    if not getattr(SOURCES[name], "skip_bad", False):
        return []
    summary = Summary.of(store.metadata)
    return [summary.image_ids[number] for number in faulty_images(name, summary)]


def _converted(name: str, metadata: dict[str, Any]) -> str | None:
    """Stock's conversion of the records. Stock's own file is reused by name, however stale."""
    from detectron2.data.datasets.coco import convert_to_coco_dict

    store = open_store(name)
    summary, skipped = Summary.of(store.metadata), _skipped(name, store)
    keys = ("thing_classes", "thing_dataset_id_to_contiguous_id")
    classes = {key: metadata[key] for key in keys if key in metadata}
    classes.setdefault("thing_classes", list(map(str, range(summary.classes.max(initial=0) + 1))))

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


def _with_size(record: dict[str, Any]) -> dict[str, Any]:
    """Stock's mapper fills it in too, but its conversion does not."""
    if "height" in record and "width" in record:
        return record
    with opened(Path(record["file_name"])) as image:
        return dict(zip(("height", "width"), upright_size(image), strict=True)) | record
