"""Cut work into blocks by its size, and send arrays to the device without waiting for it."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from checkrail.core.integers import partition

# The same on every device: few enough kernels for a GPU, and little enough scratch for a CPU.
VALUES_PER_BLOCK = 2**22
# A pair of a box and an anchor, or of two boxes, takes several values.
PAIRS_PER_BLOCK = 600_000


def row_blocks(rows: int, width: int, most: int = VALUES_PER_BLOCK) -> list[slice]:
    """Slices of near-equal length, each of about `most` entries or fewer."""
    count = min(rows, math.ceil(rows * width / most))
    if count == 0:
        return []
    return [slice(part.start, part.stop) for part in partition(rows, count)]


def send(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Arrays of one dtype, in one copy. An ordinary copy would wait for the GPU's queue."""
    packed = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
    on_cuda = device.type == "cuda"
    if on_cuda:
        packed = packed.pin_memory()
    packed = packed.to(device, non_blocking=on_cuda)
    parts = packed.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


class Scratch:
    """One buffer that every step reuses, as allocating for each step fragments the heap."""

    def __init__(self, device: torch.device) -> None:
        # A block of doubles fits too. At this size glibc also gives freed memory back at once.
        self._floats = torch.empty(2 * VALUES_PER_BLOCK, dtype=torch.float32, device=device)

    def take(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Valid until the next call."""
        room, size = self._floats.view(dtype), math.prod(shape)
        if size > len(room):
            return room.new_empty(shape)
        return room[:size].view(shape)
