"""Loader settings with which NeMo trains on something other than was meant, and says nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from checkrail.core.findings import VALUE, Finding, warning

SOURCE_KEYS = ("manifest_filepath", "tarred_audio_filepaths", "cuts_path", "shar_path")
"""The keys with which a loader names its data where it has no `input_cfg`."""


def seed_pitfall(
    loader: Mapping[str, Any], streamed: bool, mixed: bool, ranks: int
) -> Finding | None:
    """`streamed`: each worker has its own sampler. `mixed`: there are several sources."""
    seed = loader.get("shard_seed", "trng")
    if streamed and isinstance(seed, int) and max(ranks, loader.get("num_workers") or 0) > 1:
        problem = f"is {VALUE}, so every worker and rank streams the very same batches"
        remedy = "Set shard_seed to trng, or to randomized for a run that can be repeated."
    elif not streamed and seed == "trng" and ranks > 1 and (loader.get("shuffle") or mixed):
        problem = f"is {VALUE}, so ranks take their shares of different orders"
        remedy = "An epoch repeats some rows and misses others. Set shard_seed to a number."
    else:
        return None
    return warning("shard-seed", "the loader's shard_seed", seed, problem, remedy)


def prompt_pitfall() -> Finding:
    problem = "is not set, though the model has one, so the bins do not count the prompt's tokens"
    remedy = "Give the loader the model's prompt_format, and estimate the bins with it."
    return warning("no-prompt-format", "the loader's prompt_format", None, problem, remedy)


def ignored_sources(loader: Mapping[str, Any], input_cfg: object) -> list[Finding]:
    """NeMo reads only `input_cfg` where there is one."""
    problem, remedy = "is ignored beside input_cfg", "Name the data inside the filter."
    return [
        warning("option-ignored", key, loader[key], problem, remedy)
        for key in SOURCE_KEYS
        if loader.get(key) not in (None, "???") and str(loader[key]) not in str(input_cfg)
    ]
