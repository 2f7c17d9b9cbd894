"""A run on NeMo's Lhotse loader, with the filter in it.

The batches are Lhotse's. That loader has no length, so an epoch is counted here where the trainer
needs one. If the config has a plan of other batch sizes, its steps still mean those of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from nemo.collections.common.tokenizers.aggregate_tokenizer import TokenizerWrapper
from nemo.core import ModelPT
from nemo.utils import logging
from omegaconf import OmegaConf

from checkrail.core.report import Report
from checkrail.nemo.buckets.section import Section
from checkrail.nemo.configs.lhotse_loaders import parts_of, with_plans
from checkrail.nemo.data.config_files import as_text
from checkrail.nemo.loader.filtering import FilteredExamples
from checkrail.nemo.loader.graph import is_endless, nodes
from checkrail.nemo.loader.trial import Trial, try_samplers
from checkrail.nemo.run import model_facts
from checkrail.nemo.run.hooks import Run
from checkrail.nemo.run.left_over import LeftOver
from checkrail.nemo.run.progress import Progress
from checkrail.nemo.run.trainer_settings import NEVER, Schedules, TrainerSettings


class LhotseRun(Run):
    def __init__(
        self, trainer: Trainer, given: TrainerSettings, model: ModelPT, loader: Mapping[str, Any]
    ) -> None:
        self._trainer, self._given = trainer, given
        self._ratio: float | None = None
        """The config's own steps that a real one stands for, if it has a plan."""
        for part in parts_of(loader).values():
            model_facts.refuse_a_smaller_card(trainer, Section.of(part, "model.train_ds"))
        planned = with_plans(loader, model_facts.most_tokens(model))
        if planned is not None or model.train_dataloader() is None:
            model.setup_training_data(OmegaConf.create(as_text(planned or dict(loader))))
        made = model.train_dataloader()
        sampler = getattr(made.dataset, "sampler", made.sampler)
        _count_zero_losses(model, made, sampler)
        endless, tokenizer = is_endless(sampler), getattr(model, "tokenizer", None)
        self._left_over = None if endless or given.limit != 1 else LeftOver.of(made)

        def trial(settings: Mapping[str, Any]) -> Trial:
            ranks = 1 if sampler is not made.sampler else trainer.world_size
            return try_samplers(
                list(parts_of(settings).values()), tokenizer, ranks, endless=endless
            )

        is_fraction = any(isinstance(x, float) and x != 1 for x in (given.limit, given.interval))
        needs_epoch = is_fraction or given.schedule_needs_epochs(model)
        stock = trial(loader) if planned is not None or (needs_epoch and not endless) else None
        batches = _limited(None if stock is None else stock.batches, given.limit)
        given.span_schedule(model, batches)
        ratio = 1.0
        if planned is not None and stock is not None:
            new = trial(planned)
            ratio = new.rows_per_batch / stock.rows_per_batch
            if stock.batches and new.batches:
                ratio = stock.batches / new.batches
        if planned is not None or is_fraction:
            ratio = self._convert(batches, ratio)
        if planned is not None:
            self._ratio = ratio
            logging.info(f"checkrail: a batch counts as {ratio:.3g} of the config's own.")

    def start(self, progress: Progress, *, resumed: bool) -> None:
        self._progress = progress
        self._steps_at_start = progress.steps(self._trainer.accumulate_grad_batches)
        self._schedules = Schedules(self._trainer, 0 if resumed else self._steps_at_start)
        is_paced = self._ratio is not None and self._given.max_steps > 0
        self._given.set_steps(NEVER if is_paced else self._given.max_steps, self._given.min_steps)

    def before_training(self) -> None:
        """Only now is a checkpoint's own count of steps known. It may be of other batches."""
        given, done = self._given, self._steps_at_start
        self._real_steps_at_start = taken = self._trainer.global_step
        if self._ratio is None and done in (0, taken):
            self._progress.reset(0)
            return
        ratio = self._ratio = self._ratio or 1.0

        def in_real_steps(steps: int) -> int:
            return taken + max(round((steps - done) / ratio), int(steps > done))

        most = given.max_steps if given.max_steps < 0 else in_real_steps(given.max_steps)
        given.set_steps(most, given.min_steps and in_real_steps(given.min_steps))

    def before_batch(self, number: int) -> None:
        if self._ratio is not None:
            taken = self._trainer.global_step - self._real_steps_at_start
            self._schedules.move_to(self._steps_at_start + round(taken * self._ratio))
            self._progress.reset(self._steps_at_start + round((taken + 1) * self._ratio))

    def after_epoch(self) -> None:
        if self._left_over is not None:
            self._left_over.end_epoch(self._trainer)

    def _convert(self, batches: int | None, ratio: float) -> float:
        """Give the trainer whole numbers of the new batches, with as many validations an epoch.

        `ratio` is how many of the config's batches a new one stands for. Rounding may change it.
        """
        trainer, limit, interval = self._trainer, self._given.limit, self._given.interval
        if batches is None:
            if isinstance(interval, int):
                trainer.val_check_interval = max(round(interval / ratio), 1)
            return ratio
        length = max(round(batches / ratio), 1)
        is_limited = isinstance(limit, int) or limit != 1
        if isinstance(interval, float) and interval != 1:
            interval = max(int(batches * interval), 1)
        if isinstance(interval, int):
            new = max(round(interval / ratio), 1)
            if trainer.check_val_every_n_epoch is not None and interval <= batches:
                count = batches // interval
                if is_limited and batches % interval == 0:
                    length = count * new
                new = max(min(new, length // count), 1)
            trainer.val_check_interval = new
        if is_limited:
            trainer.limit_train_batches = length
        return batches / length


def _limited(batches: int | None, limit: Any) -> int | None:
    if isinstance(limit, int):
        return limit if batches is None else min(batches, limit)
    return None if batches is None else max(int(batches * limit), 1)


def _count_zero_losses(model: ModelPT, loader: Any, sampler: Any) -> None:
    """The filter is built before the encoder, so only now can it be told of the frames."""
    report = Report()
    frames = model_facts.ctc_frames(model, report)
    report.log(logging)
    encode = getattr(getattr(loader.dataset, "dataset", loader.dataset), "tokenizer", None)
    if frames is not None and isinstance(encode, TokenizerWrapper):
        for node in nodes(sampler):
            if isinstance(node, FilteredExamples):
                node.accounts.drop_rules.ctc = frames, encode
