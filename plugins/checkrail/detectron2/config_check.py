"""`check_config`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from checkrail.core.report import Report
from checkrail.detectron2.checks.needs import needs_of
from checkrail.detectron2.checks.whole import check_training, conclude

if TYPE_CHECKING:
    from detectron2.config import CfgNode
    from omegaconf import DictConfig


def check_config(cfg: CfgNode | DictConfig) -> None:
    """Check that a config's training sets, test sets and images fit its model.

    detectron2's own loaders do this for `checkrail/` names. Call it where a fork builds its own.
    It covers names without the prefix too.

    Args:
        cfg: A `CfgNode`, or a whole LazyConfig.

    Examples:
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
