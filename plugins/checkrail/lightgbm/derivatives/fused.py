"""Hand focal loss or a formula on large data to a compiled kernel, where numba is installed."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np

from checkrail.lightgbm import codes
from checkrail.lightgbm.derivatives.evaluation import Evaluation, GroupSizes
from checkrail.lightgbm.formula import MOST_COMPILED_STEPS, TracedFormula
from checkrail.lightgbm.losses import LEAST_HESSIAN, LOWEST_MARGIN, CrossEntropy, Focal

logger = logging.getLogger(__name__)

# NumPy needs about 10 ms for this many scores, so a smaller run would not win back the loading.
LEAST_SCORES = 2**21


def fused_kernel(evaluation: Evaluation) -> Callable[[slice, GroupSizes | None], None] | None:
    """What fills a chunk as `evaluation.on_cpu` does, or None if no kernel applies."""
    if evaluation.scores.size < LEAST_SCORES:
        return None
    scores, gradient, hessian = (
        np.atleast_2d(array.T)
        for array in (evaluation.scores, evaluation.gradient, evaluation.hessian)
    )
    weights = evaluation.weights
    if weights is None:
        weights = np.empty(0, np.float32)
    # These are LightGBM's layouts. A kernel checks no index, so anything else goes to NumPy.
    one_per_row = scores.shape[1:]
    if not _has_layout(scores, np.float64, scores.shape):
        return None
    if not _has_layout(evaluation.labels, np.float32, one_per_row):
        return None
    if evaluation.weights is not None and not _has_layout(weights, np.float32, one_per_row):
        return None
    kernel = _kernel(evaluation.function, len(scores), evaluation.classes)
    if kernel is None:
        return None

    def fill(rows: slice, groups: GroupSizes | None) -> None:
        if isinstance(evaluation.function, TracedFormula):
            # The focal kernel finds a bad label itself.
            evaluation.labels_of(rows)
        if kernel(scores, evaluation.labels, weights, gradient, hessian, rows.start, rows.stop):
            evaluation.note_hessian(rows)
        else:
            # NumPy's checks name the row.
            evaluation.on_cpu(rows, groups)

    return fill


def _kernel(loss: object, outputs: int, classes: int | None) -> Callable[..., bool] | None:
    if isinstance(loss, TracedFormula) and len(loss.program.steps) <= MOST_COMPILED_STEPS:
        module = _with_numba("formulas.cpu_kernel")
        if module is None:
            return None
        return module.compiled(loss.program)
    # A subclass may compute something else.
    if not isinstance(loss, Focal) or type(loss) not in (Focal, CrossEntropy):
        return None
    alpha = np.asarray(loss.alpha or [1] * max(outputs, 2), np.float32)
    module = _with_numba("derivatives.focal_kernel")
    if module is None or len(alpha) != classes:
        return None
    return partial(module.focal, alpha, loss.gamma, loss.exact, LOWEST_MARGIN, LEAST_HESSIAN)


def _has_layout(array: np.ndarray, dtype: type, shape: tuple[int, ...]) -> bool:
    return array.dtype == dtype and array.shape == shape and array.flags.c_contiguous


@cache
def _with_numba(name: str) -> ModuleType | None:
    if find_spec("numba") is None:
        return None
    try:
        return import_module(f"checkrail.lightgbm.{name}")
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
