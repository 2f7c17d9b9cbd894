"""Serve `checkrail/<name>` from detectron2's dataset catalog."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import Dataset
from xxhash import xxh3_128

from checkrail.core.callers import variables_of_callers
from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error, warning
from checkrail.core.options import suggest
from checkrail.core.report import Report
from checkrail.detectron2.coco_loader import coco_store, set_metadata
from checkrail.detectron2.datasets_file import Declaration, read_declarations
from checkrail.detectron2.serialized_list import view_of
from checkrail.detectron2.storage.cache import cached_store, logger, temporary_store
from checkrail.detectron2.storage.codec import Encoder
from checkrail.detectron2.storage.filter_counts import FilterCounts, kept_images
from checkrail.detectron2.storage.store import Store, write_store

PREFIX = "checkrail/"

# What checkrail reads correctly, but COCOEvaluator would not if it read the file for itself.
_MISLEADS_EVALUATOR = {"number-as-text", "coco-annotation-id", "coco-bom"}

_openers: dict[str, Callable[[], Store]] = {}


def add_datasets(name: str, register: Callable[[], None]) -> None:
    """A plugin of this kind is a function that adds its datasets to the catalog."""
    register()


def register_datasets() -> None:
    """Add the declared datasets, and `checkrail/<name>` for each that the catalog has so far."""
    declared = read_declarations()
    for name, declaration in declared.items():
        _serve(PREFIX + name, partial(_open_declared, PREFIX + name, declaration))
        files = {"json_file": declaration.json_file, "image_root": declaration.image_root}
        set_metadata(PREFIX + name, **{"evaluator_type": "coco", **files, **declaration.metadata})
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
    catalog = _data().DatasetCatalog
    if name not in catalog:
        remedy = f"Register it first. {suggest(name, catalog.list())}"
        raise BadValueError(error("unknown-name", "dataset", name, "is not in the catalog", remedy))
    shared_name = PREFIX + name.removeprefix(PREFIX)
    if shared_name not in catalog:
        # Such a dataset is a COCO file and nothing more, so it can be streamed.
        plain_coco = getattr(catalog[name], "__qualname__", "").startswith(
            "register_coco_instances."
        )
        if plain_coco and catalog[name].__module__.startswith("detectron2."):
            _serve(shared_name, partial(_open_coco, name, shared_name))
        else:
            _serve(shared_name, cache(partial(_open_loaded, name, shared_name)))
        _copy_metadata(name, shared_name)
    return shared_name


def _data() -> ModuleType:
    # Imported late, because importing detectron2 may import this module.
    import detectron2.data

    return detectron2.data


def _serve(name: str, opener: Callable[[], Store]) -> None:
    _data().DatasetCatalog.register(name, partial(_records, name))
    _openers[name] = opener


def _records(name: str) -> Sequence[Any]:
    """The dataset, filtered as `get_detection_dataset_dicts` was asked to filter it.

    That function skips its filters for a torch Dataset, and does not tell the catalog whether
    it is training. So its arguments are read from the call, and the filters are applied here.
    """
    store = _openers[name]()
    call = next(variables_of_callers("detectron2.data.build", "filter_empty"), None)
    if call is None or name not in call["names"]:
        return view_of(store)
    names = list(call["names"])
    others = [other for other in names if other not in _openers]
    if others or call["proposal_files"] is not None:
        problem = f"is held as a plain list, as detectron2 must merge it with {VALUE}"
        remedy = "Records are the same as stock's, but no memory is saved."
        merged = others or list(call["proposal_files"])
        logger.warning("%s", warning("dataset-not-shared", name, merged, problem, remedy))
        return list(view_of(store))

    # detectron2 decides by the first record of the first dataset whether to filter at all.
    if not (store if name == names[0] else _openers[names[0]]()).metadata["annotated"]:
        return view_of(store)
    first_classes = _data().MetadataCatalog.get(names[0]).get("thing_classes")
    classes = _data().MetadataCatalog.get(name).get("thing_classes")
    if call.get("check_consistency", True) and first_classes not in (None, classes):
        problem, remedy = f"has other classes than {names[0]}", "Give both the same categories."
        raise BadValueError(error("metadata-conflict", name, classes, problem, remedy))
    kept = kept_images(store.metadata, call["filter_empty"], call["min_keypoints"])
    if len(kept) == 0:
        problem = f"has no usable annotation in any of its {len(store):,} images"
        remedy = "Check the annotations, or turn off DATALOADER.FILTER_EMPTY_ANNOTATIONS."
        raise BadValueError(error("dataset-empty", name, NO_VALUE, problem, remedy))
    message = "%s: %d images, after %d without usable annotations, memory-mapped from %s"
    logger.info(message, name, len(kept), len(store) - len(kept), store.path)
    return view_of(store, kept if len(kept) < len(store) else None)


def _open_declared(name: str, declared: Declaration) -> Store:
    files = declared.json_file, declared.image_root
    return _correct_evaluation(
        name, coco_store(*files, name, declared.extra_keys, declared.skip_bad)
    )


def _open_coco(name: str, shared_name: str) -> Store:
    metadata = _data().MetadataCatalog.get(name)
    store = coco_store(metadata.json_file, metadata.image_root, name)
    _copy_metadata(name, shared_name)
    return _correct_evaluation(shared_name, store)


def _correct_evaluation(name: str, store: Store) -> Store:
    """Without a `json_file`, COCOEvaluator takes its ground truth from the records."""
    codes = {code for _, code in Report.from_plain(store.metadata["report"]).counts}
    metadata = _data().MetadataCatalog.get(name)
    source = Path(store.metadata["source"])
    if codes & _MISLEADS_EVALUATOR and Path(metadata.get("json_file", "")).resolve() == source:
        logger.info("%s is evaluated against its corrected records, not %s", name, source)
        del metadata.json_file
    return store


def _open_loaded(name: str, shared_name: str) -> Store:
    """Run the dataset's own loader. Ranks that get equal records end up on one file."""
    records = _data().DatasetCatalog.get(name)
    if isinstance(records, Dataset) and not isinstance(records, Sequence):
        problem, remedy = "is a torch Dataset, not a list of records", f"Name it as {name}."
        raise BadValueError(
            error("not-records", shared_name, type(records).__name__, problem, remedy)
        )
    _copy_metadata(name, shared_name)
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

    return temporary_store(build) if encode.pickled else cached_store(digest.hexdigest(), build)


def _copy_metadata(name: str, shared_name: str) -> None:
    source, target = (_data().MetadataCatalog.get(n) for n in (name, shared_name))
    target.set(**{k: v for k, v in source.as_dict().items() if k not in target.as_dict()})
