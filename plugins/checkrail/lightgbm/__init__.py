"""Custom LightGBM objectives that are as fast and as complete as the built-in ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

from checkrail.core.discovery import Framework, Kind

if TYPE_CHECKING:
    from checkrail.lightgbm.checks.preflight import preflight
    from checkrail.lightgbm.chunked import ChunkedObjective
    from checkrail.lightgbm.classifier import Classifier
    from checkrail.lightgbm.dask_classifier import DaskClassifier
    from checkrail.lightgbm.objectives import objective
    from checkrail.lightgbm.regressor import Regressor
    from checkrail.lightgbm.training import cv, train

__all__ = [
    "ChunkedObjective",
    "Classifier",
    "DaskClassifier",
    "Regressor",
    "cv",
    "objective",
    "preflight",
    "train",
]

FRAMEWORK = Framework(
    module="lightgbm",
    install_hint="Install checkrail with the extra [lightgbm].",
    kinds={
        "objectives": Kind("objective: {name}"),
        "schedulers": Kind("learning_rate: {{name: {name}, ...}}"),
    },
)

__getattr__ = FRAMEWORK.exporter(
    __name__,
    {
        "ChunkedObjective": "chunked",
        "cv": "training",
        "objective": "objectives",
        "train": "training",
        "preflight": "checks.preflight",
        "Classifier": "classifier",
        "Regressor": "regressor",
        "DaskClassifier": "dask_classifier",
    },
)
