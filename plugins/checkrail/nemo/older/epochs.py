"""The rows of an epoch, and the batches that they make on each rank."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.integers import checked_cast

Indices = NDArray[np.signedinteger[Any]]


@dataclass(frozen=True)
class Pool:
    """The rows that epochs are drawn from."""

    pieces: Sequence[Sequence[Indices]]
    """For each source. A tar's rows are a piece, and stay together."""

    shuffle: bool
    streamed: bool
    shares: Sequence[float] | None = None
    """Each source's share of the draws. Without them, the sources are one set."""

    def draw(self, count: int, rng: np.random.Generator) -> Indices:
        """No row comes twice before all of its set have come once."""
        if self.shares is None:
            return self._passes([piece for own in self.pieces for piece in own], count, rng)
        # One random offset rounds all quotas, so that a tiny share still gets its turns.
        ends = (np.cumsum(self.shares) * count + rng.random()).astype(int).clip(max=count)
        quotas = np.diff(ends, prepend=0).tolist()
        drawn = [self._passes(own, n, rng) for own, n in zip(self.pieces, quotas, strict=True)]
        times = np.concatenate([(np.arange(n) + 0.5) / max(n, 1) for n in quotas])
        return np.concatenate(drawn)[np.argsort(times, kind="stable")]

    def _passes(self, pieces: Sequence[Indices], count: int, rng: np.random.Generator) -> Indices:
        passes = [np.empty(0, np.int32)]
        for _ in range(-(-count // sum(map(len, pieces)))):
            order = rng.permutation(len(pieces)) if self.shuffle else np.arange(len(pieces))
            rows = np.concatenate([pieces[number] for number in order.tolist()])
            if self.shuffle and not self.streamed:
                rows = rng.permutation(rows)
            passes.append(rows)
        return np.concatenate(passes)[:count]


@dataclass(frozen=True)
class Epoch:
    """One rank's batches."""

    rows: Indices
    draws: Indices
    """Each row's place in the order of drawing, which for tars is the order of reading."""

    bounds: Indices
    """Batch `n` is `rows[bounds[n] : bounds[n + 1]]`."""

    share_done: NDArray[np.float64]
    """The share of the epoch's rows that all ranks have seen after each step."""


@dataclass(frozen=True)
class Batcher:
    pool: Pool
    bin_of: NDArray[np.int16]
    sizes: Sequence[int]
    ranks: int
    workers: int
    seed: int

    def epoch(self, number: int, count: int, rank: int, least_steps: int = 1) -> Epoch:
        """`count` rows over all ranks, which get the same number of batches."""
        rng = np.random.default_rng([self.seed, number])
        order = self.pool.draw(count, rng)
        steps = self.steps(np.bincount(self.bin_of[order], minlength=len(self.sizes)), least_steps)
        if steps * self.ranks > len(order):
            # As under torch's DistributedSampler, a few rows come twice so that no rank is idle.
            order = np.resize(order, steps * self.ranks)
        bins = self.bin_of[order]
        draws = np.argsort(bins, kind="stable")
        ends = self._ends(np.bincount(bins, minlength=len(self.sizes)), steps * self.ranks)
        lengths = np.diff(ends, prepend=0)
        table = self._dealt(draws[ends - lengths], draws[ends - 1], rng)
        own = np.concatenate([draws[ends[n] - lengths[n] : ends[n]] for n in table[rank]])
        bounds = np.concatenate([[0], np.cumsum(lengths[table[rank]])])
        own = checked_cast(own, np.int32)
        return Epoch(order[own], own, bounds, np.cumsum(lengths[table].sum(0)) / len(order))

    def steps(self, rows_by_bin: Indices, least: int = 1) -> int:
        batches = int((-(-rows_by_bin // np.array(self.sizes))).sum())
        return max(-(-batches // self.ranks), least)

    def _ends(self, rows_by_bin: Indices, batches: int) -> Indices:
        """Where each batch ends, among rows that are sorted by bin.

        A bin's batches are equally large, so none is a remainder to drop. The fullest bins are
        split further until the ranks have equally many.
        """
        rows = rows_by_bin.tolist()
        parts = [-(-count // size) for count, size in zip(rows, self.sizes, strict=True)]
        fullest = [(-count / parts[n], n) for n, count in enumerate(rows) if count]
        heapq.heapify(fullest)
        for _ in range(batches - sum(parts)):
            number = fullest[0][1]
            parts[number] += 1
            heapq.heapreplace(fullest, (-rows[number] / parts[number], number))
        starts = np.cumsum(rows) - rows
        return np.concatenate(
            [
                start + np.arange(1, count + 1) * total // max(count, 1)
                for start, total, count in zip(starts, rows, parts, strict=True)
            ]
        )

    def _dealt(self, first: Indices, last: Indices, rng: np.random.Generator) -> Indices:
        """[rank, step]: a batch's number, given the first and the last draw of each."""
        if not self.pool.streamed:
            order = rng.permutation(len(first)) if self.pool.shuffle else np.argsort(first)
            return order.reshape(-1, self.ranks).T
        # Workers take turns, and each is to read one stretch of the tars.
        stretches = np.argsort(last).reshape(self.ranks, -1)
        workers = max(self.workers, 1)
        table = np.empty_like(stretches)
        for worker, own in enumerate(np.array_split(stretches, workers, axis=1)):
            table[:, worker::workers] = own
        return table
