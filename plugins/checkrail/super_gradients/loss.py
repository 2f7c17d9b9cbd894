"""`PPYoloELoss` with checked targets and sparse assignment."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from super_gradients.common.environment.ddp_utils import get_world_size, is_distributed
from super_gradients.training.losses.ppyolo_loss import GIoULoss, PPYoloELoss
from torch import Tensor

from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding, quoted
from checkrail.core.options import Options
from checkrail.super_gradients import codes
from checkrail.super_gradients.boxes.limits import MAX_CLASSES
from checkrail.super_gradients.loss_parts.atss import Atss
from checkrail.super_gradients.loss_parts.batch import Predictions
from checkrail.super_gradients.loss_parts.boxes import giou_loss
from checkrail.super_gradients.loss_parts.claims import Boxes, Positives
from checkrail.super_gradients.loss_parts.nearest import with_nearest
from checkrail.super_gradients.loss_parts.targets import CornerEvidence
from checkrail.super_gradients.loss_parts.task_aligned import TaskAligned
from checkrail.super_gradients.loss_parts.terms import box_sums, classification_sum
from checkrail.super_gradients.run.start import check_feeds_early, start_run

logger = logging.getLogger(__name__)

# What stock's `forward` expects: the class, IoU and DFL terms, and the sum of the target scores.
Sums = tuple[Tensor, Tensor, Tensor, Tensor]

# A gradient scaler halves its scale at each overflow; this many in a row is past any recovery.
_MAX_OVERFLOWS = 50
_HEAD_OUTPUTS = 6
# The target score also weighs the box's loss, so with a score of 0 it would never be learnt.
_LEAST_SCORE = 0.05
# Far above any useful weight, and far below what would overflow float32.
_MAX_WEIGHT = 1e9


def _uncompiled(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Any]:
    """Shapes follow each batch's boxes, so torch.compile would compile anew at every step."""
    if hasattr(torch, "compiler"):
        return torch.compiler.disable(function)
    return function


class CheckedPPYoloELoss(PPYoloELoss):
    """`PPYoloELoss` that checks its targets, and needs less time and memory.

    Targets are `LABEL_CXCYWH`, to which `CheckedDetectionCollateFN` converts any other format.
    `boxes_seen` and `boxes_unassigned` count this process's boxes so far.

    Args:
        num_classes: The number of classes that the head predicts.
        use_varifocal_loss: Varifocal loss for the classes, or else focal loss.
        use_static_assigner: The ATSS assigner, or else the task-aligned one.
        reg_max: Deprecated, as in stock; it is read from the predictions.
        classification_loss_weight: The weight of the classification loss.
        iou_loss_weight: The weight of the GIoU loss.
        dfl_loss_weight: The weight of the distribution focal loss.
        use_batched_assignment: Either value gives the result of stock's batched mode.
        check_layout: Refuse targets whose columns look swapped, or look like corners.
        assign_nearest: Give a box that gets no anchor the nearest free one. Without it, the
            loss is stock's, which trains such a box as background.
        class_weights: A factor for each class's share of the classification loss.

    Examples:
        >>> loss = CheckedPPYoloELoss(num_classes=3, use_static_assigner=False)
        >>> training_params = {"loss": loss, "metric_to_watch": "CheckedPPYoloELoss/loss"}
    """

    def __init__(
        self,
        num_classes: int,
        use_varifocal_loss: bool = True,
        use_static_assigner: bool = True,
        reg_max: int | None = None,
        classification_loss_weight: float = 1.0,
        iou_loss_weight: float = 2.5,
        dfl_loss_weight: float = 0.5,
        use_batched_assignment: bool = True,
        *,
        check_layout: bool = True,
        assign_nearest: bool = True,
        class_weights: Sequence[float] | None = None,
    ) -> None:
        with Options("CheckedPPYoloELoss") as options:
            num_classes = options.integer(
                "num_classes", num_classes, minimum=1, maximum=MAX_CLASSES
            )
            options.flag("use_varifocal_loss", use_varifocal_loss)
            options.flag("use_static_assigner", use_static_assigner)
            bounds = {"minimum": 0, "maximum": _MAX_WEIGHT}
            options.number("classification_loss_weight", classification_loss_weight, **bounds)
            options.number("iou_loss_weight", iou_loss_weight, **bounds)
            options.number("dfl_loss_weight", dfl_loss_weight, **bounds)
            options.flag("use_batched_assignment", use_batched_assignment)
            options.flag("check_layout", check_layout)
            options.flag("assign_nearest", assign_nearest)
            weights = None
            if class_weights is not None:
                weights = options.numbers("class_weights", class_weights, **bounds)
                if weights and len(weights) != num_classes:
                    options.refuse(
                        "class_weights",
                        weights,
                        problem=f"It has {len(weights):,} entries for {num_classes:,} classes.",
                        remedy="Give one for each class.",
                    )
        super().__init__(
            num_classes=num_classes,
            use_varifocal_loss=use_varifocal_loss,
            use_static_assigner=use_static_assigner,
            reg_max=reg_max,
            classification_loss_weight=classification_loss_weight,
            iou_loss_weight=iou_loss_weight,
            dfl_loss_weight=dfl_loss_weight,
            use_batched_assignment=use_batched_assignment,
        )
        by_class = None if weights is None else torch.tensor(weights)
        self.register_buffer("class_weights", by_class, persistent=False)
        self.check_layout, self.assign_nearest = check_layout, assign_nearest
        self.boxes_seen = self.boxes_unassigned = 0
        self._overflows = self._unassigned_when_logged = 0
        self._corner_evidence = CornerEvidence()

    def to(self, *args: Any, **kwargs: Any) -> CheckedPPYoloELoss:
        """As torch's. The trainer calls it while the model still knows its weights' pixels."""
        check_feeds_early()
        return super().to(*args, **kwargs)

    @_uncompiled
    def forward(self, outputs: Sequence[Any], targets: Tensor) -> tuple[Tensor, Tensor]:
        _check_head(outputs)
        loss, items = super().forward(outputs, targets)
        start_run(pixel_targets=True)
        if is_distributed():
            # Stock scales the loss by the number of ranks to undo DDP's averaging, and logs that.
            # https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/losses/ppyolo_loss.py
            items = items / get_world_size()
        return loss, items

    def _forward_sequential(self, predictions: Sequence[Any], targets: Tensor) -> Sums:
        return self._forward_batched(predictions, targets)

    def _forward_batched(self, predictions: Sequence[Any], targets: Tensor) -> Sums:
        self._check_shapes(predictions[0], targets)
        with _without_autocast(predictions[0].device):
            head = Predictions(predictions)
            grid, batch, not_finite = head.fetch(targets)
            checked = batch.read(self.check_layout)
            if self.check_layout:
                self._corner_evidence.add(batch)
            if not_finite is None:
                self._overflows = 0
                return self._sums(Boxes(checked, grid, head))
        return self._overflowed(head.logits, head.bins, not_finite)

    def _check_shapes(self, logits: Tensor, targets: Tensor) -> None:
        problems: list[Finding] = []
        classes = logits.shape[-1]
        if classes != self.num_classes:
            finding = codes.CLASS_COUNT(
                place="the head",
                problem=f"It predicts {classes:,} classes, but the loss has {self.num_classes:,}.",
                remedy="Give the model and the loss the same num_classes.",
                value=classes,
            )
            problems.append(finding)
        shape: list[int] | str
        if torch.is_tensor(targets):
            shape = list(targets.shape)
            is_valid = targets.numel() == 0 or shape[1:] == [6]
        else:
            shape = type(targets).__name__
            is_valid = False
        if not is_valid:
            finding = codes.TARGET_SHAPE(
                place="targets",
                problem=(
                    "They must be one tensor shaped [boxes, 6], "
                    f"with the image's index in column 0, and not {quoted(shape)}."
                ),
                remedy="Set the loader's collate_fn to CheckedDetectionCollateFN.",
                value=shape,
            )
            problems.append(finding)
        if problems:
            raise BadValueError(*problems)

    def _overflowed(self, logits: Tensor, bins: Tensor, output: str) -> Sums:
        """Return NaN, as stock does, where the run can survive it; otherwise stop."""
        self._overflows += 1
        is_mixed = torch.float16 in (logits.dtype, bins.dtype) or torch.is_autocast_enabled()
        is_training = torch.is_grad_enabled()
        place = f"the model's {output} predictions"
        count = self._overflows
        problem = (
            f"They hold NaN or infinity, although the labels are valid (batch {count:,} in a row)."
        )
        remedy = "Lower the learning rate, check the images, or turn off mixed precision."
        if is_training and (not is_mixed or count > _MAX_OVERFLOWS):
            raise codes.PREDICTIONS_NOT_FINITE.refusal(
                place=place, problem=problem, remedy=remedy, value=count
            )
        if count == 1:
            remedy = f"This batch's loss is NaN. If that goes on: {remedy}"
            finding = codes.PREDICTIONS_OVERFLOW(
                place=place, problem=problem, remedy=remedy, value=count
            )
            logger.warning("%s", finding)
        # Made from the predictions, so that the gradient scaler sees NaN in every gradient.
        nan = (logits.sum(dtype=torch.float32) + bins.sum(dtype=torch.float32)) * torch.nan
        return nan, nan.clone(), nan.clone(), nan.new_zeros(())

    def _sums(self, boxes: Boxes) -> Sums:
        positives = self._assign(boxes)
        classification = classification_sum(
            boxes, positives, self.class_weights, self.use_varifocal_loss, self.use_static_assigner
        )
        overlap, distribution = box_sums(boxes, positives, self._overlap_loss)
        return classification, overlap, distribution, positives.score.sum(dtype=torch.float32)

    def _assign(self, boxes: Boxes) -> Positives:
        assigner: Atss | TaskAligned
        if self.use_static_assigner:
            assigner = Atss(boxes, self.static_assigner.topk)
        else:
            stock = self.assigner
            assigner = TaskAligned(boxes, stock.topk, stock.alpha, stock.beta, stock.eps)
        slot, box = assigner.claims()
        if self.assign_nearest:
            slot, box, added, unassigned = with_nearest(boxes, slot, box)
        else:
            added, unassigned = 0, len(boxes.unassigned(box))
        self._count(len(boxes.claiming), unassigned)
        if len(slot) == 0:
            return Positives(slot, box, boxes.edges[0, :0])
        score = assigner.scores(slot, box)
        if added:
            score[-added:].clamp_(min=_LEAST_SCORE)
        return Positives(slot, box, score)

    def _overlap_loss(self, guess: Tensor, wanted: Tensor) -> Tensor:
        """`self.iou_loss`, in a third of the kernels unless someone has changed it."""
        if type(self.iou_loss) is GIoULoss and vars(self.iou_loss) == vars(GIoULoss()):
            return giou_loss(guess, wanted)
        corners = (torch.cat([-edges[:2], edges[2:]]).T for edges in (guess, wanted))
        return self.iou_loss(*corners)[:, 0]

    def _count(self, seen: int, unassigned: int) -> None:
        self.boxes_seen += seen
        self.boxes_unassigned += unassigned
        # Log again only when the count has grown tenfold.
        if self.boxes_unassigned > 10 * self._unassigned_when_logged:
            self._unassigned_when_logged = self.boxes_unassigned
            remedy = "They are tiny or crowded: leave assign_nearest on."
            if self.assign_nearest:
                remedy = "An image has more boxes than anchors: train on larger images."
            finding = codes.BOXES_UNASSIGNED(
                place="CheckedPPYoloELoss",
                problem=(
                    f"It found no anchor for {self.boxes_unassigned:,} of {self.boxes_seen:,} "
                    "boxes, which teach nothing."
                ),
                remedy=remedy,
                value=self.boxes_unassigned,
            )
            logger.warning("%s", finding)


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    try:
        return torch.autocast(device.type, enabled=False)
    except RuntimeError:
        # This kind of device has none.
        return nullcontext()


def _check_head(outputs: object) -> None:
    # The raw predictions may follow the decoded ones.
    raw = outputs[1] if isinstance(outputs, tuple) and len(outputs) == 2 else outputs
    if not isinstance(raw, Sequence) or len(raw) != _HEAD_OUTPUTS:
        found = f"{len(raw)} parts" if isinstance(raw, Sequence) else type(raw).__name__
        raise codes.OTHER_HEAD.refusal(
            place="the model's output",
            problem=f"It ({found}) is not that of a YOLO-NAS or PP-YOLOE detection head.",
            remedy="Use the model's own loss, such as YoloXDetectionLoss or YoloNASPoseLoss.",
            value=found,
        )
