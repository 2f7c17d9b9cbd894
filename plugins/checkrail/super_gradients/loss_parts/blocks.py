"""Cut work into blocks by its size, and send arrays to the device without waiting for it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from checkrail.core.integers import partition

# The same on every device: few enough kernels for a GPU, and little enough scratch for a CPU.
VALUES_PER_BLOCK = 2**22
# A pair of a box and an anchor, or of two boxes, takes several values.
PAIRS_PER_BLOCK = 600_000


def row_blocks(rows: int, width: int, most: int = VALUES_PER_BLOCK) -> list[slice]:
    """Slices of near-equal length, each of about `most` entries or fewer."""
    count = min(rows, -(-rows * width // most))
    return [slice(part.start, part.stop) for part in partition(rows, count)] if count else []


def send(device: torch.device, *arrays: NDArray[Any]) -> list[Tensor]:
    """Arrays of one dtype, in one copy. An ordinary copy would wait for the GPU's queue."""
    packed = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
    on_cuda = device.type == "cuda"
    packed = (packed.pin_memory() if on_cuda else packed).to(device, non_blocking=on_cuda)
    parts = packed.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


class Scratch:
    """Room for a block, which every step works in. Allocating for each fragments the heap."""

    def __init__(self, device: torch.device) -> None:
        # Twice that, for doubles. At this size glibc also gives the memory back at once.
        self._floats = torch.empty(2 * VALUES_PER_BLOCK, dtype=torch.float32, device=device)

    def take(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Valid until the next call."""
        room, size = self._floats.view(dtype), math.prod(shape)
        return room[:size].view(shape) if size <= len(room) else room.new_empty(shape)
