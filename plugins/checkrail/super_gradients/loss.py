"""`PPYoloELoss` with checked targets and sparse assignment."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
from super_gradients.common.environment.ddp_utils import get_world_size, is_distributed
from super_gradients.training.datasets.data_formats.formats import ConcatenatedTensorFormat
from super_gradients.training.losses.ppyolo_loss import GIoULoss, PPYoloELoss
from torch import Tensor

from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, Finding, error, warning
from checkrail.core.options import Options
from checkrail.super_gradients.layouts import LAYOUTS, STOCK, name_of
from checkrail.super_gradients.loss_parts.atss import atss
from checkrail.super_gradients.loss_parts.batch import Predictions
from checkrail.super_gradients.loss_parts.boxes import giou_loss
from checkrail.super_gradients.loss_parts.claims import Boxes, Positives
from checkrail.super_gradients.loss_parts.nearest import with_nearest
from checkrail.super_gradients.loss_parts.task_aligned import TaskAligned
from checkrail.super_gradients.loss_parts.terms import box_sums, classification_sum

logger = logging.getLogger(__name__)

Sums = tuple[Tensor, Tensor, Tensor, Tensor]

# A gradient scaler halves its scale at each overflow; this many in a row is past any recovery.
_MAX_OVERFLOWS = 50
_HEAD_OUTPUTS = 6
# Shapes follow each batch's boxes, so torch.compile would compile anew at every step.
_uncompiled = torch.compiler.disable if hasattr(torch, "compiler") else lambda function: function


class CheckedPPYoloELoss(PPYoloELoss):
    """`PPYoloELoss` that checks its targets, and needs less time and memory.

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
        target_format: The five columns after the image index, as one of SuperGradients' twelve
            formats or its name. Stock's metrics read only `LABEL_CXCYWH`, so prefer the same
            option of `CheckedDetectionCollateFN`, which converts the targets for both.
        check_layout: Refuse targets whose columns look swapped.
        assign_nearest: Give a box that gets no anchor the nearest free one.
        class_weights: A factor for each class's share of the classification loss.

    Example:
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
        target_format: str | ConcatenatedTensorFormat = "LABEL_CXCYWH",
        check_layout: bool = True,
        assign_nearest: bool = False,
        class_weights: Sequence[float] | None = None,
    ) -> None:
        with Options("CheckedPPYoloELoss") as options:
            num_classes = options.integer("num_classes", num_classes, minimum=1)
            options.flag("use_varifocal_loss", use_varifocal_loss)
            options.flag("use_static_assigner", use_static_assigner)
            options.number("classification_loss_weight", classification_loss_weight, minimum=0)
            options.number("iou_loss_weight", iou_loss_weight, minimum=0)
            options.number("dfl_loss_weight", dfl_loss_weight, minimum=0)
            layout = LAYOUTS[options.choice("target_format", name_of(target_format), LAYOUTS)]
            options.flag("check_layout", check_layout)
            options.flag("assign_nearest", assign_nearest)
            weights = (1.0,) * num_classes
            if class_weights is not None:
                weights = options.numbers("class_weights", class_weights, minimum=0)
                if weights and len(weights) != num_classes:
                    problem = f"has {len(weights)} entries for {num_classes} classes"
                    options.refuse("class_weights", weights, problem, "Give one for each class.")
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
        self.register_buffer("class_weights", torch.tensor(weights), persistent=False)
        self.check_layout, self.assign_nearest = check_layout, assign_nearest
        self.boxes_seen = self.boxes_unassigned = 0
        self._layout = layout
        self._overflows = self._unassigned_when_logged = 0
        self._doubted = False
        if layout != STOCK:
            problem = (
                f"reads targets as {VALUE}, but stock's metrics will not, so mAP will be wrong"
            )
            remedy = "Move target_format to CheckedDetectionCollateFN, in both loaders."
            place = "CheckedPPYoloELoss"
            logger.warning("%s", warning("metrics-format", place, layout.name, problem, remedy))

    @_uncompiled
    def forward(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        _check_head(outputs)
        loss, items = super().forward(outputs, targets)
        # Stock scales the loss by the number of ranks to undo DDP's averaging, and logs that.
        return loss, items / get_world_size() if is_distributed() else items

    def _forward_sequential(self, predictions: Sequence[Any], targets: Tensor) -> Sums:
        return self._forward_batched(predictions, targets)

    def _forward_batched(self, predictions: Sequence[Any], targets: Tensor) -> Sums:
        self._check_shapes(predictions[0], targets)
        with torch.autocast(predictions[0].device.type, enabled=False):
            head = Predictions(predictions)
            grid, batch, not_finite = head.fetch(targets, self._layout)
            checked = batch.read(self.check_layout)
            if self.check_layout and not self._doubted and (finding := batch.layout_warning()):
                self._doubted = True
                logger.warning("%s", finding)
            if not_finite is None:
                self._overflows = 0
                return self._sums(Boxes(checked, grid, head))
        return self._overflowed(head.logits, head.bins, not_finite)

    def _check_shapes(self, logits: Tensor, targets: Any) -> None:
        problems: list[Finding] = []
        if logits.shape[-1] != self.num_classes:
            problem = f"predicts {VALUE} classes, but the loss has {self.num_classes}"
            remedy = "Give the model and the loss the same num_classes."
            problems.append(error("class-count", "the head", logits.shape[-1], problem, remedy))
        shape = list(targets.shape) if torch.is_tensor(targets) else type(targets).__name__
        if isinstance(shape, str) or (targets.numel() and shape[1:] != [6]):
            problem = "must be one tensor shaped [boxes, 6], with the image's index in column 0"
            remedy = "Set the loader's collate_fn to CheckedDetectionCollateFN."
            problems.append(error("target-shape", "targets", shape, problem, remedy))
        if problems:
            raise BadValueError(*problems)

    def _overflowed(self, logits: Tensor, bins: Tensor, output: str) -> Sums:
        """Return NaN, as stock does, where the run can survive it; otherwise stop."""
        self._overflows += 1
        halved = torch.float16 in (logits.dtype, bins.dtype) or torch.is_autocast_enabled()
        survivable = halved or not torch.is_grad_enabled()
        place = f"the model's {output} predictions"
        problem = f"hold NaN or infinity, although the labels are valid (batch {VALUE} in a row)"
        remedy = "Lower the learning rate, check the images, or turn off mixed precision."
        found = ("predictions-not-finite", place, self._overflows, problem, remedy)
        if not survivable or (self._overflows > _MAX_OVERFLOWS and torch.is_grad_enabled()):
            raise BadValueError(error(*found))
        if self._overflows == 1:
            logger.warning("%s", warning(*found))
        nan = (logits.sum(dtype=torch.float32) + bins.sum(dtype=torch.float32)) * torch.nan
        return nan, nan.clone(), nan.clone(), nan.new_zeros(())

    def _sums(self, boxes: Boxes) -> Sums:
        positives = self._assign(boxes)
        modes = self.use_varifocal_loss, self.use_static_assigner
        return (
            classification_sum(boxes, positives, self.class_weights, *modes),
            *box_sums(boxes, positives, self._overlap_loss),
            positives.score.sum(dtype=torch.float32),
        )

    def _assign(self, boxes: Boxes) -> Positives:
        if self.use_static_assigner:
            positives = atss(boxes, self.static_assigner.topk)
        else:
            stock = self.assigner
            positives = TaskAligned(
                boxes, stock.topk, stock.alpha, stock.beta, stock.eps
            ).positives()
        if self.assign_nearest:
            positives = with_nearest(boxes, positives)
        self._count(len(boxes.claiming), len(boxes.unassigned(positives)))
        return positives

    def _overlap_loss(self, guess: Tensor, wanted: Tensor) -> Tensor:
        """`self.iou_loss`, in a third of the kernels unless someone has changed it."""
        if type(self.iou_loss) is GIoULoss and vars(self.iou_loss) == vars(GIoULoss()):
            return giou_loss(guess, wanted)
        corners = (torch.cat([-edges[:2], edges[2:]]).T for edges in (guess, wanted))
        return self.iou_loss(*corners)[:, 0]

    def _count(self, seen: int, unassigned: int) -> None:
        self.boxes_seen += seen
        self.boxes_unassigned += unassigned
        if self.boxes_unassigned > 10 * self._unassigned_when_logged:
            self._unassigned_when_logged = self.boxes_unassigned
            problem = (
                f"found no anchor for {VALUE} of {self.boxes_seen:,} boxes, which teach nothing"
            )
            remedy = "They are tiny or crowded: train on larger images"
            remedy += "." if self.assign_nearest else ", or set assign_nearest to true."
            place, count = "CheckedPPYoloELoss", self.boxes_unassigned
            logger.warning("%s", warning("boxes-unassigned", place, count, problem, remedy))


def _check_head(outputs: Any) -> None:
    # The raw predictions may follow the decoded ones.
    raw = outputs[1] if isinstance(outputs, tuple) and len(outputs) == 2 else outputs
    if not isinstance(raw, Sequence) or len(raw) != _HEAD_OUTPUTS:
        found = f"{len(raw)} parts" if isinstance(raw, Sequence) else type(raw).__name__
        problem = "is not that of a YOLO-NAS or PP-YOLOE detection head"
        remedy = "Use the model's own loss, such as YoloXDetectionLoss or YoloNASPoseLoss."
        raise BadValueError(error("other-head", "the model's output", found, problem, remedy))
