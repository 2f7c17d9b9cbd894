"""The gradient and the Hessian's diagonal of a per-row torch loss."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from checkrail.lightgbm import codes


class Differentiated:
    by_group = False
    _swapped = False

    def __init__(
        self, loss: Callable[[Tensor, Tensor], Tensor], exact: bool, classes: bool, swapped: bool
    ) -> None:
        self._loss, self._exact, self._classes = loss, exact, classes
        self._swapped = swapped

    @torch.enable_grad()
    def __call__(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.detach().requires_grad_()
        # torch's losses want classes as integers. Several outputs may be quantiles too.
        if self._classes and scores.ndim == 2 and bool((labels == labels.floor()).all()):
            labels = labels.long() if labels.max() < scores.shape[1] else labels
        losses = self._loss(labels, scores) if self._swapped else self._loss(scores, labels)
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
        # Rows do not interact, so one pass for each class gives that class's part of the diagonal.
        columns = [...] if scores.ndim == 1 else [(slice(None), k) for k in range(scores.shape[1])]
        for column in columns if gradient.requires_grad else ():
            (second,) = torch.autograd.grad(
                gradient[column].sum(), scores, retain_graph=True, allow_unused=True
            )
            if second is not None:
                hessian[column] = second[column]
        return gradient.detach(), hessian if self._exact else hessian.abs_()
