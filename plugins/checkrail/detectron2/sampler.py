"""A sampler wrapper that keeps tensors out of the data loader's index queues."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import Sampler

from checkrail.core.codes import INDEX_TYPE
from checkrail.core.findings import quoted
from checkrail.core.integers import is_integer
from checkrail.core.options import Options

Index = int | list["Index"]


class PlainIndexSampler(Sampler):
    """Yields a sampler's indices as Python ints, and a batch sampler's as lists of them.

    `yield from tensor` gives views of one storage. Several queue threads then move that storage
    to shared memory at once, and torch 1.13 reads the copy that was freed. For a report of it, see
    https://github.com/hanoonaR/object-centric-ovd/issues/18.

    Args:
        sampler: Any sampler or batch sampler. Its length and `set_epoch` are forwarded.

    Examples:
        >>> import torch
        >>> list(PlainIndexSampler(torch.arange(3)))
        [0, 1, 2]
    """

    def __init__(self, sampler: Iterable[object]) -> None:
        with Options("PlainIndexSampler") as options:
            if not isinstance(sampler, Iterable):
                problem = f"{quoted(sampler)} is not iterable."
                options.refuse("sampler", sampler, problem=problem, remedy="Give a sampler.")
        self.sampler: Any = sampler

    def __iter__(self) -> Iterator[Index]:
        return map(_plain, self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        # torch's BatchSampler has no set_epoch, but the sampler inside it may.
        for candidate in (self.sampler, getattr(self.sampler, "sampler", None)):
            set_epoch = getattr(candidate, "set_epoch", None)
            if set_epoch is not None:
                set_epoch(epoch)
                return


def _plain(index: Any) -> Index:
    if type(index) is int:
        return index
    if hasattr(index, "tolist"):
        return _plain(index.tolist())
    if isinstance(index, Iterable) and not isinstance(index, (str, bytes)):
        return [_plain(entry) for entry in index]
    if not is_integer(index):
        raise INDEX_TYPE.refusal(
            place="PlainIndexSampler",
            problem=f"The index {quoted(index)} is no integer.",
            remedy="Make the wrapped sampler yield integers.",
            value=index,
        )
    return operator.index(index)
