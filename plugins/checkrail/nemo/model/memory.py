"""The peak of tensor memory during a piece of work, on a CPU or a GPU."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor


@contextmanager
def measuring() -> Iterator[None]:
    """Put this around calls of `peaks`.

    A step leaves tensors in reference cycles. Collected during the next, they would hide its peak.
    """
    # The profiler would print two lines for each measurement.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    gc.collect()
    # Otherwise each collection walks all of NeMo.
    gc.freeze()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        gc.unfreeze()


def peaks(phases: Sequence[Callable[[], object]], device: torch.device) -> list[int]:
    """Run each phase, and return its most bytes above what was held before the first."""
    gc.collect()
    if device.type == "cuda":
        found, before = [], torch.cuda.memory_allocated(device)
        for phase in phases:
            torch.cuda.reset_peak_memory_stats(device)
            phase()
            found.append(torch.cuda.max_memory_allocated(device) - before)
        return found
    # A CPU's allocator keeps no such figure, but reports each block to the profiler.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        for phase in phases:
            with torch.autograd.profiler.record_function(__name__):
                phase()
    events = [e for e in profile.kineto_results.events() if e.name() in ("[memory]", __name__)]
    events.sort(key=lambda event: event.start_ns())
    found = []
    for event, held in zip(events, accumulate(event.nbytes() for event in events), strict=True):
        if event.name() == __name__:
            found.append(held)
        elif found:
            found[-1] = max(found[-1], held)
    return found


def bytes_of(tensors: Iterable[object]) -> int:
    """Tied weights count once."""
    storages = (tensor.untyped_storage() for tensor in tensors if isinstance(tensor, Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
