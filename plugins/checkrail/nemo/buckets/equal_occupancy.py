"""NeMo's way to choose 2D bins: groups of equal hours, split into buckets of equal tokens."""

from __future__ import annotations

from collections import Counter

import numpy as np

from checkrail.nemo.buckets.least_padding import BinCaps
from checkrail.nemo.data.lengths import Doubles, Lengths


def equal_occupancy(
    lengths: Lengths, groups: int, splits: int, deviations: float, longest: float
) -> tuple[BinCaps, list[float]]:
    """The bins, and for each its group's highest token rate short of the outliers.

    Where tied durations merge groups, the merged one gets all of their token buckets.
    """
    bins: BinCaps = []
    rates: list[float] = []
    low = 0.0
    for high, merged in Counter(_equal_shares(lengths.seconds, lengths.rows, groups)).items():
        usual = lengths.between(low, high).without_outliers(deviations)
        order = np.argsort(usual.tokens, kind="stable")
        caps = sorted(set(_equal_shares(usual.tokens[order], usual.rows[order], splits * merged)))
        seconds = high
        if high == lengths.seconds[-1] and longest < np.inf:
            seconds = longest
        bins += [(seconds, int(cap)) for cap in caps]
        # Durations were rounded up, so a row's own rate may be a little higher than its cell's.
        rate = (usual.tokens / (usual.seconds - np.minimum(usual.step, usual.seconds / 2))).max()
        rates += [float(np.ceil(rate * 100) / 100)] * len(caps)
        low = high
    return bins, rates


def _equal_shares(values: Doubles, rows: Doubles, parts: int) -> list[float]:
    """The sorted `values` at which their running total passes each of `parts` equal shares."""
    running = np.cumsum(values * rows)
    inner = np.searchsorted(running, running[-1] * np.arange(1, parts) / parts, side="right")
    return [*values[inner.clip(max=len(values) - 1)].tolist(), float(values[-1])]
