"""What a model is fed: the order of the channels, their scale, and the classes' numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from super_gradients.common.factories.processing_factory import ProcessingFactory
from super_gradients.training.processing import processing
from super_gradients.training.transforms import transforms
from super_gradients.training.utils.utils import unwrap_model
from torch import nn
from torch.utils.data import Dataset

from checkrail.core.findings import quoted
from checkrail.super_gradients import codes
from checkrail.super_gradients.balance.dataset_classes import parts_of

_SAME_PIXELS = "Give all loaders the same `pixels`, or the same transforms of colour."
_OF_PIXELS = (
    transforms.DetectionRGB2BGR,
    transforms.DetectionStandardize,
    transforms.DetectionNormalize,
)


@dataclass(frozen=True)
class Feed:
    """What a loader gives, or what a model was trained on. `owner` names it in messages."""

    owner: str
    pixels: str | None
    """None where they are not known."""

    classes: Sequence[str]
    image_bits: int | None = None

    @classmethod
    def of_dataset(cls, owner: str, dataset: Dataset) -> Feed:
        """The parts of a `ConcatDataset` that differ from each other count as unknown."""
        first, *others = (cls._of_part(owner, part) for part in parts_of(dataset))
        if any(other.pixels != first.pixels for other in others):
            first = replace(first, pixels=None)
        if any(other.classes != first.classes for other in others):
            first = replace(first, classes=[])
        return first

    @classmethod
    def _of_part(cls, owner: str, dataset: Dataset) -> Feed:
        steps = getattr(dataset, "transforms", None)
        classes = [str(name) for name in getattr(dataset, "classes", ())]
        image_bits = getattr(dataset, "image_bits", None)
        if not isinstance(steps, list) or not all(map(_is_known, steps)):
            return cls(owner, None, classes, image_bits)
        # A dataset reads BGR, where `predict` is given RGB.
        listed = [processing.ReverseImageChannels()]
        for step in steps:
            if isinstance(step, _OF_PIXELS):
                listed += map(ProcessingFactory().get, step.get_equivalent_preprocessing())
        return cls(owner, _pixels(listed), classes, image_bits)

    @classmethod
    def of_checkpoint(cls, owner: str, params: Mapping[str, Any]) -> Feed:
        """`params` are its `processing_params`."""
        names = params.get("class_names")
        classes = [] if names is None else [str(name) for name in names]
        processor = ProcessingFactory().get(params.get("image_processor"))
        steps = getattr(processor, "processings", None)
        if steps is None or not all(map(_is_known, steps)):
            return cls(owner, None, classes)
        return cls(owner, _pixels(steps), classes)

    @classmethod
    def of_model(cls, owner: str, model: nn.Module) -> Feed:
        # A model has no public way to tell its classes.
        attributes = vars(unwrap_model(model))
        params = {key: attributes.get(f"_{key}") for key in ("image_processor", "class_names")}
        return cls.of_checkpoint(owner, params)

    def require_pixels_of(self, other: Feed, remedy: str = _SAME_PIXELS) -> None:
        if self.pixels and other.pixels and self.pixels != other.pixels:
            raise codes.PIXELS_DIFFER.refusal(
                place=self.owner,
                problem=f"Its pixels are {self.pixels}, but those of {other.owner} {other.pixels}.",
                remedy=remedy,
                value=self.pixels,
            )
        if self.image_bits and other.image_bits and self.image_bits != other.image_bits:
            raise codes.PIXELS_DIFFER.refusal(
                place=self.owner,
                problem=(
                    f"It reads 16-bit files as {self.image_bits} bits, "
                    f"but {other.owner} as {other.image_bits}."
                ),
                remedy="Give all loaders the same `image_bits`.",
                value=self.image_bits,
            )

    def require_like(self, other: Feed, *, same_names: bool = False) -> None:
        """Classes may be renamed, unless `same_names`. No name may move to another number."""
        self.require_pixels_of(other)
        for own, theirs in zip(self.classes, other.classes, strict=False):
            if own != theirs and (same_names or own in other.classes):
                raise codes.CLASSES_DIFFER.refusal(
                    place=self.owner,
                    problem=f"Its classes are {quoted(self.classes)}, "
                    f"but those of {other.owner} {quoted(other.classes)}.",
                    remedy="Give the same classes in the same order, or start another experiment.",
                    value=self.classes,
                )


def _is_known(step: object) -> bool:
    """Whether we can tell what this transform, or step of `predict`, does to the pixels."""
    if isinstance(step, transforms.DetectionRGB2BGR):
        return step.prob >= 1
    module = type(step).__module__
    return module.startswith("super_gradients.") and "Albumentations" not in type(step).__name__


def _pixels(steps: Sequence[processing.Processing]) -> str:
    """In words, what these steps make of an RGB image from 0 to 255."""
    is_rgb, top, normalization = True, 255.0, ""
    for step in steps:
        if isinstance(step, processing.ReverseImageChannels):
            is_rgb = not is_rgb
        elif isinstance(step, processing.StandardizeImage):
            top /= step.max_value
        elif isinstance(step, processing.NormalizeImage):
            mean = np.ravel(step.mean).round(3).tolist()
            spread = np.ravel(step.std).round(3).tolist()
            normalization = f", less {mean} and divided by {spread}"
    order = "RGB" if is_rgb else "BGR"
    return f"{order} from 0 to {top:g}{normalization}"
