"""The task-aligned assigner, on only the anchors that lie inside each box."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from checkrail.super_gradients.loss_parts.anchor_grid import Integers, Windows
from checkrail.super_gradients.loss_parts.blocks import PAIRS_PER_BLOCK, row_blocks, send
from checkrail.super_gradients.loss_parts.boxes import iou
from checkrail.super_gradients.loss_parts.claims import Boxes


@dataclass
class TaskAligned:
    """Assigns one batch. The defaults are stock's."""

    boxes: Boxes
    topk: int = 13
    alpha: float = 1.0
    beta: float = 6.0
    eps: float = 1e-9

    @cached_property
    def _predicted(self) -> Tensor:
        return self.boxes.predictions.boxes().to(self.boxes.edges.dtype)

    @torch.no_grad()
    def claims(self) -> tuple[Tensor, Tensor]:
        """Distinct slots, and the box of each."""
        boxes = self.boxes
        windows = boxes.grid.inside(boxes.targets.corners)
        counts = windows.counts
        order = boxes.claiming[counts[boxes.claiming] > 0]
        if len(order) == 0:
            return boxes.no_claims()
        order = order[np.argsort(-counts[order], kind="stable")]
        slot, valid = self._best_slots(order, windows, self._predicted)
        (box,) = send(slot.device, order)
        return boxes.resolve_claims(box, slot, valid, lambda slots: self._predicted[:, slots], 1e-9)

    @torch.no_grad()
    def scores(self, slot: Tensor, box: Tensor) -> Tensor:
        """A box's best slot gets its best IoU, and the others a share of that."""
        both = torch.stack(self._alignment(box, slot, self._predicted))
        best = both.new_zeros(2, len(self.boxes.label))
        best = best.scatter_reduce_(1, box.expand(2, -1), both, "amax")[:, box]
        return both[0] / (best[0] + self.eps) * best[1]

    def _best_slots(
        self, order: Integers, windows: Windows, predicted: Tensor
    ) -> tuple[Tensor, ...]:
        """The `topk` best slots of each box, and a mask of those that are inside it."""
        topk = self.topk
        # One more than is needed, to see whether the last place is tied.
        shape = len(order), topk + 1
        best = predicted.new_empty(shape)
        slot = self.boxes.label.new_empty(shape)
        for rows in _by_width(windows.counts[order]):
            metric, inside = self._candidates(order[rows], windows, predicted)
            torch.topk(metric, topk + 1, out=(best[rows], slot[rows]))
            slot[rows] = inside.gather(1, slot[rows])
        valid, slot = best[:, :topk] >= 0, slot[:, :topk]

        # Which of two equal candidates torch.topk takes depends on the whole row, so those boxes
        # get stock's row. Anchors outside the box count as 0 there, so a metric of 0 is a tie too.
        tied = (best == 0).any(1) | (valid[:, -1] & (best[:, -1] == best[:, -2]))
        tied_rows = np.flatnonzero(tied.cpu().numpy())
        anchors = self.boxes.predictions.anchors
        for part in row_blocks(len(tied_rows), anchors):
            boxes = order[tied_rows[part]]
            rows, first = send(slot.device, tied_rows[part], self.boxes.first_slot[boxes, None])
            metric, inside = self._candidates(boxes, windows, predicted)
            whole = metric.new_full((len(boxes), anchors), -1)
            whole.scatter_reduce_(1, inside - first, metric, "amax")
            taken = whole.clamp(min=0).topk(topk).indices
            slot[rows], valid[rows] = taken + first, whole.gather(1, taken) >= 0
        return slot, valid

    def _candidates(
        self, boxes: Integers, windows: Windows, predicted: Tensor
    ) -> tuple[Tensor, ...]:
        """A row of metrics and of slots for each box. Padding has the metric -1."""
        counts = windows.counts[boxes]
        width = max(int(counts.max()), self.topk + 1)
        # Along a row of the grid, each slot is one more than the last. So only the jumps between
        # rows are sent to the device, where a cumulative sum gives the slots.
        owner, starts, lengths = windows.runs(boxes)
        starts += self.boxes.first_slot[boxes][owner]
        column = np.cumsum(lengths) - lengths - (np.cumsum(counts) - counts)[owner]
        jumps = starts - np.where(column == 0, 0, np.roll(starts + lengths - 1, 1))
        box, count, place, jump = send(
            predicted.device, boxes[:, None], counts[:, None], owner * width + column, jumps
        )
        real = torch.arange(width, device=box.device) < count
        slot = real.long()
        slot.view(-1).index_copy_(0, place, jump)
        metric = self._alignment(box, slot.cumsum_(1), predicted)[0]
        return metric.masked_fill_(~real, -1), slot

    def _alignment(self, box: Tensor, slot: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """The metric `score^alpha * IoU^beta`, and the IoU. Both lie in the scratch buffer."""
        head, flat = self.boxes.predictions, slot.view(1, -1)
        work = head.scratch.take(6, slot.numel(), dtype=predicted.dtype)
        place = work.view(-1).view(torch.int64)[: slot.numel()]
        torch.add(slot, self.boxes.shift[box], out=place.view_as(slot))
        score = head.logits.view(-1).index_select(0, place).float().sigmoid_().view_as(slot)
        guess = torch.gather(predicted, 1, flat.expand(5, -1), out=work[:5])
        overlap = iou(guess.view(5, *slot.shape), self.boxes.edges[:, box])
        metric = torch.pow(overlap, self.beta, out=work[5].view_as(slot))
        return metric.mul_(score.pow_(self.alpha)), overlap


def _by_width(widths: Integers) -> Iterator[slice]:
    """Blocks of falling widths, so that padding each to its first wastes little."""
    start = 0
    while start < len(widths):
        stop = start + max(1, PAIRS_PER_BLOCK // int(widths[start]))
        yield slice(start, stop)
        start = stop
