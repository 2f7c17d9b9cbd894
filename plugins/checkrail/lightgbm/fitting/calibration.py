"""`calibrate`: fit one scale and a bias for each class, and fold them into the leaves."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lightgbm import Booster, Dataset
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from checkrail.core.codes import BAD_OPTION
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.lightgbm import codes
from checkrail.lightgbm.inputs.binning import is_binary_file, is_constructed
from checkrail.lightgbm.inputs.frames import Features
from checkrail.lightgbm.models.links import Doubles
from checkrail.lightgbm.models.model_text import replace_model, rescaled
from checkrail.lightgbm.models.record import Record

logger = logging.getLogger(__name__)

# The weight, in rows, of a pull towards no change. Separable data would drive the scale up forever.
_PRIOR_ROWS = 0.1


@dataclass(frozen=True)
class HeldOut:
    """Validation data, with its features as `Booster.predict` takes them, or a list of blocks."""

    features: Features
    labels: np.ndarray
    weights: np.ndarray | None

    @classmethod
    def of(
        cls, features: Features, dataset: Dataset, train_set: Dataset, continues: bool
    ) -> HeldOut:
        """Where a model is continued, the datasets' initial scores are that model's."""
        if not continues and (_has_initial_scores(dataset) or _has_initial_scores(train_set)):
            raise own_scores_refusal()
        return cls(features, dataset.get_label(), dataset.weight)

    def check(self, outputs: int) -> None:
        """Refuse now what would otherwise be refused after the training."""
        is_file = isinstance(self.features, (str, Path))
        if self.features is None or (is_file and is_binary_file(Path(self.features))):
            raise BAD_OPTION.refusal(
                place="calibrate",
                problem="It needs the validation features, but has only their bins.",
                remedy="Give a table, or a Dataset that is new or has free_raw_data=False.",
            )
        labels = np.asarray(self.labels)
        if self.weights is not None:
            labels = labels[np.asarray(self.weights) > 0]
        if outputs > 1:
            absent = np.setdiff1d(range(outputs), labels).tolist()
        else:
            # A label between 0 and 1 is a share, and so has some of both classes.
            is_present = [(labels < 1).any(), (labels > 0).any()]
            absent = [label for label in (0, 1) if not is_present[label]]
        if absent:
            raise BAD_OPTION.refusal(
                place="calibrate",
                problem=f"There is no validation row of the classes {quoted(absent)}.",
                remedy="Give validation data that has every class.",
                value=absent,
            )


def own_scores_refusal() -> CheckrailError:
    return BAD_OPTION.refusal(
        place="calibrate",
        problem="It cannot scale initial scores, which no model holds.",
        remedy="Leave out calibrate or the initial scores.",
    )


def no_validation_refusal() -> CheckrailError:
    return BAD_OPTION.refusal(
        place="calibrate",
        problem="It needs validation data.",
        remedy="Give rows that the model is not trained on.",
    )


def calibration_set_index(train_set: Dataset, valid: Sequence[Dataset]) -> int:
    """The position of the first validation set that is not the training set."""
    for position, dataset in enumerate(valid):
        if dataset is not train_set:
            return position
    raise no_validation_refusal()


def features_of(dataset: Dataset) -> Features:
    """The raw features of a Dataset, or of a subset of one."""
    if dataset.used_indices is not None and dataset.reference.data is not None:
        whole = dataset.reference.data
        return getattr(whole, "iloc", whole)[dataset.used_indices]
    if isinstance(dataset.data, list):
        # Copy the list, because LightGBM 4.3 flattens the blocks in the one that it is given.
        return list(dataset.data)
    return dataset.data


def _has_initial_scores(dataset: Dataset) -> bool:
    if is_constructed(dataset):
        return bool(np.any(dataset.get_init_score()))
    return bool(np.any(dataset.init_score))


def calibrate(booster: Booster, held_out: HeldOut, record: Record) -> None:
    text = booster.model_to_string(-1)
    blocks = held_out.features
    if not (isinstance(blocks, list) and np.ndim(blocks[0]) == 2):
        blocks = [blocks]
    raw = [booster.predict(block, raw_score=True) for block in blocks]
    link = re.findall(r"^objective=(.*)$", text, re.MULTILINE)[0]
    sigmoid = re.search(r"sigmoid:(\S+)", link)
    steepness = float(sigmoid[1]) if sigmoid else 1.0
    logits = np.concatenate(raw).reshape(len(held_out.labels), -1) * steepness
    if "\naverage_output\n" in text:
        # A forest's raw score is the sum of its rounds, but its link is applied to their mean.
        logits /= booster.current_iteration()
    scale, bias = _fit(logits, held_out, softmax=link.startswith("multiclass "))
    calibration = {"scale": scale, "bias": (bias / steepness).tolist()}
    replace_model(booster, rescaled(text, **calibration), record | {"calibration": calibration})
    finding = codes.CALIBRATED(
        place="calibrate",
        problem=f"It scaled the scores by {round(scale, 3)}, "
        f"after fitting {len(logits):,} validation rows.",
        remedy="Metrics so far are those of the model before.",
        value=round(scale, 3),
    )
    logger.info("%s", finding)


def uncalibrated(text: str, calibration: Record) -> Booster:
    scale, bias = calibration["scale"], calibration["bias"]
    return Booster(model_str=rescaled(text, 1 / scale, [-shift / scale for shift in bias]))


def _fit(logits: Doubles, held_out: HeldOut, softmax: bool) -> tuple[float, Doubles]:
    """Minimise the log loss, of a softmax or else of a sigmoid for each output."""
    labels = np.asarray(held_out.labels, np.float64)[:, None]
    outputs = logits.shape[1]
    truth = labels.clip(0, 1) if outputs == 1 else labels == np.arange(outputs)
    given = np.ones(len(labels))
    if held_out.weights is not None:
        given = np.asarray(held_out.weights)
    weights = (given / given.sum(dtype=np.float64))[:, None]
    pull = _PRIOR_ROWS / len(labels)

    def loss(values: Doubles) -> tuple[float, Doubles]:
        """The loss and its gradient. `values` are the scale's logarithm, and then the biases."""
        scaled = logits * np.exp(values[0])
        scores = scaled + values[1:]
        if softmax:
            logs = log_softmax(scores, 1)
            losses, residual = -logs * truth, np.exp(logs) - truth
        else:
            losses, residual = np.logaddexp(0, scores) - scores * truth, expit(scores) - truth
        residual *= weights
        gradient = np.array([(residual * scaled).sum(), *residual.sum(0)])
        return (losses * weights).sum() + pull * values @ values / 2, gradient + pull * values

    limits = [(-5, 5), *[(None, None)] * outputs]
    exact = {"ftol": 1e-13, "gtol": 1e-9}
    best = minimize(loss, np.zeros(outputs + 1), jac=True, bounds=limits, options=exact).x
    return float(np.exp(best[0])), best[1:]
