"""The three terms of the loss, summed over a batch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from checkrail.super_gradients.loss_parts.background_loss import Background
from checkrail.super_gradients.loss_parts.boxes import giou_loss
from checkrail.super_gradients.loss_parts.claims import Boxes, Positives

OverlapLoss = Callable[[Tensor, Tensor], Tensor]


def classification_sum(
    boxes: Boxes, positives: Positives, class_weights: Tensor | None, varifocal: bool, static: bool
) -> Tensor:
    """Stock's focal loss has an alpha only with the `static` assigner."""
    head, score = boxes.predictions, positives.score.float()
    place = positives.slot + boxes.shift[positives.box]
    background, chosen = Background.apply(head.logits.flatten(0, 1), place, head.scratch)
    if varifocal:
        background_weight, weight = 0.75, score
    else:
        background_weight, weight = 1.0, (chosen.sigmoid() - score).square()
        if static:
            background_weight, weight = 0.75, weight * (0.75 - 0.5 * score)
    if class_weights is not None:
        class_weights = class_weights.to(score)
        weight = weight * class_weights[boxes.label[positives.box]]
        background = background.view(head.images, -1) * class_weights
    foreground = weight * binary_cross_entropy_with_logits(chosen, score, reduction="none")
    return torch.add(foreground.sum(), background.sum(), alpha=background_weight)


def box_sums(
    boxes: Boxes, positives: Positives, overlap_loss: OverlapLoss = giou_loss
) -> tuple[Tensor, Tensor]:
    """The overlap loss, which gets edges in cells, and the distribution focal loss."""
    head, score = boxes.predictions, positives.score.float()
    anchor = positives.slot % head.anchors
    cell = head.cells[:, anchor]
    wanted = (boxes.edges[:4, positives.box] / head.strides[:, anchor]).float()
    bins = head.bins.index_select(0, positives.slot).float().unflatten(1, (4, -1))
    steps = torch.arange(bins.shape[2], dtype=torch.float32, device=head.device)
    guess = (bins.softmax(2) * steps).sum(2).T + cell
    overlap = (overlap_loss(guess, wanted) * score).sum()

    # Each side's wanted distance is shared between the two bins around it.
    distance = (wanted - cell).clamp_(0, len(steps) - 1.01).T[..., None]
    around = distance.floor() + steps[:2]
    shares = (1 - (around - distance).abs_()).mul_(score[:, None, None] / -4)
    return overlap, (bins.log_softmax(2).gather(2, around.long()) * shares).sum()
