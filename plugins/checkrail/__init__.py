"""Plugins that keep SuperGradients, detectron2, LightGBM and NeMo training on the rails."""

from checkrail.core.discovery import register

__all__ = ["register"]
