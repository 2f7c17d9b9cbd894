"""Rewrite a loss so that it holds where its arithmetic, as written, would not.

Sigmoids, softmaxes and hyperbolic functions are all ratios of sums of exponentials, however they
are spelt. In that form `1 - p` cancels exactly, and the largest exponent can be taken out of a sum.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import partial
from itertools import product

from checkrail.lightgbm.formulas.functions import exp, log
from checkrail.lightgbm.formulas.graph import ONE, ZERO, Node, apply, combined, const, in_order

Terms = dict[Node, float]
"""A sum of `factor * exp(exponent)`, as the factor for each exponent."""

_UNIT: Terms = {ZERO: 1.0}
# Multiplying sums out is worth it only while they are this short.
_MOST_PRODUCTS = 4
# Far above a double's rounding, and far below a float's.
_NUDGE = 1e-12


@dataclass(frozen=True)
class _Ratio:
    numerator: Terms
    denominator: Terms

    def value(self) -> Node:
        if self.denominator == _UNIT or not self.numerator:
            return _total(self.numerator, ZERO)
        peak = _peak(self.denominator)
        return _total(self.numerator, peak) * (ONE / _total(self.denominator, peak))

    def logarithm(self) -> Node:
        if not self.numerator:
            return log(ZERO)
        upper, lower = _peak(self.numerator), _peak(self.denominator)
        # A quotient, because both sums may be negative.
        quotient = _total(self.numerator, upper) * (ONE / _total(self.denominator, lower))
        return upper - lower + log(quotient)


@dataclass(frozen=True)
class _Cases:
    """A choice between ratios, as in the sigmoid that is written apart for each sign."""

    condition: Node
    then: _Ratio | _Cases
    otherwise: _Ratio | _Cases

    def value(self) -> Node:
        return apply("where", self.condition, self.then.value(), self.otherwise.value())

    def logarithm(self) -> Node:
        return apply("where", self.condition, self.then.logarithm(), self.otherwise.logarithm())


def stabilised(loss: Node) -> Node:
    """The same loss, with each ratio of sums of exponentials computed so as not to overflow."""
    # Each node as such a ratio, or None if it is none.
    ratios: dict[Node, _Ratio | _Cases | None] = {}
    rewritten: dict[Node, Node] = {}

    def value(node: Node) -> Node:
        """Made only when it is needed, as most ratios are steps towards another."""
        if node not in rewritten:
            ratio = ratios[node]
            if ratio is None or node.op == "const":
                rewritten[node] = node
            else:
                rewritten[node] = ratio.value()
        return rewritten[node]

    for node in in_order([loss]):
        parts = [ratios[arg] for arg in node.args]
        ratio: _Ratio | _Cases | None = None
        if node.op == "const":
            ratio = _Ratio({ZERO: node.value} if node.value else {}, _UNIT)
        elif node.op == "exp":
            ratio = _Ratio({value(node.args[0]): 1.0}, _UNIT)
        elif node.op == "log" and parts[0] is not None:
            rewritten[node] = parts[0].logarithm()
        elif node.op in ("add", "sub", "mul", "div") and parts[0] and parts[1]:
            ratio = _in_each_case(node.op, parts[0], parts[1])
        elif node.op == "where" and parts[1] and parts[2] and node.args[0].has_score:
            ratio = _Cases(value(node.args[0]), parts[1], parts[2])
        ratios[node] = ratio
        if ratio is None and node.args and node not in rewritten:
            rewritten[node] = apply(node.op, *map(value, node.args))
    return value(loss)


def _in_each_case(
    op: str, first: _Ratio | _Cases, second: _Ratio | _Cases
) -> _Ratio | _Cases | None:
    if isinstance(first, _Ratio) and isinstance(second, _Ratio):
        return _arithmetic(op, first, second)
    if isinstance(first, _Cases) and _is_constant(second):
        cases, pairs = first, [(first.then, second), (first.otherwise, second)]
    elif isinstance(second, _Cases) and _is_constant(first):
        cases, pairs = second, [(first, second.then), (first, second.otherwise)]
    else:
        return None
    then, otherwise = (_in_each_case(op, *pair) for pair in pairs)
    if then is None or otherwise is None:
        return None
    return _Cases(cases.condition, then, otherwise)


def _is_constant(ratio: _Ratio | _Cases) -> bool:
    return isinstance(ratio, _Ratio) and {*ratio.numerator, *ratio.denominator} == {ZERO}


def _arithmetic(op: str, first: _Ratio, second: _Ratio) -> _Ratio | None:
    """None where the result would be a longer ratio than is worth computing."""
    if op == "div":
        op, second = "mul", _Ratio(second.denominator, second.numerator)
    if op != "mul" and first.denominator == second.denominator:
        return _Ratio(_sum(first.numerator, second.numerator, op), first.denominator)
    # A product of two ratios loses nothing as it stands.
    if op == "mul" and first.denominator != _UNIT and second.denominator != _UNIT:
        return None
    denominator = _product(first.denominator, second.denominator)
    if op == "mul":
        numerator = _product(first.numerator, second.numerator)
    else:
        left = _product(first.numerator, second.denominator)
        right = _product(second.numerator, first.denominator)
        if left is None or right is None:
            return None
        numerator = _sum(left, right, op)
    if numerator is None or not denominator:
        return None
    return _Ratio(numerator, denominator)


def _sum(first: Terms, second: Terms, op: str) -> Terms:
    total = dict(first)
    for exponent, factor in second.items():
        total[exponent] = total.get(exponent, 0) + (factor if op == "add" else -factor)
    return {exponent: factor for exponent, factor in total.items() if factor}


def _product(first: Terms, second: Terms) -> Terms | None:
    if min(len(first), len(second)) > 1 and len(first) * len(second) > _MOST_PRODUCTS:
        return None
    total: Terms = {}
    for (exponent, factor), (other, its_factor) in product(first.items(), second.items()):
        total[exponent + other] = total.get(exponent + other, 0) + factor * its_factor
    return total


def _peak(terms: Terms) -> Node:
    return combined(partial(apply, "peak"), list(terms))


def _total(terms: Terms, peak: Node) -> Node:
    """The sum, divided by `exp(peak)`."""
    values = []
    for exponent, factor in terms.items():
        if exponent is peak:
            values.append(const(factor))
        else:
            values.append(const(factor) * exp(exponent - peak))
    return combined(operator.add, values or [ZERO])


def off_corners(loss: Node) -> Node:
    """Decide each comparison a little above the scores, so that all agree on one side of a corner.

    `maximum(s, 0) + log1p(exp(-abs(s)))` is smooth at 0, where every run may start. But its
    derivatives there are right only if `maximum` and `abs` take the same side.
    """
    plain: dict[Node, Node] = {}
    nudged: dict[Node, Node] = {}
    for node in in_order([loss]):
        if not node.has_score:
            plain[node] = nudged[node] = node
        elif node.op == "score":
            # Each output moves by another amount, which settles ties between them too.
            size = apply("peak", node, -node) + ONE
            plain[node], nudged[node] = node, node + const(_NUDGE * (1 + node.value)) * size
        else:
            nudged[node] = apply(node.op, *(nudged[arg] for arg in node.args))
            if node.op in ("lt", "le"):
                plain[node] = nudged[node]
            else:
                plain[node] = apply(node.op, *(plain[arg] for arg in node.args))
    return plain[loss]
