"""The ATSS assigner, on only the anchors around each box's centre."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from checkrail.super_gradients.loss_parts.blocks import PAIRS_PER_BLOCK, row_blocks, send
from checkrail.super_gradients.loss_parts.boxes import edges_of, iou, with_area
from checkrail.super_gradients.loss_parts.claims import Boxes


@dataclass
class Atss:
    """Assigns one batch. The default is stock's."""

    boxes: Boxes
    topk: int = 9

    @torch.no_grad()
    def claims(self) -> tuple[Tensor, Tensor]:
        """Distinct slots, and the box of each."""
        boxes, head = self.boxes, self.boxes.predictions
        if len(boxes.claiming) == 0:
            return boxes.no_claims()
        box, first = send(head.device, boxes.claiming, boxes.first_slot[boxes.claiming, None])
        priors = with_area(edges_of(head.priors[:, :2], head.priors[:, 2:]))
        anchor, edges = _closest(boxes, self.topk), boxes.edges[:, box, None]
        overlap = iou(priors[:, anchor], edges, 1e-10)
        good = overlap > overlap.mean(1, keepdim=True) + overlap.std(1, keepdim=True)
        good &= (edges_of(head.points, head.points)[:, anchor] < edges[:4]).all(0)
        return boxes.resolve_claims(
            box, anchor + first, good, lambda slots: priors[:, slots % head.anchors], 1e-10
        )

    @torch.no_grad()
    def scores(self, slot: Tensor, box: Tensor) -> Tensor:
        return iou(self.boxes.edges[:, box], self.boxes.predictions.boxes(slot))


def _closest(boxes: Boxes, topk: int) -> Tensor:
    """For each box, the `topk` anchors of each level that are closest to its centre.

    A level that has fewer gives all of its anchors. Stock fails on such a small image.
    https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/losses/ppyolo_loss.py#L291
    """
    levels, points = boxes.grid.levels, boxes.predictions.points
    counts = [min(count, topk) for count in boxes.predictions.anchors_per_level]
    centres = boxes.centres[boxes.claiming]
    squares = [level.around(centres, topk + 1) for level in levels]
    # A level may be too small for the square. Its padding leads to a point at infinity.
    offsets = np.full((len(levels), (topk + 1) ** 2), len(points))
    for own, (_, square) in zip(offsets, squares, strict=True):
        own[: len(square)] = square
    corner, offset = send(points.device, np.stack([first for first, _ in squares], 1), offsets)
    (centre,) = send(points.device, centres[:, None])
    padded = torch.nn.functional.pad(points, (0, 0, 0, 1), value=torch.inf)

    closest = corner.new_empty(len(centres), len(levels), topk)
    tied = torch.empty_like(corner, dtype=torch.bool)
    for rows in row_blocks(len(centres), offsets.size, PAIRS_PER_BLOCK):
        nearby = (corner[rows, :, None] + offset).clamp_(max=len(points))
        around = padded.index_select(0, nearby.view(-1)).view(*nearby.shape, 2)
        best, column = _distance(centre[rows, None], around).topk(topk + 1, largest=False)
        torch.gather(nearby, 2, column[..., :topk], out=closest[rows])
        torch.eq(best[..., -1], best[..., -2], out=tied[rows])

    # Which of two equal distances torch.topk takes depends on the whole row. So where the last
    # place is tied, rank all anchors of the level, as stock does.
    tied_by_level = tied.cpu().numpy().T
    for number, level in enumerate(levels):
        if counts[number] < topk:
            continue
        level_points = points[level.anchors]
        tied_boxes = np.flatnonzero(tied_by_level[number])
        for part in row_blocks(len(tied_boxes), 2 * len(level_points)):
            (row,) = send(points.device, tied_boxes[part])
            taken = _distance(centre[row], level_points).topk(topk, largest=False).indices
            closest[:, number].index_copy_(0, row, taken + level.first)
    if min(counts) < topk:
        return torch.cat([closest[:, number, :count] for number, count in enumerate(counts)], 1)
    return closest.flatten(1)


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vector_norm(first - second, dim=-1)
