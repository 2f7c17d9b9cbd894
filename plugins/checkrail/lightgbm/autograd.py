"""The gradient and the Hessian's diagonal of a per-row torch loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from checkrail.lightgbm import codes


class _CopyTensorsToDevice(TorchFunctionMode):
    """Copies a loss's own tensors, such as class weights, to the device of the scores.

    They may be in a module, a closure or a global, and the user's objects stay as they are.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        devices = {tensor.device for tensor in _tensors([*args, *kwargs.values()])}
        if len(devices) > 1 and func.__name__ not in ("copy_", "to"):
            args = self._to_device(args)
            kwargs = {key: self._to_device(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)

    def _to_device(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._to_device, value))
        if isinstance(value, Tensor):
            return value.to(self._device)
        return value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple):
        for entry in value:
            yield from _tensors(entry)


class Differentiated:
    """A torch loss as `function(scores, labels) -> (gradient, hessian)`.

    Users pickle this, so its module and its attributes keep their names.
    """

    by_group = False
    # Whether the loss takes the labels first. Older pickles lack it.
    _swapped = False

    def __init__(
        self, loss: Callable[..., Tensor], exact: bool, classes: bool, swapped: bool
    ) -> None:
        self._loss, self._exact, self._classes = loss, exact, classes
        self._swapped = swapped

    @torch.enable_grad()
    def __call__(
        self, scores: Tensor, labels: Tensor, group_sizes: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor]:
        scores = scores.detach().requires_grad_()
        if self._classes and _are_class_numbers(labels, scores):
            # torch's losses want classes as integers.
            labels = labels.long()
        losses = self._losses(scores, labels, group_sizes)
        (gradient,) = torch.autograd.grad(losses.sum(), scores, create_graph=True)
        hessian = torch.zeros_like(scores)
        if not gradient.requires_grad:
            return gradient, hessian
        for entries in _independent_entries(scores, group_sizes):
            (second,) = torch.autograd.grad(
                gradient[entries].sum(), scores, retain_graph=True, allow_unused=True
            )
            if second is not None:
                hessian[entries] = second[entries]
        if not self._exact:
            hessian.abs_()
        return gradient.detach(), hessian

    def _losses(self, scores: Tensor, labels: Tensor, group_sizes: np.ndarray | None) -> Tensor:
        arguments = [labels, scores] if self._swapped else [scores, labels]
        if group_sizes is not None:
            arguments.append(group_sizes)
        if scores.device.type == "cpu":
            losses = self._loss(*arguments)
        else:
            with _CopyTensorsToDevice(scores.device):
                losses = self._loss(*arguments)
        if getattr(losses, "shape", None) != labels.shape or not losses.requires_grad:
            shape = tuple(getattr(losses, "shape", ()))
            raise codes.OBJECTIVE_SHAPE.refusal(
                place="the loss",
                problem=f"Its result, shaped {shape}, is not {len(labels):,} differentiable "
                "values, one for each row.",
                remedy="Compute it from the scores in torch, with reduction='none'. "
                "For a loss over classes, set num_class.",
                value=shape,
            )
        return losses


def _are_class_numbers(labels: Tensor, scores: Tensor) -> bool:
    """Several outputs need not be classes. They may be quantiles of one label."""
    if scores.ndim != 2:
        return False
    return bool((labels == labels.floor()).all()) and bool(labels.max() < scores.shape[1])


def _independent_entries(
    scores: Tensor, group_sizes: np.ndarray | None
) -> Iterator[tuple[slice | Tensor | int, ...]]:
    """Indices of scores that do not interact, so that one backward pass gives their diagonal.

    They are those of one output and, in ranking, of one position within the groups.
    """
    row_sets: list[slice | Tensor] = [slice(None)]
    if group_sizes is not None:
        sizes = np.asarray(group_sizes)
        starts = np.cumsum(sizes) - sizes
        row_sets = [
            torch.from_numpy(starts[sizes > position] + position).to(scores.device)
            for position in range(sizes.max())
        ]
    for rows in row_sets:
        if scores.ndim == 1:
            yield (rows,)
        else:
            for output in range(scores.shape[1]):
                yield rows, output
