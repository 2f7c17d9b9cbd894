"""Boxes claim anchors, and contested anchors are given out as in stock's batched assigners."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from checkrail.super_gradients.loss_parts.anchor_grid import Grid, Integers
from checkrail.super_gradients.loss_parts.batch import Predictions
from checkrail.super_gradients.loss_parts.blocks import PAIRS_PER_BLOCK, row_blocks, send
from checkrail.super_gradients.loss_parts.boxes import iou
from checkrail.super_gradients.loss_parts.targets import Targets


@dataclass(frozen=True)
class Positives:
    """Slots, the box that each was given, and the score that it should predict."""

    slot: Tensor
    box: Tensor
    score: Tensor


class Boxes:
    """The labelled boxes of one batch, on the host and on the device."""

    def __init__(self, targets: Targets, grid: Grid, predictions: Predictions) -> None:
        self.targets, self.grid, self.predictions = targets, grid, predictions
        corners, image, device = targets.corners, targets.image, predictions.device
        # Stock takes a box whose corners add up to 0 or less for padding: it claims nothing.
        self.claiming = np.flatnonzero(corners.sum(1) > 0)
        self.centres: np.ndarray = (corners[:, :2] + corners[:, 2:]) / 2
        self.first_slot = image * predictions.anchors

        # Added to a slot of a box's image, this gives the place of its class among the logits.
        shift = (image * (predictions.classes - 1) + targets.label) * predictions.anchors
        first = np.searchsorted(image, np.arange(predictions.images))
        self.label, self.shift, self._first = send(device, targets.label, shift, first)

        areas = (corners[:, 2:] - corners[:, :2]).prod(1)
        edges = np.concatenate([-corners.T[:2], corners.T[2:], areas[None]])
        place = np.arange(len(image)) - first[image]
        by_image = np.zeros((5, predictions.images, place.max(initial=0) + 1), edges.dtype)
        by_image[:, image, place] = edges
        self.edges, self._by_image = send(device, edges, by_image)

    def resolve_claims(
        self,
        box: Tensor,
        slot: Tensor,
        valid: Tensor,
        edges_at: Callable[[Tensor], Tensor],
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        """Turn each box's row of claims into distinct slots and their boxes.

        As in stock, a slot that is claimed twice goes to whichever box of the image most overlaps
        `edges_at(slot)`, even one that did not claim it or does not contain it.
        """
        count, anchors = len(self.label), self.predictions.anchors
        # Each claim adds `count + box` to its slot. Less `count`, a slot's total is then the box
        # if there is one claim, and at least `count` if there are more.
        totals = box.new_zeros(self.predictions.images * anchors)
        totals.index_add_(0, slot.flatten(), (valid * (box + count)[:, None]).flatten())
        slot = totals.nonzero()[:, 0]
        box = totals[slot] - count
        contested = (box >= count).nonzero()[:, 0]
        slots = slot[contested]
        image = slots.div(anchors, rounding_mode="floor")
        slot_edges = edges_at(slots)[:, :, None]
        best = torch.empty_like(slots)
        scratch, most = self.predictions.scratch, self._by_image.shape[2]
        for rows in row_blocks(len(slots), most, PAIRS_PER_BLOCK):
            rivals = scratch.take(5, len(best[rows]), most, dtype=self.edges.dtype)
            torch.index_select(self._by_image, 1, image[rows], out=rivals)
            torch.argmax(iou(rivals, slot_edges[:, rows], eps), 1, out=best[rows])
        return slot, box.index_copy_(0, contested, best + self._first[image])

    def no_claims(self) -> tuple[Tensor, Tensor]:
        return self.label[:0], self.label[:0]

    def unassigned(self, box: Tensor) -> Integers:
        """The boxes that made claims but are not among the winners in `box`."""
        served = np.bincount(box.cpu().numpy(), minlength=len(self.label))
        return self.claiming[served[self.claiming] == 0]
