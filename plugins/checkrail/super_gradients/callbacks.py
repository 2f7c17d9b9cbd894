"""Phase callbacks."""

from __future__ import annotations

from typing import Any

import torch
from super_gradients.training.utils.callbacks.base_callbacks import (
    Callback,
    Phase,
    PhaseCallback,
    PhaseContext,
)
from super_gradients.training.utils.early_stopping import EarlyStop
from torch.utils.data.distributed import DistributedSampler

from checkrail.core.options import Options
from checkrail.super_gradients.sampler import sampler_of


class SamplerEpochCallback(Callback):
    """Calls a sampler's `set_epoch` before each epoch, which SuperGradients does only under DDP.

    A resumed run then goes on with the next order, also where the sampler is inside a wrapper.

    Args:
        sampler: Any sampler with `set_epoch`. By default, that of the training loader.

    Examples:
        >>> training_params = {"phase_callbacks": [SamplerEpochCallback()]}
    """

    def __init__(self, sampler: DistributedSampler | None = None) -> None:
        self.sampler = sampler

    def on_train_loader_start(self, context: PhaseContext) -> None:
        sampler: Any = self.sampler
        if sampler is None:
            sampler = sampler_of(context.train_loader)
        with Options("SamplerEpochCallback") as options:
            if not hasattr(sampler, "set_epoch"):
                kind = type(sampler).__name__
                options.refuse(
                    "sampler",
                    kind,
                    problem=f"A {kind} has no set_epoch.",
                    remedy="Pass the callback your RepeatFactorSampler.",
                )
        sampler.set_epoch(context.epoch)


class CheckedEarlyStop(EarlyStop):
    """`EarlyStop` that can be built under NumPy 2, where stock's fails on `np.Inf`.

    Args:
        phase: `Phase.VALIDATION_EPOCH_END` or `Phase.TRAIN_EPOCH_END`, or its name.
        monitor: The name of a metric or a loss item.
        mode: "max" or "min". Unlike in stock it has no default, as "min" would stop a rising mAP.
        min_delta: The least change that counts as better.
        patience: The number of checks without a better value, after which training stops.
        check_finite: Stop at NaN or infinity.
        threshold: Stop at a value better than this.
        verbose: Log each check.
        strict: Raise if `monitor` is not among the metrics.

    Examples:
        >>> stop = CheckedEarlyStop("VALIDATION_EPOCH_END", "mAP@0.50", "max", patience=10)
        >>> training_params = {"phase_callbacks": [stop]}
    """

    def __init__(
        self,
        phase: Phase | str,
        monitor: str,
        mode: str | None = None,
        min_delta: float = 0.0,
        patience: int = 3,
        check_finite: bool = True,
        threshold: float | None = None,
        verbose: bool = False,
        strict: bool = True,
    ) -> None:
        phases = {known.name: known for known in self.supported_phases}
        with Options("CheckedEarlyStop") as options:
            name = options.choice("phase", getattr(phase, "name", phase), phases)
            self.mode = options.choice("mode", mode, self.mode_dict)
            least_change = options.number("min_delta", min_delta, minimum=0)
            self.patience = options.integer("patience", patience)
            self.check_finite = options.flag("check_finite", check_finite)
            self.threshold = None if threshold is None else options.number("threshold", threshold)
            self.verbose = options.flag("verbose", verbose)
            self.strict = options.flag("strict", strict)
        # Stock's constructor is the part that fails. Its other methods read these attributes.
        # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/utils/early_stopping.py
        PhaseCallback.__init__(self, phases[name])
        upwards = 1 if self.mode == "max" else -1
        self.monitor_key = monitor
        self.monitor_op = self.mode_dict[self.mode]
        self.min_delta = upwards * least_change
        self.best_score = torch.tensor(-upwards * torch.inf)
        self.wait_count = 0
