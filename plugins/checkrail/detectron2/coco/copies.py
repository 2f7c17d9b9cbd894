"""Corrected copies of annotation files, for evaluators."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from checkrail.core.findings import printable
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.files import content_digest
from checkrail.core.io.outputs import atomic_write
from checkrail.core.report import Report
from checkrail.detectron2.coco.packing import require_unchanged
from checkrail.detectron2.coco.repair import write_repaired
from checkrail.detectron2.codes import logger

_FILE = "corrected.json"
# In these, loadRes copies the file's "info", and fails if there is none:
# https://github.com/ppwwyyxx/cocoapi/pull/26, mended by https://github.com/ppwwyyxx/cocoapi/pull/32
_PYCOCOTOOLS_NEEDING_INFO = ("2.0.9", "2.0.10")

# Where the cache cannot be written, each evaluation would otherwise leave one more copy.
_copies: dict[tuple[object, ...], Path] = {}


def path_for_evaluators(
    given: str | os.PathLike[str], about: Mapping[str, Any], without: Sequence[str] = ()
) -> str:
    """`about` is the metadata of the file's store, and `without` the ids of images to leave out."""
    needs_info = (
        about["lacks_info"] and metadata.version("pycocotools") in _PYCOCOTOOLS_NEEDING_INFO
    )
    if not (about["misleads_evaluators"] or needs_info or without):
        return os.fspath(given)
    source = Path(about["source"])
    digest = content_digest(source)
    # Sizes that were read from the images are not in the file's digest.
    sizes = xxh3_128_hexdigest(about["sizes"].tobytes())
    options = about["skip_bad"], about["format"], tuple(without), sizes

    def build(entry: Entry) -> None:
        with atomic_write(entry.folder / _FILE) as file:
            report = Report(skip_bad=about["skip_bad"])
            root = about["image_root"]
            write_repaired(source, file, report, about["format"], image_root=root, without=without)
            require_unchanged(source, digest)

    key = source, digest, options
    if key not in _copies or not _copies[key].exists():
        entry = cached(
            "coco-copy", build, sources=[source], options=options, content=digest, logger=logger
        )
        # It stays until this process ends, as there is no telling when an evaluator reads it.
        _copies[key] = entry.keep() / _FILE
        logger.info(printable(f"{source} is evaluated on a corrected copy, {_copies[key]}"))
    return str(_copies[key])
