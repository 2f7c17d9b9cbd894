"""A model of what a batch costs, and of how much of it is padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from checkrail.core.codes import BAD_OPTION
from checkrail.core.options import Options
from checkrail.nemo.buckets.rules import Bin, Buckets, is_catch_all
from checkrail.nemo.data.lengths import Lengths

DEFAULT_BUDGET = 360.0
MAX_BUDGET = 10**9


@dataclass(frozen=True)
class CostModel:
    """A row of d seconds and t tokens costs as much as this many seconds of audio alone:

    d + d^2 / quadratic_duration + token_seconds * t + joint_weight * d * t
    """

    quadratic_duration: float | None = None
    token_seconds: float = 0.08
    joint_weight: float = 0.0

    def __post_init__(self) -> None:
        with Options("cost model") as options:
            if self.quadratic_duration is not None:
                options.number("quadratic_duration", self.quadratic_duration, minimum=0.001)
            options.number("token_seconds", self.token_seconds, minimum=0, maximum=1000)
            options.number("joint_weight", self.joint_weight, minimum=0, maximum=1000)

    def cost(self, seconds: float, tokens: float) -> float:
        audio = seconds * (1 + seconds / (self.quadratic_duration or math.inf))
        if tokens == math.inf:
            return audio
        per_token = self.token_seconds + self.joint_weight * seconds
        return audio + per_token * tokens

    def rows_within(self, bins: Sequence[Bin], budget: float) -> list[int]:
        """For each bin, the most rows that cost no more than `budget`, but at least one."""
        return [max(1, math.floor(budget / self.cost(*caps) * (1 + 1e-9))) for caps in bins]

    def batch_sizes(self, bins: Sequence[Bin], budget: float) -> list[int]:
        """Like `rows_within`, but refuse a budget that is too small for a bin that has rows."""
        costs = [self.cost(*caps) for caps in bins]
        if is_catch_all(bins):
            costs.pop()
        largest = max(costs)
        if largest > budget * (1 + 1e-9):
            costliest = list(bins[costs.index(largest)])
            raise BAD_OPTION.refusal(
                place="the budget",
                problem=f"{budget:g} s cannot hold one row of the bin {costliest}.",
                remedy=f"Raise it to {math.ceil(largest)}, or lower max_duration.",
                value=budget,
            )
        return self.rows_within(bins, budget)


@dataclass(frozen=True)
class Forecast:
    """Shares of the padded audio, of the padded tokens, and of the rows."""

    audio_padding: float
    token_padding: float
    dropped: float

    @property
    def padding(self) -> float:
        return self.weighted(0.5)

    def weighted(self, audio_weight: float) -> float:
        return audio_weight * self.audio_padding + (1 - audio_weight) * self.token_padding


def bucket_numbers(lengths: Lengths, buckets: Buckets) -> NDArray[np.intp]:
    """The bucket of each cell, or -1. This is `Buckets.select_bucket` for all cells at once."""
    durations = np.array([duration for duration, _ in buckets.bins])
    # The shortest duration that holds each cell. A cell that is too long fails the test below.
    group = durations[np.searchsorted(durations, lengths.seconds).clip(max=len(durations) - 1)]
    numbers = np.full(len(lengths.rows), -1, np.intp)
    # Backwards, so that the first bucket that holds a cell is written last.
    for number, (duration, token_cap) in reversed(list(enumerate(buckets.bins))):
        holds = (lengths.seconds <= duration) & (lengths.tokens <= token_cap)
        if buckets.strict:
            holds &= group == duration
        numbers[holds] = number
    if buckets.max_ratio:
        too_fast = lengths.tokens / lengths.seconds > np.array(buckets.max_ratio)[numbers]
        numbers[too_fast] = -1
    return numbers


def forecast(lengths: Lengths, buckets: Buckets, batch_sizes: Sequence[int]) -> Forecast:
    """What random batches of these very rows would come to."""
    return forecast_of(lengths, bucket_numbers(lengths, buckets), batch_sizes)


def forecast_of(
    lengths: Lengths, numbers: NDArray[np.integer], batch_sizes: Sequence[int]
) -> Forecast:
    """The same, given the bucket of each cell."""
    real, padded = np.zeros(2), np.zeros(2)
    for number, size in enumerate(batch_sizes):
        own = lengths[numbers == number]
        if len(own.rows) == 0:
            continue
        for axis, values in enumerate((own.seconds, own.tokens)):
            order = np.argsort(values, kind="stable")
            # A batch is padded to its longest row. This is the chance that none passes each value.
            all_below = (np.cumsum(own.rows[order]) / own.rows.sum()) ** size
            padded[axis] += own.rows.sum() * (np.diff(all_below, prepend=0) @ values[order])
            real[axis] += values @ own.rows
    audio, tokens = ((padded - real) / np.maximum(padded, 1e-9)).clip(0).tolist()
    return Forecast(audio, tokens, float(lengths.rows[numbers < 0].sum() / lengths.rows.sum()))
