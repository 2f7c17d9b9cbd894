"""Open what a `checkrail/<name>` stands for."""

from __future__ import annotations

import copy
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, BinaryIO

from torch.utils.data import Dataset
from xxhash import xxh3_128

from checkrail.core.codes import BAD_OPTION, UNKNOWN_NAME
from checkrail.core.errors import BadTypeError
from checkrail.core.findings import quoted
from checkrail.core.options import suggest
from checkrail.detectron2 import codes
from checkrail.detectron2.callers.read_only import SharedRecords
from checkrail.detectron2.coco.sizes import measured
from checkrail.detectron2.datasets.coco_stores import coco_store, registered_lvis_store
from checkrail.detectron2.datasets.datasets_file import (
    PREFIX,
    CocoDeclaration,
    Declaration,
    Mix,
    Wrapped,
)
from checkrail.detectron2.storage.codec import Encoder
from checkrail.detectron2.storage.locations import cached_store, temporary_store
from checkrail.detectron2.storage.store import Store, write_store
from checkrail.detectron2.storage.summary import lost_objects, summary_of

Record = dict[str, Any]

SOURCES: dict[str, Declaration] = {}
"""What each `checkrail/` name stands for."""

_STOCK_FORMATS = {"register_coco_instances": "coco", "register_lvis_instances": "lvis"}


def data() -> ModuleType:
    # Imported late, because importing detectron2 may import this module.
    import detectron2.data

    return detectron2.data


def require(name: str) -> None:
    catalog = data().DatasetCatalog
    if name not in catalog:
        raise UNKNOWN_NAME.refusal(
            place="dataset",
            problem=f"{quoted(name)} is not in the catalog.",
            remedy=f"Register it first. {suggest(name, catalog.list())}",
            value=name,
        )


def source_of(name: str) -> Declaration:
    """A name that checkrail does not serve stands for itself."""
    return SOURCES.get(name, Wrapped(name))


def skips_bad(name: str) -> bool:
    source = source_of(name)
    return not isinstance(source, Mix) and source.skip_bad


def part_names(name: str) -> list[str]:
    """The datasets of a mix, under their checkrail/ names if they have them, or else `[name]`."""
    source = source_of(name)
    if not isinstance(source, Mix):
        return [name]
    names = []
    for part in source.parts:
        bare = part.dataset.removeprefix(PREFIX)
        names.append(PREFIX + bare if PREFIX + bare in SOURCES else bare)
    return names


def open_store(name: str) -> Store:
    """The source is looked up each time, as it may have been registered again or have changed."""
    source = source_of(name)
    if isinstance(source, Mix):
        raise BAD_OPTION.refusal(
            place=name,
            problem="It is a mix, which cannot be part of another.",
            remedy="List its parts instead.",
        )
    if isinstance(source, CocoDeclaration):
        files = source.json_file, source.image_root
        return coco_store(*files, name, source.extra_keys, source.skip_bad, source.file_format)
    require(source.dataset)
    kind = _file_format(source.dataset)
    if kind is None:
        return _stored(data().DatasetCatalog.get(source.dataset), source.dataset, name)
    metadata = data().MetadataCatalog.get(source.dataset)
    files = metadata.json_file, metadata.image_root
    if kind == "coco":
        return coco_store(*files, source.dataset, skip_bad=source.skip_bad)
    return registered_lvis_store(*files, source.dataset, source.skip_bad)


def _file_format(name: str) -> str | None:
    """The format of a dataset that is one annotation file and nothing more, and so can stream."""
    loader = data().DatasetCatalog.data.get(name)
    if not getattr(loader, "__module__", "").startswith("detectron2."):
        return None
    # detectron2 registers a lambda, whose qualified name starts with the function that made it.
    made_by = getattr(loader, "__qualname__", "").partition(".")[0]
    return _STOCK_FORMATS.get(made_by)


def has_own_loader(name: str) -> bool:
    """Whether its records come from any function but detectron2's for a COCO or LVIS file."""
    source = source_of(name)
    return isinstance(source, Wrapped) and _file_format(source.dataset) is None


def registered_metadata(name: str) -> dict[str, Any]:
    """With the user's own `json_file` and classes, whatever evaluators are given."""
    return data().MetadataCatalog.get(name).as_dict()


def reads_own_files(name: str) -> bool:
    """Whether its evaluator reads files that checkrail cannot correct, as VOC's does."""
    metadata = registered_metadata(name)
    is_voc = "dirname" in metadata and "split" in metadata
    return is_voc or metadata.get("evaluator_type") not in (None, "coco", "lvis", "sem_seg")


def _with_real_size(record: Any) -> Any:
    """The record, or a copy of it if its height or its width is 0."""
    if not isinstance(record, dict) or not isinstance(record.get("file_name"), (str, os.PathLike)):
        return record
    height, width = record.get("height"), record.get("width")
    if height is None or width is None or (height and width):
        return record
    height, width = measured(record["file_name"], height, width)
    return record | {"height": height, "width": width}


def _stored(records: Any, name: str, shared_name: str) -> Store:
    """What a dataset's own loader gave. Ranks that get equal records end up on one file."""
    if isinstance(records, Dataset) and not isinstance(records, Sequence):
        raise codes.NOT_RECORDS.refusal(
            place=shared_name,
            problem=f"It is a torch Dataset, {type(records).__name__}, not a list of records.",
            remedy=f"Name it as {name}.",
            value=type(records).__name__,
        )
    if isinstance(records, SharedRecords):
        records = copy.deepcopy(records)
    if isinstance(records, (list, tuple)):
        records = [_with_real_size(record) for record in records]

    def build(encode: Encoder, file: BinaryIO) -> None:
        payloads = (encode(record, f"{name}, record {n}") for n, record in enumerate(records))
        summary = summary_of(records)
        about = {"source": name, "lost_objects": lost_objects(records, summary), **vars(summary)}
        write_store(file, payloads, lambda: about | {"pickled": encode.pickled})

    # Pickling is what stock does at each start, and is several times faster than encoding.
    # Records that only pickle can store, or not even that, stay out of the cache.
    with suppress(BadTypeError, pickle.PicklingError, TypeError, AttributeError):
        digest = xxh3_128()
        for record in records:
            digest.update(pickle.dumps(record, -1))
        return cached_store(partial(build, Encoder()), source=name, content=digest.hexdigest())
    return temporary_store(partial(build, Encoder(allow_pickle=True)))
