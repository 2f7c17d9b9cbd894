"""From batches that are known to fit in memory, the size of a batch of any other shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from checkrail.nemo.buckets.rules import Bin


class KnownBatches(NamedTuple):
    bins: Sequence[Bin]
    sizes: Sequence[int]

    def sizes_of(self, bins: Sequence[Bin]) -> list[int]:
        return list(map(self.rows_of, bins))

    def rows_of(self, caps: Bin) -> int:
        """A size that takes no more memory than one of the known batches, but at least 1.

        A row's memory has terms in its seconds, its tokens, and their squares and product. So it
        shrinks at least as fast as its lengths do, and grows at most with their square.
        """
        most = 1
        for known, size in zip(self.bins, self.sizes, strict=True):
            growth = caps[0] / known[0]
            if caps[1] < math.inf:
                growth = max(growth, caps[1] / max(known[1], 1))
            most = max(most, math.floor(size / max(growth, growth**2) * (1 + 1e-9)))
        return most
