"""Losses for one row as people write them, each with the same loss in torch for many rows."""

from collections import namedtuple

import numpy as np
import torch
from scipy import special
from torch.nn import functional

ALPHA = np.array([1, 0.5, 2, 3])


def pseudo_huber(score, label):
    return np.sqrt(1 + (score - label) ** 2)


def tweedie(score, label, power=1.5):
    return np.exp((2 - power) * score) / (2 - power) - label * np.exp((1 - power) * score) / (
        1 - power
    )


def focal(score, label, gamma=2):
    p = np.exp(score[label]) / np.sum(np.exp(score))
    return -((1 - p) ** gamma) * np.log(p)


def binary_focal(score, label, gamma=2):
    p = 1 / (1 + np.exp(-score))
    own = label * p + (1 - label) * (1 - p)
    return -((1 - own) ** gamma) * (label * np.log(p) + (1 - label) * np.log(1 - p))


def log_loss(score, label):
    p = np.exp(score) / (1 + np.exp(score))
    return -np.log(p) if label == 1 else -np.log(1 - p)


def weighted_softmax(score, label):
    shifted = np.exp(score - score.max())
    return -ALPHA[label] * np.sum(np.eye(4)[label] * np.log(shifted / shifted.sum()))


def torch_focal(scores, labels, gamma=2):
    log_p = scores.log_softmax(1).gather(1, labels.long()[:, None])[:, 0]
    others = scores.softmax(1).scatter(1, labels.long()[:, None], 0).sum(1)
    return -(others**gamma) * log_p


def torch_binary_focal(scores, labels, gamma=2):
    margin = scores * (2 * labels - 1)
    return -(gamma * functional.logsigmoid(-margin)).exp() * functional.logsigmoid(margin)


def torch_tweedie(scores, labels):
    return 2 * (scores / 2).exp() + 2 * labels * (-scores / 2).exp()


def _torch_log_loss(scores, labels):
    return -functional.logsigmoid(scores * (2 * labels - 1))


def _torch_hinge(scores, labels):
    margins = 1 + scores - scores.gather(1, labels.long()[:, None])
    return margins.scatter(1, labels.long()[:, None], 0).amax(1) ** 2


# `labels` is a number of classes, "real" or "count". `reach` bounds the scores that are tried.
Case = namedtuple("Case", "formula in_torch labels outputs reach", defaults=[1, 100])
FORMULAS = {
    "pseudo-Huber": Case(pseudo_huber, lambda s, y: (1 + (s - y) ** 2).sqrt(), "real"),
    "Tweedie": Case(tweedie, torch_tweedie, "count"),
    "focal": Case(focal, torch_focal, 4, 4),
    "focal at 0.5": Case(lambda s, y: focal(s, y, 0.5), lambda s, y: torch_focal(s, y, 0.5), 3, 3),
    "binary focal": Case(binary_focal, torch_binary_focal, 2),
    "binary focal at 1.5": Case(
        lambda s, y: binary_focal(s, y, 1.5), lambda s, y: torch_binary_focal(s, y, 1.5), 2
    ),
    "log loss with an if": Case(log_loss, _torch_log_loss, 2),
    "log loss with corners": Case(
        lambda s, y: s * (s > 0) - s * y + np.log1p(np.exp(-abs(s))), _torch_log_loss, 2
    ),
    "log loss by tanh": Case(
        lambda s, y: -np.log(np.where(y, (1 + np.tanh(s / 2)) / 2, 1 - special.expit(s))),
        _torch_log_loss,
        2,
    ),
    "weighted softmax": Case(
        weighted_softmax,
        lambda s, y: functional.cross_entropy(s, y.long(), s.new_tensor(ALPHA), reduction="none"),
        4,
        4,
    ),
    "squared hinge": Case(
        lambda s, y: np.maximum(0, 1 + np.delete(s, y).max() - s[y]) ** 2, _torch_hinge, 3, 3
    ),
    "log-cosh": Case(
        lambda s, y: np.log(np.cosh(10 * (s - y))),
        lambda s, y: -10 * (s - y) - functional.logsigmoid(-20 * (s - y)) - np.log(2),
        "real",
    ),
    "Huber": Case(
        lambda s, y: np.where(abs(s - y) <= 1, (s - y) ** 2 / 2, abs(s - y) - 0.5),
        lambda s, y: functional.huber_loss(s, y, reduction="none"),
        "real",
    ),
    "Poisson deviance": Case(
        lambda s, y: y * np.log(y / np.exp(s)) - y + np.exp(s) + special.gammaln(y + 1),
        lambda s, y: torch.xlogy(y, y) - y * s - y + s.exp() + (y + 1).lgamma(),
        "count",
        reach=80,
    ),
    "probit and angles": Case(
        lambda s, y: np.arctan(s - y) ** 2 - np.cos(s - y) - np.log(special.ndtr(s)),
        lambda s, y: (s - y).atan() ** 2 - (s - y).cos() - torch.special.log_ndtr(s),
        "real",
        reach=10,
    ),
    "mean and spread": Case(
        lambda s, y: s[1] + ((y - s[0]) / np.exp(s[1])) ** 2 / 2,
        lambda s, y: s[:, 1] + ((y - s[:, 0]) * (-s[:, 1]).exp()) ** 2 / 2,
        "real",
        2,
        20,
    ),
}


def rows_for(case, rows, scale=1.0, seed=0):
    """In LightGBM's layouts."""
    rng = np.random.default_rng(seed)
    scores = rng.uniform(-scale, scale, (case.outputs, rows)).T
    if case.labels == "real":
        labels = rng.normal(size=rows)
    elif case.labels == "count":
        labels = rng.poisson(1, rows)
    else:
        labels = rng.integers(case.labels, size=rows)
    return scores if case.outputs > 1 else scores[:, 0], labels.astype(np.float32)
