"""Every question that the plugin answers from the calling frames.

detectron2 calls a dataset's function with no arguments, so its config and its user show only there.
Each function says what happens when the frame that it looks for is missing, as it may be in a fork.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from types import FrameType
from typing import TYPE_CHECKING, Any

from checkrail.core.callers import callers, variables_of_callers

if TYPE_CHECKING:
    from detectron2.config import CfgNode
    from detectron2.evaluation import DatasetEvaluator

_CATALOG_GET = "detectron2.data.catalog.get"
_GET_DICTS = "detectron2.data.build.get_detection_dataset_dicts"
_TRAIN_FROM_CONFIG = "detectron2.data.build._train_loader_from_config"
_TEST_FROM_CONFIG = "detectron2.data.build._test_loader_from_config"
_INSTANTIATE = "detectron2.config.instantiate.instantiate"
_TRAINER_INIT = "detectron2.engine.defaults.__init__"
_TRAINER_TEST = "detectron2.engine.defaults.test"
_RETRY_COUNT = "retry_count"

# These only hand a record on.
_PASSING_ON = ("checkrail.", "torch.utils.data.dataset.")
# These give it to a mapper, which may edit its own copy, or only count its classes.
_LOADERS = ("detectron2.data.common.", "detectron2.data.samplers.", "torch.utils.data.")


@dataclass(frozen=True)
class LoaderFromConfig:
    """The arguments of `build_detection_train_loader(cfg)` or of its twin for testing."""

    cfg: CfgNode
    mapper: object
    sampler: object
    is_test: bool


@dataclass(frozen=True)
class RecordsRequest:
    """The arguments of `get_detection_dataset_dicts`, and who is to get its result."""

    names: tuple[str, ...]
    filter_empty: bool
    min_keypoints: int
    has_proposals: bool
    from_config: LoaderFromConfig | None
    lazy_node: Any
    """The node of a LazyConfig that has the records as an argument, or None."""


def records_request() -> RecordsRequest | None:
    """The call of `get_detection_dataset_dicts` that is asking the catalog for a dataset.

    None for any other caller, such as a fork's copy of that function. It gets a plain list.
    """
    chain = dropwhile(lambda caller: caller[0] != _CATALOG_GET, callers())
    next(chain, None)
    name, arguments = _next_caller(chain)
    if name != _GET_DICTS:
        return None
    from_config = lazy_node = None
    name, variables = _next_caller(chain)
    if name in (_TRAIN_FROM_CONFIG, _TEST_FROM_CONFIG):
        from_config = LoaderFromConfig(
            cfg=variables["cfg"],
            mapper=variables["mapper"],
            sampler=variables.get("sampler"),
            is_test=name == _TEST_FROM_CONFIG,
        )
    elif name == _INSTANTIATE:
        # That call is for the dataset's own node. The next is for the node that holds it.
        name, variables = _next_caller(chain)
        if name == _INSTANTIATE:
            lazy_node = variables.get("cfg")
    return RecordsRequest(
        names=tuple(arguments["names"]),
        filter_empty=arguments["filter_empty"],
        min_keypoints=arguments["min_keypoints"],
        has_proposals=arguments["proposal_files"] is not None,
        from_config=from_config,
        lazy_node=lazy_node,
    )


def is_inside_dataset_function() -> bool:
    """Whether `DatasetCatalog.get` is calling. If not, `load_coco`'s records refuse a write."""
    return any(name == _CATALOG_GET for name, _ in callers())


def is_read_by_loader() -> bool:
    """Whether a record is on its way to a mapper. If not, it refuses a write."""
    for name, _ in callers():
        if not name.startswith(_PASSING_ON):
            return name.startswith(_LOADERS)
    return True


def is_mappers_retry() -> bool:
    """Whether `MapDataset` is reading again, for a record that its mapper answered with None.

    https://github.com/facebookresearch/detectron2/blob/v0.6/detectron2/data/common.py
    """
    readers = variables_of_callers("detectron2.data.common", _RETRY_COUNT)
    return any(variables[_RETRY_COUNT] for variables in readers)


def can_see_retries() -> bool:
    """Whether `is_mappers_retry` works on this detectron2. If not, `batch_by_source` is refused."""
    from detectron2.data import MapDataset

    read = MapDataset.__getitem__
    return read.__module__ == "detectron2.data.common" and _RETRY_COUNT in read.__code__.co_varnames


def is_listing_scores() -> bool:
    """Whether a COCO or LVIS evaluator is scoring, for which it takes names in the order of ids.

    A fork may rename detectron2's method, so the `evaluate` that calls it counts too.
    """
    for name, frame in callers():
        if name.endswith("._eval_predictions"):
            return True
        if name.endswith(".evaluate"):
            evaluator = frame.f_locals.get("self")
            if hasattr(evaluator, "_coco_api") or hasattr(evaluator, "_lvis_api"):
                return True
    return False


def trainers_evaluator(test_set: str) -> DatasetEvaluator | None:
    """The evaluator that the calling `DefaultTrainer` will use for a test set.

    None if no trainer is calling, or it has none. The check then goes by the config and the data.
    """
    for name, frame in callers():
        if name not in (_TRAINER_INIT, _TRAINER_TEST):
            continue
        variables = frame.f_locals
        if name == _TRAINER_TEST and variables.get("evaluators") is not None:
            return variables["evaluators"][variables["idx"]]
        trainer = variables["cls" if name == _TRAINER_TEST else "self"]
        try:
            return trainer.build_evaluator(variables["cfg"], test_set)
        except Exception:
            # DefaultTrainer's own raises NotImplementedError, and a user's may need a later state.
            return None
    return None


def _next_caller(chain: Iterator[tuple[str, FrameType]]) -> tuple[str, dict[str, Any]]:
    """Its name and a copy of its variables, which are empty at the end of the chain."""
    for name, frame in chain:
        return name, dict(frame.f_locals)
    return "", {}
