from pathlib import Path

import numpy as np
import torch

import sample_data
from checkrail.super_gradients import CheckedPPYoloELoss, CheckedYoloDataset, RepeatFactorSampler
from detection_batches import predictions
from helpers import unpickled


def test_pickled_plugins_work_as_new_ones_do():
    sample_data.shapes(Path("data"), train=2, valid=1)
    old = unpickled("super_gradients/plugins.pickle")
    dataset = CheckedYoloDataset("data", "train/images", "train/labels", 3)
    np.testing.assert_array_equal(old["dataset"][1][1], dataset[1][1])
    assert list(old["sampler"]) == list(RepeatFactorSampler(dataset))
    batch = predictions(classes=3), torch.tensor([[0.0, 10, 20, 90, 70, 2]])
    loss = CheckedPPYoloELoss(3, target_format="XYXY_LABEL")
    torch.testing.assert_close(old["loss"](*batch), loss(*batch))
