"""Build the model that a checkpoint holds, with the steps that `predict` applies."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from super_gradients.training import models
from super_gradients.training.models.detection_models.pp_yolo_e import PPYoloEPostPredictionCallback
from super_gradients.training.processing.processing import ComposeProcessing, Processing

from checkrail.core.errors import CheckrailError
from checkrail.core.io.files import reading
from checkrail.core.options import Options
from checkrail.super_gradients import codes
from checkrail.super_gradients.boxes.limits import prediction_limits
from checkrail.super_gradients.exporting.detector import KNOWN_STEPS
from checkrail.super_gradients.run.checkpoints import allow_numpy_values

MODELS = [f"yolo_nas_{size}" for size in "sml"] + [f"ppyoloe_{size}" for size in "smlx"]
_FIXED_SIZE_REMEDY = (
    "Validate with checked_yolo_val, or with transforms that end in DetectionPaddedRescale."
)


@dataclass(frozen=True)
class TrainedModel:
    network: torch.nn.Module
    classes: list[str]
    size: tuple[int, int]
    nms: PPYoloEPostPredictionCallback

    @property
    def steps(self) -> list[Processing]:
        return list(self.network.get_processing_params().processings)

    @classmethod
    def load(cls, path: Path, name: str) -> TrainedModel:
        with Options("export") as options:
            name = options.choice("--model", name.lower().replace("-", "_"), MODELS)
        checkpoint = _read(path)
        params = checkpoint["processing_params"]
        classes = [str(label) for label in params["class_names"]]
        network = models.get(name, _offline_arch_params(name), len(classes)).eval()
        try:
            # Validation scored the moving average, if there is one.
            network.load_state_dict(checkpoint.get("ema_net", checkpoint["net"]))
        except RuntimeError as cause:
            problem = f"Its weights are not those of {name} with {len(classes):,} classes."
            remedy = "Give the --model that was trained. Its head needs one class for each name."
            raise _refusal(path, problem, remedy) from cause
        network.set_dataset_processing_params(**params)
        limits = {key: params.get(key, usual) for key, usual in prediction_limits(0).items()}
        nms = PPYoloEPostPredictionCallback(
            score_threshold=0, nms_threshold=params.get("iou", 0.7), **limits
        )
        return cls(network, classes, _input_size(path, network.get_processing_params()), nms)


def _offline_arch_params(name: str) -> dict[str, Any]:
    """PP-YOLOE would download its backbone's weights."""
    if not name.startswith("ppyoloe"):
        return {}
    # Stock replaces the whole section, so it has to be given in full.
    backbone = models.get_arch_params(f"{name}_arch_params")["backbone"]
    return {"backbone": {**backbone, "pretrained_weights": None}}


def _read(path: Path) -> dict[str, Any]:
    allow_numpy_values()
    remedy = "Give a checkpoint that SuperGradients' trainer wrote, such as ckpt_best.pth."
    try:
        with reading(path):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except CheckrailError:
        raise
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as cause:
        problem = "It is cut short, is no checkpoint, or holds objects that torch does not trust."
        raise _refusal(path, problem, remedy) from cause
    for key in ("net", "processing_params"):
        if not isinstance(checkpoint, dict) or key not in checkpoint:
            raise _refusal(path, f"It has no {key}.", f"{remedy} {_FIXED_SIZE_REMEDY}")
    return checkpoint


def _input_size(path: Path, processing: ComposeProcessing) -> tuple[int, int]:
    for step in processing.processings:
        if type(step) not in KNOWN_STEPS:
            problem = f"It prepares images with {type(step).__name__}, which cannot be exported."
            raise _refusal(path, problem, _FIXED_SIZE_REMEDY)
    size = processing.infer_image_input_shape()
    if size is None:
        raise _refusal(path, "Its validation brought images to no fixed size.", _FIXED_SIZE_REMEDY)
    return size


def _refusal(path: Path, problem: str, remedy: str) -> CheckrailError:
    return codes.BAD_CHECKPOINT.refusal(place=path, problem=problem, remedy=remedy)
