"""Loader settings with which NeMo trains on something other than was meant, and says nothing."""

from __future__ import annotations

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.findings import Finding, quoted
from checkrail.nemo import codes
from checkrail.nemo.data.config_files import LoaderConfig

SOURCE_KEYS = ("manifest_filepath", "tarred_audio_filepaths", "cuts_path", "shar_path")
"""The keys with which a loader names its data where it has no `input_cfg`."""


def seed_pitfall(loader: LoaderConfig, streamed: bool, mixed: bool, ranks: int) -> Finding | None:
    """Refuse a `shard_seed` with which workers or ranks would repeat rows.

    NeMo seeds both the shards and the sampler with it. Streams need a different order on each
    worker, while ranks that share out one dataset need the same order.
    https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/common/data/lhotse/dataloader.py#L646-L739

    Args:
        loader: The loader's settings.
        streamed: Whether each worker has its own sampler.
        mixed: Whether there are several sources.
        ranks: The number of ranks.
    """
    seed = loader.get("shard_seed", "trng")
    if streamed and isinstance(seed, int) and max(ranks, loader.get("num_workers") or 0) > 1:
        problem = f"With {seed}, every worker and rank would stream the very same batches."
        remedy = "Set shard_seed to trng, or to randomized for a run that can be repeated."
    elif not streamed and seed == "trng" and ranks > 1 and (loader.get("shuffle") or mixed):
        problem = "With 'trng', ranks would take their shares of different orders."
        remedy = "An epoch would repeat some rows and miss others. Set shard_seed to a number."
    else:
        return None
    place = "the loader's shard_seed"
    return codes.SHARD_SEED(place=place, problem=problem, remedy=remedy, value=seed)


def prompt_pitfall() -> Finding:
    return codes.NO_PROMPT_FORMAT(
        place="the loader's prompt_format",
        problem="It is not set, though the model has one, so the bins would not count the prompt.",
        remedy="Give the loader the model's prompt_format, and estimate the bins with it.",
        value=None,
    )


def ignored_sources(loader: LoaderConfig, input_cfg: object) -> list[Finding]:
    """NeMo reads only `input_cfg` where there is one."""
    return [
        BAD_CONFIG(
            place=f"the loader's {key}",
            problem=f"NeMo would ignore {quoted(loader[key])}, and read input_cfg instead.",
            remedy=f"Name the data inside input_cfg, and set {key} to null.",
            value=loader[key],
        )
        for key in SOURCE_KEYS
        if loader.get(key) not in (None, "???") and str(loader[key]) not in str(input_cfg)
    ]
