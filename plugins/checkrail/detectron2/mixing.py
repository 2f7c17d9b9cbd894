"""Draw from several datasets at stated ratios, in memory that follows the number of images."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset, get_worker_info

from checkrail.core.callers import variables_of_callers
from checkrail.core.integers import checked_index
from checkrail.detectron2.read_only import for_caller

_TURNS_AT_ONCE = 4096

Draw = tuple[int, int]
"""A pool, and an image's number in its part."""


@dataclass(frozen=True)
class Pool:
    """Images of one part that may share a batch."""

    part: int
    images: NDArray[Any]
    factors: NDArray[Any]
    share: float


@dataclass(frozen=True)
class Drawing:
    seed: int
    rank: int = 0
    ranks: int = 1
    run: int = 1
    """So many draws in a row come from one pool."""

    workers_fill_batches: bool = False
    """Otherwise the workers take turns at single images, and the main process groups them."""

    has_epochs: bool = False
    """A loader of the user's own may start new workers for each epoch."""


class MixedRecords(Dataset):
    """Each read gives the next draw, whatever its index.

    detectron2 0.6 takes no IterableDataset by name, and its samplers and `MapDataset` keep a Python
    integer for each index. So the ratios cannot be in the indices.
    """

    def __init__(
        self,
        parts: Sequence[Sequence[Any]],
        pools: Sequence[Pool],
        drawing: Drawing,
        length: int,
        source_field: str | None,
    ) -> None:
        self._parts, self._pools, self._drawing = parts, pools, drawing
        # Whole runs, so that code which reads it through leaves the next batch whole.
        self._length = -(-length // drawing.run) * drawing.run
        self._source_field = source_field
        self._stream: tuple[int, Iterator[Draw]] | None = None
        self._last_pool = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> Any:
        checked_index(index, self._length, what="index of a mix")
        self._last_pool, image = self._replacement() or next(self._own_draws())
        part = self._pools[self._last_pool].part
        record = self._parts[part][image]
        if self._source_field is not None:
            record[self._source_field] = part
        return for_caller(record)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None}

    def _replacement(self) -> Draw | None:
        """A mapper that returns None has `MapDataset` read again, for the same place in a batch."""
        if self._drawing.run > 1:
            for variables in variables_of_callers("detectron2.data.common", "retry_count"):
                if variables["retry_count"]:
                    images = self._pools[self._last_pool].images
                    return self._last_pool, int(np.random.choice(images))
        return None

    def _own_draws(self) -> Iterator[Draw]:
        if self._stream is None or self._stream[0] != os.getpid():
            worker = get_worker_info()
            first, step = (0, 1) if worker is None else (worker.id, worker.num_workers)
            drawing = self._drawing
            if worker is not None and drawing.has_epochs:
                # torch gives each set of workers a new first seed, and counts up from it.
                drawing = replace(drawing, seed=drawing.seed + worker.seed - worker.id)
            runs = _runs(self._pools, drawing)
            draws: Iterator[Draw]
            if drawing.workers_fill_batches:
                draws = chain.from_iterable(islice(runs, first, None, step))
            else:
                draws = islice(chain.from_iterable(runs), first, None, step)
            self._stream = os.getpid(), draws
        return self._stream[1]


def _runs(pools: Sequence[Pool], drawing: Drawing) -> Iterator[list[Draw]]:
    """One rank's. All ranks take the same pool at a step, and different images of it."""
    streams = [
        islice(_passes(pool, [drawing.seed, 1, number]), drawing.rank, None, drawing.ranks)
        for number, pool in enumerate(pools)
    ]
    shares = np.array([pool.share for pool in pools])
    rng = np.random.default_rng([drawing.seed, 0])
    while True:
        # Evenly spaced points give each pool its share to within one turn, and none a bias.
        points = (np.arange(_TURNS_AT_ONCE) + rng.random()) * shares.sum() / _TURNS_AT_ONCE
        turns = np.searchsorted(np.cumsum(shares)[:-1], points, "right")
        for number in rng.permutation(turns).tolist():
            yield [(number, int(image)) for image in islice(streams[number], drawing.run)]


def _passes(pool: Pool, seed: list[int]) -> Iterator[Any]:
    """Shuffled passes, each of which holds an image as often as its factor, rounded at random."""
    rng = np.random.default_rng(seed)
    while True:
        repeats = (pool.factors + rng.random(len(pool.factors))).astype(np.int64)
        yield from rng.permutation(np.repeat(pool.images, repeats))
