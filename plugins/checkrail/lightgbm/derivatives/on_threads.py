"""Share an objective's chunks among threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from checkrail.core.integers import partition
from checkrail.lightgbm.derivatives.evaluation import Chunk, GroupSizes

# With NumPy, more threads than this wait for the interpreter lock, and each holds its own scratch.
MOST_THREADS = 4


@cache
def reuse_scratch() -> None:
    """Have malloc keep one chunk's temporaries for the next, in a user's function too.

    glibc returns freed memory to the system above twice the largest block that was ever freed
    (mallopt(3), M_MMAP_THRESHOLD). Faulting it in again costs more than the arithmetic.
    """
    np.empty(2**24, np.uint8)


def run_on_threads(
    work: Callable[[slice, GroupSizes | None], None], chunks: Sequence[Chunk], threads: int
) -> None:
    def run(share: range) -> None:
        for number in share:
            work(*chunks[number])

    own, *shares = partition(len(chunks), min(len(chunks), threads))
    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(run, shares)
        # Results come in order, so an error names the same row at any number of threads.
        run(own)
        list(others)
