"""A checked loss and a balanced sampler for SuperGradients' detectors."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from checkrail.core.discovery import Framework, Kind

if TYPE_CHECKING:
    from checkrail.super_gradients.callbacks import CheckedEarlyStop, SamplerEpochCallback
    from checkrail.super_gradients.collate import CheckedDetectionCollateFN
    from checkrail.super_gradients.dataset import CheckedYoloDataset
    from checkrail.super_gradients.images import load_image
    from checkrail.super_gradients.loaders import (
        balanced_roboflow_train,
        checked_yolo_train,
        checked_yolo_val,
    )
    from checkrail.super_gradients.loss import CheckedPPYoloELoss
    from checkrail.super_gradients.metric import detection_metric
    from checkrail.super_gradients.sampler import RepeatFactorSampler
    from checkrail.super_gradients.scheduler import PiecewiseLinearLRScheduler

__all__ = [
    "CheckedDetectionCollateFN",
    "CheckedEarlyStop",
    "CheckedPPYoloELoss",
    "CheckedYoloDataset",
    "PiecewiseLinearLRScheduler",
    "RepeatFactorSampler",
    "SamplerEpochCallback",
    "balanced_roboflow_train",
    "checked_yolo_train",
    "checked_yolo_val",
    "detection_metric",
    "load_image",
]

_REGISTRATION = f"{__name__}.registration"

FRAMEWORK = Framework(
    module="super_gradients",
    install_hint=(
        "Install checkrail with the extra [super-gradients], and then run "
        "`pip install --no-deps super-gradients==3.7.1 data-gradients==0.3.2`."
    ),
    kinds={
        "losses": Kind("loss: {name}", f"{_REGISTRATION}:add_loss"),
        "samplers": Kind("sampler: {name}", f"{_REGISTRATION}:add_sampler"),
        "datasets": Kind("dataset: {name}", f"{_REGISTRATION}:add_dataset"),
        "collate_functions": Kind("collate_fn: {name}", f"{_REGISTRATION}:add_collate_function"),
        "schedulers": Kind("lr_mode: {name}", f"{_REGISTRATION}:add_scheduler"),
        "dataloaders": Kind(
            "train_dataloader or val_dataloader: {name}", f"{_REGISTRATION}:add_dataloader"
        ),
        "callbacks": Kind("phase_callbacks: [{name}]", f"{_REGISTRATION}:add_callback"),
        "resolvers": Kind("${{{name}:data.yaml}}", f"{_REGISTRATION}:add_resolver"),
    },
)

_export = FRAMEWORK.exporter(
    __name__,
    {
        "CheckedDetectionCollateFN": "collate",
        "CheckedEarlyStop": "callbacks",
        "CheckedPPYoloELoss": "loss",
        "CheckedYoloDataset": "dataset",
        "PiecewiseLinearLRScheduler": "scheduler",
        "RepeatFactorSampler": "sampler",
        "SamplerEpochCallback": "callbacks",
        "balanced_roboflow_train": "loaders",
        "checked_yolo_train": "loaders",
        "checked_yolo_val": "loaders",
        "detection_metric": "metric",
        "load_image": "images",
    },
)


def __getattr__(name: str) -> Any:
    value = _export(name)
    # A script that only predicts must be able to open its checkpoint too.
    import_module(f"{__name__}.run.checkpoints").allow_numpy_values()
    return value
