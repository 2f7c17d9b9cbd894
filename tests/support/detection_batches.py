"""Predictions and targets of the shapes that YOLO-NAS gives its loss."""

import torch

STRIDES = (8, 16, 32)


def anchors(size):
    """Each anchor's own box, its point, the count on each level, and each anchor's stride."""
    levels = [
        torch.cartesian_prod(torch.arange(size[1] // s), torch.arange(size[0] // s)).flip(1)
        for s in STRIDES
    ]
    counts = [len(level) for level in levels]
    strides = torch.tensor(STRIDES).repeat_interleave(torch.tensor(counts))[:, None].float()
    points = (torch.cat(levels) + 0.5) * strides
    return torch.cat([points - 2.5 * strides, points + 2.5 * strides], 1), points, counts, strides


def predictions(images=2, classes=5, size=(160, 160), seed=0, spread=1.0):
    """`spread=0` makes every anchor predict alike, as a new head does, so that candidates tie."""
    generator = torch.Generator().manual_seed(seed)
    priors, points, counts, strides = anchors(size)
    logits = torch.randn(images, classes, len(points), generator=generator).mul_(spread).sub_(3)
    bins = torch.randn(images, len(points), 68, generator=generator).mul_(spread)
    return (
        logits.permute(0, 2, 1).requires_grad_(),
        bins.requires_grad_(),
        priors,
        points,
        counts,
        strides,
    )


def targets(images=2, boxes=6, classes=5, size=(160, 160), sides=(8, 100), seed=0):
    """Rows of [image, class, cx, cy, w, h], inside the image."""
    generator = torch.Generator().manual_seed(seed + 1000)
    rows, room = images * boxes, torch.tensor(size, dtype=torch.float32)
    extents = torch.empty(rows, 2).uniform_(*sides, generator=generator).minimum(room)
    centres = extents / 2 + torch.rand(rows, 2, generator=generator) * (room - extents)
    labels = torch.randint(classes, (rows, 1), generator=generator)
    return torch.cat(
        [torch.arange(images).repeat_interleave(boxes)[:, None], labels, centres, extents], 1
    )


def items_and_gradients(loss, outputs, rows):
    total, items = loss(outputs, rows)
    return items, *torch.autograd.grad(total, outputs[:2])


def assert_alike(ours, stock):
    """Loss items agree to 1e-5 each, and gradients to 1e-5 of their largest entry."""
    torch.testing.assert_close(ours[0].double(), stock[0].double(), rtol=1e-5, atol=0)
    for mine, theirs in zip(ours[1:], stock[1:], strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=1e-5 * float(theirs.abs().max()))
