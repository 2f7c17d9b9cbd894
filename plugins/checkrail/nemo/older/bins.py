"""A bin for every row, and a batch size for every bin."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from checkrail.nemo.buckets.mix import Mix, Part
from checkrail.nemo.buckets.plans import Planner
from checkrail.nemo.buckets.rules import Bin
from checkrail.nemo.data.lengths import Doubles, Lengths
from checkrail.nemo.older.rows import Rows
from checkrail.nemo.older.settings import Settings

_ROWS_PER_BLOCK = 2**16
# Rows that fit none of a plan's bins share a new one if their lengths are within this factor.
_EXTRA_BIN_WIDTH = 1.3
_BATCHES_A_BIN = 4


@dataclass(frozen=True)
class Bins:
    caps: list[Bin]
    sizes: list[int]

    def numbers(self, seconds: Doubles, tokens: NDArray[np.number]) -> NDArray[np.int16]:
        """The first bin that holds each row, or -1."""
        numbers = np.full(len(seconds), -1, np.int16)
        for number, (longest, most) in reversed(list(enumerate(self.caps))):
            numbers[(seconds <= longest) & (tokens <= most)] = number
        return numbers


def mix_of(rows: Rows, settings: Settings) -> Mix:
    counts = [sum(map(len, pieces)) for pieces in rows.pieces]
    weights: list[float] = [source.repeats for source in settings.sources]
    if settings.concat is not None:
        shares = settings.concat.shares(rows.in_stock)
        weights = [share / max(count, 1) for share, count in zip(shares, counts, strict=True)]
    parts = []
    for number, source in enumerate(settings.sources):
        own = np.concatenate(rows.pieces[number])
        blocks = (own[n : n + _ROWS_PER_BLOCK] for n in range(0, len(own), _ROWS_PER_BLOCK))
        lengths = Lengths.of((rows.seconds[block], rows.tokens[block]) for block in blocks)
        read = counts[number] + rows.drops[number].read
        if weights[number]:
            parts.append(Part(source.name, lengths, read, weights[number]))
    return Mix(parts, is_2d=bool(rows.tokens.any()))


def _stock_sizes(rows: Rows, settings: Settings) -> Callable[[Sequence[Bin]], list[int]]:
    """The config's own batch size. Under `bucketing_batch_size`, each source has one."""
    longest = [rows.seconds[np.concatenate(pieces)].max() for pieces in rows.pieces]
    pairs = list(zip(longest, (source.batch_size for source in settings.sources), strict=True))
    least = min(size for _, size in pairs)

    def sizes_of(caps: Sequence[Bin]) -> list[int]:
        # A bin can take the batch size of any source that has rows as long as the bin's.
        return [
            max((size for seconds, size in pairs if seconds >= duration), default=least)
            for duration, _ in caps
        ]

    return sizes_of


def choose_bins(rows: Rows, settings: Settings, audio_weight: float, draws: int) -> Bins:
    """Those of the config's plan, or else new ones, and more for the rows that they do not hold.

    `draws` are the rows of an epoch. Where they are few, many bins would leave batches part full.
    """
    plan, kept = settings.section.plan, rows.kept
    seconds, tokens = rows.seconds[kept], rows.tokens[kept]
    sizes_of = _stock_sizes(rows, settings) if plan is None else plan.sizes_of
    least = min(source.batch_size for source in settings.sources)
    most_bins = max(draws // (_BATCHES_A_BIN * least), 1)
    if plan is None or len(plan.bins) > most_bins:
        mix = mix_of(rows, settings)
        # Under CTC, whose weight is 1, tokens cost nothing. A plan's sizes may depend on them.
        is_2d = audio_weight < 1
        if plan is not None:
            is_2d = plan.bins[0][1] < math.inf
        mix = replace(mix, is_2d=mix.is_2d and is_2d)
        planner = Planner(min(settings.buckets, most_bins), audio_weight=audio_weight)
        caps = list(planner.plans(mix, sizes_of)[planner.method].bins)
        # These bins are for these rows only, so they need no room for longer ones.
        caps = _tight(Bins(caps, []).numbers(seconds, tokens), seconds, tokens, mix.is_2d)
        bins = Bins(caps, sizes_of(caps))
    else:
        bins = Bins(list(plan.bins), list(plan.sizes))
    # Rows that fit no bin are put on a logarithmic grid, and each of its cells becomes a bin.
    is_2d = bins.caps[0][1] < math.inf
    is_left = bins.numbers(seconds, tokens) < 0
    seconds, tokens = seconds[is_left], tokens[is_left]
    steps = np.log(np.c_[seconds, is_2d * tokens + 1]) // math.log(_EXTRA_BIN_WIDTH)
    cells = np.unique(steps, axis=0, return_inverse=True)[1].ravel()
    extra = _tight(cells, seconds, tokens, is_2d)
    return Bins(bins.caps + extra, bins.sizes + sizes_of(extra))


def _tight(
    numbers: NDArray[np.integer], seconds: Doubles, tokens: NDArray[np.int32], is_2d: bool
) -> list[Bin]:
    """For each number from 0 on that occurs, the least caps that hold its rows."""
    caps: list[Bin] = []
    for number in np.unique(numbers[numbers >= 0]):
        own = numbers == number
        token_cap = int(tokens[own].max()) if is_2d else math.inf
        caps.append((float(seconds[own].max()), token_cap))
    return caps
