"""LightGBM's built-in losses, as a user would write them: the function, and any link to state."""

import numpy as np
from scipy.special import expit, softmax


def l2(scores, labels):
    return scores - labels, np.ones_like(scores)


def l1(scores, labels):
    return np.sign(scores - labels), np.ones_like(scores)


def huber(scores, labels):
    return np.clip(scores - labels, -0.9, 0.9), np.ones_like(scores)


def quantile(scores, labels):
    return (scores >= labels) - 0.9, np.ones_like(scores)


def poisson(scores, labels):
    return np.exp(scores) - labels, np.exp(scores)


def tweedie(scores, labels):
    falling, rising = labels * np.exp(-scores / 2), np.exp(scores / 2)
    return rising - falling, (rising + falling) / 2


def binary(scores, labels):
    p = expit(scores)
    return p - labels, p * (1 - p)


def multiclass(scores, labels):
    p = softmax(scores, axis=1)
    return p - np.eye(p.shape[1])[labels.astype(int)], p * (1 - p)


LOSSES = {f.__name__: f for f in (l2, l1, huber, quantile, poisson, tweedie, binary, multiclass)}
OPTIONS = {name: {"link": "log"} if name in ("poisson", "tweedie") else {} for name in LOSSES}
METRICS = {name: name for name in LOSSES} | {
    "binary": "binary_logloss",
    "multiclass": "multi_logloss",
}
