"""A run on NeMo's Lhotse loader, with the filter in it.

The batches are Lhotse's. That loader has no length, so an epoch is counted here where the trainer
needs one. If the config has a plan of other batch sizes, its steps still mean those of its own.
"""

from __future__ import annotations

import math

from lhotse.dataset.sampling.base import CutSampler
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from nemo.collections.common.tokenizers.aggregate_tokenizer import TokenizerWrapper
from nemo.core import ModelPT
from nemo.utils import logging
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from checkrail.core.report import Report
from checkrail.nemo.buckets.section import Section
from checkrail.nemo.configs.lhotse_loaders import parts_of, reseeded, with_plans
from checkrail.nemo.data.config_files import LoaderConfig, as_text
from checkrail.nemo.loader.filtering import FilteredExamples
from checkrail.nemo.loader.graph import is_endless, nodes
from checkrail.nemo.loader.trial import SamplerStats, try_samplers
from checkrail.nemo.run import model_facts
from checkrail.nemo.run.hooks import Run
from checkrail.nemo.run.left_over import LeftOver
from checkrail.nemo.run.model_config import keeping_train_ds
from checkrail.nemo.run.progress import Progress
from checkrail.nemo.run.trainer_settings import NEVER, Schedules, TrainerSettings

_EPSILON = 1e-6


class LhotseRun(Run):
    def __init__(
        self, trainer: Trainer, given: TrainerSettings, model: ModelPT, loader: LoaderConfig
    ) -> None:
        self._trainer, self._given, self._model, self._loader = trainer, given, model, loader
        sections = [Section.of(part, "model.train_ds") for part in parts_of(loader).values()]
        for section in sections:
            model_facts.refuse_a_smaller_card(trainer, section)
        has_plan = any(section.plan is not None for section in sections)
        report = Report()
        self._frames = model_facts.ctc_frames(model, report)
        report.log(logging)
        if model.train_dataloader() is None:
            self._build_loader(loader)
        else:
            self._watch_loader()
        made = model.train_dataloader()
        sampler = _sampler_of(made)
        endless = is_endless(sampler)
        tokenizer = getattr(model, "tokenizer", None)

        def trial(settings: LoaderConfig) -> SamplerStats:
            # A sampler inside an iterable dataset is one rank's own, and shares nothing out.
            ranks = trainer.world_size if sampler is made.sampler else 1
            parts = list(parts_of(settings).values())
            return try_samplers(parts, tokenizer, ranks, endless=endless)

        is_fraction = any(isinstance(x, float) and x != 1 for x in (given.limit, given.interval))
        needs_epoch = is_fraction or given.schedule_needs_epochs(model)
        stock, stock_batches = None, None
        if has_plan or (needs_epoch and not endless):
            stock = trial(loader)
            stock_batches = stock.batches
        self._batches = _limited(stock_batches, given.limit)
        given.span_schedule(model, self._batches)
        self._batch_ratio = 1.0
        """The config's own batches that a real one stands for."""

        if has_plan and stock is not None:
            self._loader = with_plans(loader, model_facts.most_tokens(model), stock.few_rows) or {}
            self._build_loader(self._loader)
            self._batch_ratio = stock.batch_ratio(trial(self._loader))
        self._interval: int | None = None
        self._step_ratio: float | None = None
        """The config's own steps that a real one stands for. None while they are the same."""

        if has_plan or is_fraction:
            self._step_ratio = self._convert()

    def start(self, progress: Progress, *, resumed: bool) -> None:
        given, self._progress = self._given, progress
        done = self._steps_at_start = progress.steps(self._trainer.accumulate_grad_batches)
        self._schedules = Schedules(self._trainer, 0 if resumed else done)
        most = given.max_steps
        if self._step_ratio is not None and most > 0:
            # The real limit is set in `before_training`. Until then, only say whether it is over.
            most = NEVER if done < most else 0
        given.set_steps(most, given.min_steps)
        if not (resumed and done):
            return
        loader = reseeded(self._loader, done)
        if loader is not None:
            with isolate_rng(), keeping_train_ds(self._model):
                self._build_loader(loader)

    def before_training(self) -> None:
        """Only now is a checkpoint's own count of steps known. It may be of other batches."""
        given, done = self._given, self._steps_at_start
        self._real_steps_at_start = taken = self._trainer.global_step
        self._batches_taken = 0
        if self._interval is not None:
            given.validate_after_batch(False)
        if self._step_ratio is None and done in (0, taken):
            self._progress.reset(0)
            return
        ratio = self._step_ratio = self._step_ratio or 1.0

        def in_real_steps(steps: int) -> int:
            return taken + math.ceil((steps - done) / ratio - _EPSILON)

        most, least = given.max_steps, given.min_steps
        if most >= 0:
            most = in_real_steps(most)
        if least:
            least = in_real_steps(least)
        given.set_steps(most, least)

    def before_batch(self, number: int) -> None:
        if self._step_ratio is not None:
            taken = self._trainer.global_step - self._real_steps_at_start
            self._schedules.move_to(self._steps_at_start + round(taken * self._step_ratio))
            self._progress.reset(self._steps_at_start + round((taken + 1) * self._step_ratio))
        if self._interval is not None:
            self._given.validate_after_batch(self._passes_a_mark(number, self._interval))
        self._batches_taken += 1

    def after_epoch(self) -> None:
        if self._left_over is not None:
            self._left_over.end_epoch(self._trainer)

    def after_training(self) -> None:
        if self._interval is not None:
            self._given.end_validation()

    def _build_loader(self, settings: LoaderConfig) -> None:
        self._model.setup_training_data(OmegaConf.create(as_text(dict(settings))))
        self._watch_loader()

    def _watch_loader(self) -> None:
        """Count what the model's loader leaves over, and what CTC cannot align."""
        made = self._model.train_dataloader()
        sampler = _sampler_of(made)
        self._left_over: LeftOver | None = None
        if self._given.limit == 1 and not is_endless(sampler):
            self._left_over = LeftOver.of(made)
        # The filter is built before the encoder, so only now can it be told of the frames.
        encode = getattr(getattr(made.dataset, "dataset", made.dataset), "tokenizer", None)
        if self._frames is not None and isinstance(encode, TokenizerWrapper):
            for node in nodes(sampler):
                if isinstance(node, FilteredExamples):
                    node.diagnostics.drop_rules.ctc = self._frames, encode

    def _convert(self) -> float:
        """Give the trainer a whole number of real batches an epoch. Return the ratio of steps."""
        trainer, given, batches = self._trainer, self._given, self._batches
        length = NEVER
        if batches is not None:
            length = max(round(batches / self._batch_ratio), 1)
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
        self._batch_ratio = batches / length
        accumulation = trainer.accumulate_grad_batches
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
            after = min(before + ratio, self._batches)
            if trainer.is_last_batch:
                after = self._batches
        return (after + _EPSILON) // interval > (before + _EPSILON) // interval


def _sampler_of(loader: DataLoader) -> CutSampler:
    """For streamed data, NeMo puts the sampler inside an iterable dataset."""
    return getattr(loader.dataset, "sampler", loader.sampler)


def _limited(batches: int | None, limit: float) -> int | None:
    """The batches of an epoch under `limit_train_batches`. None stands for no end."""
    if batches is None:
        return limit if isinstance(limit, int) else None
    if isinstance(limit, int):
        return min(batches, limit)
    return max(int(batches * limit), 1)
