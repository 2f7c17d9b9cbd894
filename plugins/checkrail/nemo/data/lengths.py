"""How many rows have each duration and token count, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from checkrail.core.integers import checked_cast

Doubles = NDArray[np.float64]

_MOST_CELLS = 200_000
# A cell's key is one integer: the milliseconds, and below them this many bits for the tokens.
_TOKEN_BITS = 28
_TOKEN_MASK = (1 << _TOKEN_BITS) - 1


@dataclass(frozen=True)
class Lengths:
    """A 2D histogram. Cell `n` has `rows[n]` rows of `seconds[n]` and `tokens[n]`.

    The cells are sorted by seconds.
    """

    seconds: Doubles
    tokens: Doubles
    rows: Doubles
    step: float = 0.001
    """Durations are rounded up to a multiple of this."""

    @classmethod
    def of(cls, blocks: Iterable[tuple[ArrayLike, ArrayLike]]) -> Lengths:
        """Durations round up, so that a cap taken from them holds the rows that it came from.

        They round to a millisecond, or more coarsely where that would take too many cells.
        """
        keys, rows, step = np.empty(0, np.int64), np.empty(0), 1
        pending: list[NDArray[np.int64]] = []

        def merge() -> None:
            nonlocal keys, rows, step
            keys = np.concatenate([keys, *pending])
            rows = np.concatenate([rows, np.ones(len(keys) - len(rows))])
            pending.clear()
            while True:
                milliseconds = -(-(keys >> _TOKEN_BITS) // step) * step
                keys = (milliseconds << _TOKEN_BITS) | (keys & _TOKEN_MASK)
                keys, cell = np.unique(keys, return_inverse=True)
                rows = np.bincount(cell, rows).astype(np.float64)
                if len(keys) <= _MOST_CELLS or step >= 1000:
                    return
                step *= 10

        for seconds, tokens in blocks:
            exact = np.asarray(seconds, np.float64)
            nearest = np.rint(exact * 1000)
            rounded_up = nearest + (nearest / 1000 < exact)
            milliseconds: NDArray[np.int64] = checked_cast(rounded_up, np.int64)
            pending.append(milliseconds << _TOKEN_BITS | np.asarray(tokens, np.int64))
            if len(pending) == 16:
                merge()
        merge()
        tokens_of = (keys & _TOKEN_MASK).astype(np.float64)
        return cls((keys >> _TOKEN_BITS) / 1000, tokens_of, rows, step / 1000)

    @classmethod
    def mixed(cls, parts: Sequence[Lengths], weights: Sequence[float]) -> Lengths:
        """As many rows as the parts have, with each counted in proportion to its part's weight."""
        rows = np.concatenate([part.rows * w for part, w in zip(parts, weights, strict=True)])
        rows *= sum(part.count for part in parts) / rows.sum()
        seconds = np.concatenate([part.seconds for part in parts])
        tokens = np.concatenate([part.tokens for part in parts])
        mix = cls(seconds, tokens, rows, max(part.step for part in parts))
        return mix[np.argsort(seconds, kind="stable")]

    def __getitem__(self, cells: slice | NDArray[np.bool_] | NDArray[np.intp]) -> Lengths:
        return Lengths(self.seconds[cells], self.tokens[cells], self.rows[cells], self.step)

    @property
    def count(self) -> int:
        return round(self.rows.sum())

    def between(self, low: float, high: float) -> Lengths:
        """The rows longer than `low` seconds and no longer than `high`."""
        return self[slice(*np.searchsorted(self.seconds, [low, high], side="right"))]

    def at_speeds(self, speeds: Sequence[float]) -> Lengths:
        """A copy of every row for each speed. A resampled one gets a sample more, for rounding."""
        copies = [self.seconds / speed + (speed != 1) / 8000 for speed in speeds]
        seconds = np.ceil(np.round(np.concatenate(copies) * 1000, 6)) / 1000
        order = np.argsort(seconds, kind="stable")
        tokens, rows = (np.tile(column, len(speeds)) for column in (self.tokens, self.rows))
        step = self.step / min(speeds) + 0.002 * (len(speeds) > 1)
        return Lengths(seconds, tokens, rows, step)[order]

    def without_outliers(self, deviations: float) -> Lengths:
        """Leave out rows whose tokens per second lie that many deviations above the mean."""
        rates = self.tokens / self.seconds
        mean = np.average(rates, weights=self.rows)
        spread = np.sqrt(np.average((rates - mean) ** 2, weights=self.rows))
        return self[rates <= mean * (1 + 1e-9) + deviations * spread]
