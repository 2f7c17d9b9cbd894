"""`losses.Focal` as one compiled pass over memory. Importing this module compiles or loads it.

The loops have no calls and no branches, so that LLVM vectorises them.
"""

from __future__ import annotations

import numpy as np
from numba import njit, types

from checkrail.lightgbm.formulas.numba_parts import LANES, ROW_ARGUMENTS, copy_into

f32, i32 = np.float32, np.int32

# A block stays in the cache. At a power of two, its columns would compete for the same lines.
_ROWS = 2112
# Where each column of a block starts. Constant offsets show LLVM that they do not overlap.
_LABEL, _WEIGHT, _TOP, _MARGIN, _OWN, _OTHER, _ALPHA, _SHARE, _LOG, _POWER, _SLOPE, _BEND, _END = (
    range(0, 13 * _ROWS, _ROWS)
)
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "nogil": True}
_inlined = njit(inline="always", **_OPTIONS)


@_inlined
def _exp(x: np.float32) -> np.float32:
    """For x from -87 to 87: 2^n times Taylor's series of the rest."""
    n = np.rint(x * f32(1.4426950408889634))
    # log(2) in two parts, of which the first multiplies exactly.
    r = x - n * f32(0.693359375) - n * f32(-2.1219444005469057e-4)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    # Adding 1.5 * 2^23 leaves a whole number in the lowest bits.
    return series * i32(f32(n + f32(3 * 2**22 + 127)).view(i32) << 23).view(f32)


@_inlined
def _log(x: np.float32) -> np.float32:
    """For positive x = 2^n * m, with m within a factor of sqrt(2) of 1: the series of artanh."""
    bits = f32(x).view(i32)
    n = i32(i32(bits - 0x3F3504F3) >> 23)
    m = i32(bits - (n << 23)).view(f32)
    t = (m - f32(1)) / (m + f32(1))
    u = t * t
    series = f32(2) + u * (f32(2 / 3) + u * (f32(2 / 5) + u * (f32(2 / 7) + u * f32(2 / 9))))
    return f32(n) * f32(0.6931471805599453) + t * series


@njit(**_OPTIONS)
def _softmax(
    block: np.ndarray, terms: np.ndarray, lanes: int, alpha: np.ndarray, lowest: np.float32
) -> None:
    """Turn the scores in `terms` into exponentials, and sum them."""
    for i in range(lanes):
        block[_TOP + i] = terms[0, i]
        block[_MARGIN + i] = block[_OWN + i] = block[_OTHER + i] = block[_ALPHA + i] = 0
    for k in range(1, len(terms)):
        own = terms[k]
        for i in range(lanes):
            block[_TOP + i] = max(own[i], block[_TOP + i])
    for k in range(len(terms)):
        own, number, factor = terms[k], f32(k), alpha[k]
        for i in range(lanes):
            margin = own[i] - block[_TOP + i]
            margin = lowest if margin < lowest else margin
            own[i] = term = _exp(margin)
            true = f32(1) if block[_LABEL + i] == number else f32(0)
            block[_MARGIN + i] += true * margin
            block[_OWN + i] += true * term
            block[_ALPHA + i] += true * factor
            block[_OTHER + i] += (f32(1) - true) * term
    for i in range(lanes):
        excess = block[_OTHER + i] + (block[_OWN + i] - f32(1))
        total = f32(1) + excess
        # A label that is no class has no term of its own.
        block[_SHARE + i] = share = (f32(1) if block[_OWN + i] > 0 else f32(np.nan)) / total
        block[_LOG + i] = block[_MARGIN + i] - (_log(total) + (excess - (total - f32(1))) * share)


@njit(**_OPTIONS)
def _modulate(block: np.ndarray, lanes: int, gamma: np.float32, least_bend: np.float32) -> None:
    """Fill the columns for `slope` and `bend`, as `Focal._modulation` computes them."""
    if gamma == 0:
        for i in range(lanes):
            block[_SLOPE + i], block[_BEND + i] = block[_ALPHA + i], 0
        return
    for i in range(lanes):
        block[_POWER + i] = block[_OTHER + i] * block[_SHARE + i]
    if gamma != 2:
        for i in range(lanes):
            exponent = (gamma - f32(1)) * _log(block[_POWER + i])
            block[_POWER + i] = _exp(exponent if exponent > f32(-87) else f32(-87))
    for i in range(lanes):
        p, q = block[_OWN + i] * block[_SHARE + i], block[_OTHER + i] * block[_SHARE + i]
        log_p, power = block[_LOG + i], block[_POWER + i] * block[_ALPHA + i]
        ratio = -p * log_p / q
        block[_SLOPE + i] = power * q * (f32(1) + gamma * ratio)
        bend = gamma * p * power * (f32(2) + log_p + (gamma - f32(1)) * ratio)
        block[_BEND + i] = least_bend if bend < least_bend else bend


# This loop ends with the rows, so it must round alike in vector and scalar code.
@njit(**{**_OPTIONS, "fastmath": False})
def _store(
    block: np.ndarray,
    terms: np.ndarray,
    number: np.float32,
    factor: np.float32,
    least: np.float32,
    gradient: np.ndarray,
    hessian: np.ndarray,
) -> bool:
    """Write one class's results. Returns whether all are finite."""
    finite = True
    for i in range(len(gradient)):
        term, other = terms[i], block[_OTHER + i]
        residual = (-other if block[_LABEL + i] == number else term) * block[_SHARE + i]
        size, slope, weight = abs(residual), block[_SLOPE + i], block[_WEIGHT + i]
        gradient[i] = first = residual * slope * weight
        curvature = (size * (block[_BEND + i] - slope) + slope) * factor * size
        hessian[i] = second = (curvature + least) * weight
        finite &= abs(first) + abs(second) < f32(np.inf)
    return finite


_SIGNATURE = types.b1(
    types.Array(types.f4, 1, "C", readonly=True),  # alpha
    types.f4,  # gamma
    types.b1,  # exact
    types.f4,  # lowest_margin
    types.f4,  # least_hessian
    *ROW_ARGUMENTS,
)


@njit(_SIGNATURE, cache=True, **_OPTIONS)
def focal(
    alpha: np.ndarray,
    gamma: float,
    exact: bool,
    lowest_margin: float,
    least_hessian: float,
    scores: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    start: int,
    stop: int,
) -> bool:
    """Fill these rows of the results, which are [output, row] like the scores.

    `weights` may be empty. Returns False at a bad label, or a result that is not finite.
    """
    outputs = len(scores)
    # One output is the second of two classes, of which the first scores 0.
    first = 1 if outputs == 1 else 0
    factor, least, least_bend = f32(1), f32(0), f32(-np.inf)
    if not exact:
        least, least_bend = f32(least_hessian), f32(0)
        if outputs > 1:
            factor = f32(outputs / (outputs - 1))
    block, terms = np.ones(_END, f32), np.zeros((first + outputs, _ROWS), f32)
    all_finite = True
    for begin in range(start, stop, _ROWS):
        end = min(begin + _ROWS, stop)
        lanes = -(-(end - begin) // LANES) * LANES
        copy_into(labels[begin:end], block[_LABEL:])
        copy_into(weights[begin:end], block[_WEIGHT:])
        terms[:first] = 0
        for k in range(outputs):
            copy_into(scores[k, begin:end], terms[first + k])
        _softmax(block, terms, lanes, alpha, lowest_margin)
        _modulate(block, lanes, gamma, least_bend)
        for k in range(outputs):
            results = gradient[k, begin:end], hessian[k, begin:end]
            all_finite &= _store(block, terms[first + k], f32(first + k), factor, least, *results)
    return all_finite
