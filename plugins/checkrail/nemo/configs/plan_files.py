"""Read the bins of a bucket plan, or of a training config."""

from __future__ import annotations

from pathlib import Path

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.yaml_files import read_yaml_mapping
from checkrail.core.options import Options
from checkrail.nemo.buckets.config import read_bins, read_rules
from checkrail.nemo.buckets.plans import KEYS, Plan
from checkrail.nemo.configs.training_config import TrainingConfig


def read_plan(path: Path, *part: str) -> tuple[Plan, list[int] | None]:
    """With its batch sizes, if it has any. `part` names one of a `multi_config`."""
    settings = TrainingConfig(path, read_yaml_mapping(path)).loader().settings
    for name in part:
        settings = settings.get(name) or {}
    if settings.get(KEYS[0]) is None:
        problem = f"has no {'.'.join([*part, KEYS[0]])}"
        remedy = "Write a plan with `checkrail nemo estimate`."
        raise BadValueError(error("bad-config", path, NO_VALUE, problem, remedy))
    in_tokens = isinstance(settings.get("max_tpt"), list) or bool(
        settings.get("use_multimodal_sampling")
    )
    own = {key: settings.get(key) for key in KEYS} | {"use_multimodal_sampling": in_tokens}
    with Options(str(path)) as options:
        bins = read_bins(KEYS[0], own[KEYS[0]], options)
    with Options(str(path)) as options:
        rules = read_rules({}, own | {KEYS[1]: own[KEYS[1]] or [1] * len(bins)}, options)
    return Plan(bins, rules.buckets.max_ratio, in_tokens), settings.get(KEYS[1])


def is_plan(path: Path) -> bool:
    """Whether a file holds a plan and nothing else, so that a new plan may replace it."""
    try:
        return path.stat().st_size == 0 or set(read_yaml_mapping(path)) <= set(KEYS)
    except BadValueError:
        return False
