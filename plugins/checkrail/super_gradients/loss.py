"""`PPYoloELoss` with checked targets and sparse assignment."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
from super_gradients.common.environment.ddp_utils import get_world_size, is_distributed
from super_gradients.training.datasets.data_formats.formats import ConcatenatedTensorFormat
from super_gradients.training.losses.ppyolo_loss import PPYoloELoss
from torch import Tensor

from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, Finding, error, warning
from checkrail.core.integers import partition
from checkrail.core.options import Options
from checkrail.super_gradients.layouts import LAYOUTS, STOCK, name_of
from checkrail.super_gradients.loss_parts.anchor_grid import Grid
from checkrail.super_gradients.loss_parts.assignment import Assigner, Positives
from checkrail.super_gradients.loss_parts.background_loss import Background
from checkrail.super_gradients.loss_parts.targets import TargetBatch

logger = logging.getLogger(__name__)

Sums = tuple[Tensor, Tensor, Tensor, Tensor]

# A gradient scaler halves its scale at each overflow; this many in a row is past any recovery.
_MAX_OVERFLOWS = 50
_HEAD_OUTPUTS = 6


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

    def forward(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        _check_head(outputs)
        loss, items = super().forward(outputs, targets)
        # Stock scales the loss by the number of ranks to undo DDP's averaging, and logs that.
        return loss, items / get_world_size() if is_distributed() else items

    def _forward_sequential(self, predictions: Sequence[Any], targets: Tensor) -> Sums:
        return self._forward_batched(predictions, targets)

    def _forward_batched(self, predictions: Sequence[Any], targets: Tensor) -> Sums:
        logits, bins, priors, points, anchors_per_level, strides = predictions
        self._check_shapes(logits, targets)
        with torch.autocast(logits.device.type, enabled=False):
            points, strides = points.float(), strides.float()
            with torch.no_grad():
                # The one transfer to the host that the checks need.
                totals = [tensor.sum(dtype=torch.float32) for tensor in (logits, bins)]
                rows = targets.to(logits.device, torch.promote_types(targets.dtype, torch.float32))
                parts = [torch.stack(totals).isfinite(), strides[0], points, rows]
                sent = torch.cat([part.flatten() for part in parts]).cpu()
                finite, stride, grid_points, rows = sent.split([part.numel() for part in parts])

            grid = Grid(
                grid_points.view(-1, 2).numpy(), anchors_per_level, float(stride.numpy()[0])
            )
            batch = TargetBatch(
                rows.view(-1, 6).numpy(), self._layout, len(logits), self.num_classes, grid.size
            )
            boxes = batch.read(self.check_layout)
            if self.check_layout and not self._doubted and (finding := batch.layout_warning()):
                self._doubted = True
                logger.warning("%s", finding)
            if finite.numpy().all():
                self._overflows = 0
                assigner = Assigner(boxes, grid, points)
                positives = self._assign(assigner, logits, bins, priors, points, strides)
                return self._sums(assigner, positives, logits, bins, points, strides)
        return self._overflowed(logits, bins, "box" if finite.numpy()[0] else "class")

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

    @torch.no_grad()
    def _assign(
        self,
        assigner: Assigner,
        logits: Tensor,
        bins: Tensor,
        priors: Tensor,
        points: Tensor,
        strides: Tensor,
    ) -> Positives:
        def decode(some_bins: Tensor, anchor: Tensor | slice) -> Tensor:
            cells = points[anchor] / strides[anchor]
            return (self._decode(cells, some_bins.float()) * strides[anchor]).flatten(0, 1).T

        def decode_slots(slot: Tensor) -> Tensor:
            anchor = slot % len(points)
            return decode(bins[slot // len(points), anchor][None], anchor)

        if self.use_static_assigner or assigner.boxes == 0:
            positives = assigner.atss(priors.float().T, decode_slots, self.static_assigner.topk)
        else:
            blocks = partition(len(bins), len(bins) if bins.device.type == "cpu" else 1)
            predicted = torch.cat([decode(bins[b.start : b.stop], slice(None)) for b in blocks], 1)
            positives = assigner.task_aligned(logits, predicted.contiguous(), self.assigner)
        if self.assign_nearest:
            positives = assigner.with_nearest(positives)
        self._count(assigner.boxes, len(assigner.unassigned(positives)))
        return positives

    def _decode(self, cells: Tensor, bins: Tensor) -> Tensor:
        """Stock's own decoding, so that close candidates round alike. It cannot take no bins."""
        return self._bbox_decode(cells, bins)[0] if bins.numel() else bins[..., :4]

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

    def _sums(
        self,
        assigner: Assigner,
        positives: Positives,
        logits: Tensor,
        bins: Tensor,
        points: Tensor,
        strides: Tensor,
    ) -> Sums:
        image, anchor = positives.slot // len(points), positives.slot % len(points)
        label, score = assigner.label[positives.box], positives.score.float()

        background, chosen = Background.apply(logits, image, anchor, label)
        if self.use_varifocal_loss:
            background_weight, weight = 0.75, score
        else:
            background_weight, weight = 1.0, (chosen.sigmoid() - score).square()
            if self.use_static_assigner:
                background_weight, weight = 0.75, weight * (0.75 - 0.5 * score)
        class_weights = self.class_weights.to(score)
        foreground = weight * torch.nn.functional.binary_cross_entropy_with_logits(
            chosen, score, reduction="none"
        )
        classification = background_weight * (background * class_weights).sum()
        classification = classification + (foreground * class_weights[label]).sum()

        reg_max = bins.shape[-1] // 4 - 1
        own_bins = bins.flatten(0, 1).index_select(0, positives.slot).float()
        cell = points[anchor] / strides[anchor]
        wanted = (assigner.corners[:, positives.box].T / strides[anchor]).float()
        guess = self._decode(cell, own_bins[None])[0]
        overlap = (self.iou_loss(guess, wanted)[:, 0] * score).sum()

        # Each side's wanted distance is shared between the two bins around it.
        distance = self._bbox2distance(cell, wanted, reg_max)
        lower = distance.floor()
        log_p = own_bins.view(-1, 4, reg_max + 1).log_softmax(-1)
        around = log_p.gather(-1, torch.stack([lower, lower + 1], -1).long())
        sides = -torch.lerp(around[..., 0], around[..., 1], distance - lower)
        return classification, overlap, (sides.mean(1) * score).sum(), score.sum()


def _check_head(outputs: Any) -> None:
    # The raw predictions may follow the decoded ones.
    raw = outputs[1] if isinstance(outputs, tuple) and len(outputs) == 2 else outputs
    if not isinstance(raw, Sequence) or len(raw) != _HEAD_OUTPUTS:
        found = f"{len(raw)} parts" if isinstance(raw, Sequence) else type(raw).__name__
        problem = "is not that of a YOLO-NAS or PP-YOLOE detection head"
        remedy = "Use the model's own loss, such as YoloXDetectionLoss or YoloNASPoseLoss."
        raise BadValueError(error("other-head", "the model's output", found, problem, remedy))
