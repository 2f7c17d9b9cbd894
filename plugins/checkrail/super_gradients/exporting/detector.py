"""All that `model.predict` does to one image, as a torch module that ONNX can trace."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from super_gradients.training.models.detection_models.pp_yolo_e import PPYoloEPostPredictionCallback
from super_gradients.training.processing import processing as stock
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import batched_nms

RESIZES = (stock.DetectionLongestMaxSizeRescale, stock.DetectionRescale)
PADS = (stock.DetectionBottomRightPadding, stock.DetectionCenterPadding)
KNOWN_STEPS = (
    *RESIZES,
    *PADS,
    stock.ReverseImageChannels,
    stock.StandardizeImage,
    stock.NormalizeImage,
    stock.ImagePermute,
)


class Detector(nn.Module):
    """From an RGB image of any size and a least score, to boxes in that image's pixels.

    Sizes are kept as tensors throughout, or the trace would freeze those of its one example.
    """

    def __init__(
        self,
        network: nn.Module,
        steps: Sequence[stock.Processing],
        nms: PPYoloEPostPredictionCallback,
    ) -> None:
        super().__init__()
        self.network, self._steps, self._nms = network, steps, nms

    def forward(self, image: Tensor, conf: Tensor) -> tuple[Tensor, ...]:
        """Boxes, scores and labels. The fourth result is the network's input, for the check."""
        pixels, scale, offset = self._prepared(image)
        boxes, scores = (output[0] for output in self.network(pixels))
        anchors, labels = (scores > conf).nonzero().unbind(1)
        scores, order = scores[anchors, labels].sort(descending=True)
        scores, order = scores[: self._nms.nms_top_k], order[: self._nms.nms_top_k]
        boxes, labels = boxes[anchors[order]], labels[order]
        kept = batched_nms(boxes, scores, labels, self._nms.nms_threshold)
        kept = kept[: self._nms.max_predictions]
        boxes = (boxes[kept] - offset.repeat(2)) / scale.repeat(2)
        return boxes, scores[kept], labels[kept], pixels

    def _prepared(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The network's input, and the scale and offset in x and y that lead to it."""
        pixels = image.float().permute(2, 0, 1)[None]
        scale, offset = torch.ones(2, dtype=torch.float64), torch.zeros(2, dtype=torch.float64)
        for step in self._steps:
            size = torch.stack([pixels.size(3), pixels.size(2)])
            if isinstance(step, RESIZES):
                factor = torch.tensor(step.output_shape[::-1], dtype=torch.float64) / size
                if isinstance(step, stock.DetectionLongestMaxSizeRescale):
                    factor = factor.min().repeat(2)
                width, height = (size * factor).round().long().clamp(min=1).unbind()
                # OpenCV gives whole numbers.
                pixels = functional.interpolate(pixels, (height, width), mode="bilinear").round()
                scale, offset = scale * factor, offset * factor
            elif isinstance(step, PADS):
                spare = torch.tensor(step.output_shape[::-1]) - size
                is_centred = isinstance(step, stock.DetectionCenterPadding)
                before = spare // 2 if is_centred else spare * 0
                colour = torch.tensor(step.pad_value, dtype=torch.float32).reshape(-1, 1, 1)
                sides = before[0], spare[0] - before[0], before[1], spare[1] - before[1]
                pixels = functional.pad(pixels - colour, sides) + colour
                offset = offset + before
            elif isinstance(step, stock.ReverseImageChannels):
                pixels = pixels[:, [2, 1, 0]]
            elif isinstance(step, stock.StandardizeImage):
                pixels = pixels / step.max_value
            elif isinstance(step, stock.NormalizeImage):
                mean, std = (torch.from_numpy(v).reshape(-1, 1, 1) for v in (step.mean, step.std))
                pixels = (pixels - mean) / std
        return pixels, scale.float(), offset.float()
