"""Serve `checkrail/<name>` from detectron2's dataset catalog."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.detectron2.callers.read_only import SharedRecords
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.checks.whole import check_training, conclude
from checkrail.detectron2.datasets.datasets_file import (
    PREFIX,
    CocoDeclaration,
    Declaration,
    Mix,
    Wrapped,
    read_declarations,
)
from checkrail.detectron2.datasets.sources import SOURCES, Record, data, require
from checkrail.detectron2.serving.records import follow_metadata, records_of
from checkrail.detectron2.serving.views import kept_records, mixed


def add_datasets(name: str, register: Callable[[], None]) -> None:
    """A plugin of this kind is a function that adds its datasets to the catalog."""
    register()


def register_datasets() -> None:
    """Add the declared datasets, and `checkrail/<name>` for each that the catalog has so far."""
    for short_name, declaration in read_declarations().items():
        name = PREFIX + short_name
        _serve(name, declaration)
        metadata = declaration.metadata
        if isinstance(declaration, CocoDeclaration):
            metadata = {
                "json_file": declaration.json_file,
                "image_root": declaration.image_root,
                "evaluator_type": declaration.file_format,
                **metadata,
            }
        data().MetadataCatalog.get(name).set(**metadata)
    for name in data().DatasetCatalog.list():
        wrap_dataset(name)


def wrap_dataset(name: str) -> str:
    """Serve a dataset of the catalog from one memory-mapped copy, and return its new name.

    Args:
        name: A name in `DatasetCatalog`. The new one is `checkrail/<name>`.

    Examples:
        >>> from detectron2.data.datasets import register_coco_instances
        >>> register_coco_instances("shapes", {}, "data/train/coco.json", "data/train/images")
        >>> wrap_dataset("shapes")
        'checkrail/shapes'
    """
    require(name)
    shared_name = PREFIX + name.removeprefix(PREFIX)
    if shared_name not in data().DatasetCatalog:
        _serve(shared_name, Wrapped(name))
    follow_metadata(shared_name)
    return shared_name


def open_dataset(name: str, filter_empty: bool = False, min_keypoints: int = 0) -> Sequence[Record]:
    """A dataset's records on one memory-mapped copy, which all workers and ranks share.

    A write into a record raises, except in a mapper. Each read of a mix gives its next draw.

    Args:
        name: A name in `DatasetCatalog`, with or without `checkrail/`.
        filter_empty: Leave out images that have no annotation other than crowds.
        min_keypoints: Leave out images with fewer visible keypoints.

    Examples:
        >>> from detectron2.data.datasets import register_coco_instances
        >>> register_coco_instances("mine", {}, "data/train/coco.json", "data/train/images")
        >>> len(open_dataset("mine", filter_empty=True))
        32
    """
    with Options("open_dataset") as options:
        options.flag("filter_empty", filter_empty)
        options.integer("min_keypoints", min_keypoints)
    name = str(name).removeprefix(PREFIX)
    if PREFIX + name in data().DatasetCatalog:
        name = PREFIX + name
    name = wrap_dataset(name)
    needs = Needs(train=(name,), filter_empty=filter_empty, min_keypoints=min_keypoints)
    report = Report()
    splits = check_training(needs, report)
    conclude(report)
    source = SOURCES[name]
    if isinstance(source, Mix):
        return mixed(name, source, splits, needs)
    return SharedRecords(kept_records(splits[name]))


def _serve(name: str, source: Declaration) -> None:
    data().DatasetCatalog.register(name, partial(records_of, name))
    SOURCES[name] = source
    follow_metadata(name)
