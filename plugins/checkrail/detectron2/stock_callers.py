"""Tell which of stock's loaders the catalog is asked for records by, and with which config."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile
from types import FrameType
from typing import Any

from checkrail.core.callers import callers
from checkrail.detectron2.checks.needs import Needs, of_config, of_lazy_config, target_of

CATALOG = "detectron2.data.catalog.get"
_GETTER = "detectron2.data.build.get_detection_dataset_dicts"
_TRAIN_FROM_CONFIG = "detectron2.data.build._train_loader_from_config"
_TEST_FROM_CONFIG = "detectron2.data.build._test_loader_from_config"
_INSTANTIATE = "detectron2.config.instantiate.instantiate"


@dataclass(frozen=True)
class StockCall:
    """A call of `get_detection_dataset_dicts`."""

    names: tuple[str, ...]
    has_proposals: bool
    needs: Needs
    is_test: bool = False
    only_reads: bool = True
    """Any other caller may edit the records, or use them as a list."""


def stock_call() -> StockCall | None:
    chain: Iterator[tuple[str, FrameType]] = dropwhile(lambda c: c[0] != CATALOG, callers())
    next(chain, None)
    getter = _variables(chain, _GETTER)
    if getter is None:
        return None
    names = tuple(getter["names"])
    asked = {"filter_empty": getter["filter_empty"], "min_keypoints": getter["min_keypoints"]}
    needs = Needs(train=names, may_read_images=True, **asked)
    call = StockCall(names, getter["proposal_files"] is not None, needs)
    user, frame = next(chain, ("", None))
    if frame is not None and user in (_TRAIN_FROM_CONFIG, _TEST_FROM_CONFIG):
        given = frame.f_locals
        needs = of_config(given["cfg"]).with_mapper(given["mapper"])
        if given.get("sampler") is not None:
            needs = replace(needs, sampler=type(given["sampler"]).__name__, repeat_threshold=None)
        is_test = user == _TEST_FROM_CONFIG
        if is_test and getattr(given["mapper"], "is_train", False):
            needs = replace(needs, tests_with_labels=True)
        return replace(call, needs=needs, is_test=is_test)
    # The LazyConfig node that gets the records.
    outer = _variables(chain, _INSTANTIATE) if user == _INSTANTIATE else None
    node = None if outer is None else outer.get("cfg")
    target = target_of(node)
    if target.endswith("_train_loader") and hasattr(node, "_get_root"):
        needs = of_lazy_config(node._get_root(), node)  # type: ignore[union-attr]
        call = replace(call, needs=replace(needs, train=names, **asked))
    elif target.endswith("_test_loader") and hasattr(node, "_get_root"):
        needs = of_lazy_config(node._get_root())  # type: ignore[union-attr]
        is_stock = target_of(node.get("mapper")).endswith(".DatasetMapper")  # type: ignore[union-attr]
        call = replace(call, needs=replace(needs, stock_mapper=is_stock), is_test=True)
    return replace(call, only_reads=target.startswith(("detectron2.data.", "checkrail.")))


def _variables(chain: Iterator[tuple[str, FrameType]], expected: str) -> dict[str, Any] | None:
    """Of the next caller, if it is that function."""
    name, frame = next(chain, ("", None))
    return dict(frame.f_locals) if frame is not None and name == expected else None
