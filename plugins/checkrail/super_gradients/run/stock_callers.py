"""What SuperGradients' trainer knows but does not pass on, read from the calling frames.

A frame is known by its variables and their types, and not by its function's name or module. So a
subclass with its own copy of `train` is found too. Without such a frame, as in a user's own loop,
each question is answered with None or False.
https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/sg_trainer/sg_trainer.py
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from super_gradients.common.data_types.enum import EvaluationType
from super_gradients.training.utils.callbacks.base_callbacks import PhaseContext
from torch.utils.data import Dataset, Sampler

from checkrail.core.callers import callers

if TYPE_CHECKING:
    from super_gradients import Trainer
    from torch import nn
    from torchmetrics import MetricCollection


@dataclass(frozen=True)
class Training:
    trainer: Trainer
    context: PhaseContext | None
    """None while the trainer is still setting the run up."""


@dataclass(frozen=True)
class Evaluation:
    model: nn.Module
    metrics: MetricCollection
    context: PhaseContext
    is_test: bool


def running_training() -> Training | None:
    """The run that we are in. `Trainer.train` and each method that gets its context can tell."""
    for variables in _frames_with("self", "context"):
        trainer, context = variables.get("self"), variables.get("context")
        if not _is_trainer(trainer):
            continue
        # The contexts of `test` and `evaluate` have no validation metrics.
        if getattr(context, "valid_metrics", None) is not None:
            return Training(trainer, context)
        if "test_loaders" in variables:
            return Training(trainer, None)
    return None


def running_evaluation_of(dataset: Dataset) -> Evaluation | None:
    """The call of `Trainer.evaluate` that we are in, if its loader reads `dataset`."""
    for variables in _frames_with("self", "data_loader", "metrics", "evaluation_type", "context"):
        if not _is_trainer(variables.get("self")) or "context" not in variables:
            continue
        if getattr(variables["data_loader"], "dataset", None) is dataset:
            is_test = variables["evaluation_type"] is EvaluationType.TEST
            model = variables["self"].net
            return Evaluation(model, variables["metrics"], variables["context"], is_test)
    return None


def epoch_contexts() -> Iterator[PhaseContext]:
    """The contexts of the epochs that we are in, innermost first."""
    for variables in _frames_with("context"):
        context = variables.get("context")
        if isinstance(context, PhaseContext) and context.epoch is not None:
            yield context


def length_is_asked_before_a_pass() -> bool:
    """Whether a sampler or the trainer called the `__len__` that calls this.

    The dataset also asks its own length for every image, which must stay cheap.
    """
    # The first three frames are those of `callers`, of this function and of `__len__`.
    for _, frame in islice(callers(), 3, 4):
        asker = frame.f_locals.get("self")
        return isinstance(asker, Sampler) or _is_trainer(asker)
    return False


def _frames_with(*names: str) -> Iterator[dict[str, Any]]:
    """Copies of the variables of each calling function that has all of `names`."""
    for _, frame in callers():
        code = frame.f_code
        if all(name in code.co_varnames or name in code.co_cellvars for name in names):
            yield dict(frame.f_locals)


def _is_trainer(value: object) -> bool:
    # The trainer cannot be imported above: SuperGradients loads plugins before it defines it.
    trainer_class = getattr(sys.modules["super_gradients"], "Trainer", ())
    return isinstance(value, trainer_class)
