"""Hand focal loss on large data to the compiled kernel, where numba is installed."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from checkrail.lightgbm import codes
from checkrail.lightgbm.derivatives.evaluation import Evaluation, GroupSizes
from checkrail.lightgbm.losses import LEAST_HESSIAN, LOWEST_MARGIN, CrossEntropy, Focal

logger = logging.getLogger(__name__)

# NumPy needs about 10 ms for this many scores, so a smaller run would not win back the loading.
LEAST_SCORES = 2**21


def fused(evaluation: Evaluation) -> Callable[[slice, GroupSizes | None], None] | None:
    """What fills a chunk as `evaluation.on_cpu` does, or None if the kernel does not apply."""
    loss: Any = evaluation.function
    # A subclass may compute something else.
    if type(loss) not in (Focal, CrossEntropy) or evaluation.scores.size < LEAST_SCORES:
        return None
    scores, gradient, hessian = (
        np.atleast_2d(array.T)
        for array in (evaluation.scores, evaluation.gradient, evaluation.hessian)
    )
    weights = np.empty(0, np.float32) if evaluation.weights is None else evaluation.weights
    alpha = np.asarray(loss.alpha or [1] * max(len(scores), 2), np.float32)
    # These are LightGBM's layouts. The kernel checks no index, so anything else goes to NumPy.
    if not (
        _is(scores, np.float64, scores.shape)
        and _is(evaluation.labels, np.float32, scores.shape[1:])
        and (evaluation.weights is None or _is(weights, np.float32, scores.shape[1:]))
        and len(alpha) == evaluation.classes
        and (kernel := _kernel())
    ):
        return None
    inputs = scores, evaluation.labels, weights, alpha
    options = loss.gamma, loss.exact, LOWEST_MARGIN, LEAST_HESSIAN

    def fill(rows: slice, groups: GroupSizes | None) -> None:
        if kernel(*inputs, *options, gradient, hessian, rows.start, rows.stop):
            evaluation.note_hessian(rows)
        else:
            # NumPy's checks name the row.
            evaluation.on_cpu(rows, groups)

    return fill


def _is(array: Any, dtype: type, shape: tuple[int, ...]) -> bool:
    return array.dtype == dtype and array.shape == shape and array.flags.c_contiguous


@cache
def _kernel() -> Callable[..., bool] | None:
    if find_spec("numba") is None:
        return None
    try:
        from checkrail.lightgbm.derivatives.focal_kernel import focal
    except (ImportError, RuntimeError) as cause:
        finding = codes.FAST_UNAVAILABLE(
            place="numba",
            problem=f"It could not load the compiled objective ({cause}), "
            "so NumPy computes it, more slowly.",
            remedy="Install a numba for this NumPy, or set NUMBA_CACHE_DIR to a writable folder.",
            value=str(cause),
        )
        logger.warning("%s", finding)
        return None
    return focal
