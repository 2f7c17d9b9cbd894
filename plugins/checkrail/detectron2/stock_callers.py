"""Tell whether the records that the catalog is asked for go straight to stock's own code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import dropwhile
from types import FrameType
from typing import Any

from checkrail.core.callers import callers

_CATALOG = "detectron2.data.catalog.get"
_GETTER = "detectron2.data.build.get_detection_dataset_dicts"
_FROM_CONFIG = (
    "detectron2.data.build._train_loader_from_config",
    "detectron2.data.build._test_loader_from_config",
)
_INSTANTIATE = "detectron2.config.instantiate.instantiate"


def stock_call() -> dict[str, Any] | None:
    """The arguments of `get_detection_dataset_dicts`, if its result is sure to be only read.

    Any other caller may edit the records or use them as a list, so None means: give a list.
    """
    chain = dropwhile(lambda caller: caller[0] != _CATALOG, callers())
    next(chain, None)
    name, frame = next(chain, ("", None))
    if name != _GETTER or frame is None:
        return None
    user = next(chain, ("", None))[0]
    if user in _FROM_CONFIG or (user == _INSTANTIATE and _feeds_stock(chain)):
        return dict(frame.f_locals)
    return None


def _feeds_stock(chain: Iterator[tuple[str, FrameType]]) -> bool:
    """Whether the LazyConfig node that gets the records is detectron2's or checkrail's."""
    name, frame = next(chain, ("", None))
    if name != _INSTANTIATE or frame is None:
        return False
    node = frame.f_locals.get("cfg")
    target = node.get("_target_") if isinstance(node, Mapping) else None
    module = target if isinstance(target, str) else getattr(target, "__module__", "")
    return module.startswith(("detectron2.data.", "checkrail."))
