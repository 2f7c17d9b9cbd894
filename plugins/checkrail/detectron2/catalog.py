"""Serve `checkrail/<name>` from detectron2's dataset catalog."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.detectron2 import codes, serving
from checkrail.detectron2.checks.classes import MODEL_CLASSES, TO_RENUMBER, check_same_order
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.checks.records import Split, checked_split
from checkrail.detectron2.checks.whole import check_test, check_training, conclude, trained_on
from checkrail.detectron2.codes import logger
from checkrail.detectron2.datasets_file import (
    CocoDeclaration,
    Declaration,
    Mix,
    Wrapped,
    read_declarations,
)
from checkrail.detectron2.read_only import SharedRecords
from checkrail.detectron2.serialized_list import view_of
from checkrail.detectron2.sources import PREFIX, SOURCES, data, file_format, open_store, require
from checkrail.detectron2.stock_callers import StockCall, stock_call

# detectron2 asks for a loader's names in turn. All are checked when it asks for the first of ours.
_checked: dict[str, Split] = {}
_last_trained: list[str] = []


def add_datasets(name: str, register: Callable[[], None]) -> None:
    """A plugin of this kind is a function that adds its datasets to the catalog."""
    register()


def register_datasets() -> None:
    """Add the declared datasets, and `checkrail/<name>` for each that the catalog has so far."""
    declared = read_declarations()
    for short_name, declaration in declared.items():
        name = PREFIX + short_name
        _serve(name, declaration)
        files = {}
        if isinstance(declaration, CocoDeclaration):
            files = {"json_file": declaration.json_file, "image_root": declaration.image_root}
            files["evaluator_type"] = declaration.file_format
        data().MetadataCatalog.get(name).set(**files | declaration.metadata)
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
        _serve(shared_name, Wrapped(name))
    _follow_metadata(shared_name)
    return shared_name


def open_dataset(name: str, filter_empty: bool = False, min_keypoints: int = 0) -> Sequence[Any]:
    """A dataset's records on one memory-mapped copy, which all workers and ranks share.

    A write into a record raises, except in a mapper. Each read of a mix gives its next draw.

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
    catalog, bare = data().DatasetCatalog, str(name).removeprefix(PREFIX)
    name = wrap_dataset(PREFIX + bare if PREFIX + bare in catalog else bare)
    needs, report = Needs((name,), (), filter_empty, min_keypoints), Report()
    splits = check_training(needs, report)
    conclude(report)
    if isinstance(source := SOURCES[name], Mix):
        return serving.mixed(name, source, splits, needs)
    return SharedRecords(serving.view(splits[name]))


def _serve(name: str, source: Declaration) -> None:
    data().DatasetCatalog.register(name, partial(_records, name))
    SOURCES[name] = source
    _follow_metadata(name)


def _follow_metadata(name: str) -> None:
    from checkrail.detectron2.metadata import follow

    follow(name)


def _records(name: str) -> Any:
    """The shared view for stock's loaders, and for all other callers what the stock name gives.

    `get_detection_dataset_dicts` skips its filters for a torch Dataset, and does not tell the
    catalog what it needs. So its arguments and its config are read from the call.
    """
    _follow_metadata(name)
    source, call = SOURCES[name], stock_call()
    if isinstance(source, Mix) and (call is None or call.has_proposals):
        raise codes.MIX_USE.refusal(
            place=name,
            problem="It is a way of drawing, and cannot be a list of records.",
            remedy="Train on it with build_detection_train_loader and no proposal files, "
            "or give a loader of your own checkrail.detectron2.open_dataset.",
        )
    if call is None or not (call.only_reads or call.needs.reads_images or isinstance(source, Mix)):
        logger.info(
            codes.DATASET_AS_LIST(
                place=name,
                problem="It is given as a plain list, as its caller may edit it.",
                remedy="To share one copy between workers, call checkrail.detectron2.open_dataset.",
            )
        )
        records = _as_list(name, Needs() if call is None else call.needs)
        _check_order(name, is_training=call is not None and call.needs.filter_empty)
        return records
    ours = [other for other in call.names if other in SOURCES]
    if name == ours[0]:
        _checked.clear()
        _checked.update(_check(call))
    try:
        if isinstance(source, Mix):
            return serving.mixed(name, source, _checked, call.needs)
        records = serving.view(_checked[name])
    finally:
        if name == ours[-1]:
            _checked.clear()
    others = [other for other in call.names if other not in SOURCES]
    if others or call.has_proposals:
        merged = quoted(others) if others else "its proposals"
        logger.warning(
            codes.DATASET_NOT_SHARED(
                place=name,
                problem=f"It is held as a plain list, as detectron2 must merge it with {merged}.",
                remedy="Records are the same as stock's, but no memory is saved.",
            )
        )
    return records if call.only_reads and not (others or call.has_proposals) else list(records)


def _check(call: StockCall) -> dict[str, Split]:
    report = Report()
    if call.is_test:
        train = trained_on(call.needs)
        ours = [name for name in call.names if name in SOURCES]
        found = [check_test(name, train, call.needs, report) for name in ours]
        splits = {split.name: split for split in found if split is not None}
    else:
        splits = check_training(call.needs, report)
        _last_trained[:] = list(splits)[:1]
    conclude(report)
    return splits


def _check_order(name: str, is_training: bool) -> None:
    """With no config, a test set is held against the training set that was last asked for."""
    if is_training:
        _last_trained[:] = [name]
    elif _last_trained and name not in MODEL_CLASSES:
        report = Report()
        check_same_order(name, _last_trained[0], "thing_classes", TO_RENUMBER, report)
        conclude(report)


def _as_list(name: str, needs: Needs) -> Sequence[Any]:
    source = SOURCES[name]
    if getattr(source, "skip_bad", False) or needs.may_read_images:
        report = Report()
        # The caller applies the filters itself.
        split = checked_split(name, Needs(may_read_images=True), report, training=True)
        conclude(report)
        return list(serving.view(split))
    if isinstance(source, Wrapped) and file_format(source.dataset) is None:
        require(source.dataset)
        return data().DatasetCatalog.get(source.dataset)
    return list(view_of(open_store(name)))
