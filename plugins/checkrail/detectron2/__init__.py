"""One checked, memory-mapped copy of a detectron2 dataset for every worker and rank."""

from checkrail.detectron2.framework import FRAMEWORK

__getattr__, __all__ = FRAMEWORK.lazy_exports(
    __name__, __file__, torch_only=("PlainIndexSampler", "SerializedList")
)
