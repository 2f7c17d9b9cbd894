"""The table that `adopt` prints: an epoch before and after."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from checkrail.nemo.buckets.costs import forecast_of
from checkrail.nemo.configs.lhotse_loaders import with_plans
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.training_config import TrainingConfig
from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.data.lengths import Lengths
from checkrail.nemo.data.nemo_tokens import load_tokenizer
from checkrail.nemo.loader.tally import KEPT, Tally
from checkrail.nemo.loader.trial import SamplerStats, try_samplers
from checkrail.nemo.older.bins import choose_bins
from checkrail.nemo.older.epochs import Batcher
from checkrail.nemo.older.settings import Settings
from checkrail.nemo.older.stock_epoch import StockEpoch, pool_of
from checkrail.nemo.planning.survey import OlderSurvey, Survey


class Side(NamedTuple):
    batches: int | None
    rows_per_batch: float
    audio_padding: float
    token_padding: float | None = None


@dataclass(frozen=True)
class Comparison:
    before: Side
    after: Side
    ranks: int
    tally: Tally

    def table(self) -> list[str]:
        devices = "1 device" if self.ranks == 1 else f"{self.ranks} devices"
        before, after = self.before, self.after
        figures = [
            (f"batches an epoch, on {devices}", ",", before.batches, after.batches),
            ("rows a batch", ",.1f", before.rows_per_batch, after.rows_per_batch),
            ("audio padding", ".1%", before.audio_padding, after.audio_padding),
            ("token padding", ".1%", before.token_padding, after.token_padding),
        ]
        rows = [
            [label, format(old, form), format(new, form)]
            for label, form, old, new in figures
            if old is not None
        ]
        lines = tabulate(
            rows,
            headers=["", "before", "after"],
            tablefmt="plain",
            colalign=["left", "right", "right"],
            disable_numparse=True,
        ).splitlines()
        lines.append(
            f"{self.tally.rows.get(KEPT, 0):,} of {self.tally.read:,} rows are trained on."
        )
        reasons = sorted(self.tally.rows.items(), key=lambda pair: -pair[1])
        return lines + [f"  {count:,} dropped: {why}" for why, count in reasons if why != KEPT]


def compare_older(config: TrainingConfig, settings: Settings, survey: OlderSurvey) -> Comparison:
    rows, ranks, lengths = survey.rows, config.ranks() or 1, survey.mix.lengths
    stock = StockEpoch.of(rows, settings, ranks)
    limit = config.get("trainer", "limit_train_batches")
    batches = stock.limited(1.0 if limit is None else limit)
    count = stock.rows_in(batches)
    bins = choose_bins(rows, settings, config.audio_weight(), count)
    bin_of = bins.numbers(rows.seconds, rows.tokens)
    epoch = Batcher(pool_of(rows, settings), bin_of, bins.sizes, ranks, 1, 0).epoch(0, count, 0)

    def side(
        steps: int, lengths: Lengths, numbers: NDArray[np.integer], sizes: Sequence[int]
    ) -> Side:
        found = forecast_of(lengths, numbers, sizes)
        tokens = found.token_padding if survey.mix.is_2d else None
        return Side(steps, count / steps / ranks, found.audio_padding, tokens)

    # Stock draws a batch from all rows, or under its own bucketing from one source's.
    parts = [lengths]
    if settings.streamed and settings.concat is None:
        parts = [part.lengths for part in survey.mix.parts]
    whole = Lengths(*np.concatenate([(p.seconds, p.tokens, p.rows) for p in parts], axis=1))
    source = np.repeat(np.arange(len(parts)), [len(part.rows) for part in parts])
    before = side(batches, whole, source, [each.batch_size for each in settings.sources])
    # Lengths round a duration up, which must not move it past the cap that it came from.
    numbers = bins.numbers(lengths.seconds - 0.999 * lengths.step, lengths.tokens)
    after = side(len(epoch.share_done), lengths, numbers, bins.sizes)
    return Comparison(before, after, ranks, survey.tally)


def compare_lhotse(
    config: TrainingConfig, parts: list[LoaderConfig], surveys: list[Survey], *, endless: bool
) -> Comparison:
    ranks, limit = config.ranks() or 1, config.get("trainer", "limit_train_batches")
    tokenizer = None
    with tokenizer_files(config) as files:
        if files:
            tokenizer = load_tokenizer(files, parts[0].get("prompt_format"))
    before = after = try_samplers(parts, tokenizer, ranks, endless=endless)
    planned = [with_plans(part, config.most_tokens(), before.few_rows) or part for part in parts]
    if planned != parts:
        after = try_samplers(planned, tokenizer, ranks, endless=endless)
    whole = before.batches or math.inf
    batches = min(whole, limit) if isinstance(limit, int) else whole * (limit or 1)

    def side(stats: SamplerStats) -> Side:
        count = None
        if batches < math.inf:
            count = max(round(batches / before.batch_ratio(stats)), 1)
        return Side(count, stats.rows_per_batch, stats.audio_padding)

    return Comparison(side(before), side(after), ranks, Tally.of(each.tally for each in surveys))
