"""Choose 2D bins by dynamic programming on padded size."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from checkrail.nemo.data.lengths import Doubles, Lengths

BinCaps = list[tuple[float, int]]

# A batch is padded to its longest row, not to its bin. Costs assume batches of 2^5 = 32 rows.
_BATCH_DOUBLINGS = 5
_EDGES = 120
_LEVELS = 80
_TOKEN_BUCKETS = 8
_ROWS_PER_BUCKET = 5
_HEADROOM = 3.0
_SMOOTHING = 0.45
_MOST_SMOOTHED_ROWS = 30_000
_ROWS_PER_FIXED_LENGTH = 25


def least_padding(
    lengths: Lengths,
    buckets: int,
    audio_weight: float,
    deviations: float,
    longest: float,
    sources: Sequence[Lengths] = (),
    smoothed: bool = True,
) -> BinCaps:
    """At most `buckets` bins, fewer if the rows are too few or too alike to fill them.

    `sources` are those that `lengths` is a mix of. Each has its own outliers, so that one with a
    small weight and a high token rate is not left out whole.
    """
    smooth = lengths
    if smoothed:
        buckets = max(1, min(buckets, lengths.count // _ROWS_PER_BUCKET))
        smooth = _smoothed(lengths)
    edges = _candidates(smooth.seconds, smooth.rows, max(_EDGES, min(buckets + 20, 2 * _EDGES)))
    most = min(buckets, max(_TOKEN_BUCKETS, 2 * math.ceil(buckets / len(edges))))
    costs = _group_costs(smooth, edges, most, audio_weight)
    bins: BinCaps = []
    top_cap = 0
    for start, stop, splits in _cheapest_groups(costs, buckets):
        shortest = edges[start - 1] if start else 0
        span = shortest, edges[stop - 1]
        in_span = [source.between(*span) for source in sources or [lengths]]
        groups = [group for group in in_span if group.count]
        seconds = float(edges[stop - 1])
        if stop == len(edges):
            seconds = min(math.ceil(seconds * _room(lengths.count) * 1000) / 1000, longest)
        # A longer group never gets a lower cap, and the last one's grows with its headroom.
        usual = max(group.without_outliers(deviations).tokens.max() for group in groups)
        highest = usual * seconds / edges[stop - 1]
        rows = sum(group.count for group in groups)
        top_cap = max(top_cap, math.ceil(highest * _room(rows) + 1))
        caps = _token_caps(smooth.between(*span).without_outliers(deviations), splits)
        bins += [(seconds, cap) for cap in caps if cap < top_cap] + [(seconds, top_cap)]
    return bins


def _smoothed(lengths: Lengths) -> Lengths:
    """Each row at several nearby lengths and its own token rate, so that edges do not fit noise.

    The width shrinks as a kernel density estimate's does. Only durations that occur are used. A
    large sample, or one of a few fixed lengths, stays as it is.
    """
    known = np.unique(lengths.seconds)
    if lengths.count > min(_MOST_SMOOTHED_ROWS, _ROWS_PER_FIXED_LENGTH * len(known)):
        return lengths
    factors = np.exp(np.linspace(-1, 1, 7) * _SMOOTHING * lengths.count**-0.2)[:, None]
    seconds = known[np.searchsorted((known[1:] + known[:-1]) / 2, lengths.seconds * factors)]
    tokens = np.rint(lengths.tokens * (seconds / lengths.seconds))
    copies = Lengths(seconds.ravel(), tokens.ravel(), np.tile(lengths.rows, len(factors)))
    return copies[np.argsort(copies.seconds, kind="stable")]


def _room(rows: int) -> float:
    """The more rows were seen, the less an unseen one is likely to exceed them."""
    return 1 + _HEADROOM / math.sqrt(rows + 1)


def _candidates(values: Doubles, rows: Doubles, most: int) -> Doubles:
    """Values of the data: dense where rows are, and evenly spread to cover a thin tail."""
    distinct, cell = np.unique(values, return_inverse=True)
    if len(distinct) <= most:
        return distinct
    share = np.cumsum(np.bincount(cell, rows)) / rows.sum()
    position = 2 * share + np.sqrt(distinct / distinct[-1])
    wanted = np.linspace(position[0], position[-1], most)
    return np.unique(distinct[np.searchsorted(position, wanted).clip(max=len(distinct) - 1)])


def _group_costs(lengths: Lengths, edges: Doubles, most: int, audio_weight: float) -> Doubles:
    """[start, stop, k]: the padded size of the rows between two edges, in k + 1 token buckets."""
    levels = _candidates(lengths.tokens, lengths.rows, _LEVELS)
    table = np.zeros((len(edges) + 1, len(levels)))
    cells = np.searchsorted(edges, lengths.seconds) + 1, np.searchsorted(levels, lengths.tokens)
    np.add.at(table, cells, lengths.rows)
    below = table.cumsum(0)
    audio_price = audio_weight / (lengths.seconds @ lengths.rows)
    token_price = (1 - audio_weight) / max(float(lengths.tokens @ lengths.rows), 1)
    costs = np.full((len(edges) + 1, len(edges) + 1, most), np.inf)
    for stop in range(1, len(edges) + 1):
        audio = _tail_costs(table[1 : stop + 1].sum(1), edges[:stop])
        used = np.flatnonzero(below[stop])[-1] + 1
        tokens = _token_costs(below[stop, :used] - below[:stop, :used], levels[:used], most)[0]
        costs[:stop, stop] = audio_price * audio[:, None] + token_price * tokens
    return costs


def _tail_costs(counts: Doubles, values: Doubles) -> Doubles:
    """[..., s]: the padded size of one bucket of all the rows from value number s on."""
    through = counts.cumsum(-1)
    before = through - counts
    rows = through[..., -1:] - before
    all_below = (through[..., None, :] - before[..., None]) / np.maximum(rows, 1e-6)[..., None]
    np.clip(all_below, 0, 1, out=all_below)
    for _ in range(_BATCH_DOUBLINGS):
        all_below *= all_below
    # The expected maximum of a batch, summed by parts.
    return rows * (values[-1] - all_below[..., :-1] @ np.diff(values))


def _token_costs(
    counts: Doubles, levels: Doubles, most: int
) -> tuple[Doubles, list[NDArray[np.intp]]]:
    """For rows of `counts` by level: the least padded size in 1 to `most` buckets, and the cuts.

    Only the last bucket is so thinly filled that its batches fall well short of its cap.
    """
    before = counts.cumsum(1) - counts
    last = _tail_costs(counts, levels)
    # [row, t, s]: one bucket of levels s to t - 1.
    closed = (before[:, :, None] - before[:, None, :]) * np.roll(levels, 1)[:, None]
    closed += np.triu(np.full(closed.shape[1:], np.inf), 1)
    reach = np.full(counts.shape, np.inf)
    reach[:, 0] = 0
    costs, cuts = [last[:, 0]], []
    for _ in range(most - 1):
        options = closed + reach[:, None, :]
        cuts.append(options.argmin(2))
        reach = np.take_along_axis(options, cuts[-1][..., None], 2)[..., 0]
        costs.append((reach + last).min(1))
    return np.stack(costs, 1), [*cuts, (reach + last).argmin(1)]


def _token_caps(group: Lengths, splits: int) -> list[int]:
    """The caps of all but the last of a group's token buckets."""
    levels = _candidates(group.tokens, group.rows, max(2 * _LEVELS, 2 * splits))
    counts = np.bincount(np.searchsorted(levels, group.tokens), group.rows, len(levels))
    *cuts, start = _token_costs(counts[None].astype(np.float64), levels, splits)[1]
    caps, level = set(), int(start[0])
    for earlier in reversed(cuts):
        if level:
            caps.add(int(levels[level - 1]))
        level = int(earlier[0, level])
    return sorted(caps)


def _cheapest_groups(costs: Doubles, buckets: int) -> list[tuple[int, int, int]]:
    """The (start, stop, token buckets) of each duration group."""
    edges, _, most = costs.shape
    best = np.full((buckets + 1, edges), np.inf)
    best[:, 0] = 0
    choices = np.zeros((buckets + 1, edges), np.intp)
    for used in range(1, buckets + 1):
        splits = np.arange(1, min(most, used) + 1)
        # [k, start, stop]. On a tie the first wins, which spends the fewest buckets.
        options = best[used - splits][:, :, None] + costs[:, :, : len(splits)].transpose(2, 0, 1)
        choices[used] = options.reshape(-1, edges).argmin(0)
        best[used, 1:] = options.reshape(-1, edges).min(0)[1:]
    groups, stop = [], edges - 1
    while stop:
        extra, start = divmod(int(choices[buckets, stop]), edges)
        groups.append((start, stop, extra + 1))
        stop, buckets = start, buckets - extra - 1
    return groups[::-1]
