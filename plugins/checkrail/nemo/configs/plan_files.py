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
    section = settings.get(SECTION) or {}
    if section.get("bucket_duration_bins") is not None:
        settings = section
    if settings.get("bucket_duration_bins") is None:
        key = ".".join([*part, "bucket_duration_bins"])
        raise BAD_CONFIG.refusal(
            place=path,
            problem=f"It has no {key}.",
            remedy="Write a plan with `checkrail nemo estimate`.",
        )
    is_multimodal = bool(settings.get("use_multimodal_sampling"))
    in_tokens = is_multimodal or isinstance(settings.get("max_tpt"), list)
    with Options(str(path)) as options:
        bins = read_bins("bucket_duration_bins", settings["bucket_duration_bins"], options)
    sizes = settings.get("bucket_batch_size")
    loader = {key: settings.get(key) for key in KEYS}
    # The rules refuse 2D bins without sizes, but a plan whose sizes are to be measured has none.
    loader |= {"bucket_batch_size": sizes or [1] * len(bins), "use_multimodal_sampling": in_tokens}
    with Options(str(path)) as options:
        rules = read_rules({}, loader, options)
    return Plan(bins, rules.buckets.max_ratio, in_tokens), sizes
