"""A run on NeMo's Lhotse loader, with the filter in it.

The batches are Lhotse's. That loader has no length, so an epoch is counted here where the trainer
needs one. If the config has a plan of other batch sizes, its steps still mean those of its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from nemo.collections.common.tokenizers.aggregate_tokenizer import TokenizerWrapper
from nemo.core import ModelPT
from nemo.utils import logging
from omegaconf import OmegaConf

from checkrail.core.report import Report
from checkrail.nemo.buckets.section import Section
from checkrail.nemo.configs.lhotse_loaders import parts_of, reseeded, with_plans
from checkrail.nemo.data.config_files import as_text
from checkrail.nemo.loader.filtering import FilteredExamples
from checkrail.nemo.loader.graph import is_endless, nodes
from checkrail.nemo.loader.trial import Trial, try_samplers
from checkrail.nemo.run import model_facts
from checkrail.nemo.run.hooks import Run
from checkrail.nemo.run.left_over import LeftOver
from checkrail.nemo.run.model_config import keeping_train_ds
from checkrail.nemo.run.progress import Progress
from checkrail.nemo.run.trainer_settings import NEVER, Schedules, TrainerSettings

_EPSILON = 1e-6


class LhotseRun(Run):
    def __init__(
        self, trainer: Trainer, given: TrainerSettings, model: ModelPT, loader: Mapping[str, Any]
    ) -> None:
        self._trainer, self._given, self._model, self._loader = trainer, given, model, loader
        sections = [Section.of(part, "model.train_ds") for part in parts_of(loader).values()]
        for section in sections:
            model_facts.refuse_a_smaller_card(trainer, section)
        has_plan = any(section.plan is not None for section in sections)
        report = Report()
        self._frames = model_facts.ctc_frames(model, report)
        report.log(logging)
        self._take_loader(loader if model.train_dataloader() is None else None)
        made = model.train_dataloader()
        sampler = getattr(made.dataset, "sampler", made.sampler)
        endless, tokenizer = is_endless(sampler), getattr(model, "tokenizer", None)

        def trial(settings: Mapping[str, Any]) -> Trial:
            ranks = 1 if sampler is not made.sampler else trainer.world_size
            parts = list(parts_of(settings).values())
            return try_samplers(parts, tokenizer, ranks, endless=endless)

        is_fraction = any(isinstance(x, float) and x != 1 for x in (given.limit, given.interval))
        needs_epoch = is_fraction or given.schedule_needs_epochs(model)
        stock = trial(loader) if has_plan or (needs_epoch and not endless) else None
        self._batches = _limited(None if stock is None else stock.batches, given.limit)
        given.span_schedule(model, self._batches)
        self._batch_ratio = 1.0
        """The config's own batches that a real one stands for."""

        if has_plan and stock is not None:
            self._loader = with_plans(loader, model_facts.most_tokens(model), stock.few_rows) or {}
            self._take_loader(self._loader)
            new = trial(self._loader)
            self._batch_ratio = new.rows_per_batch / stock.rows_per_batch
            if stock.batches and new.batches:
                self._batch_ratio = stock.batches / new.batches
        self._interval: int | None = None
        self._ratio = self._convert() if has_plan or is_fraction else None
        """The same for steps, or None while Lightning's own count holds."""

    def start(self, progress: Progress, *, resumed: bool) -> None:
        given, self._progress = self._given, progress
        done = self._steps_at_start = progress.steps(self._trainer.accumulate_grad_batches)
        self._schedules = Schedules(self._trainer, 0 if resumed else done)
        most = given.max_steps
        if self._ratio is not None and most > 0:
            most = NEVER if done < most else 0
        given.set_steps(most, given.min_steps)
        if resumed and done and (loader := reseeded(self._loader, done)) is not None:
            with isolate_rng(), keeping_train_ds(self._model):
                self._take_loader(loader)

    def before_training(self) -> None:
        """Only now is a checkpoint's own count of steps known. It may be of other batches."""
        given, done = self._given, self._steps_at_start
        self._real_steps_at_start = taken = self._trainer.global_step
        self._batches_taken = 0
        if self._interval is not None:
            given.validate_after_batch(False)
        if self._ratio is None and done in (0, taken):
            self._progress.reset(0)
            return
        ratio = self._ratio = self._ratio or 1.0

        def in_real_steps(steps: int) -> int:
            return taken + math.ceil((steps - done) / ratio - _EPSILON)

        most = given.max_steps if given.max_steps < 0 else in_real_steps(given.max_steps)
        given.set_steps(most, given.min_steps and in_real_steps(given.min_steps))

    def before_batch(self, number: int) -> None:
        if self._ratio is not None:
            taken = self._trainer.global_step - self._real_steps_at_start
            self._schedules.move_to(self._steps_at_start + round(taken * self._ratio))
            self._progress.reset(self._steps_at_start + round((taken + 1) * self._ratio))
        if self._interval is not None:
            self._given.validate_after_batch(self._passes_a_mark(number, self._interval))
        self._batches_taken += 1

    def after_epoch(self) -> None:
        if self._left_over is not None:
            self._left_over.end_epoch(self._trainer)

    def after_training(self) -> None:
        if self._interval is not None:
            self._given.end_validation()

    def _take_loader(self, settings: Mapping[str, Any] | None) -> None:
        """Build the model's loader from `settings`, or take the one that it has."""
        if settings is not None:
            self._model.setup_training_data(OmegaConf.create(as_text(dict(settings))))
        made = self._model.train_dataloader()
        sampler = getattr(made.dataset, "sampler", made.sampler)
        is_whole = self._given.limit == 1 and not is_endless(sampler)
        self._left_over = LeftOver.of(made) if is_whole else None
        # The filter is built before the encoder, so only now can it be told of the frames.
        encode = getattr(getattr(made.dataset, "dataset", made.dataset), "tokenizer", None)
        if self._frames is not None and isinstance(encode, TokenizerWrapper):
            for node in nodes(sampler):
                if isinstance(node, FilteredExamples):
                    node.accounts.drop_rules.ctc = self._frames, encode

    def _convert(self) -> float:
        """Give the trainer a whole number of real batches an epoch. Return the ratio of steps."""
        trainer, given, batches = self._trainer, self._given, self._batches
        length = NEVER if batches is None else max(round(batches / self._batch_ratio), 1)
        if isinstance(given.interval, int):
            self._interval = max(given.interval, 1)
        elif given.interval != 1 and batches is not None:
            self._interval = max(int(batches * given.interval), 1)
        if self._interval is not None:
            given.take_over_validation(length)
        if batches is None:
            return self._batch_ratio
        if isinstance(given.limit, int) or given.limit != 1:
            trainer.limit_train_batches = length
        self._batch_ratio, accumulation = batches / length, trainer.accumulate_grad_batches
        return math.ceil(batches / accumulation) / math.ceil(length / accumulation)

    def _passes_a_mark(self, number: int, interval: int) -> bool:
        """Whether stock would validate within the data of this batch."""
        trainer, ratio = self._trainer, self._batch_ratio
        if self._batches is None or trainer.check_val_every_n_epoch is None:
            start = self._steps_at_start * trainer.accumulate_grad_batches
            before = start + self._batches_taken * ratio
            after = before + ratio
        else:
            # Under batch_duration, an epoch's batches vary a little.
            before = min(number * ratio, self._batches)
            after = self._batches if trainer.is_last_batch else min(before + ratio, self._batches)
        return (after + _EPSILON) // interval > (before + _EPSILON) // interval


def _limited(batches: int | None, limit: Any) -> int | None:
    if isinstance(limit, int):
        return limit if batches is None else min(batches, limit)
    return None if batches is None else max(int(batches * limit), 1)
