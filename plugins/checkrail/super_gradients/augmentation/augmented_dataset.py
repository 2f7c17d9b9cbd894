"""A `DetectionDataset` whose transforms keep each object's box and the sampler's balance."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from super_gradients.training.datasets.detection_datasets.detection_dataset import DetectionDataset
from super_gradients.training.transforms import transforms as stock
from super_gradients.training.transforms.detection import (
    AbstractDetectionTransform,
    DetectionLongestMaxSize,
    DetectionPadIfNeeded,
)
from super_gradients.training.transforms.detection import LegacyDetectionTransformMixin as Legacy

from checkrail.core.options import Options
from checkrail.super_gradients.augmentation import steps

_NEED_CHANNELS_LAST = (
    stock.DetectionMosaic,
    stock.DetectionRandomAffine,
    stock.DetectionMixup,
    stock.DetectionHSV,
    stock.DetectionHorizontalFlip,
    stock.DetectionVerticalFlip,
    stock.DetectionRandomRotate90,
    stock.DetectionRescale,
    stock.DetectionPadToSize,
    stock.DetectionPaddedRescale,
    DetectionLongestMaxSize,
    DetectionPadIfNeeded,
)
# Tries at an image that has boxes, before stock's even draw among those takes over.
_TRIES = 100
# Each worker keeps as many decoded images for reuse as fit into these bytes, within these bounds.
_RECENT_BYTES = 2**27
_LEAST_RECENT, _MOST_RECENT = 16, 128


class AugmentedDataset(DetectionDataset):
    """Put it first among the bases of a stock dataset's subclass."""

    _summed_draws: torch.Tensor | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recent: deque[dict[str, Any]] = deque()
        super().__init__(*args, **kwargs)
        _check_order(self.transforms)

    def follow_draws(self, draws: NDArray[np.float64]) -> None:
        """Have mosaic and mixup take their further images in proportion to `draws`.

        Stock takes them evenly, whatever the sampler does.
        https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/datasets/detection_datasets/detection_dataset.py
        """
        if self._summed_draws is None:
            self._summed_draws = torch.empty(len(self), dtype=torch.float64)
        # In shared memory, because a loader starts its workers before it starts its sampler.
        self._summed_draws.share_memory_().copy_(torch.from_numpy(np.cumsum(draws)))
        self._recent.clear()

    def is_cached(self, sample: Mapping[str, Any]) -> bool:
        """Whether the image of these annotations is at hand without decoding it."""
        return False

    def get_sample(self, index: int, ignore_empty_annotations: bool = False) -> dict[str, Any]:
        sample = super().get_sample(index, ignore_empty_annotations)
        if not self.is_cached(sample) and further_images(self.transforms):
            self._recent.append(deepcopy(sample))
            room = min(max(_RECENT_BYTES // sample["image"].nbytes, _LEAST_RECENT), _MOST_RECENT)
            while len(self._recent) > room:
                self._recent.popleft()
        return sample

    def get_random_sample(self, ignore_empty_annotations: bool = False) -> dict[str, Any]:
        """In place of an image that would have to be decoded, one that just was is reused.

        Those were drawn by the same weights, so the classes keep their shares.
        """
        skips = self.ignore_empty_annotations
        for _ in range(_TRIES):
            index = self._random_index()
            is_cached = self.is_cached(self._get_sample_annotations(index, skips))
            if is_cached or len(self._recent) < _LEAST_RECENT:
                sample = self.get_sample(index, skips)
            else:
                sample = deepcopy(random.choice(self._recent))
            if len(sample["target"]) or not ignore_empty_annotations:
                return sample
        return super().get_random_sample(ignore_empty_annotations)

    def _random_index(self) -> int:
        if self._summed_draws is None:
            return random.randint(0, len(self) - 1)
        summed = self._summed_draws.numpy()
        index = int(summed.searchsorted(random.random() * summed[-1], "right"))
        return min(index, len(self) - 1)

    def apply_transforms(self, sample: dict[str, Any]) -> dict[str, Any]:
        current = Legacy.convert_input_dict_to_detection_sample(sample)
        final_format = None
        for transform, following in pairwise([*self.transforms, None]):
            further = self._get_additional_inputs_for_transform(transform)
            current.additional_samples = [
                Legacy.convert_input_dict_to_detection_sample(each) for each in further
            ]
            current = steps.apply(transform, current, following, self.input_dim)
            if isinstance(transform, stock.DetectionTargetsFormatTransform):
                final_format = transform
        result = Legacy.convert_detection_sample_to_dict(current, "crowd_target" in sample)
        if final_format is not None:
            result = final_format(result)
        return result


def further_images(transforms: Sequence[AbstractDetectionTransform]) -> float:
    """How many images mosaic and mixup add to a sample, on average."""
    images = 0.0
    for transform in transforms:
        if isinstance(transform, stock.DetectionMosaic) and transform.enable_mosaic:
            images += 3 * min(transform.prob, 1)
        elif isinstance(transform, stock.DetectionMixup) and transform.enable_mixup:
            images += min(transform.prob, 1)
    return images


def _check_order(transforms: Sequence[AbstractDetectionTransform]) -> None:
    """Refuse a step that needs the channels last, after one that has put them first.

    Stock would take the three channels for rows, and clip every box to 3 pixels.
    """
    moved_by = None
    with Options("transforms") as options:
        for transform in transforms:
            name = type(transform).__name__
            if moved_by is not None and isinstance(transform, _NEED_CHANNELS_LAST):
                options.refuse(
                    name,
                    moved_by,
                    problem=f"It comes after {moved_by}, which puts the channels first.",
                    remedy=f"Move it before {moved_by}.",
                )
            if isinstance(transform, stock.DetectionPaddedRescale) and transform.swap[0] == 2:
                moved_by = name
            if isinstance(transform, stock.DetectionImagePermute):
                moved_by = name if transform.dims[0] == 2 else None
