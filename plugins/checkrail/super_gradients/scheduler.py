"""`PiecewiseLinear` as a SuperGradients `lr_mode`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from super_gradients.training.utils.callbacks.base_callbacks import Phase, PhaseContext
from super_gradients.training.utils.callbacks.callbacks import LRCallbackBase

from checkrail.core.options import Options
from checkrail.core.schedule import PiecewiseLinear


class PiecewiseLinearLRScheduler(LRCallbackBase):
    """A piecewise linear learning rate, named as `lr_mode` in the training parameters.

    SuperGradients' own warm-up, if there is one, keeps the rate until it ends.

    Args:
        lr_knots: Epochs from the start of training, in increasing order. Fractions are allowed.
        lr_values: The multiplier of `initial_lr` at each knot.
        **kwargs: What the trainer gives every scheduler, such as `initial_lr`.

    Examples:
        >>> training_params = {
        ...     "lr_mode": "PiecewiseLinearLRScheduler",
        ...     "lr_knots": [0, 0.5, 10],
        ...     "lr_values": [0.1, 1.0, 0.01],
        ... }
    """

    def __init__(
        self,
        lr_knots: Iterable[float] | None = None,
        lr_values: Iterable[float] | None = None,
        **kwargs: Any,
    ) -> None:
        with Options("PiecewiseLinearLRScheduler") as options:
            knots = options.sequence("lr_knots", lr_knots)
            values = options.sequence("lr_values", lr_values)
            if knots and values:
                with options.including():
                    self.schedule = PiecewiseLinear(knots, values)
            if kwargs.get("initial_lr") is None:
                options.refuse(
                    "initial_lr",
                    None,
                    problem="It is not set.",
                    remedy="Give the rate to multiply.",
                )
        super().__init__(Phase.TRAIN_BATCH_STEP, **kwargs)

    def on_train_batch_start(self, context: PhaseContext) -> None:
        self(context)

    def on_train_batch_gradient_step_end(self, context: PhaseContext) -> None:
        """Stock schedulers act here, which leaves the first step of a run at `initial_lr`."""

    def is_lr_scheduling_enabled(self, context: PhaseContext) -> bool:
        step = context.epoch * self.train_loader_len + context.batch_idx
        # SuperGradients cuts its per-batch warm-up to one epoch.
        # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/utils/callbacks/callbacks.py
        warmup_steps = min(self.training_params.lr_warmup_steps, self.train_loader_len)
        return step >= warmup_steps and context.epoch >= self.training_params.lr_warmup_epochs

    def perform_scheduling(self, context: PhaseContext) -> None:
        multiplier = self.schedule(context.epoch + context.batch_idx / self.train_loader_len)
        self.lr = {group: rate * multiplier for group, rate in self.initial_lr.items()}
        self.update_lr(context.optimizer, context.epoch, context.batch_idx)
