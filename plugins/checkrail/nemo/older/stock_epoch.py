"""How long an epoch is under the older loader. The config counts in its batches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from checkrail.nemo.older.epochs import Pool
from checkrail.nemo.older.rows import Rows
from checkrail.nemo.older.settings import Settings


@dataclass(frozen=True)
class StockEpoch:
    batches: int
    """On each rank, before `limit_train_batches`."""

    full_batches: float
    """The same, with a last batch that is not full counted by its share."""

    rows: int
    """The draws of a whole epoch, over all ranks, without the rows that are dropped."""

    @classmethod
    def of(cls, rows: Rows, settings: Settings, ranks: int) -> StockEpoch:
        sources, size = settings.sources, settings.sources[0].batch_size
        counts = [n * source.repeats for n, source in zip(rows.in_stock, sources, strict=True)]
        draws = sum(len(piece) for own in pool_of(rows, settings).pieces for piece in own)
        if settings.concat is not None:
            # For plain manifests, NeMo's ConcatDataset divides its length by the ranks, and the
            # epoch is divided by them again below.
            # https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/common/data/dataset.py#L96-L102
            each = 1 if settings.streamed else ranks
            draws = max(int(sum(count // each for count in counts) * settings.concat.scale), 1)
            counts = [draws]
        if any(source.batch_size != size for source in sources):
            pairs = zip(rows.in_stock, sources, strict=True)
            full = sum(math.ceil(n / s.batch_size) * s.repeats for n, s in pairs) / ranks
            return cls(math.ceil(full), full, draws)
        full = math.ceil(sum(counts) / ranks) / size
        if settings.drop_last:
            return cls(max(math.floor(full), 1), full, draws)
        return cls(math.ceil(full), full, draws)

    def limited(self, limit: float) -> int:
        """The batches under Lightning's `limit_train_batches`."""
        if isinstance(limit, int):
            return min(self.batches, limit)
        return max(int(self.batches * limit), 1)

    def rows_in(self, batches: int) -> int:
        if batches == self.batches:
            return self.rows
        return max(round(self.rows * batches / self.full_batches), 1)


def pool_of(rows: Rows, settings: Settings) -> Pool:
    pairs = zip(rows.pieces, settings.sources, strict=True)
    pieces = [own * source.repeats for own, source in pairs]
    shares = None
    if settings.concat is not None:
        shares = settings.concat.shares(rows.in_stock)
    return Pool(pieces, settings.shuffle, settings.streamed, shares)
