"""`check_config`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from checkrail.core.codes import BAD_CALL
from checkrail.core.report import Report
from checkrail.detectron2.checks.needs import Needs, of_config, of_lazy_config
from checkrail.detectron2.checks.whole import check_training, conclude


def check_config(cfg: Any) -> None:
    """Hold a config's training and test sets, and their images, against its model.

    detectron2's own loaders do this for `checkrail/` names. Call it where a fork builds its own.
    It covers names without the prefix too.

    Args:
        cfg: A `CfgNode`, or a whole LazyConfig.

    Example:
        >>> from detectron2.config import get_cfg
        >>> from detectron2.data.datasets import register_coco_instances
        >>> register_coco_instances("checked", {}, "data/train/coco.json", "data/train/images")
        >>> cfg = get_cfg()
        >>> cfg.DATASETS.TRAIN = ("checked",)
        >>> check_config(cfg)
    """
    report = Report()
    check_training(needs_of(cfg), report, every_name=True)
    conclude(report)


def needs_of(cfg: Any) -> Needs:
    if isinstance(cfg, Mapping) and "DATASETS" in cfg:
        return of_config(cfg)
    if isinstance(cfg, Mapping) and "dataloader" in cfg:
        return of_lazy_config(cfg)
    raise BAD_CALL.refusal(
        place="check_config",
        problem=f"The {type(cfg).__name__} has neither DATASETS nor dataloader.",
        remedy="Give a whole config of detectron2's.",
    )
