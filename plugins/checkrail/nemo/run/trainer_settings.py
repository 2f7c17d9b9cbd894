"""The trainer's settings that count in steps, changed for one `fit` and put back after it."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from nemo.core import ModelPT

from checkrail.core.errors import BadValueError
from checkrail.nemo.configs import step_counts

Value = TypeVar("Value")

NEVER = sys.maxsize


class TrainerSettings:
    """Holds the values that the user gave. Lightning's own tuner sets the same attributes."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.max_steps: int = trainer.max_steps
        self.min_steps: int | None = trainer.min_steps
        # For both, an int is a number of batches, and a float a share of the epoch.
        self.limit: int | float = trainer.limit_train_batches
        self.interval: int | float = trainer.val_check_interval

    def set_steps(self, most: int, least: int | None = None) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        loop.max_steps, loop.min_steps = most, least

    def take_over_validation(self, epoch_length: int = NEVER) -> None:
        """Lightning takes no fraction of a loader without a length, so it gets a stand-in."""
        if self.interval != 1:
            # Checkpoints take an interval of 1 to mean the end of the epoch.
            self._trainer.val_check_interval = min(2, epoch_length)

    def validate_after_batch(self, is_due: bool) -> None:
        self._trainer.val_check_batch = 1 if is_due else NEVER

    def end_validation(self) -> None:
        """Set the interval from which NeMo tells whether to save a last checkpoint.

        It saves one unless `global_step` is a multiple of the interval, which it takes to mean that
        a validation just saved one.
        https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/utils/callbacks/nemo_model_checkpoint.py#L261-L273
        """
        if self.interval == 1:
            return
        just_validated = self._trainer.val_check_batch == 1
        if just_validated and isinstance(self.interval, int):
            self._trainer.val_check_interval = max(self._trainer.global_step, 1)
        else:
            self._trainer.val_check_interval = NEVER

    def restore(self) -> None:
        self.set_steps(self.max_steps, self.min_steps)
        self._trainer.limit_train_batches = self.limit
        self._trainer.val_check_interval = self.interval

    def schedule_needs_epochs(self, model: ModelPT) -> bool:
        """Whether NeMo is going to ask the loader for its length, which Lhotse's cannot give."""
        schedule = _schedule_of(model)
        return self.max_steps < 0 and bool(schedule) and schedule.get("max_steps") is None

    def span_schedule(self, model: ModelPT, batches: int | None) -> None:
        """NeMo builds its schedule for `trainer.max_steps`. `batches` are those of an epoch."""
        if not self.schedule_needs_epochs(model):
            return
        epochs = self._trainer.max_epochs
        name = _schedule_of(model).get("name")
        if batches is not None and epochs is not None and epochs >= 0:
            self.set_steps(epochs * math.ceil(batches / self._trainer.accumulate_grad_batches))
        elif name in step_counts.SCHEDULES_WITHOUT_END:
            self.set_steps(NEVER)
        else:
            raise BadValueError(step_counts.endless_schedule(name))


class Schedules:
    """Steps the model's own schedulers by the data seen, in place of Lightning."""

    def __init__(self, trainer: Trainer, steps_done: int) -> None:
        """`steps_done` are those that the schedulers are not to count."""
        self._starts = [
            (config, config.scheduler.last_epoch - steps_done)
            for config in trainer.lr_scheduler_configs
            if config.interval == "step" and not config.reduce_on_plateau
        ]

    def move_to(self, steps: int) -> None:
        for config, start in self._starts:
            # So that Lightning does not step it too.
            config.frequency = NEVER
            for _ in range(start + steps - config.scheduler.last_epoch):
                config.scheduler.step()


def gathered(trainer: Trainer, own: Value) -> list[Value]:
    """Each rank's value."""
    return [trainer.strategy.broadcast(own, rank) for rank in range(trainer.world_size)]


def refuse_other_step_counts(trainer: Trainer, model: ModelPT) -> None:
    """These count optimiser steps by themselves, and a step now holds another amount of data."""
    counts: dict[str, object] = {
        "trainer.overfit_batches": trainer.overfit_batches,
        **step_counts.of_model(model.cfg),
    }
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.monitor is not None:
            # The callback has no public attribute for this, but its state_key spells it out.
            steps = callback.state_key.partition("'every_n_train_steps': ")[2].partition(",")[0]
            counts[step_counts.CHECKPOINTS] = int(steps or 0)
    step_counts.refuse_any(counts)


def _schedule_of(model: ModelPT) -> Mapping[str, object]:
    return (model.cfg.get("optim") or {}).get("sched") or {}
