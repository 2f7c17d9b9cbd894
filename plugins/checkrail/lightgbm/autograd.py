"""The gradient and the Hessian's diagonal of a per-row torch loss."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from checkrail.lightgbm import codes


class _BringingTensors(TorchFunctionMode):
    """Copies a loss's own tensors, such as class weights, to the scores that they meet.

    They may be in a module, a closure or a global, and the user's objects stay as they are.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        devices = {tensor.device for tensor in _tensors([*args, *kwargs.values()])}
        if len(devices) > 1 and func.__name__ not in ("copy_", "to"):
            args = self._brought(args)
            kwargs = {key: self._brought(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)

    def _brought(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._brought, value))
        return value.to(self._device) if isinstance(value, Tensor) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple):
        for entry in value:
            yield from _tensors(entry)


class Differentiated:
    by_group = False
    _swapped = False

    def __init__(
        self, loss: Callable[..., Tensor], exact: bool, classes: bool, swapped: bool
    ) -> None:
        self._loss, self._exact, self._classes = loss, exact, classes
        self._swapped = swapped

    @torch.enable_grad()
    def __call__(self, scores: Tensor, labels: Tensor, *groups: Any) -> tuple[Tensor, Tensor]:
        scores = scores.detach().requires_grad_()
        # torch's losses want classes as integers. Several outputs may be quantiles too.
        if self._classes and scores.ndim == 2 and bool((labels == labels.floor()).all()):
            labels = labels.long() if labels.max() < scores.shape[1] else labels
        pair = (labels, scores) if self._swapped else (scores, labels)
        with nullcontext() if scores.device.type == "cpu" else _BringingTensors(scores.device):
            losses = self._loss(*pair, *groups)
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
        (gradient,) = torch.autograd.grad(losses.sum(), scores, create_graph=True)
        hessian = torch.zeros_like(scores)
        if not gradient.requires_grad:
            return gradient, hessian
        # A pass gives the diagonal of scores that do not interact: of one class and one place.
        classes = [()] if scores.ndim == 1 else [(k,) for k in range(scores.shape[1])]
        for rows, of_class in product(_apart(groups, scores.device), classes):
            column = (rows, *of_class)
            (second,) = torch.autograd.grad(
                gradient[column].sum(), scores, retain_graph=True, allow_unused=True
            )
            if second is not None:
                hessian[column] = second[column]
        return gradient.detach(), hessian if self._exact else hessian.abs_()


def _apart(groups: tuple[Any, ...], device: torch.device) -> list[Any]:
    """The rows at each place of their ranking groups, or all rows at once if there are none."""
    if not groups:
        return [slice(None)]
    sizes = np.asarray(groups[0])
    starts = np.cumsum(sizes) - sizes
    places = range(sizes.max())
    return [torch.from_numpy(starts[sizes > place] + place).to(device) for place in places]
