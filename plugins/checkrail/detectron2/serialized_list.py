"""A read-only list of records on one memory-mapped file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, SupportsIndex
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from checkrail.core.errors import WriteError
from checkrail.core.findings import quoted
from checkrail.core.integers import checked_index
from checkrail.core.io.outputs import Output, locked
from checkrail.core.options import Options
from checkrail.detectron2 import codes
from checkrail.detectron2.codes import DamagedStoreError
from checkrail.detectron2.storage.codec import Decoder, Encoder
from checkrail.detectron2.storage.locations import STORE, Build, output_store, temporary_store
from checkrail.detectron2.storage.store import Store, write_store

_WILD_INDEX = (
    "If the sampler yields tensors (`yield from tensor`), data loader workers can read indices "
    "from freed shared memory: wrap it in checkrail.detectron2.PlainIndexSampler."
)

# A store's path, its identity, and whether it may be unpickled.
Reference = tuple[str, int, bool]
Selection = NDArray[np.integer[Any]] | None

# Lists that are unpickled in the owner's process share its store.
_open_stores: WeakValueDictionary[Reference, Store] = WeakValueDictionary()
# A pickle may be opened at any time, so its store is held until this process ends.
_pickled_stores: dict[Reference, Store] = {}


class SerializedList(Dataset, Sequence[Any]):
    """A read-only list of records on one memory-mapped file, which all workers and ranks share.

    Each read returns a fresh, checksummed copy. The list pickles as a reference to its file.

    Args:
        records: The records, which are written one at a time.
        path: Where to write them. By default, a temporary file that goes when the list does.
        allow_pickle: Store objects that only pickle can. A temporary file always may.

    Examples:
        >>> records = SerializedList({"image_id": n} for n in range(1000))
        >>> records[-1]
        {'image_id': 999}
    """

    def __init__(
        self,
        records: Iterable[Any],
        path: str | os.PathLike[str] | None = None,
        *,
        allow_pickle: bool = False,
    ) -> None:
        with Options("SerializedList") as options:
            if not _is_collection(records):
                options.refuse(
                    "records",
                    records,
                    problem=f"{quoted(records)} is not a collection of records.",
                    remedy="Give an iterable of records. To read a store, use SerializedList.open.",
                )
            target = None if path is None else options.path("path", path)
            options.flag("allow_pickle", allow_pickle)
        encode = Encoder(allow_pickle or target is None)
        own_failures: list[OSError] = []

        def payloads() -> Iterator[bytes]:
            try:
                for number, record in enumerate(records):
                    yield encode(record, f"record {number}")
            except OSError as failure:
                own_failures.append(failure)
                raise

        def build(file: BinaryIO) -> None:
            write_store(file, payloads(), lambda: {"pickled": encode.pickled})

        try:
            if target is None:
                store = temporary_store(build)
            else:
                inputs = [records.path] if isinstance(records, SerializedList) else []
                store = _build_once(build, Output(target, STORE, inputs), Decoder(allow_pickle))
        except WriteError:
            # An OSError of the caller's own generator says nothing about the store's file.
            if own_failures:
                raise own_failures[0] from None
            raise
        self._attach(store, None)

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> SerializedList:
        """Open a stored list.

        Args:
            path: A file that `SerializedList` or `checkrail detectron2 pack` wrote.
            allow_pickle: Read pickled objects too. Without it, no code in the file can run.

        Examples:
            >>> written = SerializedList([{"image_id": 7}], "records.store")
            >>> SerializedList.open("records.store")[0]
            {'image_id': 7}
        """
        with Options("SerializedList.open") as options:
            file = options.path("path", path)
            options.flag("allow_pickle", allow_pickle)
        store = Store(file, Decoder(allow_pickle))
        if store.metadata.get("pickled") and not allow_pickle:
            raise codes.NEEDS_PICKLE.refusal(
                place=file,
                problem="It holds pickled objects, which can run code when they are read.",
                remedy="Pass allow_pickle=True if you trust the file.",
            )
        return view_of(store)

    @property
    def path(self) -> Path:
        return self._store.path

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(self._length)[index]]
        number = checked_index(index, self._length, what="SerializedList index", remedy=_WILD_INDEX)
        if self._selection is not None:
            number = int(self._selection[number])
        try:
            return self._store.read(number)
        except DamagedStoreError:
            # A damaged record shows only when it is read, so the next start would not notice it.
            if self._store.entry is not None:
                self._store.entry.discard()
            raise

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._length))

    def __reduce__(self) -> tuple[object, ...]:
        _pickled_stores.setdefault(self._reference, self._store)
        return _reopen, (self._reference, self._selection)

    def __copy__(self) -> SerializedList:
        return view_of(self._store, self._selection)

    def __deepcopy__(self, memo: object) -> SerializedList:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<SerializedList of {self._length:,} records in {self.path}>"

    def _attach(self, store: Store, selection: Selection) -> None:
        self._store, self._selection = store, selection
        self._length = len(store if selection is None else selection)
        self._reference = str(store.path), store.identity, store.decoder.allow_pickle
        _open_stores.setdefault(self._reference, store)


def view_of(store: Store, selection: Selection = None) -> SerializedList:
    """The records of an open store, or those whose numbers are in `selection`."""
    records = SerializedList.__new__(SerializedList)
    records._attach(store, selection)
    store.release_metadata()
    return records


def _is_collection(records: object) -> bool:
    if isinstance(records, (str, bytes, dict, os.PathLike)):
        return False
    return isinstance(records, Iterable) or hasattr(records, "__getitem__")


def _build_once(build: Build, output: Output, decoder: Decoder) -> Store:
    """Build it anew, unless another rank does so while this one waits for the lock."""
    if output.is_stream:
        return output_store(build, output)
    before = _version(output.path)
    with locked(output.path):
        if _version(output.path) == before:
            return output_store(build, output, decoder)
        return Store(output.path, decoder)


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _reopen(reference: Reference, selection: Selection) -> SerializedList:
    path, identity, allow_pickle = reference
    store = _open_stores.get(reference)
    if store is None:
        store = Store(Path(path), Decoder(allow_pickle))
    if store.identity != identity:
        raise codes.STORE_REPLACED.refusal(
            place=path,
            problem="It was rebuilt with other records after this list was opened.",
            remedy="Give each dataset its own path, and rebuild none during a run.",
        )
    return view_of(store, selection)
