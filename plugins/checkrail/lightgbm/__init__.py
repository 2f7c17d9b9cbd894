"""Custom LightGBM objectives that are as fast and as complete as the built-in ones."""

from checkrail.lightgbm.framework import FRAMEWORK

__getattr__, __all__ = FRAMEWORK.lazy_exports(__name__, __file__)
