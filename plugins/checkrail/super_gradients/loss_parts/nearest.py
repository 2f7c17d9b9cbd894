"""`assign_nearest`: give each box that won no anchor the nearest one that can be spared.

Stock takes only anchors that lie inside a box, so it trains a small box as background.
https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/losses/ppyolo_loss.py
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from checkrail.super_gradients.loss_parts.anchor_grid import Integers
from checkrail.super_gradients.loss_parts.blocks import send
from checkrail.super_gradients.loss_parts.claims import Boxes

# The square of anchors around a box's centre that is searched first has this many on a side.
_SIDE = 4
# An anchor predicts up to 16 cells each way, and may be two cells off the centre.
_LONGEST_IN_CELLS = 28


def with_nearest(boxes: Boxes, slot: Tensor, box: Tensor) -> tuple[Tensor, Tensor, int, int]:
    """The slots and their boxes, how many at the end are new, and how many boxes have none.

    The choice is made on the host, from the one transfer that counting such boxes needs anyway.
    """
    slots, owners = torch.stack([slot, box]).cpu().numpy()
    held = np.bincount(owners, minlength=len(boxes.centres))
    # A box that covers none of the image marks no object.
    corners = boxes.targets.corners.clip(0, boxes.grid.size * 2)
    lacking = np.flatnonzero((held == 0) & (corners[:, 2:] > corners[:, :2]).all(1))
    if len(lacking) == 0:
        return slot, box, 0, 0
    owner_of = dict(zip(slots.tolist(), owners.tolist(), strict=True))
    given = {}
    for number, nearby in zip(lacking.tolist(), _nearby(boxes, lacking), strict=True):
        for choice in _choices(boxes, number, nearby, owner_of):
            owner = owner_of.get(choice)
            if owner is not None:
                if held[owner] <= 1:
                    continue
                held[owner] -= 1
            owner_of[choice] = given[choice] = number
            break

    new_slots, new_boxes = np.array(list(given.items()), np.int64).reshape(-1, 2).T
    kept = ~np.isin(slots, new_slots)
    slot, box = send(
        slot.device, np.append(slots[kept], new_slots), np.append(owners[kept], new_boxes)
    )
    return slot, box, len(given), len(lacking) - len(given)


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
