"""A head's predictions and their targets, checked and laid out for the loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checkrail.super_gradients.loss_parts.anchor_grid import Grid
from checkrail.super_gradients.loss_parts.blocks import Scratch
from checkrail.super_gradients.loss_parts.boxes import distances, edges_of, with_area
from checkrail.super_gradients.loss_parts.targets import TargetBatch


class Predictions:
    """A head's raw outputs for a batch.

    A *slot* is one anchor of one image, numbered `image * anchors + anchor`. `bins` holds each
    slot's logits for the distances to its box's four sides.
    """

    def __init__(self, outputs: Sequence[Any]) -> None:
        logits, bins, priors, points, self.anchors_per_level, strides = outputs
        self.images, self.anchors, self.classes = logits.shape
        self.device: torch.device = logits.device
        # [image, class, anchor] is how both heads hold them, so this copies nothing.
        self.logits: Tensor = logits.transpose(1, 2).contiguous()
        self.bins: Tensor = bins.flatten(0, 1)
        self.priors = priors.float()
        self.points = points.float()
        self.strides = strides.float().T
        # Each anchor's point as the edges of an empty box, in units of its stride.
        self.cells = edges_of(self.points, self.points) / self.strides
        self.scratch = Scratch(self.device)

    @torch.no_grad()
    def boxes(self, slot: Tensor | None = None) -> Tensor:
        """The predicted edges, in pixels and with their areas, of these slots or of all."""
        if slot is None:
            reach = distances(self.bins, self.scratch).T.unflatten(1, (self.images, self.anchors))
            return with_area((reach + self.cells[:, None]).mul_(self.strides).flatten(1))
        anchor = slot % self.anchors
        reach = distances(self.bins[slot], self.scratch).T
        return with_area((reach + self.cells[:, anchor]).mul_(self.strides[:, anchor]))

    @torch.no_grad()
    def fetch(self, targets: Tensor) -> tuple[Grid, TargetBatch, str | None]:
        """All that the checks need, in one transfer to the host.

        The last result names the output that holds NaN or infinity, if one does.
        """
        totals = [tensor.sum(dtype=torch.float32)[None] for tensor in (self.logits, self.bins)]
        parts = [*totals, self.strides[0, :1], self.points.flatten()]
        rows = targets.to(self.device, torch.promote_types(targets.dtype, torch.float32))
        fetched = torch.cat([*parts, rows.flatten()]).cpu().numpy()
        (logits, bins, stride), points, rows = np.split(fetched, [3, 3 + 2 * self.anchors])
        grid = Grid(points.reshape(-1, 2), self.anchors_per_level, float(stride))
        batch = TargetBatch(rows.reshape(-1, 6), self.images, self.classes, grid.size)
        if not np.isfinite(logits):
            return grid, batch, "class"
        if not np.isfinite(bins):
            return grid, batch, "box"
        return grid, batch, None
