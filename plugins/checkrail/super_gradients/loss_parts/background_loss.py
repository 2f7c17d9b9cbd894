"""The classification loss of everything that is not a positive, a block at a time."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn.functional import softplus

from checkrail.super_gradients.loss_parts.blocks import row_blocks


class Background(torch.autograd.Function):
    """Split logits shaped [rows, anchors] into each row's background loss, and the positives.

    With a target of 0, both of stock's losses are a constant times `sigmoid(x)^2 * softplus(x)`.
    One function gives both results so that the backward pass fills a single gradient buffer.
    `place` is where the positives are among the flattened logits.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, logits: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(logits, place)
        blocks, anchors = row_blocks(*logits.shape), logits.shape[1]
        sums = logits.new_empty(len(logits), dtype=torch.float32)
        # Positives of other blocks fall on a spare value at either end.
        longest = max(rows.stop - rows.start for rows in blocks) * anchors
        padded, other = sums.new_empty(longest + 2), sums.new_empty(longest)
        for rows in blocks:
            x = logits[rows].float()
            p = torch.sigmoid(x, out=other[: x.numel()].view_as(x))
            terms = softplus(x, out=padded[1 : x.numel() + 1].view_as(x)).mul_(p).mul_(p)
            padded.index_fill_(0, (place + (1 - rows.start * anchors)).clamp_(0, longest + 1), 0)
            torch.sum(terms, 1, out=sums[rows])
        return sums, logits.view(-1)[place].float()

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, by_row: Tensor, positives: Tensor) -> tuple[Tensor, None]:
        logits, place = ctx.saved_tensors
        blocks, gradient = row_blocks(*logits.shape), torch.empty_like(logits)
        longest = max(rows.stop - rows.start for rows in blocks)
        scratch, half = by_row.new_empty(longest, logits.shape[1]), by_row.new_full((), 0.5)
        twice = 2 * by_row[:, None]
        for rows in blocks:
            x = logits[rows].float()
            s = softplus(x, out=scratch[: len(x)])
            # Half-precision logits were just copied, and otherwise the gradient has room.
            p = torch.sigmoid(x, out=gradient[rows] if x.dtype == logits.dtype else x)
            # d/dx = p^2 * (p + 2 * s * (1 - p))
            torch.mul(s.lerp_(half, p).mul_(p).mul_(p), twice[rows], out=gradient[rows])
        gradient.view(-1).index_copy_(0, place, positives.to(gradient.dtype))
        return gradient, None
