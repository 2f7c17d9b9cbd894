"""mAP for YOLO-NAS and PP-YOLOE, with its settings right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from super_gradients.training.metrics import DetectionMetrics
from super_gradients.training.models.detection_models.pp_yolo_e import PPYoloEPostPredictionCallback
from torch import Tensor

from checkrail.core.options import Options
from checkrail.super_gradients.boxes.limits import MAX_CLASSES, prediction_limits

_OPTIONS = ("iou_thres", "score_thres", "include_classwise_ap", "class_names")


def detection_metric(num_classes: int, **options: Any) -> DetectionMetrics:
    """A metric for `valid_metrics_list`. It logs `mAP@0.50`, with precision, recall and F1.

    Its limits on predictions grow with each image's objects, so crowded images are scored in full.

    Args:
        num_classes: The number of classes that the head predicts.
        **options: `iou_thres`, `score_thres`, `include_classwise_ap` and `class_names`, as for
            `DetectionMetrics`. With `iou_thres=(0.5, 0.95)` it logs `mAP@0.50:0.95`.

    Examples:
        >>> training_params = {
        ...     "valid_metrics_list": [detection_metric(3)],
        ...     "metric_to_watch": "mAP@0.50",
        ... }
    """
    with Options("detection_metric") as checks:
        num_classes = checks.integer("num_classes", num_classes, minimum=1, maximum=MAX_CLASSES)
        checks.only(options, _OPTIONS)
        overlap = options.pop("iou_thres", 0.5)
        bounds = {"above": 0, "maximum": 1}
        if isinstance(overlap, (int, float)):
            checks.number("iou_thres", overlap, **bounds)
        else:
            # Stock takes only a tuple for a range, and a recipe gives a list.
            overlap = checks.numbers("iou_thres", overlap, **bounds)
            if len(overlap) != 2 or overlap[0] > overlap[1]:
                checks.refuse(
                    "iou_thres",
                    overlap,
                    problem=f"{list(overlap)} is no range.",
                    remedy="Give one number, or the first and the last, as in [0.5, 0.95].",
                )
    return UncappedDetectionMetrics(
        num_cls=num_classes,
        post_prediction_callback=_unchanged,
        normalize_targets=True,
        iou_thres=overlap,
        top_k_predictions=2**31 - 1,
        **options,
    )


class UncappedDetectionMetrics(DetectionMetrics):
    """Runs NMS itself, image by image, as the limits depend on the image.

    Stock scores only the best 100 predictions of a class in an image, however many objects it has.
    https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/metrics/detection_metrics.py
    """

    def update(
        self,
        preds: Sequence[Any],
        target: Tensor,
        device: str,
        inputs: Tensor,
        crowd_targets: Tensor | None = None,
    ) -> None:
        # The raw predictions may follow the decoded ones.
        boxes, scores = preds if torch.is_tensor(preds[0]) else preds[0]
        objects = torch.bincount(target[:, 0].long(), minlength=len(boxes)).tolist()
        found = []
        for image, count in enumerate(objects):
            nms = PPYoloEPostPredictionCallback(
                score_threshold=0.01, nms_threshold=0.7, **prediction_limits(count)
            )
            found += nms((boxes[image, None], scores[image, None]))
        super().update(found, target, device, inputs, crowd_targets)


def _unchanged(found: list[Tensor], device: str | None = None) -> list[Tensor]:
    return found
