"""Draw from several datasets at stated ratios, in memory that follows the number of images."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import SupportsIndex

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset, get_worker_info

from checkrail.core.integers import checked_index
from checkrail.detectron2.callers import frames
from checkrail.detectron2.callers.read_only import for_caller
from checkrail.detectron2.datasets.sources import Record

_TURNS_AT_ONCE = 4096

Draw = tuple[int, int]
"""A pool, and an image's number in its part."""


@dataclass(frozen=True)
class Pool:
    """Images of one part that may share a batch."""

    part: int
    images: NDArray[np.uint32]
    factors: NDArray[np.float32]
    share: float


@dataclass(frozen=True)
class Drawing:
    """How the draws are dealt to ranks, workers and batches."""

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
    https://github.com/facebookresearch/detectron2/blob/v0.6/detectron2/data/common.py
    """

    def __init__(
        self,
        parts: Sequence[Sequence[Record]],
        pools: Sequence[Pool],
        drawing: Drawing,
        length: int,
        source_field: str | None,
    ) -> None:
        self._parts, self._pools, self._drawing = parts, pools, drawing
        # Whole runs, so that code which reads it through leaves the next batch whole.
        self._length = math.ceil(length / drawing.run) * drawing.run
        self._source_field = source_field
        self._stream: tuple[int, Iterator[Draw]] | None = None
        self._last_pool = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> Record:
        checked_index(index, self._length, what="index of a mix")
        if self._drawing.run > 1 and frames.is_mappers_retry():
            # The record is for the same place in a batch, so it must come from the same pool.
            image = int(np.random.choice(self._pools[self._last_pool].images))
        else:
            self._last_pool, image = next(self._own_draws())
        part = self._pools[self._last_pool].part
        record = self._parts[part][image]
        if self._source_field is not None:
            record[self._source_field] = part
        return for_caller(record)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_stream": None}

    def _own_draws(self) -> Iterator[Draw]:
        """A forked worker must not go on with its parent's draws."""
        if self._stream is None or self._stream[0] != os.getpid():
            self._stream = os.getpid(), _workers_draws(self._pools, self._drawing)
        return self._stream[1]


def _workers_draws(pools: Sequence[Pool], drawing: Drawing) -> Iterator[Draw]:
    """This worker's share of its rank's draws."""
    worker = get_worker_info()
    if worker is None:
        return chain.from_iterable(_runs(pools, drawing))
    if drawing.has_epochs:
        # torch gives each set of workers a new first seed, and counts up from it.
        drawing = replace(drawing, seed=drawing.seed + worker.seed - worker.id)
    runs = _runs(pools, drawing)
    if drawing.workers_fill_batches:
        return chain.from_iterable(islice(runs, worker.id, None, worker.num_workers))
    return islice(chain.from_iterable(runs), worker.id, None, worker.num_workers)


def _runs(pools: Sequence[Pool], drawing: Drawing) -> Iterator[list[Draw]]:
    """The runs of one rank. All ranks take the same pool at a step, and different images of it."""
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


def _passes(pool: Pool, seed: list[int]) -> Iterator[np.uint32]:
    """Shuffled passes, each of which holds an image as often as its factor, rounded at random."""
    rng = np.random.default_rng(seed)
    while True:
        repeats = (pool.factors + rng.random(len(pool.factors))).astype(np.int64)
        yield from rng.permutation(np.repeat(pool.images, repeats))
