"""Open what a `checkrail/<name>` stands for, and follow its metadata."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any, BinaryIO

from torch.utils.data import Dataset
from xxhash import xxh3_128

from checkrail.core.codes import BAD_OPTION, UNKNOWN_NAME
from checkrail.core.findings import quoted
from checkrail.core.options import suggest
from checkrail.detectron2 import codes
from checkrail.detectron2.coco_loader import coco_store, registered_lvis_store
from checkrail.detectron2.datasets_file import CocoDeclaration, Mix
from checkrail.detectron2.ground_truth import GroundTruthPath
from checkrail.detectron2.serialized_list import view_of
from checkrail.detectron2.storage.codec import Encoder
from checkrail.detectron2.storage.filter_counts import FilterCounts
from checkrail.detectron2.storage.locations import cached_store, temporary_store
from checkrail.detectron2.storage.store import Store, write_store

# A declared COCO file, a mix, or another name of the catalog.
Source = CocoDeclaration | Mix | str

_STOCK_FORMATS = {"register_coco_instances": "coco", "register_lvis_instances": "lvis"}

SOURCES: dict[str, Source] = {}
# The metadata that each name has taken from its source, so that a later source can replace it.
_copied: dict[str, dict[str, Any]] = {}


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


def as_list(name: str) -> Sequence[Any]:
    source = SOURCES[name]
    if isinstance(source, str) and not _file_format(source):
        return _load(source, name)
    return list(view_of(open_store(name)))


def open_store(name: str) -> Store:
    """The source is looked up each time, as it may have been registered again or have changed."""
    source = SOURCES[name]
    if isinstance(source, Mix):
        raise BAD_OPTION.refusal(
            place=name,
            problem="It is a mix, which cannot be part of another.",
            remedy="List its parts instead.",
        )
    if isinstance(source, CocoDeclaration):
        files = source.json_file, source.image_root
        return coco_store(*files, name, source.extra_keys, source.skip_bad, source.file_format)
    if not (file_format := _file_format(source)):
        return _open_loaded(source, name)
    metadata = data().MetadataCatalog.get(source)
    open_file = coco_store if file_format == "coco" else registered_lvis_store
    store = open_file(metadata.json_file, metadata.image_root, source)
    copy_metadata(name)
    return store


def _file_format(name: str) -> str | None:
    """The format of a dataset that is one annotation file and nothing more, and so can stream."""
    loader = data().DatasetCatalog.data.get(name)
    if not getattr(loader, "__module__", "").startswith("detectron2."):
        return None
    return _STOCK_FORMATS.get(getattr(loader, "__qualname__", "").partition(".")[0])


def _load(name: str, shared_name: str) -> Any:
    require(name)
    records = data().DatasetCatalog.get(name)
    copy_metadata(shared_name)
    return records


def _open_loaded(name: str, shared_name: str) -> Store:
    """Run the dataset's own loader. Ranks that get equal records end up on one file."""
    records = _load(name, shared_name)
    if isinstance(records, Dataset) and not isinstance(records, Sequence):
        raise codes.NOT_RECORDS.refusal(
            place=shared_name,
            problem=f"It is a torch Dataset, {type(records).__name__}, not a list of records.",
            remedy=f"Name it as {name}.",
            value=type(records).__name__,
        )
    encode, filter_counts = Encoder(allow_pickle=True), FilterCounts()
    digest, payloads = xxh3_128(), []
    for number, record in enumerate(records):
        filter_counts.add(record)
        payloads.append(encode(record, f"{name}, record {number}"))
        digest.update(payloads[-1])

    def build(file: BinaryIO) -> None:
        about = {"source": name, "pickled": encode.pickled, **filter_counts.metadata()}
        write_store(file, payloads, lambda: about)

    if encode.pickled:
        return temporary_store(build)
    return cached_store(build, source=name, content=digest.hexdigest())


def copy_metadata(name: str) -> None:
    source = SOURCES.get(name)
    if not isinstance(source, str):
        return
    values = data().MetadataCatalog.get(source).as_dict()
    if _file_format(source) and "json_file" in values:
        values["json_file"] = GroundTruthPath(values["json_file"], partial(open_store, name))
    follow_metadata(name, values)


def follow_metadata(name: str, values: dict[str, Any]) -> None:
    """Take a source's metadata, but keep what the user has set on the checkrail/ name."""
    target = data().MetadataCatalog.get(name)
    held = target.as_dict()
    for key, value in _copied.get(name, {}).items():
        if key in held and held[key] is value:
            delattr(target, key)
    _copied[name] = {key: value for key, value in values.items() if key not in target.as_dict()}
    target.set(**_copied[name])
