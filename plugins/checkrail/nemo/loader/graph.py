"""Put a step into the graph of lazy iterators that one of NeMo's parsers builds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from lhotse import CutSet, lazy
from nemo.collections.common.data.lhotse import cutset
from omegaconf import OmegaConf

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
    return cutset.get_parser_fn(entry["type"])(OmegaConf.create(entry))


def with_steps(cuts: CutSet, step: Callable[[Any], Iterable[Any]]) -> CutSet:
    """A copy of the graph with `step` around each reader, below whatever repeats or mixes them."""

    def rebuild(node: Any) -> Iterable[Any]:
        if isinstance(node, list):
            return [rebuild(child) for child in node]
        if isinstance(node, CutSet) and node.is_lazy:
            return CutSet(rebuild(node.data))
        if not isinstance(node, _COMBINATORS):
            return step(node)
        node = copy.copy(node)
        for name in filter(vars(node).__contains__, _CHILDREN):
            vars(node)[name] = rebuild(vars(node)[name])
        return node

    return rebuild(cuts) if cuts.is_lazy else CutSet(rebuild(cuts))
