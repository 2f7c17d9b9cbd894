"""Read the bins of a bucket plan, or of a training config."""

from __future__ import annotations

from pathlib import Path

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.options import Options
from checkrail.nemo.buckets.config import read_bins, read_rules
from checkrail.nemo.buckets.plans import KEYS, Plan
from checkrail.nemo.buckets.section import SECTION
from checkrail.nemo.configs.overrides import compose


def read_plan(path: Path, *part: str) -> tuple[Plan, list[int] | None]:
    """With its batch sizes, if it has any. `part` names one of a `multi_config`."""
    settings = compose(path).loader().settings
    for name in part:
        settings = settings.get(name) or {}
    if (settings.get(SECTION) or {}).get(KEYS[0]) is not None:
        settings = settings[SECTION]
    if settings.get(KEYS[0]) is None:
        raise BAD_CONFIG.refusal(
            place=path,
            problem=f"It has no {'.'.join([*part, KEYS[0]])}.",
            remedy="Write a plan with `checkrail nemo estimate`.",
        )
    in_tokens = isinstance(settings.get("max_tpt"), list) or bool(
        settings.get("use_multimodal_sampling")
    )
    own = {key: settings.get(key) for key in KEYS} | {"use_multimodal_sampling": in_tokens}
    with Options(str(path)) as options:
        bins = read_bins(KEYS[0], own[KEYS[0]], options)
    with Options(str(path)) as options:
        rules = read_rules({}, own | {KEYS[1]: own[KEYS[1]] or [1] * len(bins)}, options)
    return Plan(bins, rules.buckets.max_ratio, in_tokens), settings.get(KEYS[1])
