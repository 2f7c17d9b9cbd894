"""Assign anchors to boxes as stock's batched assigners do, without a [box, anchor] table.

Boxes are stored coordinate first, as [4, ...]. A *slot* is `image * anchors + anchor`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from super_gradients.training.losses.ppyolo_loss import TaskAlignedAssigner
from torch import Tensor

from checkrail.super_gradients.loss_parts.anchor_grid import Grid, Level, Windows
from checkrail.super_gradients.loss_parts.targets import Targets

_NEAREST_SIDE = 4
_LEAST_NEAREST_SCORE = 0.05


@dataclass(frozen=True)
class Positives:
    """Slots, the box that each was given, and the score that it should predict."""

    slot: Tensor
    box: Tensor
    score: Tensor


def iou(first: Tensor, second: Tensor, eps: float = 1e-9) -> Tensor:
    """Rounds as stock's does, so that close candidates fall in the same order."""
    width = (torch.minimum(first[2], second[2]) - torch.maximum(first[0], second[0])).clamp_(min=0)
    height = (torch.minimum(first[3], second[3]) - torch.maximum(first[1], second[1])).clamp_(min=0)
    overlap = width.mul_(height)
    return overlap / (_area(first) + _area(second)).sub_(overlap).add_(eps)


def _area(boxes: Tensor) -> Tensor:
    return (boxes[2] - boxes[0]).mul_(boxes[3] - boxes[1])


class Assigner:
    """Assigns one batch. Use it under `torch.no_grad()`."""

    def __init__(self, targets: Targets, grid: Grid, points: Tensor) -> None:
        self._targets, self._grid, self._points = targets, grid, points
        self._anchors = len(points)
        # Small blocks stay in a CPU's cache; an accelerator wants few, large ones.
        self._block = 2**17 if points.device.type == "cpu" else 2**22
        # Stock takes a box whose corners add up to 0 or less for padding: it claims nothing.
        self._claiming = np.flatnonzero(targets.corners.sum(1) > 0)
        self.image, self.label = self._to_device(targets.image), self._to_device(targets.label)
        self.corners = self._to_device(targets.corners.T)

    @property
    def boxes(self) -> int:
        return len(self._claiming)

    def task_aligned(
        self, logits: Tensor, predicted: Tensor, stock: TaskAlignedAssigner
    ) -> Positives:
        """`predicted` is the box of every slot; `stock` supplies topk, alpha, beta and eps."""

        def alignment(box: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
            image = self.image[box]
            slot = (image * self._anchors + anchor).flatten()
            guess = torch.stack([side.index_select(0, slot) for side in predicted])
            overlap = iou(self.corners[:, box], guess.view(4, *anchor.shape))
            score = logits[image, anchor, self.label[box]].float().sigmoid_()
            return score.pow(stock.alpha) * overlap.pow(stock.beta), overlap

        windows = self._grid.inside(self._targets.corners)
        claims = []
        for boxes in self._blocks_by_count(windows.counts):
            box = self._to_device(boxes)[:, None]
            anchor, real = self._anchors_inside(windows, boxes)
            metric = alignment(box, anchor)[0].masked_fill_(~real, -1)
            row, column = self._best_inside(metric, anchor, real, stock.topk).nonzero().unbind(1)
            claims.append(torch.stack([box[row, 0], anchor[row, column]]))
        slot, box = self._resolve_claims(claims, lambda contested: predicted[:, contested], 1e-9)
        metric, overlap = alignment(box, slot % self._anchors)
        score = metric / (self._box_maximum(metric, box) + stock.eps)
        return Positives(slot, box, score * self._box_maximum(overlap, box))

    def atss(self, priors: Tensor, decode: Callable[[Tensor], Tensor], topk: int) -> Positives:
        """`priors` is each anchor's own box; `decode` gives the predicted boxes of slots."""
        claims = []
        step = self._block // (topk + 1) ** 2
        for start in range(0, self.boxes, step):
            boxes = self._claiming[start : start + step]
            box = self._to_device(boxes)
            corners = self.corners[:, box, None]
            anchor = torch.cat([self._closest(lv, boxes, topk) for lv in self._grid.levels], 1)
            overlap = iou(corners, priors[:, anchor], 1e-10)
            good = overlap > overlap.mean(1, keepdim=True) + overlap.std(1, keepdim=True)
            point = self._points.T[:, anchor]
            inside = ((point > corners[:2]) & (point < corners[2:])).all(0)
            row, column = (good & inside).nonzero().unbind(1)
            claims.append(torch.stack([box[row], anchor[row, column]]))
        slot, box = self._resolve_claims(
            claims, lambda slots: priors[:, slots % self._anchors], 1e-10
        )
        return Positives(slot, box, iou(self.corners[:, box], decode(slot)))

    def unassigned(self, positives: Positives) -> NDArray[np.int64]:
        served = torch.bincount(positives.box, minlength=len(self.label)).cpu().numpy()
        return self._claiming[served[self._claiming] == 0]

    def with_nearest(self, positives: Positives) -> Positives:
        """Give each box without an anchor the nearest free one of the finest level."""
        boxes = self.unassigned(positives)
        if len(boxes) == 0:
            return positives
        anchor = self._to_device(self._grid.levels[0].around(self._centres(boxes), _NEAREST_SIDE))
        anchor = anchor.gather(1, self._distance(boxes, self._points[anchor]).argsort(1))
        choices = self._to_device(self._targets.image[boxes])[:, None] * self._anchors + anchor
        taken, given = set(positives.slot.tolist()), []
        for box, slots in zip(boxes.tolist(), choices.tolist(), strict=True):
            if (free := next((slot for slot in slots if slot not in taken), None)) is not None:
                taken.add(free)
                given.append((free, box))
        slot, box = self._to_device(np.array(given, np.int64).reshape(-1, 2).T)
        # A predicted box always contains its anchor, so this is the best overlap within reach.
        corners, point = self.corners[:, box], self._points[slot % self._anchors].T
        reach = torch.cat([torch.minimum(corners[:2], point), torch.maximum(corners[2:], point)])
        score = iou(corners, reach).clamp_(min=_LEAST_NEAREST_SCORE)
        slot, order = torch.cat([positives.slot, slot]).sort()
        box, score = torch.cat([positives.box, box]), torch.cat([positives.score, score])
        return Positives(slot, box[order], score[order])

    def _blocks_by_count(self, counts: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
        """Boxes with like numbers of anchors, so that padding them to one width wastes little."""
        boxes = self._claiming[counts[self._claiming] > 0]
        boxes = boxes[np.argsort(-counts[boxes], kind="stable")]
        while len(boxes):
            rows = max(1, self._block // counts[boxes[0]])
            yield boxes[:rows]
            boxes = boxes[rows:]

    def _anchors_inside(self, windows: Windows, boxes: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """A padded row of anchors for each box, and which of them are not padding."""
        starts, lengths = windows.runs(boxes)
        counts = np.add.reduce(windows.columns[boxes] * windows.rows[boxes], axis=1)
        width = int(counts.max())
        # Within a run each anchor is one more than the last, so only the jumps need writing.
        owner = np.repeat(np.arange(len(boxes)), windows.rows[boxes].sum(1))
        column = np.cumsum(lengths) - lengths - (np.cumsum(counts) - counts)[owner]
        jumps = starts - np.where(column == 0, 0, np.roll(starts + lengths - 1, 1))
        steps = self.label.new_ones(len(boxes), width)
        steps.view(-1)[self._to_device(owner * width + column)] = self._to_device(jumps)
        real = torch.arange(width, device=steps.device) < self._to_device(counts)[:, None]
        return steps.cumsum_(1).clamp_(max=self._anchors - 1), real

    def _best_inside(self, metric: Tensor, anchor: Tensor, real: Tensor, topk: int) -> Tensor:
        """Mark each row's `topk` best anchors. Padding has the metric -1."""
        best, column = metric.topk(min(topk + 1, metric.shape[1]), dim=1)
        chosen = torch.zeros_like(real).scatter_(1, column[:, :topk], True)
        # Which of two equal candidates torch.topk takes depends on the whole row. Anchors outside
        # the box count as 0 in stock's row, so a metric of 0 is a tie too.
        tied = (best[:, :topk] == 0).any(1)
        if best.shape[1] > topk:
            tied |= (best[:, topk] == best[:, topk - 1]) & (best[:, topk] > 0)
        for rows in self._split(tied.nonzero()[:, 0], self._anchors):
            whole = metric.new_zeros(len(rows), self._anchors)
            whole.scatter_add_(1, anchor[rows], metric[rows].clamp(min=0))
            taken = whole.topk(min(topk, self._anchors), dim=1).indices
            marks = torch.zeros_like(whole, dtype=torch.bool).scatter_(1, taken, True)
            chosen[rows] = marks.gather(1, anchor[rows])
        return chosen & real

    def _closest(self, level: Level, boxes: NDArray[np.int64], topk: int) -> Tensor:
        """The `topk` anchors of a level that are closest to each box's centre."""
        nearby = self._to_device(level.around(self._centres(boxes), topk + 1))
        distance = self._distance(boxes, self._points[nearby])
        best, column = distance.topk(min(topk + 1, nearby.shape[1]), dim=1, largest=False)
        closest = nearby.gather(1, column[:, :topk])
        if best.shape[1] > topk:
            # As above, a tie is broken over the whole row.
            points = self._points[level.anchors]
            tied = best[:, topk] == best[:, topk - 1]
            for rows in self._split(tied.nonzero()[:, 0], len(points)):
                whole = self._distance(boxes[rows.cpu().numpy()], points)
                closest[rows] = level.first + whole.topk(topk, dim=1, largest=False).indices
        return closest

    def _resolve_claims(
        self, claims: list[Tensor], boxes_of: Callable[[Tensor], Tensor], eps: float
    ) -> tuple[Tensor, Tensor]:
        """Turn claims of (box, anchor) into sorted, distinct slots and their boxes.

        As in stock, a slot that is claimed twice goes to whichever box of the image overlaps it
        most, even one that did not claim it or does not contain it.
        """
        box, anchor = torch.cat([self.label.new_empty(2, 0), *claims], dim=1)
        claimed, order = (self.image[box] * self._anchors + anchor).sort()
        slot, times = claimed.unique_consecutive(return_counts=True)
        box = box[order[times.cumsum(0) - times]]
        contested = (times > 1).nonzero()[:, 0]
        boxes_per_image = np.bincount(self._targets.image)
        contested_per_image = torch.bincount(
            slot[contested] // self._anchors, minlength=len(boxes_per_image)
        )
        ends = np.cumsum(boxes_per_image).tolist()
        for count, end, own in zip(
            boxes_per_image, ends, contested.split(contested_per_image.tolist()), strict=False
        ):
            for rows in self._split(own, int(count)):
                candidates = self.corners[:, None, end - count : end]
                overlap = iou(candidates, boxes_of(slot[rows])[:, :, None], eps)
                box[rows] = int(end - count) + overlap.argmax(1)
        return slot, box

    def _box_maximum(self, values: Tensor, box: Tensor) -> Tensor:
        return values.new_zeros(len(self.label)).scatter_reduce_(0, box, values, "amax")[box]

    def _centres(self, boxes: NDArray[np.int64]) -> NDArray[Any]:
        corners = self._targets.corners[boxes]
        return (corners[:, :2] + corners[:, 2:]) / 2

    def _distance(self, boxes: NDArray[np.int64], points: Tensor) -> Tensor:
        return torch.linalg.vector_norm(
            self._to_device(self._centres(boxes))[:, None] - points, dim=-1
        )

    def _split(self, rows: Tensor, width: int) -> tuple[Tensor, ...]:
        return rows.split(max(1, self._block // width)) if len(rows) else ()

    def _to_device(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._points.device)
