"""A checked loss and a balanced sampler for SuperGradients' detectors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from checkrail.core.discovery import Framework, Kind

if TYPE_CHECKING:
    from checkrail.super_gradients.callbacks import SamplerEpochCallback
    from checkrail.super_gradients.collate import CheckedDetectionCollateFN
    from checkrail.super_gradients.dataset import CheckedYoloDataset
    from checkrail.super_gradients.loaders import (
        balanced_roboflow_train,
        checked_yolo_train,
        checked_yolo_val,
    )
    from checkrail.super_gradients.loss import CheckedPPYoloELoss
    from checkrail.super_gradients.sampler import RepeatFactorSampler
    from checkrail.super_gradients.scheduler import PiecewiseLinearLRScheduler

__all__ = [
    "CheckedDetectionCollateFN",
    "CheckedPPYoloELoss",
    "CheckedYoloDataset",
    "PiecewiseLinearLRScheduler",
    "RepeatFactorSampler",
    "SamplerEpochCallback",
    "balanced_roboflow_train",
    "checked_yolo_train",
    "checked_yolo_val",
]

_REGISTRATION = f"{__name__}.registration"

FRAMEWORK = Framework(
    module="super_gradients",
    install_hint="Install checkrail with the extra [super-gradients], on Python 3.10.",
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

__getattr__ = FRAMEWORK.exporter(
    __name__,
    {
        "CheckedDetectionCollateFN": "collate",
        "CheckedPPYoloELoss": "loss",
        "CheckedYoloDataset": "dataset",
        "PiecewiseLinearLRScheduler": "scheduler",
        "RepeatFactorSampler": "sampler",
        "SamplerEpochCallback": "callbacks",
        "balanced_roboflow_train": "loaders",
        "checked_yolo_train": "loaders",
        "checked_yolo_val": "loaders",
    },
)
