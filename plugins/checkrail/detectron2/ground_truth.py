"""The `json_file` that evaluators get: the user's own if it is sound, or else a corrected copy."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from checkrail.core.findings import printable
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.files import content_digest
from checkrail.core.io.outputs import atomic_write
from checkrail.core.report import Report
from checkrail.detectron2.coco.packing import require_unchanged
from checkrail.detectron2.coco.repair import write_repaired
from checkrail.detectron2.codes import logger
from checkrail.detectron2.storage.store import Store

_FILE = "corrected.json"

# Where the cache cannot be written, each evaluation would otherwise leave one more copy.
_copies: dict[tuple[object, ...], Path] = {}


class GroundTruthPath(os.PathLike[str]):
    """Prints and compares as the user's path. The file is checked only when it is opened.

    An evaluator may be built before any loader, and most registered datasets are never used, so
    neither loading nor registering is the time to choose the file.
    """

    def __init__(self, given: str | os.PathLike[str], open_store: Callable[[], Store]) -> None:
        self._given, self._open_store = os.fspath(given), open_store
        self._original = given

    def __fspath__(self) -> str:
        if "://" not in self._given and not os.path.exists(self._given):
            return self._given
        store = self._open_store()
        source = Path(store.metadata["source"])
        if not store.metadata["misleads_evaluators"]:
            return self._given if Path(self._given).resolve() == source else str(source)
        copy = _corrected_copy(source, store.metadata["skip_bad"], store.metadata["format"])
        logger.info(printable(f"{source} is evaluated on a corrected copy, {copy}"))
        return str(copy)

    def __str__(self) -> str:
        return self._given

    def __repr__(self) -> str:
        return repr(self._given)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (str, os.PathLike)) and str(other) == self._given

    def __hash__(self) -> int:
        return hash(self._given)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._original, self._open_store)

    # Programs treat json_file as the string or Path that they registered.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __getitem__(self, index: int | slice) -> str:
        return self._given[index]

    def __contains__(self, text: str) -> bool:
        return text in self._given

    def __add__(self, text: str) -> str:
        return self._given + text

    def __radd__(self, text: str) -> str:
        return text + self._given


def _corrected_copy(source: Path, skip_bad: bool, file_format: str) -> Path:
    """It stays until this process ends, as there is no telling when an evaluator reads it."""
    digest, options = content_digest(source), (skip_bad, file_format)

    def build(entry: Entry) -> None:
        with atomic_write(entry.folder / _FILE) as file:
            write_repaired(source, file, Report(skip_bad=skip_bad), file_format)
            require_unchanged(source, digest)

    key = source, digest, options
    if key not in _copies or not _copies[key].exists():
        entry = cached(
            "coco-copy", build, sources=[source], options=options, content=digest, logger=logger
        )
        _copies[key] = entry.keep() / _FILE
    return _copies[key]
