"""Serve `checkrail/<name>` from detectron2's dataset catalog."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.callers import variables_of_callers
from checkrail.core.codes import BAD_OPTION
from checkrail.core.findings import printable, quoted
from checkrail.core.options import Options
from checkrail.detectron2 import codes
from checkrail.detectron2.coco_loader import set_metadata
from checkrail.detectron2.codes import logger
from checkrail.detectron2.datasets_file import (
    CocoDeclaration,
    Mix,
    Part,
    Wrapped,
    read_declarations,
)
from checkrail.detectron2.ground_truth import GroundTruthPath
from checkrail.detectron2.mixing import PLACES_PER_IMAGE, MixedRecords, places
from checkrail.detectron2.serialized_list import SerializedList, view_of
from checkrail.detectron2.sources import (
    SOURCES,
    Source,
    as_list,
    copy_metadata,
    data,
    follow_metadata,
    open_store,
    require,
)
from checkrail.detectron2.stock_callers import stock_call
from checkrail.detectron2.storage.filter_counts import kept_images
from checkrail.detectron2.storage.store import Store

PREFIX = "checkrail/"

_annotated: dict[str, bool] = {}


def add_datasets(name: str, register: Callable[[], None]) -> None:
    """A plugin of this kind is a function that adds its datasets to the catalog."""
    register()


def register_datasets() -> None:
    """Add the declared datasets, and `checkrail/<name>` for each that the catalog has so far."""
    declared = read_declarations()
    for short_name, declaration in declared.items():
        name = PREFIX + short_name
        if not isinstance(declaration, CocoDeclaration):
            _serve(name, declaration.dataset if isinstance(declaration, Wrapped) else declaration)
            set_metadata(name, **declaration.metadata)
            continue
        _serve(name, declaration)
        json_file = GroundTruthPath(declaration.json_file, partial(open_store, name))
        files = {"json_file": json_file, "image_root": declaration.image_root}
        set_metadata(
            name, **{"evaluator_type": declaration.file_format, **files, **declaration.metadata}
        )
    for name in data().DatasetCatalog.list():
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
    require(name)
    shared_name = PREFIX + name.removeprefix(PREFIX)
    if shared_name not in data().DatasetCatalog:
        _serve(shared_name, name)
    copy_metadata(shared_name)
    return shared_name


def open_dataset(name: str, filter_empty: bool = False, min_keypoints: int = 0) -> Sequence[Any]:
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
    name = _shared_name(str(name))
    if isinstance(source := SOURCES.get(name), Mix):
        return _mixed(name, source, filter_empty, min_keypoints, PLACES_PER_IMAGE)
    return _view(name, filter_empty, min_keypoints)


def _serve(name: str, source: Source) -> None:
    data().DatasetCatalog.register(name, partial(_records, name))
    SOURCES[name] = source


def _records(name: str) -> Sequence[Any]:
    """The shared view for stock's loaders, and for all other callers what the stock name gives.

    `get_detection_dataset_dicts` skips its filters for a torch Dataset, and does not tell the
    catalog whether it is training. So its arguments are read from the call, and applied here.
    """
    call = stock_call()
    if call is None:
        logger.info(
            codes.DATASET_AS_LIST(
                place=name,
                problem="It is given as a plain list, as its caller may edit it.",
                remedy="To share one copy between workers, call checkrail.detectron2.open_dataset.",
            )
        )
        return _as_list(name)
    names = list(call["names"])
    others = [other for other in names if other not in SOURCES]
    if others or call["proposal_files"] is not None:
        merged = others or list(call["proposal_files"])
        logger.warning(
            codes.DATASET_NOT_SHARED(
                place=name,
                problem="It is held as a plain list, "
                f"as detectron2 must merge it with {quoted(merged)}.",
                remedy="Records are the same as stock's, but no memory is saved.",
                value=merged,
            )
        )
        return _as_list(name)

    filters = call["filter_empty"], call["min_keypoints"]
    records: Sequence[Any]
    # detectron2 opens the names in order, and decides by the first record whether to filter.
    if isinstance(source := SOURCES[name], Mix):
        records = _mixed(name, source, *filters, PLACES_PER_IMAGE)
        _annotated[name] = "annotations" in records[0]
    else:
        store = open_store(name)
        _annotated[name] = store.metadata["annotated"]
        records = _filtered(name, store, *filters) if _annotated[names[0]] else view_of(store)
    if _annotated[names[0]] and call.get("check_consistency", True):
        _require_same_classes(name, names[0])
    return records


def _shared_name(name: str) -> str:
    """The checkrail/ name for a name with or without that prefix."""
    catalog, bare = data().DatasetCatalog, name.removeprefix(PREFIX)
    return wrap_dataset(PREFIX + bare if PREFIX + bare in catalog else bare)


def _view(name: str, filter_empty: bool, min_keypoints: int) -> SerializedList:
    store = open_store(name)
    if not store.metadata["annotated"]:
        return view_of(store)
    return _filtered(name, store, filter_empty, min_keypoints)


def _filtered(name: str, store: Store, filter_empty: bool, min_keypoints: int) -> SerializedList:
    kept = kept_images(store.metadata, filter_empty, min_keypoints)
    if len(kept) == 0:
        raise codes.DATASET_EMPTY.refusal(
            place=name,
            problem=f"None of its {len(store):,} images has a usable annotation.",
            remedy="Check the annotations, or turn off DATALOADER.FILTER_EMPTY_ANNOTATIONS.",
        )
    counts = f"{len(kept)} images, after {len(store) - len(kept)} without usable annotations"
    logger.info(printable(f"{name}: {counts}, memory-mapped from {store.path}"))
    return view_of(store, kept if len(kept) < len(store) else None)


def _mixed(
    name: str, mix: Mix, filter_empty: bool, min_keypoints: int, per_image: int
) -> MixedRecords:
    """Each part is filtered first, so that the ratios hold for what is left."""
    names = [_shared_name(part.dataset) for part in mix.parts]
    views = [_view(part, filter_empty, min_keypoints) for part in names]
    # These describe one part's files. The rest, such as the classes, holds for the mix.
    own = ("name", "json_file", "image_root", "evaluator_type")
    metadata = data().MetadataCatalog.get(names[0]).as_dict()
    for other in names[1:]:
        _require_same_classes(other, names[0])
    kept = {key: value for key, value in metadata.items() if key not in own}
    follow_metadata(name, kept)
    factors = [_repeat_factors(*pair) for pair in zip(mix.parts, views, strict=True)]
    counts = places(name, factors, [part.ratio for part in mix.parts], per_image)
    total = sum(int(part.sum()) for part in counts)
    for part, count in zip(names, counts, strict=True):
        logger.info(printable(f"{name}: {count.sum() / total:.1%} of the draws are from {part}"))
    return MixedRecords(views, counts, mix.source_field)


def _repeat_factors(part: Part, records: Sequence[Any]) -> NDArray[Any]:
    if part.repeat_threshold is None:
        return np.ones(len(records))
    if "annotations" not in records[0]:
        raise BAD_OPTION.refusal(
            place=part.dataset,
            problem="It has no annotations to count classes in.",
            remedy="Remove its repeat_threshold.",
        )
    sampler = data().samplers.RepeatFactorTrainingSampler
    factors = sampler.repeat_factors_from_category_frequency(records, part.repeat_threshold)
    return np.asarray(factors, np.float64)


def _require_same_classes(name: str, first: str) -> None:
    first_classes = data().MetadataCatalog.get(first).get("thing_classes")
    classes = data().MetadataCatalog.get(name).get("thing_classes")
    if first_classes not in (None, classes):
        raise codes.METADATA_CONFLICT.refusal(
            place=name,
            problem=f"It has other classes than {first}: {quoted(classes)}.",
            remedy="Give both the same categories.",
            value=classes,
        )


def _as_list(name: str) -> Sequence[Any]:
    if not isinstance(source := SOURCES[name], Mix):
        return as_list(name)
    # A caller's filter comes after the mixing, so the ratios hold only if it is applied before too.
    call = next(variables_of_callers("detectron2.data.build", "filter_empty"), {})
    if not call:
        logger.warning(
            codes.MIX_UNFILTERED(
                place=name,
                problem="It is mixed with all its images, "
                "so a filter of its caller would change the ratios.",
                remedy="Give the filters to checkrail.detectron2.open_dataset, "
                "which mixes after them.",
            )
        )
    filters = call.get("filter_empty", False), call.get("min_keypoints", 0)
    return list(_mixed(name, source, *filters, per_image=1))
