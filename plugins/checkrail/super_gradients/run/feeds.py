"""What a model is fed: the order of the channels, their scale, and the classes' numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from super_gradients.common.factories.processing_factory import ProcessingFactory
from super_gradients.training.processing import processing
from super_gradients.training.transforms import transforms

from checkrail.core.findings import quoted
from checkrail.super_gradients import codes

_OF_PIXELS = (
    transforms.DetectionRGB2BGR,
    transforms.DetectionStandardize,
    transforms.DetectionNormalize,
)


@dataclass(frozen=True)
class Feed:
    owner: str
    pixels: str | None
    """None where they are not known."""

    classes: Sequence[str]

    @classmethod
    def of_dataset(cls, owner: str, dataset: Any) -> Feed:
        steps = getattr(dataset, "transforms", None)
        classes = list(map(str, getattr(dataset, "classes", ())))
        if not isinstance(steps, list) or not all(map(_is_known, steps)):
            return cls(owner, None, classes)
        # A dataset reads BGR, where `predict` is given RGB.
        listed = [processing.ReverseImageChannels()]
        for step in steps:
            if isinstance(step, _OF_PIXELS):
                listed += map(ProcessingFactory().get, step.get_equivalent_preprocessing())
        return cls(owner, _pixels(listed), classes)

    @classmethod
    def of_checkpoint(cls, owner: str, params: Mapping[str, Any]) -> Feed:
        """`params` are its `processing_params`."""
        given = params.get("image_processor")
        steps = getattr(ProcessingFactory().get(given), "processings", None)
        names = params.get("class_names")
        classes = [] if names is None else list(map(str, names))
        return cls(owner, None if steps is None else _pixels(steps), classes)

    def require_like(self, other: Feed, *, same_names: bool = False) -> None:
        """Classes may be renamed, unless `same_names`. No name may move to another number."""
        if self.pixels and other.pixels and self.pixels != other.pixels:
            raise codes.PIXELS_DIFFER.refusal(
                place=self.owner,
                problem=f"Its pixels are {self.pixels}, but those of {other.owner} {other.pixels}.",
                remedy="Give all loaders the same `pixels`, or the same transforms of colour.",
                value=self.pixels,
            )
        pairs = zip(self.classes, other.classes, strict=False)
        differs = any(own != its and (same_names or own in other.classes) for own, its in pairs)
        if differs:
            raise codes.CLASSES_DIFFER.refusal(
                place=self.owner,
                problem=f"Its classes are {quoted(self.classes)}, "
                f"but those of {other.owner} {quoted(other.classes)}.",
                remedy="Give the same classes in the same order, or start another experiment.",
                value=self.classes,
            )


def _is_known(step: Any) -> bool:
    if isinstance(step, transforms.DetectionRGB2BGR):
        return step.prob >= 1
    module = type(step).__module__
    return module.startswith("super_gradients.") and "Albumentations" not in type(step).__name__


def _pixels(steps: Sequence[Any]) -> str:
    is_rgb, top, further = True, 255.0, ""
    for step in steps:
        if isinstance(step, processing.ReverseImageChannels):
            is_rgb = not is_rgb
        elif isinstance(step, processing.StandardizeImage):
            top /= step.max_value
        elif isinstance(step, processing.NormalizeImage):
            mean, spread = (np.ravel(v).round(3).tolist() for v in (step.mean, step.std))
            further = f", less {mean} and divided by {spread}"
    return f"{'RGB' if is_rgb else 'BGR'} from 0 to {top:g}{further}"
