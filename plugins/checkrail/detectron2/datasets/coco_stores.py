"""The cached store of a COCO or LVIS file, and the metadata that detectron2's loaders would set."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from checkrail.core.codes import UNKNOWN_NAME
from checkrail.core.findings import quoted
from checkrail.core.io.files import reading
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.coco.packing import CocoSource
from checkrail.detectron2.codes import logger
from checkrail.detectron2.storage.store import Store

PathLike = str | os.PathLike[str]


def coco_store(
    json_file: PathLike,
    image_root: PathLike,
    dataset_name: str | None,
    extra_keys: Sequence[str] | None = None,
    skip_bad: bool = False,
    file_format: str = "coco",
) -> Store:
    with Options("load_coco") as options:
        options.path("json_file", json_file)
        options.path("image_root", image_root or ".")
        keys = options.sequence("extra_annotation_keys", extra_keys) if extra_keys else []
        if not all(isinstance(key, str) for key in keys):
            problem = f"{quoted(keys)} holds something other than names."
            options.refuse("extra_annotation_keys", keys, problem=problem, remedy="Give text.")
        options.flag("skip_bad", skip_bad)
    source = CocoSource(
        _local(json_file),
        os.fspath(image_root or ""),
        contiguous_ids=dataset_name is not None,
        extra_keys=tuple(keys),
        skip_bad=skip_bad,
        file_format=file_format,
    )
    store = _logged(source)
    if dataset_name is not None:
        categories = store.metadata["categories"]
        _set_metadata(
            dataset_name,
            thing_classes=[name for _, name in categories],
            thing_dataset_id_to_contiguous_id={key: n for n, (key, _) in enumerate(categories)},
        )
    return store


def registered_lvis_store(
    json_file: PathLike, image_root: str, dataset_name: str, skip_bad: bool
) -> Store:
    """For `register_lvis_instances`, whose classes go by the dataset's name and not by its file."""
    from detectron2.data.datasets.lvis import get_lvis_instances_meta

    try:
        metadata = get_lvis_instances_meta(dataset_name)
    except ValueError:
        raise UNKNOWN_NAME.refusal(
            place="dataset",
            problem=f"{quoted(dataset_name)} names no version of LVIS, "
            "so detectron2 has no classes for it.",
            remedy="Declare the file with format: lvis, which takes the file's own classes.",
            value=dataset_name,
        ) from None
    from_one = range(1, len(metadata["thing_classes"]) + 1)
    ids = tuple(metadata.get("thing_dataset_id_to_contiguous_id", from_one))
    source = CocoSource(
        _local(json_file), image_root, skip_bad=skip_bad, file_format="lvis", class_ids=ids
    )
    store = _logged(source)
    _set_metadata(dataset_name, **metadata)
    return store


def _local(json_file: PathLike) -> Path:
    # detectron2 is imported late, because importing it may import this module.
    from detectron2.utils.file_io import PathManager

    with reading(json_file):
        return Path(PathManager.get_local_path(str(json_file)))


def _logged(source: CocoSource) -> Store:
    store = source.cached()
    Report.from_plain(store.metadata["report"]).log(logger)
    return store


def _set_metadata(dataset_name: str, /, **values: object) -> None:
    from detectron2.data import MetadataCatalog

    metadata = MetadataCatalog.get(dataset_name)
    for key, value in values.items():
        old = vars(metadata).get(key, value)
        if old != value:
            raise codes.METADATA_CONFLICT.refusal(
                place=f"dataset {dataset_name}",
                problem=f"It already has {key} = {quoted(old)}, not {value!r:.200}.",
                remedy="Use another name, or let the annotation file set it.",
                value=old,
            )
    metadata.set(**values)
