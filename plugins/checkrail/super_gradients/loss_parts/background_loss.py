"""The classification loss of everything that is not a positive, a few images at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn.functional import softplus

from checkrail.core.integers import partition


class Background(torch.autograd.Function):
    """Split logits [image, anchor, class] into a background loss by class and the positives.

    With a target of 0, both of stock's losses are a constant times `sigmoid(x)^2 * softplus(x)`.
    One function gives both results so that the backward pass fills a single gradient buffer.
    `image` must be sorted.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx, logits: Tensor, image: Tensor, anchor: Tensor, label: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, image, anchor, label)
        firsts = torch.searchsorted(image, torch.arange(len(logits) + 1, device=image.device))
        first = firsts.tolist()
        sums = []
        for block in _blocks(logits):
            x = logits[block].float()
            terms = softplus(x).mul_(x.sigmoid().square_())
            own = slice(first[block.start], first[block.stop])
            terms[image[own] - block.start, anchor[own], label[own]] = 0
            sums.append(terms.sum((0, 1)))
        return torch.stack(sums).sum(0), logits[image, anchor, label].float()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: FunctionCtx, by_class: Tensor, positives: Tensor
    ) -> tuple[Tensor | None, ...]:
        logits, image, anchor, label = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for block in _blocks(logits):
            x = logits[block].float()
            p, s = x.sigmoid(), softplus(x)
            # d/dx = p^2 * (p + 2 * s * (1 - p))
            slope = torch.add(p, s.addcmul_(s, p, value=-1), alpha=2, out=s).mul_(p.square_())
            torch.mul(slope, by_class, out=gradient[block])
        gradient[image, anchor, label] = positives.to(gradient.dtype)
        return gradient, None, None, None


def _blocks(logits: Tensor) -> Iterator[slice]:
    values_per_block = 2**18 if logits.device.type == "cpu" else 2**24
    parts = min(len(logits), logits.numel() // values_per_block + 1)
    return (slice(part.start, part.stop) for part in partition(len(logits), parts))
