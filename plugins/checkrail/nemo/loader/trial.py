"""Run NeMo's own sampler without audio, to count the batches that it makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

from nemo.collections.common.data.lhotse import dataloader

from checkrail.nemo.loader.accounts import reading_source
from checkrail.nemo.loader.rehearsal import Rehearsal, rehearsing

_NO_AUDIO = {"metadata_only": True, "force_finite": True, "noise_path": None, "rir_enabled": False}
_ROWS_OF_A_STREAM = 30_000


class Trial(NamedTuple):
    batches: int | None
    """Those of an epoch on each rank. None for a stream."""

    rows_per_batch: float
    audio_padding: float
    few_rows: int | None = None
    """How many rows a stream repeats, if they are few."""


def try_samplers(
    parts: Sequence[dict[str, Any]], tokenizer: Any, ranks: int, *, endless: bool
) -> Trial:
    """`parts` are the configs of a loader's samplers. A stream is judged by its first rows."""
    trials = [_try(part, tokenizer, ranks, endless) for part in parts]
    counts = [trial.batches or 0 for trial in trials]
    weights = [1] * len(parts) if endless else counts
    if parts[0].get("sampler_weights") and endless:
        weights = list(parts[0]["sampler_weights"].values())
    batches = min(counts) if parts[0].get("sampler_fusion") == "zip" else sum(counts)
    rows, padding = (
        sum(weight * trial[axis] for weight, trial in zip(weights, trials, strict=True))
        / sum(weights)
        for axis in (1, 2)
    )
    few = min(filter(None, (trial.few_rows for trial in trials)), default=None)
    return Trial(None if endless else batches, rows, padding, few)


def _try(loader: dict[str, Any], tokenizer: Any, ranks: int, endless: bool) -> Any:
    few = None
    with rehearsing(Rehearsal(tokenizer), loader | _NO_AUDIO, "train_ds") as config:
        config.drop_last = config.drop_last and not endless
        with reading_source("train_ds"):
            sampler, _ = dataloader.get_lhotse_sampler_from_config(config, 0, 1, tokenizer)
            if endless:
                count = max(_ROWS_OF_A_STREAM, 10 * sum(config.bucket_batch_size or ()))
                first = list(islice(sampler.cuts[0], count))
                few = len(first) if len(first) < count else None
                sampler.cuts = (list(islice(cycle(first), count)),)
            batches = rows = real = padded = 0
            for batch in sampler:
                seconds = [getattr(example, "duration", 0) for example in batch]
                batches, rows = batches + 1, rows + len(seconds)
                real, padded = real + sum(seconds), padded + max(seconds) * len(seconds)
    # A stream never leaves its buckets half empty, as the end of this sample does.
    full = batches - (len(getattr(sampler, "duration_bins", ())) / 2 if endless else 0)
    on_each = math.floor(batches / ranks) if config.drop_last else math.ceil(batches / ranks)
    return Trial(max(on_each, 1), rows / max(full, batches / 2, 1), 1 - real / (padded or 1), few)
