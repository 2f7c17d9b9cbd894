"""Shared records that refuse a write, where it would otherwise vanish."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

from checkrail.detectron2 import codes
from checkrail.detectron2.callers import frames

if TYPE_CHECKING:
    from checkrail.detectron2.serialized_list import SerializedList


def _refuse(*_: object, **__: object) -> NoReturn:
    raise codes.RECORD_READ_ONLY.refusal(
        place="a shared record",
        problem="It is read from a file each time, so a write into it would be lost.",
        remedy="Edit copy.deepcopy(records), which is a plain list, and register that.",
    )


class _Dict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are plain."""
        return dict, (dict(self),)


class _List(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _frozen(value: Any) -> Any:
    if type(value) is dict:
        return _Dict({key: _frozen(entry) for key, entry in value.items()})
    if type(value) is list:
        if value and type(value[0]) in (int, float):
            # A box or a polygon, which has nothing inside to freeze.
            return _List(value)
        return _List(map(_frozen, value))
    if hasattr(value, "setflags") and value.ndim:
        value.setflags(write=False)
    return value


def for_caller(record: Any) -> Any:
    """As it is for a data loader, and read-only for any other code."""
    return record if frames.is_read_by_loader() else _frozen(record)


class SharedRecords(Sequence[Any]):
    """It is no torch Dataset on purpose: detectron2 would skip its filters for one."""

    def __init__(self, records: SerializedList) -> None:
        self._records = records

    @property
    def path(self) -> Path:
        return self._records.path

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        return for_caller(self._records[index])

    def __iter__(self) -> Iterator[Any]:
        return map(for_caller, self._records)

    def __add__(self, other: Sequence[Any]) -> list[Any]:
        return [*self._records, *copy.deepcopy(other)]

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + list(self._records)

    def __deepcopy__(self, memo: object) -> list[Any]:
        return list(self._records)
