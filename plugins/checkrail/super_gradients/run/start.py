"""What is done once, when a trainer first calls checkrail's sampler, loss or dataset.

So a user need not name a callback. The trainer calls one of the three before the first step, before
the validation with which a resumed run begins, and before a test.
"""

from __future__ import annotations

import random
from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np
import torch
from super_gradients.training.metrics import DetectionMetrics
from super_gradients.training.utils.utils import unwrap_model

from checkrail.core.integers import is_integer
from checkrail.core.options import Options
from checkrail.super_gradients import codes
from checkrail.super_gradients.balance.counts import ClassCounts
from checkrail.super_gradients.balance.dataset_classes import boxes_by_image, tells_classes
from checkrail.super_gradients.run.checkpoints import (
    allow_numpy_values,
    is_resumed,
    restore_best_score,
)
from checkrail.super_gradients.run.feeds import Feed
from checkrail.super_gradients.run.stock_callers import running_evaluation_of, running_training

if TYPE_CHECKING:
    from super_gradients import Trainer
    from super_gradients.training.utils.callbacks.base_callbacks import PhaseContext
    from torch.utils.data import Dataset
    from torchmetrics import MetricCollection

# The share of the validation boxes that a metric's limits may put out of reach.
_MOST_UNREACHABLE = 0.01
_REMEDY = "Use checkrail.super_gradients.detection_metric(num_classes) in its place"
_FINE_TUNING_REMEDY = (
    'Give both loaders the weights\' pixels: `pixels: "rgb_0_1"` for RGB from 0 to 1, or else '
    "DetectionRGB2BGR, DetectionStandardize or DetectionNormalize among their transforms. To "
    "retrain the weights on the loaders' pixels, set the training parameter "
    "`allow_other_pixels: True`."
)

_started: WeakSet[PhaseContext] = WeakSet()

allow_numpy_values()


def start_run(*, pixel_targets: bool = False) -> None:
    """Check the run's set-up, and mend a resumed one. Does nothing outside `Trainer.train`.

    `pixel_targets` says that the caller knows the targets to be in pixels, as the loss does.
    """
    training = running_training()
    if training is None or training.context is None:
        return
    trainer, context = training.trainer, training.context
    metrics = _detection_metrics(context.valid_metrics)
    if pixel_targets:
        _check_units(metrics)
    if context in _started:
        return
    _started.add(context)
    _check_feeds(trainer)
    _check_class_count(trainer)
    _check_metrics(metrics, context.valid_loader.dataset)
    if is_resumed(trainer):
        _reseed(trainer.start_epoch)
        restore_best_score(trainer)


def start_evaluation(dataset: Dataset, *, pixel_targets: bool) -> None:
    """Check the metrics, and in a test the model too. Does nothing outside `Trainer.evaluate`."""
    evaluation = running_evaluation_of(dataset)
    if evaluation is None or evaluation.context in _started:
        return
    _started.add(evaluation.context)
    metrics = _detection_metrics(evaluation.metrics)
    if pixel_targets:
        _check_units(metrics)
    if evaluation.is_test:
        _check_metrics(metrics, dataset)
        feed = Feed.of_dataset("the test loader", dataset)
        feed.require_like(Feed.of_model("the model", evaluation.model))


def check_feeds_early() -> None:
    """Does nothing outside `Trainer.train`.

    Before the first batch, the trainer overwrites the model's record of its pixels with the
    validation loader's. The loss's first `forward` would be too late to compare the two.
    """
    training = running_training()
    if training is not None:
        _check_feeds(training.trainer)


def _detection_metrics(metrics: MetricCollection) -> list[DetectionMetrics]:
    return [metric for metric in metrics.values() if isinstance(metric, DetectionMetrics)]


def _check_feeds(trainer: Trainer) -> None:
    """Hold the loaders to each other, and to the weights that the run starts from."""
    training = Feed.of_dataset("the training loader", trainer.train_loader.dataset)
    validation = Feed.of_dataset("the validation loader", trainer.valid_loader.dataset)
    validation.require_like(training)
    if is_resumed(trainer):
        stored = trainer.checkpoint.get("processing_params", {})
        validation.require_like(Feed.of_checkpoint("the resumed run", stored), same_names=True)
    elif not _allows_other_pixels(trainer):
        # Fine-tuning may well change the classes.
        weights = Feed.of_model("the model's weights", trainer.net)
        for feed in (training, validation):
            feed.require_pixels_of(weights, _FINE_TUNING_REMEDY)


def _allows_other_pixels(trainer: Trainer) -> bool:
    given = getattr(trainer.training_params, "allow_other_pixels", False)
    with Options("training_params") as options:
        return options.flag("allow_other_pixels", given)


def _check_class_count(trainer: Trainer) -> None:
    """The checkpoint takes its class names from the validation loader."""
    names = Feed.of_dataset("the validation loader", trainer.valid_loader.dataset).classes
    if not names:
        return
    for place, part in (("the model", unwrap_model(trainer.net)), ("the loss", trainer.criterion)):
        count = getattr(part, "num_classes", 0)
        if is_integer(count) and count > len(names):
            raise codes.UNNAMED_CLASSES.refusal(
                place=place,
                problem=(
                    f"It has {count:,} classes, but the validation loader names {len(names):,}, "
                    "so the model could predict a class that has no name."
                ),
                remedy=(
                    f"Give the model and the loss num_classes={len(names)}. To start from weights "
                    f"of {count:,} classes, give models.get checkpoint_num_classes={count} too."
                ),
                value=count,
            )


def _reseed(epoch: int) -> None:
    """The trainer seeds a resumed run as it did the first, which would repeat its augmentation.

    https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/sg_trainer/sg_trainer.py#L1255
    """
    seed = (int(torch.randint(2**31, ())) + epoch) % 2**32
    for reseed in (random.seed, np.random.seed, torch.manual_seed):
        reseed(seed)


def _check_units(metrics: list[DetectionMetrics]) -> None:
    for metric in metrics:
        if metric.denormalize_targets:
            raise codes.METRIC_MISREADS.refusal(
                place=type(metric).__name__,
                problem="It takes the targets for fractions, so its mAP would stay at 0.",
                remedy=f"{_REMEDY}, or give it normalize_targets=True.",
            )


def _check_metrics(metrics: list[DetectionMetrics], dataset: Dataset) -> None:
    if not metrics or not tells_classes(dataset):
        return
    counts = ClassCounts.of(*boxes_by_image(dataset), 0)
    classes = len(getattr(dataset, "classes", ()))
    by_image = np.bincount(counts.image, counts.boxes)
    for metric in metrics:
        if metric.num_cls < classes:
            raise codes.METRIC_MISREADS.refusal(
                place=type(metric).__name__,
                problem=f"It has {metric.num_cls:,} classes, and the dataset {classes:,}.",
                remedy="Give it the dataset's number of classes.",
                value=metric.num_cls,
            )
        nms_limit = getattr(metric.post_prediction_callback, "max_predictions", np.inf)
        for name, limit, boxes in (
            ("top_k_predictions", metric.top_k_predictions, counts.boxes),
            ("max_predictions", nms_limit, by_image),
        ):
            lost = int(np.maximum(boxes - limit, 0).sum())
            if lost > _MOST_UNREACHABLE * boxes.sum():
                raise codes.METRIC_MISREADS.refusal(
                    place=f"{type(metric).__name__}, {name}",
                    problem=(
                        f"With {limit:,}, even a perfect model would miss {lost:,} of the "
                        f"{int(boxes.sum()):,} validation boxes."
                    ),
                    remedy=f"{_REMEDY}, or raise it above {int(boxes.max()):,}.",
                    value=limit,
                )
