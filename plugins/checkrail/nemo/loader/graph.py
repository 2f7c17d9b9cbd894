"""Read, or copy with changes, the graph of lazy iterators that NeMo's parsers build."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lhotse import CutSet, lazy
from nemo.collections.common.data.lhotse import cutset
from omegaconf import OmegaConf

from checkrail.nemo.data.config_files import as_text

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


def parse(entry: dict[str, Any]) -> Parsed:
    return cutset.get_parser_fn(entry["type"])(OmegaConf.create(as_text(entry)))


def with_steps(cuts: CutSet, step: Callable[[Any], Iterable[Any]]) -> CutSet:
    """A copy of the graph with `step` around each reader, below whatever repeats or mixes them."""

    def rebuild(node: Any) -> Iterable[Any]:
        if isinstance(node, CutSet) and node.is_lazy:
            return CutSet(rebuild(node.data))
        return _with_children(node, rebuild) if isinstance(node, _COMBINATORS) else step(node)

    return rebuild(cuts) if cuts.is_lazy else CutSet(rebuild(cuts))


def in_turn(node: Any, leaf: type) -> Any:
    """A copy of the graph that reads each `leaf` once, one after another."""
    if isinstance(node, leaf):
        return node
    if isinstance(node, (CutSet, lazy.LazyRepeater, lazy.LazyIteratorMultiplexer)):
        return lazy.LazyIteratorChain(*(in_turn(child, leaf) for child in _children(node)))
    return _with_children(node, lambda child: in_turn(child, leaf))


def shares_of(node: Any, leaf: type, share: float = 1) -> Iterator[tuple[Any, float]]:
    """Each `leaf`, with the share of the examples that the mixes above take from it."""
    if isinstance(node, leaf):
        yield node, share
        return
    children = _children(node)
    weights = getattr(node, "weights", None) if len(children) > 1 else None
    weights = [1] * len(children) if weights is None else list(weights)
    for child, weight in zip(children, weights, strict=True):
        yield from shares_of(child, leaf, share * weight / (sum(weights) or 1))


def nodes(node: Any) -> Iterator[Any]:
    """This node or sampler, and all that it reads from."""
    yield node
    for child in _children(node):
        yield from nodes(child)


def is_endless(sampler: Any) -> bool:
    return any(
        isinstance(node, lazy.LazyInfiniteApproximateMultiplexer)
        or (isinstance(node, lazy.LazyRepeater) and node.times is None)
        for node in nodes(sampler)
    )


def _children(node: Any) -> list[Any]:
    if isinstance(node, CutSet):
        return [node.data] if node.is_lazy else []
    fields = getattr(node, "__dict__", {})
    found = [fields[name] for name in (*_CHILDREN, "samplers", "cuts") if name in fields]
    return [child for own in found for child in (own if isinstance(own, (list, tuple)) else [own])]


def _with_children(node: Any, change: Callable[[Any], Any]) -> Any:
    node = copy.copy(node)
    for name in filter(vars(node).__contains__, _CHILDREN):
        own = vars(node)[name]
        vars(node)[name] = list(map(change, own)) if isinstance(own, list) else change(own)
    return node
