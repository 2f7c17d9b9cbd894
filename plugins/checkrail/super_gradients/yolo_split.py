"""Where a pickled `CheckedYoloDataset` may say that its samples' class is."""

from checkrail.super_gradients.yolo.splits import Sample

__all__ = ["Sample"]
