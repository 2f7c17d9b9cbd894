"""One checked, memory-mapped copy of a detectron2 dataset for every worker and rank."""

from __future__ import annotations

from typing import TYPE_CHECKING

from checkrail.core.discovery import Framework, Kind, register

if TYPE_CHECKING:
    from checkrail.detectron2.catalog import open_dataset, wrap_dataset
    from checkrail.detectron2.coco_loader import load_coco
    from checkrail.detectron2.config_check import check_config
    from checkrail.detectron2.sampler import PlainIndexSampler
    from checkrail.detectron2.scheduler import PiecewiseLinearParamScheduler
    from checkrail.detectron2.serialized_list import SerializedList

__all__ = [
    "PiecewiseLinearParamScheduler",
    "PlainIndexSampler",
    "SerializedList",
    "check_config",
    "load_coco",
    "open_dataset",
    "setup_environment",
    "wrap_dataset",
]

FRAMEWORK = Framework(
    module="detectron2",
    install_hint=(
        "Install detectron2 from conda-forge or from source, "
        "and checkrail with the extra [detectron2]."
    ),
    kinds={
        "datasets": Kind(
            'DATASETS.TRAIN: ("{name}/<dataset>",)  # DETECTRON2_ENV_MODULE=checkrail.detectron2',
            f"{__name__}.catalog:add_datasets",
        ),
        "targets": Kind("_target_: {target}"),
    },
)

__getattr__ = FRAMEWORK.exporter(
    __name__,
    {
        "PiecewiseLinearParamScheduler": "scheduler",
        "PlainIndexSampler": "sampler",
        "SerializedList": "serialized_list",
        "check_config": "config_check",
        "load_coco": "coco_loader",
        "open_dataset": "catalog",
        "wrap_dataset": "catalog",
    },
    torch_only=("PlainIndexSampler", "SerializedList"),
)


def setup_environment() -> None:
    """Add the `checkrail/<name>` datasets to detectron2's catalog.

    detectron2 calls this on import when `DETECTRON2_ENV_MODULE=checkrail.detectron2`.

    Example:
        >>> from detectron2.data import DatasetCatalog
        >>> setup_environment()
        >>> "checkrail/coco_2017_train" in DatasetCatalog
        True
    """
    register(FRAMEWORK.module)
