"""Focal loss and cross-entropy, row by row, on NumPy arrays or torch tensors alike."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.codes import BAD_OPTION
from checkrail.core.findings import quoted
from checkrail.core.options import Options

Array = Any
"""A NumPy array or a torch tensor of float32."""

Alpha = float | Sequence[float] | Mapping[int, float] | str | None

# exp(-40) is far below float32's precision beside 1. Going lower only yields denormal numbers,
# which are slow, and zeros, which cannot be divided by.
LOWEST_MARGIN = -40.0
LEAST_HESSIAN = 1e-16


class Focal:
    """`-alpha[y] * (1 - p) ** gamma * log(p)`, where `p` is the probability of the true class `y`.

    Args:
        gamma: How much less well-classified rows count, from 0.
        alpha: A weight for each class, as a list or by class number; "balanced"; or for two classes
            the positive one's share.
        hessian: The "exact" one is negative for badly misclassified rows, which sends a Newton step
            the wrong way. "safe" leaves out the one term that can be negative, and scales by
            K / (K - 1) as LightGBM's own `multiclass` does.

    Examples:
        >>> params = {"objective": "focal", "objective_params": {"gamma": 1, "alpha": "balanced"}}
    """

    probabilities = True
    # A run need not test it for its link and its curvature.
    is_known = True
    by_group = False
    row_wise = True

    def __init__(
        self,
        gamma: float = 2.0,
        alpha: Alpha = None,
        hessian: str = "safe",
    ) -> None:
        with Options(type(self).__name__) as options:
            self.gamma = options.number("gamma", gamma, minimum=0)
            self.exact = options.choice("hessian", hessian, ("safe", "exact")) == "exact"
            self.alpha: tuple[float, ...] | None = None
            self.balanced = isinstance(alpha, str)
            if self.balanced:
                options.choice("alpha", alpha, ("balanced",))
            elif np.isscalar(alpha):
                positive = options.number("alpha", alpha, minimum=0, maximum=1)
                self.alpha = 1 - positive, positive
            elif alpha is not None:
                self.alpha = options.numbers("alpha", _in_class_order(alpha, options), minimum=0)

    def for_classes(self, totals: NDArray[np.float64]) -> Focal:
        """This loss with `alpha` set from the total weight of each class."""
        fitted = copy.copy(self)
        if self.balanced:
            present = totals > 0
            share = totals.sum() / present.sum() / np.where(present, totals, np.inf)
            fitted.alpha, fitted.balanced = tuple(share.tolist()), False
        return fitted

    def check_classes(self, classes: int) -> None:
        if self.alpha is not None and len(self.alpha) != classes:
            raise BAD_OPTION.refusal(
                place=f"{type(self).__name__}, alpha",
                problem=f"{quoted(self.alpha)} does not fit {classes:,} classes.",
                remedy="Give one weight for each class, or `balanced`; "
                "one number suits two classes.",
                value=self.alpha,
            )

    def __call__(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        xp = _array_module(scores)
        probabilities = _binary if scores.ndim == 1 else _softmax
        residual, p, q, log_p = probabilities(xp, scores.swapaxes(0, -1), labels)
        slope, bend = self._modulation(xp, p, q, log_p)
        if self.alpha is not None:
            classes = labels.astype(np.intp) if xp is np else labels.long()
            weight = _like(xp, self.alpha, scores)[classes]
            slope, bend = slope * weight, bend * weight
        # With the residual d = p_k - [k == y], the gradient is slope * d,
        # and the Hessian's diagonal is slope * |d| * (1 - |d|) + bend * d^2.
        factor = 1.0
        if not self.exact:
            bend = bend.clip(0, None)
            if scores.ndim == 2:
                factor = scores.shape[1] / (scores.shape[1] - 1)
        size = abs(residual)
        hessian = size * ((bend - slope) * factor)
        hessian += slope * factor
        hessian *= size
        if not self.exact:
            hessian += LEAST_HESSIAN
        residual *= slope
        return residual.swapaxes(0, -1), hessian.swapaxes(0, -1)

    def _modulation(self, xp: ModuleType, p: Array, q: Array, log_p: Array) -> tuple[Array, Array]:
        """The factors `slope` and `bend` of `__call__`, where q is 1 - p."""
        gamma = self.gamma
        if gamma == 0:
            return xp.ones_like(p), xp.zeros_like(p)
        # -p * log(p) / (1 - p), which tends to 1 as p does.
        ratio = -p * log_p / q
        power = q if gamma == 2 else q ** (gamma - 1)
        slope = power * q * (1 + gamma * ratio)
        return slope, gamma * p * power * (2 + log_p + (gamma - 1) * ratio)


class CrossEntropy(Focal):
    """Focal loss at gamma 0: cross-entropy with a weight for each class.

    Args:
        alpha: As for `Focal`.
        hessian: As for `Focal`.

    Examples:
        >>> params = {"objective": "cross_entropy", "objective_params": {"alpha": [1, 5]}}
    """

    def __init__(self, alpha: Alpha = None, hessian: str = "safe") -> None:
        super().__init__(0.0, alpha, hessian)


def _in_class_order(alpha: Any, options: Options) -> Any:
    """A dict or a pandas Series is read by its keys."""
    if not hasattr(alpha, "items"):
        return alpha
    weights = {}
    for key, weight in alpha.items():
        # JSON and overrides give class numbers as text.
        if str(key).isdecimal():
            key = int(key)
        weights[key] = weight
    if set(weights) != set(range(len(alpha))):
        options.refuse(
            "alpha",
            list(weights),
            problem=f"Its keys {quoted(list(weights))} are not the classes.",
            remedy="Give one for each class, and number them from 0.",
        )
        return [1]
    return [weights[number] for number in range(len(alpha))]


def _array_module(values: Array) -> ModuleType:
    if isinstance(values, np.ndarray):
        return np
    return sys.modules["torch"]


def _binary(xp: ModuleType, scores: Array, labels: Array) -> tuple[Array, Array, Array, Array]:
    """The residual, and for the true class its probability p, 1 - p and log(p)."""
    sign = 2 * labels - 1
    margin = (scores * sign).clip(LOWEST_MARGIN, -LOWEST_MARGIN)
    below = margin.clip(None, 0)
    _, p, q, log_p = _true_class(xp, xp.exp(below), xp.exp(below - margin), below)
    return -sign * q, p, q, log_p


def _softmax(xp: ModuleType, scores: Array, labels: Array) -> tuple[Array, Array, Array, Array]:
    """As `_binary`, for `scores` that are shaped [class, row]."""
    is_true = _like(xp, range(len(scores)), scores)[:, None] == labels
    is_true = is_true.astype(scores.dtype) if xp is np else is_true.to(scores.dtype)
    margins = scores - xp.amax(scores, 0)
    xp.clip(margins, LOWEST_MARGIN, 0.0, out=margins)
    own_margin = _add_up(margins * is_true)
    terms = xp.exp(margins, out=margins)
    own_terms = terms * is_true
    terms -= own_terms
    other = _add_up(terms)
    share, p, q, log_p = _true_class(xp, _add_up(own_terms), other, own_margin)
    is_true *= other
    terms -= is_true
    terms *= share
    return terms, p, q, log_p


def _true_class(xp: ModuleType, own: Array, other: Array, margin: Array) -> tuple[Array, ...]:
    """1 / total, p, 1 - p and log(p), from the exponentials of the true class and the others.

    1 - p is summed from the other classes, so it keeps its digits when p is nearly 1.
    """
    excess = other + (own - 1)
    total = 1 + excess
    share = 1 / total
    # log1p(excess), which NumPy vectorises only with AVX-512: add back what `total` rounded off.
    log_total = xp.log(total) + (excess - (total - 1)) * share
    return share, own * share, other * share, margin - log_total


def _add_up(by_class: Array) -> Array:
    # A library sum picks its order by the array's shape, which would tie results to chunk size.
    total = by_class[0] + by_class[1]
    for row in by_class[2:]:
        total += row
    return total


def _like(xp: ModuleType, values: Sequence[float], model: Array) -> Array:
    if xp is np:
        return np.asarray(values, model.dtype)
    # A blocking copy would wait for the chunk before this one.
    return xp.tensor(values, dtype=model.dtype).to(model.device, non_blocking=model.is_cuda)
