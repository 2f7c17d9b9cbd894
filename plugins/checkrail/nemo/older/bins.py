"""A bin for every row, and a batch size for every bin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from checkrail.nemo.buckets.known_batches import KnownBatches
from checkrail.nemo.buckets.mix import Mix, Part
from checkrail.nemo.buckets.plans import Planner
from checkrail.nemo.buckets.rules import Bin
from checkrail.nemo.data.lengths import Doubles, Lengths
from checkrail.nemo.older.rows import Rows
from checkrail.nemo.older.settings import Settings

_ROWS_PER_BLOCK = 2**16
# Rows that fit none of a plan's bins share a new one if their lengths are within this factor.
_EXTRA_BIN_WIDTH = 1.3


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


def stock_batches(rows: Rows, settings: Settings) -> KnownBatches:
    """Stock pads a whole batch to each source's longest row once an epoch, so that fits."""
    caps: list[Bin] = []
    for pieces in rows.pieces:
        own = np.concatenate(pieces)
        longest = own[rows.seconds[own].argmax()]
        caps.append((float(rows.seconds[longest]), int(rows.tokens[longest])))
    return KnownBatches(caps, [source.batch_size for source in settings.sources])


def choose_bins(rows: Rows, settings: Settings, audio_weight: float) -> Bins:
    """Those of the config's plan, or else new ones, and more for the rows that they do not hold."""
    plan = settings.section.plan
    known = plan or stock_batches(rows, settings)
    least = 1 if plan else min(known.sizes)

    def sizes_of(caps: Sequence[Bin]) -> list[int]:
        return [max(least, known.rows_of(each)) for each in caps]

    if plan is None:
        planner = Planner(settings.buckets, audio_weight=audio_weight)
        caps = list(planner.plans(mix_of(rows, settings), sizes_of)[planner.method].bins)
        bins = Bins(caps, sizes_of(caps))
    else:
        bins = Bins(list(plan.bins), list(plan.sizes))
    kept = rows.kept
    left = kept[bins.numbers(rows.seconds, rows.tokens)[kept] < 0]
    extra = _holding(rows.seconds[left], rows.tokens[left], is_2d=bins.caps[0][1] < math.inf)
    return Bins(bins.caps + extra, bins.sizes + sizes_of(extra))


def _holding(seconds: Doubles, tokens: NDArray[np.int32], is_2d: bool) -> list[Bin]:
    steps = np.log(np.c_[seconds, is_2d * tokens + 1]) // math.log(_EXTRA_BIN_WIDTH)
    cells, cell = np.unique(steps, axis=0, return_inverse=True)
    caps: list[Bin] = []
    for number in range(len(cells)):
        own = cell.ravel() == number
        caps.append((float(seconds[own].max()), int(tokens[own].max()) if is_2d else math.inf))
    return caps
