"""`checkrail detectron2 check --config-file`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import LazyConfig, get_cfg

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.report import Report
from checkrail.detectron2 import setup_environment
from checkrail.detectron2.checks.whole import check_training
from checkrail.detectron2.config_check import needs_of


def check_file(path: Path, overrides: Sequence[str], report: Report) -> dict[str, int]:
    """The number of images that each training set has left after the filters."""
    setup_environment()
    try:
        cfg = _load(path, list(overrides))
    except Exception as cause:
        raise BAD_CONFIG.refusal(
            place=path,
            problem=f"detectron2 cannot load it ({type(cause).__name__}: {cause}).",
            remedy="Give overrides as KEY VALUE, or as key=value for a LazyConfig.",
        ) from cause
    splits = check_training(needs_of(cfg), report, every_name=True)
    return {name: int(split.kept.sum()) for name, split in splits.items()}


def _load(path: Path, overrides: list[str]) -> Any:
    if path.suffix == ".py":
        return LazyConfig.apply_overrides(LazyConfig.load(str(path)), overrides)
    cfg = get_cfg()
    # A fork's config has keys of its own.
    cfg.set_new_allowed(True)
    cfg.merge_from_file(str(path))
    cfg.merge_from_list(overrides)
    return cfg
