"""PP-YOLOE's real head on a backbone that trains in seconds."""

from super_gradients.training.models.detection_models.pp_yolo_e.pp_yolo_head import PPYOLOEHead
from torch import nn


def _block(inputs, outputs, stride):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class SmallDetector(nn.Module):
    def __init__(self, classes, width=32):
        super().__init__()
        stem = [_block(3, 16, 2), _block(16, width, 2), _block(width, width, 2)]
        first = nn.Sequential(*stem, _block(width, width, 1))
        self.stages = nn.ModuleList([first, _block(width, width, 2), _block(width, width, 2)])
        self.head = PPYOLOEHead(num_classes=classes, in_channels=(width,) * 3)

    def forward(self, images):
        levels = [images / 255]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        return self.head(levels[:0:-1])
