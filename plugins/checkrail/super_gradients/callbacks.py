"""A phase callback that tells a sampler the trainer's epoch."""

from __future__ import annotations

from super_gradients.training.utils.callbacks.base_callbacks import Callback, PhaseContext
from torch.utils.data.distributed import DistributedSampler

from checkrail.core.options import Options
from checkrail.super_gradients.sampler import sampler_of


class SamplerEpochCallback(Callback):
    """Calls a sampler's `set_epoch` before each epoch, which SuperGradients does only under DDP.

    A resumed run then goes on with the next order, also where the sampler is inside a wrapper.

    Args:
        sampler: Any sampler with `set_epoch`. By default, that of the training loader.

    Example:
        >>> training_params = {"phase_callbacks": [SamplerEpochCallback()]}
    """

    def __init__(self, sampler: DistributedSampler | None = None) -> None:
        self.sampler = sampler

    def on_train_loader_start(self, context: PhaseContext) -> None:
        sampler = sampler_of(context.train_loader) if self.sampler is None else self.sampler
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
