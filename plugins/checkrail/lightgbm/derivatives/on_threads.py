"""Share an objective's chunks among threads."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from checkrail.core.integers import partition
from checkrail.lightgbm.derivatives.evaluation import Chunk, Evaluation

# More threads than this wait for the interpreter lock, and each holds its own scratch.
MOST_THREADS = 4


def default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MOST_THREADS)


def run_on_threads(evaluation: Evaluation, chunks: Sequence[Chunk], threads: int) -> None:
    def run(share: range) -> None:
        for number in share:
            evaluation.on_cpu(*chunks[number])

    own, *shares = partition(len(chunks), min(len(chunks), threads))
    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(run, shares)
        # Results come in order, so an error names the same row at any number of threads.
        run(own)
        list(others)
