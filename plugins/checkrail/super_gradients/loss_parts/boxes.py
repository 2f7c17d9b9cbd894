"""Boxes as *edges*: `-x1, -y1, x2, y2` along the first dimension.

With these signs an intersection is one minimum and a hull one maximum. Negating is exact, so
results round as stock's do, and close candidates fall in the same order.
"""

from __future__ import annotations

import torch
from torch import Tensor

from checkrail.super_gradients.loss_parts.blocks import Scratch, row_blocks


def edges_of(low: Tensor, high: Tensor) -> Tensor:
    """From the corners `x1, y1` and `x2, y2`, each shaped [boxes, 2]."""
    return torch.cat([-low.T, high.T])


def with_area(edges: Tensor) -> Tensor:
    """Add the fifth entry that `iou` needs."""
    width, height = edges[:2] + edges[2:]
    return torch.cat([edges, (width * height)[None]])


def iou(spent: Tensor, other: Tensor, eps: float = 1e-9) -> Tensor:
    """The IoU of edges with areas. It overwrites `spent`, to which `other` has to broadcast."""
    spent = spent.to(torch.promote_types(spent.dtype, other.dtype))
    common = torch.minimum(spent[:4], other[:4], out=spent[:4])
    width, height = common[:2].add_(common[2:]).clamp_(min=0)
    overlap = width.mul_(height)
    return overlap.div_(spent[4].add_(other[4]).sub_(overlap).add_(eps))


def giou_loss(guess: Tensor, wanted: Tensor, eps: float = 1e-10) -> Tensor:
    """Differentiable, with the four areas that it needs taken in one pass."""
    edges = torch.stack([guess, wanted, guess.minimum(wanted), guess.maximum(wanted)], 1)
    width, height = edges.unflatten(0, (2, 2)).sum(0).clamp(min=0)
    own, theirs, overlap, hull = width * height
    union, hull = own + theirs - overlap + eps, hull + eps
    return (hull - union) / hull + (1 - overlap / union)


def distances(bins: Tensor, scratch: Scratch) -> Tensor:
    """The expected distance to each side, in cells, from logits shaped [boxes, 4 * bins].

    Stock uses a convolution, which cuDNN plans anew for each shape and may run in TF32.
    """
    sides = bins.unflatten(1, (4, -1))
    steps = torch.arange(sides.shape[2], dtype=torch.float32, device=bins.device)
    result = steps.new_empty(len(bins), 4)
    for rows in row_blocks(*bins.shape):
        shares = torch.softmax(sides[rows].float(), 2, out=scratch.take(*sides[rows].shape))
        torch.sum(shares.mul_(steps), 2, out=result[rows])
    return result
