"""Compile a program with numba, as one pass over memory.

The loop has no calls and no branches, so that LLVM vectorises it. NumPy's `exp` and `log` would be
calls, so they are written out here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numba import njit, types

from checkrail.lightgbm.formulas.numba_parts import LANES, ROW_ARGUMENTS, copy_into
from checkrail.lightgbm.formulas.program import ARITHMETIC, Program

f64, i64, u64 = np.float64, np.int64, np.uint64

# Short blocks let the prefetcher work during the arithmetic. At a power of two, their columns would
# compete for the same lines of the cache.
_ROWS = 192
_OPTIONS = {"error_model": "numpy", "nogil": True}
_CONTRACTED = {**_OPTIONS, "fastmath": {"contract"}}

_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(11, -1, -1))
_LOG_SERIES = tuple(2 / power for power in range(17, 0, -2))


@njit(forceinline=True, **_CONTRACTED)
def _polynomial(factors: tuple[float, ...], x: float) -> float:
    total = 0.0
    for factor in factors:
        total = total * x + factor
    return total


@njit(forceinline=True, **_CONTRACTED)
def _exp(x: float) -> float:
    """2^n times Taylor's series of the rest."""
    n = np.rint(x * 1.4426950408889634)
    # log(2) in two parts, of which the first multiplies exactly.
    rest = x - n * 0.693145751953125 - n * 1.4286068203094173e-6
    # Adding 1.5 * 2^52 leaves a whole number in the lowest bits.
    scale = i64(f64(n + (3 * 2**51 + 1023)).view(i64) << 52).view(f64)
    value = _polynomial(_EXP_SERIES, rest) * scale
    value = 0.0 if x < -708 else value
    return np.inf if x > 709 else value


@njit(forceinline=True, **_CONTRACTED)
def _log(x: float) -> float:
    """For x = 2^n * m, with m within a factor of sqrt(2) of 1: the series of artanh."""
    bits = f64(x).view(u64)
    biased = u64(bits + u64(0x00095F619980C433)) >> u64(52)
    n = u64(biased | u64(0x4330000000000000)).view(f64) - (2**52 + 1023)
    m = u64(bits - ((biased - u64(1023)) << u64(52))).view(f64)
    t = (m - 1) / (m + 1)
    value = n * 0.6931471805599453 + t * _polynomial(_LOG_SERIES, t * t)
    value = value if x < np.inf else x
    value = -np.inf if x < 2.3e-308 else value
    return np.nan if x < 0 else value


_SPELLING = {
    **ARITHMETIC,
    **{op: f"math.{op}({{}})" for op in ("sqrt", "sin", "cos", "atan", "erfc", "lgamma")},
    "const": "constants[{}]",
    # Constant offsets into one array show LLVM that the columns do not overlap.
    "label": "block[i]",
    "score": f"block[{_ROWS} * (1 + {{}}) + i]",
    "where": "{1} if {0} else {2}",
    "exp": "_exp({})",
    "log": "_log({})",
    "floor": "np.floor({})",
    "peak": "{1} if {0} < {1} else {0}",
}
_STEP = types.void(types.f8[::1], types.f8[::1], types.i8)


def compiled(program: Program) -> Callable[..., bool]:
    """`_fill` for this program, as `fill(scores, labels, weights, gradient, hessian, start, stop)`.

    A block holds a column of labels, one of scores for each output, and then the results.
    """
    constants, steps, results = program.lines(_SPELLING)
    first = 1 + len(results) // 2
    stores = [f"block[{_ROWS * n} + i] = {name}" for n, name in enumerate(results, first)]
    source = [
        "def step(block, constants, lanes):",
        *(f"    {line}" for line in constants),
        "    for i in range(lanes):",
        *(f"        {line}" for line in (*steps, *stores)),
    ]
    step, values = _compile("\n".join(source)), np.array(program.constants, f64)
    return lambda *arguments: _fill(step, values, *arguments)


@lru_cache(16)
def _compile(source: str) -> Callable[..., None]:
    """The source holds nothing of the user's: only names from `_SPELLING`, and numbers."""
    names: dict[str, object] = {"math": math, "np": np, "_exp": _exp, "_log": _log}
    exec(source, names)
    return njit(_STEP, **_CONTRACTED)(names["step"])


@njit(**_OPTIONS)
def _store(source: np.ndarray, weights: np.ndarray, target: np.ndarray) -> bool:
    """Returns whether all are finite."""
    finite = True
    for i in range(len(target)):
        target[i] = value = np.float32(source[i]) * weights[i]
        finite &= abs(value) < np.float32(np.inf)
    return finite


_FILL = types.b1(types.FunctionType(_STEP), types.f8[::1], *ROW_ARGUMENTS)


@njit(_FILL, cache=True, **_OPTIONS)
def _fill(
    step: Callable[..., None],
    constants: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    start: int,
    stop: int,
) -> bool:
    """Fill these rows of the results, which are [output, row] like the scores.

    `weights` may be empty. Returns False at a result that is not finite.
    """
    outputs = len(scores)
    block, factors = np.ones((1 + 3 * outputs) * _ROWS), np.ones(_ROWS, np.float32)
    all_finite = True
    for begin in range(start, stop, _ROWS):
        end = min(begin + _ROWS, stop)
        copy_into(labels[begin:end], block)
        copy_into(weights[begin:end], factors)
        for k in range(outputs):
            copy_into(scores[k, begin:end], block[(1 + k) * _ROWS :])
        step(block, constants, -(-(end - begin) // LANES) * LANES)
        for k in range(outputs):
            all_finite &= _store(
                block[(1 + outputs + k) * _ROWS :], factors, gradient[k, begin:end]
            )
            all_finite &= _store(
                block[(1 + 2 * outputs + k) * _ROWS :], factors, hessian[k, begin:end]
            )
    return all_finite
