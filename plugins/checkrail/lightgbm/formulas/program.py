"""From traced losses to one straight program for the loss, or for its derivatives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import groupby

from checkrail.lightgbm.formulas.graph import (
    COMPARISONS,
    LABEL,
    NAN,
    ONE,
    ZERO,
    Node,
    apply,
    const,
    in_order,
    where,
)
from checkrail.lightgbm.formulas.stable import off_corners, stabilised
from checkrail.lightgbm.losses import LEAST_HESSIAN


@dataclass(frozen=True)
class Program:
    results: tuple[Node, ...]

    @cached_property
    def steps(self) -> list[Node]:
        return in_order(self.results)

    @cached_property
    def constants(self) -> list[float]:
        """A kernel gets these as an argument, so that another gamma needs no new kernel."""
        return [step.value for step in self.steps if step.op == "const"]

    def lines(self, spelling: dict[str, str]) -> tuple[list[str], list[str], list[str]]:
        """As source code: the assignments of the constants, the others, and the results' names."""
        names = {step: f"v{number}" for number, step in enumerate(self.steps)}
        constants: list[str] = []
        others: list[str] = []
        for step, name in names.items():
            if step.op == "const":
                constants.append(f"{name} = {spelling['const'].format(len(constants))}")
            else:
                arguments = [names[arg] for arg in step.args] or [str(step.value)]
                others.append(f"{name} = {spelling[step.op].format(*arguments)}")
        return constants, others, [names[result] for result in self.results]


# How both kernels spell these operations.
ARITHMETIC = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
}


@lru_cache(16)
def for_loss(losses: tuple[Node, ...]) -> Program:
    return Program((_for_any_label(losses),))


@lru_cache(16)
def for_derivatives(losses: tuple[Node, ...], outputs: int, exact: bool) -> Program:
    """Its results are each output's gradient, and then each one's Hessian."""
    loss = off_corners(_for_any_label(losses))
    gradients = [_derivative(loss, output) for output in range(outputs)]
    hessians = [_derivative(gradient, output) for output, gradient in enumerate(gradients)]
    if not exact:
        hessians = [_safe(hessian) for hessian in hessians]
    return Program((*gradients, *hessians))


def _safe(hessian: Node) -> Node:
    """The absolute value, kept above zero. A loss with no curvature keeps its telltale zero."""
    if hessian is ZERO:
        return ZERO
    return apply("peak", hessian, -hessian) + const(LEAST_HESSIAN)


def _for_any_label(losses: Sequence[Node]) -> Node:
    """One expression for those of all classes. What they have in common is computed once."""
    stable = tuple(map(stabilised, losses))
    common = set.intersection(*(set(in_order([loss])) for loss in stable))

    @cache
    def merged(nodes: tuple[Node, ...]) -> Node:
        if len(set(nodes)) == 1:
            return nodes[0]
        if set(nodes) <= common and nodes[0].op not in COMPARISONS:
            return _by_label(nodes)
        factors = [_split_weight(node) for node in nodes]
        if any(factor is not ONE for factor, _ in factors):
            weights, rests = zip(*factors, strict=True)
            return merged(weights) * merged(rests)
        op = nodes[0].op
        if not nodes[0].args or any(node.op != op for node in nodes):
            return _by_label(nodes)
        if op == "where" and len({node.args[0].op for node in nodes}) > 1:
            # Different comparisons cannot be merged into one condition.
            return _by_label(nodes)
        return apply(op, *map(merged, zip(*(node.args for node in nodes), strict=True)))

    return merged(stable)


def _split_weight(node: Node) -> tuple[Node, ...]:
    """A constant factor, and the rest. A class weight of 1 has left no product behind."""
    if node.op == "mul" and node.args[0].op == "const":
        return node.args
    return ONE, node


def _by_label(nodes: Sequence[Node]) -> Node:
    """`nodes[label]`, with one choice for each run of equal nodes."""
    runs = [list(run)[-1] for _, run in groupby(enumerate(nodes), key=lambda pair: pair[1])]
    return _among(runs)


def _among(runs: Sequence[tuple[int, Node]]) -> Node:
    """A binary search on the label. Each run is given by its last label and its node."""
    if len(runs) == 1:
        return runs[0][1]
    middle = len(runs) // 2
    is_early = apply("le", LABEL, const(runs[middle - 1][0]))
    return where(is_early, _among(runs[:middle]), _among(runs[middle:]))


def _derivative(result: Node, output: int) -> Node:
    slopes: dict[Node, Node] = {}
    for node in in_order([result]):
        given = [slopes[arg] for arg in node.args]
        if node.op == "score" and node.value == output:
            slopes[node] = ONE
        elif all(slope is ZERO for slope in given):
            slopes[node] = ZERO
        else:
            slopes[node] = _chain_rule(node, given)
    return slopes[result]


def _chain_rule(node: Node, slopes: Sequence[Node]) -> Node:
    x, last = node.args[0], node.args[-1]
    match node.op:
        case "add" | "sub":
            return apply(node.op, *slopes)
        case "mul":
            return slopes[0] * last + x * slopes[1]
        case "div":
            return (slopes[0] - node * slopes[1]) * (ONE / last)
        case "where":
            return where(x, slopes[1], slopes[2])
        case "exp":
            return node * slopes[0]
        case "log":
            # Below zero there is no loss, although 1 / x would give a slope.
            return where(apply("lt", x, ZERO), NAN, ONE) * (ONE / x) * slopes[0]
        case "sqrt":
            # As for any power of zero, an infinite slope is taken as zero.
            return where(x, const(0.5) * (ONE / node), ZERO) * slopes[0]
        case "sin":
            return apply("cos", x) * slopes[0]
        case "cos":
            return -apply("sin", x) * slopes[0]
        case "atan":
            return slopes[0] / (ONE + x * x)
        case "erfc":
            return const(-2 / math.sqrt(math.pi)) * apply("exp", -x * x) * slopes[0]
    # Comparisons, floor and peak.
    return ZERO
