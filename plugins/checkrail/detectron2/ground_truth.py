"""The `json_file` that evaluators get: the user's own if it is sound, or else a corrected copy."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from checkrail.core.errors import WriteError
from checkrail.core.io.outputs import locked
from checkrail.core.report import Report
from checkrail.detectron2.coco.repair import write_repaired
from checkrail.detectron2.storage.cache import logger, temporary_folder
from checkrail.detectron2.storage.store import Store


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
        # The store's name follows the source's content, so a stale copy is never found.
        copy = store.path.with_suffix(".json")
        try:
            _write_once(source, copy, store)
        except WriteError:
            copy = temporary_folder(self) / copy.name
            _write_once(source, copy, store)
        logger.info("%s is evaluated on a corrected copy, %s", source, copy)
        # A temporary store's folder must outlive this call.
        self._store = store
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


def _write_once(source: Path, copy: Path, store: Store) -> None:
    if not copy.exists():
        with locked(copy):
            if not copy.exists():
                report = Report(skip_bad=store.metadata["skip_bad"])
                write_repaired(source, copy, report, store.metadata["format"])
