"""A NeMo model's own training step, on made-up batches."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, Trainer
from nemo.collections.asr.data.audio_to_text_lhotse_prompted import PromptedAudioToTextMiniBatch
from nemo.collections.asr.models import ASRModel, EncDecMultiTaskModel
from nemo.collections.asr.parts.numba.rnnt_loss import rnnt_pytorch
from nemo.utils.trainer_utils import resolve_trainer_cfg
from omegaconf import OmegaConf, open_dict
from torch import Tensor
from torch.autograd.function import FunctionCtx

from checkrail.nemo.model.building import explained
from checkrail.nemo.model.memory import bytes_of, measuring, peaks

Result = TypeVar("Result")

_MANY_WEIGHTS = 20_000_000
_LARGE_STEP_BYTES = 2**30
_NUMBA_LOSSES = (
    rnnt_pytorch.RNNTLossNumba,
    rnnt_pytorch.TDTLossNumba,
    rnnt_pytorch.MultiblankRNNTLossNumba,
)
_QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


class TrainingStep:
    """Gradients stay allocated, as they do under DDP and accumulation."""

    def __init__(self, model: ASRModel, trainer: Trainer) -> None:
        self._model = model
        self._strategy = trainer.strategy
        (self._optimizer,) = trainer.optimizers
        self.on_gpu = model.device.type == "cuda"
        self.is_slow = False
        self.fused: int | None = None
        joint = getattr(model, "joint", None)
        if joint is not None and getattr(joint, "fuse_loss_wer", False):
            self.fused = joint.fused_batch_size
        if not self.on_gpu:
            for module in model.modules():
                if isinstance(module, _NUMBA_LOSSES):
                    module.loss = _LatticeMemory.apply

    def warm_up(self, seconds: float, tokens: int) -> dict[str, int]:
        """Make the gradients and the optimiser's state, and return the bytes that then stay."""
        model, optimizer = self._model, self._optimizer
        largest = max(self.peaks(2, seconds, tokens))
        # Not by the clock, so that the same command gives the same sizes.
        weights = sum(parameter.numel() for parameter in model.parameters())
        self.is_slow = not self.on_gpu and (weights > _MANY_WEIGHTS or largest > _LARGE_STEP_BYTES)
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        return {
            "parameters": bytes_of([*model.parameters(), *model.buffers()]),
            "gradients": bytes_of(parameter.grad for parameter in model.parameters()),
            "optimiser state": bytes_of(v for s in optimizer.state.values() for v in s.values()),
        }

    def update_peak(self) -> int:
        """The optimiser's temporaries, which come when a batch's activations are gone."""
        self._optimizer.zero_grad(set_to_none=False)
        return peaks([self._optimizer.step], self._model.device)[0]

    def peaks(
        self, size: int, seconds: float, tokens: int, fused: int | None = None
    ) -> list[float]:
        """The bytes of the forward and of the backward pass, the batch included."""
        # The batch and the loss stay alive between the two passes, as they do in training.
        held: list[object] = []

        def forward() -> None:
            batch = self._batch(size, seconds, tokens)
            held.append(batch)
            held.append(self._strategy.training_step(batch, 0)["loss"])

        def backward() -> None:
            self._strategy.backward(held.pop(), self._optimizer)
            held.clear()

        if self.fused is not None:
            self._model.joint.set_fused_batch_size(fused or self.fused)
        place = f"the bin [{seconds:g}, {tokens}]"
        with explained(place, problem="The model's training step fails on it."):
            try:
                return [*peaks([forward, backward], self._model.device)]
            except RuntimeError as cause:
                # cuFFT allocates outside torch, and has only this to say when it finds no room.
                if not isinstance(cause, torch.cuda.OutOfMemoryError) and "cuFFT" not in str(cause):
                    raise
            held.clear()
            torch.cuda.empty_cache()
            return [math.inf] * 2

    def _batch(
        self, size: int, seconds: float, tokens: int
    ) -> PromptedAudioToTextMiniBatch | tuple[Tensor, ...]:
        model = self._model
        samples = math.ceil(seconds * model.cfg.preprocessor.get("sample_rate", 16000))
        with torch.device(model.device):
            audio = torch.randn(size, samples), torch.full([size], samples)
            text = torch.ones(size, tokens, dtype=torch.long), torch.full([size], tokens)
        if isinstance(model, EncDecMultiTaskModel):
            prompt = text[0][:, :1], torch.ones_like(text[1])
            return PromptedAudioToTextMiniBatch(*audio, *text, *prompt, *text)
        return *audio, *text


class _LatticeMemory(torch.autograd.Function):
    """Holds what NeMo's transducer losses hold, a gradient for each logit, and computes nothing.

    On a CPU the real ones take a second for each row, or as TDT does, do not run at all.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, *inputs: Tensor) -> Tensor:
        gradients = [
            torch.zeros_like(tensor) if needs_gradient else None
            for tensor, needs_gradient in zip(inputs, ctx.needs_input_grad, strict=True)
        ]
        ctx.save_for_backward(*gradients)
        return torch.zeros(len(inputs[0]))

    @staticmethod
    def backward(ctx: FunctionCtx, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide Lightning's messages on devices and callbacks, as no training is starting."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)


class _Finished(Exception):
    pass


def with_training_step(
    model: ASRModel,
    optimizer: Mapping[str, Any],
    precision: int | str,
    work: Callable[[TrainingStep], Result],
) -> Result:
    """Call `work` where Lightning would run its first step, with all set up as for training."""
    results: list[Result] = []

    class InsideFit(Callback):
        def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
            with measuring():
                results.append(work(TrainingStep(model, trainer)))
            raise _Finished

    problem = "It cannot be set up for training."
    with explained("the model", problem=problem), _quiet_lightning(), suppress(_Finished):
        with open_dict(model.cfg):
            model.cfg.optim = {key: value for key, value in optimizer.items() if key != "sched"}
            model.cfg.train_ds = model.cfg.validation_ds = None
        trainer = Trainer(
            accelerator="cuda" if torch.cuda.is_available() else "cpu",
            devices=1,
            max_steps=1,
            limit_val_batches=0,
            # At these steps, NeMo also decodes the batch.
            log_every_n_steps=10**9,
            callbacks=[InsideFit()],
            **resolve_trainer_cfg(OmegaConf.create({"precision": precision})),
            **_QUIET,
        )
        model.set_trainer(trainer)
        trainer.fit(model.train(), train_dataloaders=[0])
    return results[0]


def card_memory() -> int | None:
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else None
