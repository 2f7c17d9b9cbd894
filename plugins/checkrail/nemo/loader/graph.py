"""Read, or copy with changes, the graph of lazy iterators that NeMo's parsers build."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lhotse import CutSet, lazy
from nemo.collections.common.data.lhotse import cutset
from omegaconf import OmegaConf

from checkrail.nemo.data.config_files import InputEntry, as_text

Node = object
"""A CutSet, a sampler, one of Lhotse's lazy steps, or a reader. They share no base class."""

Leaf = TypeVar("Leaf")

Parsed = tuple[CutSet, bool]
"""The examples, and whether each worker is to stream them for itself."""

_COMBINATORS = (
    lazy.LazyRepeater,
    lazy.LazyIteratorMultiplexer,
    lazy.LazyInfiniteApproximateMultiplexer,
    lazy.LazyMapper,
    lazy.LazyFilter,
)
# Lhotse 1 calls a node's children `iterator` or `iterators`, and Lhotse 2 `source` or `sources`.
_CHILDREN = ("iterator", "iterators", "source", "sources")


def parse(entry: InputEntry) -> Parsed:
    return cutset.get_parser_fn(entry["type"])(OmegaConf.create(as_text(entry)))


def with_steps(cuts: CutSet, step: Callable[[Any], Node]) -> CutSet:
    """A copy of the graph with `step` around each reader, below whatever repeats or mixes them."""

    def rebuild(node: Node) -> Node:
        if isinstance(node, CutSet) and node.is_lazy:
            return CutSet(rebuild(node.data))
        if isinstance(node, _COMBINATORS):
            return _with_children(node, rebuild)
        return step(node)

    if cuts.is_lazy:
        return rebuild(cuts)
    return CutSet(rebuild(cuts))


def in_turn(node: Node, leaf: type) -> Any:
    """A copy of the graph that reads each `leaf` once, one after another."""
    if isinstance(node, leaf):
        return node
    if isinstance(node, (CutSet, lazy.LazyRepeater, lazy.LazyIteratorMultiplexer)):
        return lazy.LazyIteratorChain(*(in_turn(child, leaf) for child in _children(node)))
    return _with_children(node, lambda child: in_turn(child, leaf))


def shares_of(node: Node, leaf: type[Leaf], share: float = 1) -> Iterator[tuple[Leaf, float]]:
    """Each `leaf`, with the share of the examples that the mixes above take from it."""
    if isinstance(node, leaf):
        yield node, share
        return
    children = _children(node)
    weights = getattr(node, "weights", None)
    if weights is None or len(children) <= 1:
        weights = [1] * len(children)
    for child, weight in zip(children, weights, strict=True):
        yield from shares_of(child, leaf, share * weight / (sum(weights) or 1))


def nodes(node: Node) -> Iterator[Node]:
    """This node or sampler, and all that it reads from."""
    yield node
    for child in _children(node):
        yield from nodes(child)


def is_endless(sampler: Node) -> bool:
    for node in nodes(sampler):
        if isinstance(node, lazy.LazyInfiniteApproximateMultiplexer):
            return True
        if isinstance(node, lazy.LazyRepeater) and node.times is None:
            return True
    return False


def _children(node: Node) -> list[Node]:
    if isinstance(node, CutSet):
        return [node.data] if node.is_lazy else []
    fields = getattr(node, "__dict__", {})
    children: list[Node] = []
    for name in (*_CHILDREN, "samplers", "cuts"):
        if isinstance(fields.get(name), (list, tuple)):
            children += fields[name]
        elif name in fields:
            children.append(fields[name])
    return children


def _with_children(node: Node, change: Callable[[Node], Node]) -> Node:
    node = copy.copy(node)
    fields = vars(node)
    for name in _CHILDREN:
        if isinstance(fields.get(name), list):
            fields[name] = [change(child) for child in fields[name]]
        elif name in fields:
            fields[name] = change(fields[name])
    return node
