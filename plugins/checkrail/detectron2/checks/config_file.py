"""`checkrail detectron2 check --config-file`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode, LazyConfig, get_cfg
from omegaconf import DictConfig

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.report import Report
from checkrail.detectron2.checks.needs import needs_of
from checkrail.detectron2.checks.whole import check_training
from checkrail.detectron2.codes import logger
from checkrail.detectron2.datasets.datasets_file import Mix
from checkrail.detectron2.datasets.sources import open_store, source_of


def check_file(path: Path, overrides: Sequence[str], report: Report) -> dict[str, int]:
    """The number of images that each training set has left after the filters."""
    try:
        cfg = _load(path, list(overrides))
    except Exception as cause:
        raise BAD_CONFIG.refusal(
            place=path,
            problem=f"detectron2 cannot load it ({type(cause).__name__}: {cause}).",
            remedy="Give overrides as KEY VALUE, or as key=value for a LazyConfig.",
        ) from cause
    needs = needs_of(cfg)
    # Opening a store logs its file's findings. Here they belong in the report.
    logger.disabled = True
    try:
        splits = check_training(needs, report, every_name=True)
        tested = [name for name in needs.test if not isinstance(source_of(name), Mix)]
        for store in map(open_store, dict.fromkeys([*splits, *tested])):
            if "report" in store.metadata:
                report.merge(Report.from_plain(store.metadata["report"]))
    finally:
        logger.disabled = False
    return {name: int(split.kept.sum()) for name, split in splits.items()}


def _load(path: Path, overrides: list[str]) -> CfgNode | DictConfig:
    if path.suffix == ".py":
        return LazyConfig.apply_overrides(LazyConfig.load(str(path)), overrides)
    cfg = get_cfg()
    # A fork's config has keys of its own.
    cfg.set_new_allowed(True)
    cfg.merge_from_file(str(path))
    cfg.merge_from_list(overrides)
    return cfg
