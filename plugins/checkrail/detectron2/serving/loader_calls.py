"""What the loader that asks for a dataset needs of it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from checkrail.detectron2.callers import frames
from checkrail.detectron2.checks.needs import Needs, of_config, of_lazy_config, target_of


@dataclass(frozen=True)
class LoaderCall:
    """A call of `get_detection_dataset_dicts`."""

    names: tuple[str, ...]
    has_proposals: bool
    needs: Needs
    is_test: bool = False
    only_reads: bool = True
    """True for detectron2's own code. Any other may edit the records, or use them as a list."""


def loader_call() -> LoaderCall | None:
    request = frames.records_request()
    if request is None:
        return None
    if request.from_config is not None:
        needs, is_test = _needs_of(request.from_config), request.from_config.is_test
        return LoaderCall(request.names, request.has_proposals, needs, is_test)
    return _without_yaml_config(request)


def _needs_of(loader: frames.LoaderFromConfig) -> Needs:
    needs = of_config(loader.cfg).with_mapper(loader.mapper)
    if loader.sampler is not None:
        needs = replace(needs, sampler=type(loader.sampler).__name__, repeat_threshold=None)
    if loader.is_test and getattr(loader.mapper, "is_train", False):
        needs = replace(needs, tests_with_labels=True)
    return needs


def _without_yaml_config(request: frames.RecordsRequest) -> LoaderCall:
    node = request.lazy_node
    target = target_of(node)
    in_lazy_config = hasattr(node, "_get_root")
    is_test = in_lazy_config and target.endswith("_test_loader")
    if is_test:
        has_stock_mapper = target_of(node.get("mapper")).endswith(".DatasetMapper")
        needs = replace(of_lazy_config(node._get_root()), stock_mapper=has_stock_mapper)
    else:
        needs = Needs(may_read_images=True)
        if in_lazy_config and target.endswith("_train_loader"):
            needs = of_lazy_config(node._get_root(), node)
        needs = replace(
            needs,
            train=request.names,
            filter_empty=request.filter_empty,
            min_keypoints=request.min_keypoints,
        )
    only_reads = target.startswith(("detectron2.data.", "checkrail."))
    return LoaderCall(request.names, request.has_proposals, needs, is_test, only_reads)
