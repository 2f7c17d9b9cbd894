"""What is done once, when a trainer first calls checkrail's sampler or loss.

A user names no callback for this. Both are called before the first step, and before the validation
with which a resumed run begins.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import numpy as np
from super_gradients.training.metrics import DetectionMetrics

from checkrail.core.callers import variables_of_callers
from checkrail.super_gradients import codes
from checkrail.super_gradients.class_balance import ClassCounts
from checkrail.super_gradients.dataset_classes import boxes_by_image, tells_classes
from checkrail.super_gradients.run.checkpoints import allow_numpy_values, restore_best_score

# The share of the validation boxes that a metric's limits may put out of reach.
_MOST_UNREACHABLE = 0.01
_REMEDY = "Use checkrail.super_gradients.detection_metric(num_classes) in its place"

_started: WeakSet[Any] = WeakSet()

allow_numpy_values()


def start_run(*, pixel_targets: bool = False) -> None:
    """Does nothing outside `Trainer.train`. The loss knows that its targets are in pixels."""
    for variables in variables_of_callers("super_gradients.training", "test_loaders"):
        trainer, context = variables.get("self"), variables.get("context")
        if trainer is None or context is None:
            continue
        metrics = [m for m in context.valid_metrics.values() if isinstance(m, DetectionMetrics)]
        if pixel_targets:
            _check_units(metrics)
        if context not in _started:
            _started.add(context)
            _check_pixels(context.train_loader.dataset, context.valid_loader.dataset)
            _check_limits(metrics, context.valid_loader.dataset)
            restore_best_score(trainer)


def _check_units(metrics: list[DetectionMetrics]) -> None:
    for metric in metrics:
        if metric.denormalize_targets:
            raise codes.METRIC_MISREADS.refusal(
                place=type(metric).__name__,
                problem="It takes the targets for fractions, so its mAP would stay at 0.",
                remedy=f"{_REMEDY}, or give it normalize_targets=True.",
            )


def _check_pixels(training: Any, validation: Any) -> None:
    both = [getattr(dataset, "pixels", None) for dataset in (training, validation)]
    if all(isinstance(pixels, str) for pixels in both) and both[0] != both[1]:
        raise codes.PIXELS_DIFFER.refusal(
            place="dataset_params, pixels",
            problem=f"Training has {both[0]}, but validation and predict would have {both[1]}.",
            remedy="Give both loaders the same.",
            value=both,
        )


def _check_limits(metrics: list[DetectionMetrics], dataset: Any) -> None:
    if not metrics or not tells_classes(dataset):
        return
    counts = ClassCounts.of(*boxes_by_image(dataset), 0)
    by_image = np.bincount(counts.image, counts.boxes)
    for metric in metrics:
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
