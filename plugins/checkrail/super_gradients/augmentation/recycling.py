"""Memory for a float image or a batch, taken from those that are gone.

The allocator gives a batch's images back to the system, and touching new pages for the next batch
takes longer than filling them.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_MOST_SPARE_BYTES = 2**28


def empty_floats(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """As `np.empty`. Its memory is used again only when no view or tensor of it is left."""
    size = math.prod(shape) * np.float32().itemsize
    spare = _spare_blocks(size)
    try:
        block = spare.pop()
    except IndexError:
        # NumPy asks the system for huge pages, which a bytearray does not.
        block = np.empty(size, np.uint8).data
    # Every view holds this array, as NumPy follows `base` no further than the last array.
    owner = np.frombuffer(block, np.float32)
    weakref.finalize(owner, spare.append, block)
    return owner.reshape(shape)


# The sizes are those of an image and of a batch.
@lru_cache(maxsize=2)
def _spare_blocks(size: int) -> deque[memoryview]:
    return deque(maxlen=_MOST_SPARE_BYTES // max(size, 1))
