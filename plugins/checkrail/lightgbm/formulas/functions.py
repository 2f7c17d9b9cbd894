"""The NumPy and SciPy functions that a formula may call, by name, in the graph's operations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from checkrail.lightgbm.formulas.graph import ONE, ZERO, Node, apply, combined, const, where

_HALF, _TWO = const(0.5), const(2)
_LARGEST_PRODUCT = 64

exp, log = partial(apply, "exp"), partial(apply, "log")


def maximum(first: Node, second: Node) -> Node:
    return where(apply("lt", first, second), second, first)


def minimum(first: Node, second: Node) -> Node:
    return where(apply("lt", first, second), first, second)


def _absolute(x: Node) -> Node:
    return where(apply("lt", x, ZERO), -x, x)


def _power(base: Node, exponent: Node) -> Node:
    if base.op == "const" and exponent.op == "const":
        return const(np.power(base.value, exponent.value))
    if exponent is ZERO:
        return ONE
    if exponent.op == "const" and exponent.value < 0:
        return ONE / _power(base, -exponent)
    if exponent is _HALF:
        return apply("sqrt", base)
    if exponent.op == "const" and exponent.value in range(_LARGEST_PRODUCT):
        return combined(operator.mul, [base] * int(exponent.value))
    # At a base of zero the slope may be infinite. It is taken as zero.
    return where(base, exp(exponent * log(base)), where(exponent, ZERO, ONE))


def _times(first: Node, second: Node) -> Node:
    """A factor that depends only on the label drops its term where it is 0, as in `y * log(y)`."""
    product = first * second
    for factor, other in ((first, second), (second, first)):
        if not factor.has_score and "const" not in (factor.op, other.op):
            product = where(factor, product, ZERO)
    return product


def _compare(op: str, first: Node, second: Node) -> Node:
    return where(apply(op, first, second), ONE, ZERO)


def _expit(x: Node) -> Node:
    return ONE / (ONE + exp(-x))


def _erf(x: Node) -> Node:
    return ONE - apply("erfc", x)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": _times,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda x: x,
    "reciprocal": lambda x: ONE / x,
    "power": _power,
    "float_power": _power,
    "square": lambda x: x * x,
    "sqrt": partial(apply, "sqrt"),
    "hypot": lambda x, y: apply("sqrt", x * x + y * y),
    "absolute": _absolute,
    "fabs": _absolute,
    "sign": lambda x: _compare("lt", ZERO, x) - _compare("lt", x, ZERO),
    "floor": partial(apply, "floor"),
    "ceil": lambda x: -apply("floor", -x),
    "maximum": maximum,
    "minimum": minimum,
    "exp": exp,
    "exp2": lambda x: exp(x * log(_TWO)),
    "expm1": lambda x: exp(x) - ONE,
    "log": log,
    "log2": lambda x: log(x) / log(_TWO),
    "log10": lambda x: log(x) / log(const(10)),
    "log1p": lambda x: log(ONE + x),
    "logaddexp": lambda x, y: log(exp(x) + exp(y)),
    "sinh": lambda x: (exp(x) - exp(-x)) * _HALF,
    "cosh": lambda x: (exp(x) + exp(-x)) * _HALF,
    "tanh": lambda x: _TWO * _expit(_TWO * x) - ONE,
    "arcsinh": lambda x: (
        where(apply("lt", x, ZERO), -ONE, ONE) * log(_absolute(x) + apply("sqrt", x * x + ONE))
    ),
    "sin": partial(apply, "sin"),
    "cos": partial(apply, "cos"),
    "arctan": partial(apply, "atan"),
    "less": partial(_compare, "lt"),
    "less_equal": partial(_compare, "le"),
    "greater": lambda x, y: _compare("lt", y, x),
    "greater_equal": lambda x, y: _compare("le", y, x),
    "equal": partial(_compare, "eq"),
    "not_equal": lambda x, y: ONE - _compare("eq", x, y),
    "logical_and": lambda x, y: where(x, where(y, ONE, ZERO), ZERO),
    "logical_or": lambda x, y: where(x, ONE, where(y, ONE, ZERO)),
    "logical_not": lambda x: where(x, ZERO, ONE),
    "where": where,
    # scipy.special
    "expit": _expit,
    "log_expit": lambda x: log(_expit(x)),
    "logit": lambda p: log(p) - log(ONE - p),
    "xlogy": lambda x, y: where(x, x * log(y), ZERO),
    "erf": _erf,
    "erfc": partial(apply, "erfc"),
    "ndtr": lambda x: _HALF * apply("erfc", x * const(-math.sqrt(0.5))),
    "gammaln": partial(apply, "lgamma"),
}
