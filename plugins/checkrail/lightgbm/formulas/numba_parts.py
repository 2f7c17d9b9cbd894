"""What the two numba kernels share: the types of LightGBM's arrays, and a copy.

numba's cache notices changes only to a kernel's own file. After a change here, delete that cache.
"""

from __future__ import annotations

import numpy as np
from numba import njit, types

ROW_ARGUMENTS = (
    types.Array(types.f8, 2, "C", readonly=True),  # scores, as [output, row]
    types.Array(types.f4, 1, "C", readonly=True),  # labels
    types.Array(types.f4, 1, "C", readonly=True),  # weights
    types.f4[:, ::1],  # gradient
    types.f4[:, ::1],  # hessian
    types.i8,  # start
    types.i8,  # stop
)
"""The last arguments of each kernel."""

# Loops run on to a multiple of this, so no row is left to scalar code that may round otherwise.
LANES = 64


@njit(error_model="numpy", nogil=True)
def copy_into(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]
