"""A user's functions, which the pickles in tests/released/lightgbm name. Never rename one."""

import numpy as np
from scipy.special import softmax


def squared_error(scores, labels):
    return scores - labels, np.ones_like(scores)


def log_cosh(score, label):
    return np.log(np.cosh(score - label))


def softmax_loss(scores, labels):
    p = softmax(scores, axis=1)
    return p - np.eye(p.shape[1])[labels.astype(int)], p * (1 - p)


def softmax_fobj(preds, dataset):
    return softmax_loss(preds, dataset.get_label())


def softmax_for_sklearn(y_true, y_pred):
    return softmax_loss(y_pred, y_true)


def softmax_formula(score, label):
    return np.log(np.sum(np.exp(score))) - score[label]


def torch_loss(scores, labels):
    return -scores.log_softmax(1).gather(1, labels.long()[:, None])[:, 0]
