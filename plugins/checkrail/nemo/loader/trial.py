"""Run NeMo's own sampler without audio, to count the batches that it makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from nemo.collections.common.data.lhotse import dataloader
from nemo.collections.common.tokenizers import TokenizerSpec

from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.loader.diagnostics import reading_source
from checkrail.nemo.loader.dry_run import DryRun, dry_running

_NO_AUDIO = {"metadata_only": True, "force_finite": True, "noise_path": None, "rir_enabled": False}
_ROWS_OF_A_STREAM = 30_000


class SamplerStats(NamedTuple):
    batches: int | None
    """Those of an epoch on each rank. None for a stream."""

    rows_per_batch: float
    audio_padding: float
    few_rows: int | None = None
    """How many rows a stream repeats, if they are few."""

    def batch_ratio(self, new: SamplerStats) -> float:
        """How many of these batches one of `new` stands for. Epochs end together."""
        if self.batches and new.batches:
            return self.batches / new.batches
        return new.rows_per_batch / self.rows_per_batch


def try_samplers(
    parts: Sequence[LoaderConfig], tokenizer: TokenizerSpec | None, ranks: int, *, endless: bool
) -> SamplerStats:
    """`parts` are the configs of a loader's samplers. A stream is judged by its first rows."""
    stats = [_try(part, tokenizer, ranks, endless) for part in parts]
    counts = [each.batches or 0 for each in stats]
    if not endless:
        weights = counts
    elif parts[0].get("sampler_weights"):
        weights = list(parts[0]["sampler_weights"].values())
    else:
        weights = [1] * len(parts)

    def mean(values: list[float]) -> float:
        pairs = zip(weights, values, strict=True)
        return sum(weight * value for weight, value in pairs) / sum(weights)

    if endless:
        batches = None
    elif parts[0].get("sampler_fusion") == "zip":
        batches = min(counts)
    else:
        batches = sum(counts)
    return SamplerStats(
        batches,
        rows_per_batch=mean([each.rows_per_batch for each in stats]),
        audio_padding=mean([each.audio_padding for each in stats]),
        few_rows=min((each.few_rows for each in stats if each.few_rows), default=None),
    )


def _try(
    loader: LoaderConfig, tokenizer: TokenizerSpec | None, ranks: int, endless: bool
) -> SamplerStats:
    few = None
    with dry_running(DryRun(tokenizer), loader | _NO_AUDIO, "train_ds") as config:
        config.drop_last = config.drop_last and not endless
        with reading_source("train_ds"):
            sampler, _ = dataloader.get_lhotse_sampler_from_config(config, 0, 1, tokenizer)
            if endless:
                count = max(_ROWS_OF_A_STREAM, 10 * sum(config.bucket_batch_size or ()))
                first = list(islice(sampler.cuts[0], count))
                if len(first) < count:
                    few = len(first)
                sampler.cuts = (list(islice(cycle(first), count)),)
            batches = rows = real = padded = 0
            for batch in sampler:
                seconds = [getattr(example, "duration", 0) for example in batch]
                batches += 1
                rows += len(seconds)
                real += sum(seconds)
                padded += max(seconds) * len(seconds)
    full_batches: float = batches
    if endless:
        # The end of this sample leaves each bucket half full on average, which a stream never does.
        full_batches -= len(getattr(sampler, "duration_bins", ())) / 2
    rounded = math.floor if config.drop_last else math.ceil
    return SamplerStats(
        batches=max(rounded(batches / ranks), 1),
        rows_per_batch=rows / max(full_batches, batches / 2, 1),
        audio_padding=1 - real / (padded or 1),
        few_rows=few,
    )
