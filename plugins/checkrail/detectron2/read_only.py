"""Shared records that refuse a write, where it would otherwise vanish."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, SupportsIndex

from checkrail.core.callers import callers
from checkrail.detectron2 import codes

# These only hand a record on.
_BETWEEN = ("checkrail.", "torch.utils.data.dataset.")
# These give it to a mapper, which may edit its own copy, or only count its classes.
_LOADERS = ("detectron2.data.common.", "detectron2.data.samplers.", "torch.utils.data.")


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
        is_flat = bool(value) and type(value[0]) in (int, float)
        return _List(value if is_flat else map(_frozen, value))
    if hasattr(value, "setflags") and value.ndim:
        value.setflags(write=False)
    return value


def for_caller(record: Any) -> Any:
    """As it is for a data loader, and read-only for any other code."""
    for name, _ in callers():
        if not name.startswith(_BETWEEN):
            return record if name.startswith(_LOADERS) else _frozen(record)
    return record


class SharedRecords(Sequence[Any]):
    """No torch Dataset, for which detectron2 would skip its filters."""

    def __init__(self, records: Any) -> None:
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
