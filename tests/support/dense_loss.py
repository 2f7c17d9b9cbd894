"""The PP-YOLOE loss in plain [image, box, anchor] tables, to check ours without SuperGradients."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from checkrail.super_gradients.loss_parts.atss import Atss
from checkrail.super_gradients.loss_parts.batch import Predictions
from checkrail.super_gradients.loss_parts.claims import Boxes, Positives
from checkrail.super_gradients.loss_parts.task_aligned import TaskAligned
from checkrail.super_gradients.loss_parts.terms import box_sums, classification_sum


def weighted(classification, overlap, sides, scores):
    """The total and the four logged items, at stock's default weights."""
    terms = torch.stack([classification, 2.5 * overlap, 0.5 * sides]) / scores.clamp(min=1)
    return terms.sum(), torch.cat([terms, terms.sum()[None]]).detach()


def sparse_loss(outputs, rows, static=False):
    """The steps of `CheckedPPYoloELoss`, with its checks."""
    head = Predictions(outputs)
    grid, batch, _ = head.fetch(rows)
    boxes = Boxes(batch.read(), grid, head)
    assigner = Atss(boxes) if static else TaskAligned(boxes)
    claims = assigner.claims()
    positives = Positives(*claims, assigner.scores(*claims))
    boxes.unassigned(positives.box)
    terms = box_sums(boxes, positives)
    weights = head.points.new_ones(head.classes)
    classification = classification_sum(boxes, positives, weights, True, static)
    return weighted(classification, *terms, positives.score.sum())


def dense_loss(outputs, rows, static=False):
    """Varifocal only. Every image must have the same number of rows, in order."""
    logits, bins, priors, points, counts, strides = outputs
    logits, bins = logits.float(), bins.float().unflatten(2, (4, -1))
    images, _, classes = logits.shape
    _, label, centre, extent = rows.view(images, -1, 6).split([1, 1, 2, 2], 2)
    truth = torch.cat([centre - extent / 2, centre - extent / 2 + extent], 2)
    steps = torch.arange(bins.shape[3], device=bins.device)
    reach, cell = (bins.softmax(3) * steps).sum(3), points / strides
    guess = torch.cat([cell - reach[..., :2], cell + reach[..., 2:]], 2)

    with torch.no_grad():
        overlap = _iou(truth[:, :, None], (guess * strides)[:, None])[0]
        inside = ((points > truth[:, :, None, :2]) & (points < truth[:, :, None, 2:])).all(3)
        if static:
            fit = _iou(truth[:, :, None], priors)[0]
            claims = _around_centres(truth, points, counts, fit) & inside
        else:
            own = logits.transpose(1, 2).take_along_dim(label.long(), 1).sigmoid()
            fit, metric = overlap, own * overlap**6
            claims = _marked(inside, (metric * inside).topk(13).indices) & inside
        positive = claims.any(1)
        owner = torch.where(claims.sum(1) > 1, fit.argmax(1), claims.byte().argmax(1))
        given = one_hot(owner, truth.shape[1]).transpose(1, 2) * positive[:, None]
        score = overlap * given
        if not static:
            metric = metric * given
            score = metric / (metric.amax(2, True) + 1e-9) * score.amax(2, True)
        score = score.amax(1)
        wanted = truth.take_along_dim(owner[..., None], 1) / strides
        is_class = one_hot(label[..., 0].long().gather(1, owner), classes) * positive[..., None]

    target = is_class * score[..., None]
    weight = 0.75 * logits.sigmoid() ** 2 * (1 - is_class) + target
    entropy = binary_cross_entropy_with_logits(logits, target, reduction="none")
    iou, union = _iou(guess, wanted)
    hull = guess[..., 2:].maximum(wanted[..., 2:]) - guess[..., :2].minimum(wanted[..., :2])
    giou_loss = 2 - iou - union / (hull[..., 0] * hull[..., 1])
    distance = torch.cat([cell - wanted[..., :2], wanted[..., 2:] - cell], 2)
    shares = (1 - (steps - distance.clamp(0, len(steps) - 1.01)[..., None]).abs()).clamp(min=0)
    sides = -(bins.log_softmax(3) * shares).sum(3).mean(2)
    sums = (weight * entropy, giou_loss * score, sides * score, score)
    return weighted(*(part.sum() for part in sums))


def _iou(first, second):
    def area(low, high):
        width, height = (high - low).clamp(min=0).unbind(-1)
        return width * height

    (low, high), (their_low, their_high) = first.split(2, -1), second.split(2, -1)
    common = area(low.maximum(their_low), high.minimum(their_high))
    union = area(low, high) + area(their_low, their_high) - common + 1e-9
    return common / union, union


def _marked(like, columns):
    return torch.zeros_like(like, dtype=torch.bool).scatter(2, columns, True)


def _around_centres(truth, points, counts, fit):
    distance = ((truth[..., None, :2] + truth[..., None, 2:]) / 2 - points).norm(dim=3)
    near = torch.cat(
        [_marked(d, d.topk(9, largest=False)[1]) for d in distance.split(counts, 2)], 2
    )
    fits = fit[near].view(*fit.shape[:2], -1)
    return near & (fit > fits.mean(2, True) + fits.std(2, keepdim=True))
