"""An epoch's batches, for any bins, ranks and workers."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from checkrail.nemo.older.epochs import Batcher, Pool

FEW = st.integers(1, 5)


@given(st.integers(1, 150), st.lists(st.integers(1, 9), min_size=1), FEW, FEW, FEW, st.data())
def test_each_row_comes_once_in_a_batch_of_its_bin(count, sizes, ranks, workers, least, data):
    bins = np.random.default_rng(count).integers(len(sizes), size=count).astype(np.int16)
    pool = Pool([np.array_split(np.arange(count), 3)], *data.draw(st.tuples(*[st.booleans()] * 2)))
    batcher = Batcher(pool, bins, sizes, ranks, workers, seed=0)
    epochs = [batcher.epoch(0, count, rank, least) for rank in range(ranks)]
    batches = [np.split(epoch.rows, epoch.bounds[1:-1]) for epoch in epochs]
    (steps,) = set(map(len, batches))
    assert steps >= least
    for batch in (batch for own in batches for batch in own):
        (number,) = set(bins[batch])
        assert len(batch) <= sizes[number]
    seen = Counter(np.concatenate([epoch.rows for epoch in epochs]).tolist())
    assert set(seen) == set(range(count))
    assert seen.total() == max(count, steps * ranks)
    rows = np.cumsum([sum(map(len, step)) for step in zip(*batches, strict=True)])
    np.testing.assert_allclose(epochs[0].share_done, rows / rows[-1])


def test_a_worker_reads_one_stretch_of_the_tars():
    bins = np.random.default_rng(0).integers(4, size=8000).astype(np.int16)
    pool = Pool([np.split(np.arange(8000), 8)], shuffle=True, streamed=True)
    epoch = Batcher(pool, bins, [10, 20, 30, 40], ranks=2, workers=2, seed=0).epoch(0, 8000, 1)
    for worker in range(2):
        draws = np.concatenate(np.split(epoch.draws, epoch.bounds[1:-1])[worker::2])
        assert np.ptp(draws) < 1.15 * len(draws)
