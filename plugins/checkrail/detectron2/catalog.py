"""Serve `checkrail/<name>` from detectron2's dataset catalog."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import Dataset
from xxhash import xxh3_128

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error, info, warning
from checkrail.core.options import Options, suggest
from checkrail.detectron2.coco_loader import coco_store, set_metadata
from checkrail.detectron2.datasets_file import Declaration, read_declarations
from checkrail.detectron2.ground_truth import GroundTruthPath
from checkrail.detectron2.serialized_list import SerializedList, view_of
from checkrail.detectron2.stock_callers import stock_call
from checkrail.detectron2.storage.cache import cached_store, logger, temporary_store
from checkrail.detectron2.storage.codec import Encoder
from checkrail.detectron2.storage.filter_counts import FilterCounts, kept_images
from checkrail.detectron2.storage.store import Store, write_store

PREFIX = "checkrail/"

# What each checkrail/ name serves: a declared COCO file, or another name of the catalog.
_sources: dict[str, Declaration | str] = {}
# The metadata that each has taken from its source, so that a later source can replace it.
_copied: dict[str, dict[str, Any]] = {}
_annotated: dict[str, bool] = {}


def add_datasets(name: str, register: Callable[[], None]) -> None:
    """A plugin of this kind is a function that adds its datasets to the catalog."""
    register()


def register_datasets() -> None:
    """Add the declared datasets, and `checkrail/<name>` for each that the catalog has so far."""
    declared = read_declarations()
    for short_name, declaration in declared.items():
        name = PREFIX + short_name
        if declaration.wraps is not None:
            _serve(name, declaration.wraps)
            set_metadata(name, **declaration.metadata)
            continue
        _serve(name, declaration)
        json_file = GroundTruthPath(declaration.json_file, partial(_open, name))
        files = {"json_file": json_file, "image_root": declaration.image_root}
        set_metadata(name, **{"evaluator_type": "coco", **files, **declaration.metadata})
    for name in _data().DatasetCatalog.list():
        wrap_dataset(name)


def wrap_dataset(name: str) -> str:
    """Serve a dataset of the catalog from one memory-mapped copy, and return its new name.

    Args:
        name: A name in `DatasetCatalog`. The new one is `checkrail/<name>`.

    Example:
        >>> from detectron2.data.datasets import register_coco_instances
        >>> register_coco_instances("shapes", {}, "data/train/coco.json", "data/train/images")
        >>> wrap_dataset("shapes")
        'checkrail/shapes'
    """
    _require(name)
    shared_name = PREFIX + name.removeprefix(PREFIX)
    if shared_name not in _data().DatasetCatalog:
        _serve(shared_name, name)
    _copy_metadata(shared_name)
    return shared_name


def open_dataset(name: str, filter_empty: bool = False, min_keypoints: int = 0) -> SerializedList:
    """A dataset's records on one memory-mapped copy, which all workers and ranks share.

    Each read gives a fresh copy, so writing into a record does not last.

    Args:
        name: A name in `DatasetCatalog`, with or without `checkrail/`.
        filter_empty: Leave out images that have no annotation other than crowds.
        min_keypoints: Leave out images with fewer visible keypoints.

    Example:
        >>> from detectron2.data.datasets import register_coco_instances
        >>> register_coco_instances("mine", {}, "data/train/coco.json", "data/train/images")
        >>> len(open_dataset("mine", filter_empty=True))
        32
    """
    with Options("open_dataset") as options:
        options.flag("filter_empty", filter_empty)
        options.integer("min_keypoints", min_keypoints)
    catalog = _data().DatasetCatalog
    bare = str(name).removeprefix(PREFIX)
    name = wrap_dataset(PREFIX + bare if PREFIX + bare in catalog else bare)
    store = _open(name)
    if not store.metadata["annotated"]:
        return view_of(store)
    return _filtered(name, store, filter_empty, min_keypoints)


def _data() -> ModuleType:
    # Imported late, because importing detectron2 may import this module.
    import detectron2.data

    return detectron2.data


def _require(name: str) -> None:
    catalog = _data().DatasetCatalog
    if name not in catalog:
        remedy = f"Register it first. {suggest(name, catalog.list())}"
        raise BadValueError(error("unknown-name", "dataset", name, "is not in the catalog", remedy))


def _serve(name: str, source: Declaration | str) -> None:
    _data().DatasetCatalog.register(name, partial(_records, name))
    _sources[name] = source


def _records(name: str) -> Sequence[Any]:
    """The shared view for stock's loaders, and for all other callers what the stock name gives.

    `get_detection_dataset_dicts` skips its filters for a torch Dataset, and does not tell the
    catalog whether it is training. So its arguments are read from the call, and applied here.
    """
    call = stock_call()
    if call is None:
        problem = "is given as a plain list, as its caller may edit it"
        remedy = "To share one copy between workers, call checkrail.detectron2.open_dataset."
        logger.info("%s", info("dataset-not-shared", name, NO_VALUE, problem, remedy))
        return _as_list(name)
    names = list(call["names"])
    others = [other for other in names if other not in _sources]
    if others or call["proposal_files"] is not None:
        problem = f"is held as a plain list, as detectron2 must merge it with {VALUE}"
        remedy = "Records are the same as stock's, but no memory is saved."
        merged = others or list(call["proposal_files"])
        logger.warning("%s", warning("dataset-not-shared", name, merged, problem, remedy))
        return _as_list(name)

    store = _open(name)
    # detectron2 opens the names in order, and decides by the first record whether to filter.
    _annotated[name] = store.metadata["annotated"]
    if not _annotated[names[0]]:
        return view_of(store)
    first_classes = _data().MetadataCatalog.get(names[0]).get("thing_classes")
    classes = _data().MetadataCatalog.get(name).get("thing_classes")
    if call.get("check_consistency", True) and first_classes not in (None, classes):
        problem, remedy = f"has other classes than {names[0]}", "Give both the same categories."
        raise BadValueError(error("metadata-conflict", name, classes, problem, remedy))
    return _filtered(name, store, call["filter_empty"], call["min_keypoints"])


def _filtered(name: str, store: Store, filter_empty: bool, min_keypoints: int) -> SerializedList:
    kept = kept_images(store.metadata, filter_empty, min_keypoints)
    if len(kept) == 0:
        problem = f"has no usable annotation in any of its {len(store):,} images"
        remedy = "Check the annotations, or turn off DATALOADER.FILTER_EMPTY_ANNOTATIONS."
        raise BadValueError(error("dataset-empty", name, NO_VALUE, problem, remedy))
    message = "%s: %d images, after %d without usable annotations, memory-mapped from %s"
    logger.info(message, name, len(kept), len(store) - len(kept), store.path)
    return view_of(store, kept if len(kept) < len(store) else None)


def _as_list(name: str) -> Sequence[Any]:
    source = _sources[name]
    if isinstance(source, str) and not _is_plain_coco(source):
        return _load(source, name)
    return list(view_of(_open(name)))


def _open(name: str) -> Store:
    """The source is looked up each time, as it may have been registered again or have changed."""
    source = _sources[name]
    if isinstance(source, Declaration):
        files = source.json_file, source.image_root
        return coco_store(*files, name, source.extra_keys, source.skip_bad)
    if not _is_plain_coco(source):
        return _open_loaded(source, name)
    metadata = _data().MetadataCatalog.get(source)
    store = coco_store(metadata.json_file, metadata.image_root, source)
    _copy_metadata(name)
    return store


def _is_plain_coco(name: str) -> bool:
    """Such a dataset is a COCO file and nothing more, so it can be streamed."""
    loader = _data().DatasetCatalog.data.get(name)
    stock = getattr(loader, "__module__", "").startswith("detectron2.")
    return stock and getattr(loader, "__qualname__", "").startswith("register_coco_instances.")


def _load(name: str, shared_name: str) -> Any:
    _require(name)
    records = _data().DatasetCatalog.get(name)
    _copy_metadata(shared_name)
    return records


def _open_loaded(name: str, shared_name: str) -> Store:
    """Run the dataset's own loader. Ranks that get equal records end up on one file."""
    records = _load(name, shared_name)
    if isinstance(records, Dataset) and not isinstance(records, Sequence):
        problem, remedy = "is a torch Dataset, not a list of records", f"Name it as {name}."
        raise BadValueError(
            error("not-records", shared_name, type(records).__name__, problem, remedy)
        )
    encode, filter_counts, digest, payloads = (
        Encoder(allow_pickle=True),
        FilterCounts(),
        xxh3_128(),
        [],
    )
    for number, record in enumerate(records):
        filter_counts.add(record)
        payloads.append(encode(record, f"{name}, record {number}"))
        digest.update(payloads[-1])

    def build(path: Path) -> None:
        about = {"source": name, "pickled": encode.pickled, **filter_counts.metadata()}
        write_store(path, payloads, lambda: about)

    if encode.pickled:
        return temporary_store(build)
    return cached_store(name, digest.hexdigest(), build)


def _copy_metadata(name: str) -> None:
    """Follow the source's metadata, but keep what the user has set on the checkrail/ name."""
    source = _sources.get(name)
    if not isinstance(source, str):
        return
    target = _data().MetadataCatalog.get(name)
    values = _data().MetadataCatalog.get(source).as_dict()
    if _is_plain_coco(source) and "json_file" in values:
        values["json_file"] = GroundTruthPath(values["json_file"], partial(_open, name))
    held = target.as_dict()
    for key, value in _copied.get(name, {}).items():
        # An equal path stays, as it may hold a temporary copy that an evaluator is about to read.
        same_path = isinstance(value, GroundTruthPath) and value == values.get(key)
        if key in held and held[key] is value and not same_path:
            delattr(target, key)
    kept = {key: value for key, value in _copied.get(name, {}).items() if held.get(key) is value}
    new = {key: value for key, value in values.items() if key not in target.as_dict()}
    target.set(**new)
    _copied[name] = kept | new
