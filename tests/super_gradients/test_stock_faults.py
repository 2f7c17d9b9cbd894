"""What stock does where checkrail does otherwise. A failure means a workaround is obsolete."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from super_gradients.common.exceptions.dataset_exceptions import EmptyDatasetException
from super_gradients.training.datasets import YoloDarknetFormatDetectionDataset
from super_gradients.training.datasets.samplers import ClassBalancedSampler
from super_gradients.training.datasets.samplers.distributed_sampler_wrapper import (
    DistributedSamplerWrapper,
)

GOOD = "0 0.5 0.5 0.2 0.2\n"


def dataset(*labels, **options):
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for number, text in enumerate(labels):
        Image.new("RGB", (64, 64)).save(f"images/{number}.jpg")
        Path(f"labels/{number}.txt").write_text(text)
    return YoloDarknetFormatDetectionDataset(".", "images", "labels", ["a", "b"], **options)


@pytest.mark.parametrize(
    "line", ["1.0 0.3 0.3 0.2 0.2", "7 0.3 0.3 0.2 0.2", "1 200 200 10 10", "1 nan 0.3 0.2 0.2"]
)
def test_a_box_vanishes(line):
    assert len(dataset(GOOD + line)[0][1]) == 1


def test_a_background_image_is_dropped():
    assert len(dataset(GOOD, "")) == 1


def test_polygons_leave_nothing():
    with pytest.raises(EmptyDatasetException):
        dataset("0 0.3 0.2 0.7 0.2 0.7 0.3")


def test_class_ids_to_ignore_is_not_applied():
    assert len(dataset(GOOD + "1 0.3 0.3 0.2 0.2", class_ids_to_ignore=[1])[0][1]) == 2


def test_repeat_factors_run_away():
    data = dataset(*[GOOD] * 99, "1 0.3 0.3 0.2 0.2")
    torch.manual_seed(0)
    assert max(Counter(ClassBalancedSampler(data, None, 2.5, 3)).values()) > 95
    assert not np.isfinite(ClassBalancedSampler(data, None, 25, 12).weights.numpy()).all()


def test_ranks_share_images():
    data = dataset(*[GOOD] * 50, *["1 0.3 0.3 0.2 0.2"] * 50)
    torch.manual_seed(0)
    first, second = (
        set(DistributedSamplerWrapper(ClassBalancedSampler(data), 2, rank)) for rank in (0, 1)
    )
    assert len(first & second) > 5
