"""`assign_nearest`: give each box that won no anchor the nearest one that can be spared."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from checkrail.super_gradients.loss_parts.anchor_grid import Integers
from checkrail.super_gradients.loss_parts.blocks import send
from checkrail.super_gradients.loss_parts.claims import Boxes, Positives

_SIDE = 4
# An anchor predicts up to 16 cells each way, and may be two cells off the centre.
_LONGEST_IN_CELLS = 28
_LEAST_SCORE = 0.05


@torch.no_grad()
def with_nearest(boxes: Boxes, positives: Positives) -> tuple[Positives, int]:
    """The new positives, and the number of boxes that still have none.

    The choice is made on the host, from the one transfer that counting such boxes needs anyway.
    """
    slots, owners = torch.stack([positives.slot, positives.box]).cpu().numpy()
    held = np.bincount(owners, minlength=len(boxes.centres))
    # A box that covers none of the image marks no object.
    corners = boxes.targets.corners.clip(0, boxes.grid.size * 2)
    lacking = np.flatnonzero((held == 0) & (corners[:, 2:] > corners[:, :2]).all(1))
    if len(lacking) == 0:
        return positives, 0
    owner_of, given = dict(zip(slots.tolist(), owners.tolist(), strict=True)), {}
    for box, nearby in zip(lacking.tolist(), _nearby(boxes, lacking), strict=True):
        for slot in _choices(boxes, box, nearby, owner_of):
            owner = owner_of.get(slot)
            if owner is None or held[owner] > 1:
                if owner is not None:
                    held[owner] -= 1
                owner_of[slot] = given[slot] = box
                break

    new_slots, new_boxes = np.array(list(given.items()), np.int64).reshape(-1, 2).T
    kept = np.flatnonzero(~np.isin(slots, new_slots))
    device, score = positives.slot.device, positives.score
    all_slots, all_boxes, rows = send(
        device, np.append(slots[kept], new_slots), np.append(owners[kept], new_boxes), kept
    )
    (new_scores,) = send(device, _best_overlap(boxes, new_boxes, new_slots).astype(np.float32))
    if len(kept) < len(slots):
        score = score[rows]
    joined = Positives(all_slots, all_boxes, torch.cat([score, new_scores]))
    return joined, len(lacking) - len(given)


def _nearby(boxes: Boxes, lacking: Integers) -> list[list[int]]:
    """For each box, the slots around its centre on the finest level that can predict it."""
    grid, corners = boxes.grid, boxes.targets.corners[lacking]
    # YOLO-NAS lists the finest level first, and PP-YOLOE last.
    levels = sorted(grid.levels, key=lambda level: -len(level.xs))
    longest = [_LONGEST_IN_CELLS * grid.size[0] / len(level.xs) for level in levels[:-1]]
    chosen = np.searchsorted(longest, (corners[:, 2:] - corners[:, :2]).max(1))
    slots: dict[int, list[int]] = {}
    for number, level in enumerate(levels):
        own = lacking[chosen == number]
        corner, square = level.around(boxes.centres[own], _SIDE)
        anchor = corner[:, None] + square
        distance = np.linalg.norm(grid.points[anchor] - boxes.centres[own, None], axis=2)
        nearest_first = np.take_along_axis(anchor, distance.argsort(1, "stable"), 1)
        rows = (boxes.first_slot[own, None] + nearest_first).tolist()
        slots.update(zip(own.tolist(), rows, strict=True))
    return [slots[box] for box in lacking.tolist()]


def _choices(boxes: Boxes, box: int, nearby: list[int], taken: dict[int, int]) -> Iterator[int]:
    """Free slots nearby, and then in a crowd all of the image's, which another box may spare."""
    yield from (slot for slot in nearby if slot not in taken)
    distance = np.linalg.norm(boxes.grid.points - boxes.centres[box], axis=1)
    yield from (boxes.first_slot[box] + distance.argsort(kind="stable")).tolist()


def _best_overlap(boxes: Boxes, box: Integers, slot: Integers) -> NDArray[Any]:
    """A predicted box always contains its anchor, so it can at best be the hull of the two."""
    corners, point = boxes.targets.corners[box], boxes.grid.points[slot % len(boxes.grid.points)]
    hull = np.maximum(corners[:, 2:], point) - np.minimum(corners[:, :2], point)
    area = (corners[:, 2:] - corners[:, :2]).prod(1)
    return np.maximum(area / (hull.prod(1) + 1e-9), _LEAST_SCORE)
