"""`assign_nearest`: give each box without an anchor the nearest free one of the finest level."""

from __future__ import annotations

import numpy as np
import torch

from checkrail.super_gradients.loss_parts.blocks import send
from checkrail.super_gradients.loss_parts.boxes import edges_of, iou, with_area
from checkrail.super_gradients.loss_parts.claims import Boxes, Positives

_SIDE = 4
_LEAST_SCORE = 0.05


@torch.no_grad()
def with_nearest(boxes: Boxes, positives: Positives) -> Positives:
    if len(lacking := boxes.unassigned(positives)) == 0:
        return positives
    head, centres = boxes.predictions, boxes.centres[lacking]
    corner, square = boxes.grid.finest.around(centres, _SIDE)
    anchor = corner[:, None] + square
    order = np.linalg.norm(boxes.grid.points[anchor] - centres[:, None], axis=2).argsort(
        1, "stable"
    )
    choices = boxes.first_slot[lacking, None] + np.take_along_axis(anchor, order, 1)
    taken, given = set(positives.slot.tolist()), []
    for box, slots in zip(lacking.tolist(), choices.tolist(), strict=True):
        if (free := next((slot for slot in slots if slot not in taken), None)) is not None:
            taken.add(free)
            given.append((free, box))
    slot, box = send(head.device, *np.array(given, np.int64).reshape(-1, 2).T)
    # A predicted box always contains its anchor, so this is the best overlap within reach.
    edges, point = boxes.edges[:, box], head.points[slot % head.anchors]
    score = iou(with_area(edges[:4].maximum(edges_of(point, point))), edges)
    return Positives(
        torch.cat([positives.slot, slot]),
        torch.cat([positives.box, box]),
        torch.cat([positives.score, score.clamp_(min=_LEAST_SCORE)]),
    )
