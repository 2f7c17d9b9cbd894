"""The classification loss of everything that is not a positive, a block at a time."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn.functional import softplus

from checkrail.super_gradients.loss_parts.blocks import Scratch, row_blocks


class Background(torch.autograd.Function):
    """Split logits shaped [rows, anchors] into each row's background loss, and the positives.

    With a target of 0, both of stock's losses are a constant times `sigmoid(x)^2 * softplus(x)`.
    One function gives both results so that the backward pass fills a single gradient buffer.
    `place` is where the positives are among the flattened logits.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx, logits: Tensor, place: Tensor, scratch: Scratch
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, place)
        sums, slopes = _sums_and_slopes(logits, place, scratch)
        ctx.unspent = [slopes]
        return sums, logits.view(-1)[place].float()

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, by_row: Tensor, positives: Tensor) -> tuple[Tensor, None, None]:
        logits, place = ctx.saved_tensors
        # The slopes are scaled in place, so a second pass through the graph must compute them anew.
        if not ctx.unspent:
            ctx.unspent.append(_sums_and_slopes(logits, place, Scratch(logits.device))[1])
        gradient = ctx.unspent.pop().mul_(by_row[:, None])
        gradient.view(-1).index_copy_(0, place, positives)
        return gradient.to(logits.dtype), None, None


def _sums_and_slopes(logits: Tensor, place: Tensor, scratch: Scratch) -> tuple[Tensor, Tensor]:
    slopes = torch.empty_like(logits, dtype=torch.float32)
    sums = slopes.new_empty(len(logits))
    for rows in row_blocks(*logits.shape):
        x = logits[rows]
        if x.dtype != slopes.dtype:
            x = slopes[rows].copy_(x)
        # The positives' terms are zeroed by index. Indices that belong to other blocks are clamped
        # onto a spare value at either end, which saves filtering them.
        padded = scratch.take(x.numel() + 2)
        own = (place + (1 - rows.start * x.shape[1])).clamp_(0, x.numel() + 1)
        terms = softplus(x, out=padded[1:-1].view_as(x))
        p = torch.sigmoid(x, out=slopes[rows])
        terms.mul_(p).mul_(p)
        padded.index_fill_(0, own, 0)
        torch.sum(terms, 1, out=sums[rows])
        # d/dx = p^3 + 2 * term * (1 - p)
        terms.addcmul_(terms, p, value=-1)
        p.pow_(3).add_(terms, alpha=2)
    return sums, slopes
