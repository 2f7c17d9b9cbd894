"""Expressions of one row's scores and label. Equal expressions are the same object."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from scipy import special

# Each operation, as NumPy does it. Only `where` takes a comparison, as its first argument.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.divide,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "where": np.where,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "erfc": special.erfc,
    "floor": np.floor,
    "lgamma": special.gammaln,
    # The larger of two, which counts as a constant when differentiating.
    "peak": np.maximum,
}
COMPARISONS = ("lt", "le", "eq")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`op` is an operation, "const", "label", or "score" with the output's number as `value`."""

    op: str
    args: tuple[Node, ...]
    value: float
    has_score: bool

    def __add__(self, other: Node) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Node) -> Node:
        return apply("sub", self, other)

    def __mul__(self, other: Node) -> Node:
        return apply("mul", self, other)

    def __truediv__(self, other: Node) -> Node:
        return apply("div", self, other)

    def __neg__(self) -> Node:
        return const(-1) * self


_NODES: WeakValueDictionary[object, Node] = WeakValueDictionary()


def _node(op: str, args: tuple[Node, ...] = (), value: float = 0) -> Node:
    # NaN does not equal itself, but its text does.
    key = op, tuple(map(id, args)), repr(value)
    found = _NODES.get(key)
    if found is None:
        has_score = op == "score" or any(arg.has_score for arg in args)
        found = _NODES[key] = Node(op, args, value, has_score)
    return found


def const(value: float) -> Node:
    # Adding zero turns -0.0 into 0.0.
    return _node("const", value=float(value) + 0.0)


def score(output: int) -> Node:
    return _node("score", value=output)


ZERO, ONE, NAN, LABEL = const(0), const(1), const(math.nan), _node("label")


def apply(op: str, *args: Node) -> Node:
    """The operation, with constants folded and without terms that change nothing."""
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(OPERATIONS[op](*(arg.value for arg in args)))
    first, last = args[0], args[-1]
    if op == "where" and (first.op == "const" or args[1] is last):
        return args[1] if first is ONE else last
    if op == "add" and first is ZERO:
        return last
    if op in ("add", "sub") and last is ZERO:
        return first
    if op == "div" and first is ZERO:
        return ZERO
    if op == "div" and last.op == "const":
        return first * (ONE / last)
    if op == "mul":
        return _product(first, last)
    return _node(op, args)


def _product(first: Node, last: Node) -> Node:
    """A constant factor comes first."""
    if last.op == "const":
        first, last = last, first
    if first is ZERO:
        return ZERO
    if first is ONE:
        return last
    if first.op == "const" and last.op == "mul" and last.args[0].op == "const":
        return first * last.args[0] * last.args[1]
    return _node("mul", (first, last))


def where(condition: Node, then: Node, otherwise: Node) -> Node:
    """`condition` is a comparison, or a number that is true unless it is zero."""
    if condition.op in COMPARISONS:
        return apply("where", condition, then, otherwise)
    if condition.op == "where" and condition.args[1:] == (ONE, ZERO):
        return apply("where", condition.args[0], then, otherwise)
    return apply("where", apply("eq", condition, ZERO), otherwise, then)


def combined(join: Callable[[Node, Node], Node], nodes: Sequence[Node]) -> Node:
    """Joined in halves, so that many classes make no deep expression."""
    if len(nodes) == 1:
        return nodes[0]
    middle = len(nodes) // 2
    return join(combined(join, nodes[:middle]), combined(join, nodes[middle:]))


def in_order(results: Iterable[Node]) -> list[Node]:
    """Every node that the results need, each after its arguments."""
    done: dict[Node, None] = {}
    waiting = list(results)[::-1]
    while waiting:
        missing = [arg for arg in waiting[-1].args if arg not in done]
        if missing:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)
