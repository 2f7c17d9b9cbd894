import copy

import numpy as np
import pytest
import torch
from super_gradients.common.environment.device_utils import device_config
from super_gradients.training.datasets.data_formats import ConcatenatedTensorFormatConverter
from super_gradients.training.datasets.data_formats.default_formats import (
    DEFAULT_CONCATENATED_TENSOR_FORMATS as FORMATS,
)
from super_gradients.training.utils.collate_fn import DetectionCollateFN

from checkrail.super_gradients import CheckedDetectionCollateFN
from helpers import refused

ROWS = np.array([[2, 50, 20, 40, 10], [0, 15.5, 30, 9, 20]], np.float32)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(64, 96, 3), (3, 64, 96)])
def test_every_format_is_converted_back_from_what_stock_makes_of_it(name, shape):
    rows = ConcatenatedTensorFormatConverter(FORMATS["LABEL_CXCYWH"], FORMATS[name], (64, 96))(ROWS)
    batch = [(np.zeros(shape, np.uint8), []), (np.zeros(shape, np.uint8), rows)]
    for given in (name, copy.deepcopy(FORMATS[name])):
        targets = CheckedDetectionCollateFN(target_format=given)(batch)[1]
        np.testing.assert_allclose(targets, np.insert(ROWS, 0, 1, axis=1), atol=1e-4)


def test_targets_that_a_transform_has_converted_already_are_refused():
    with refused("swapped-layout", "is not XYXY_LABEL", "output_format"):
        CheckedDetectionCollateFN("XYXY_LABEL")(
            [(np.zeros((64, 96, 3)), ROWS * [1, 1, 1, 0.01, 1])]
        )


@pytest.mark.parametrize(
    ("device", "option", "kept"),
    [("cpu", None, False), ("cuda:1", None, True), ("cpu", True, True), ("cuda", False, False)],
)
def test_channels_last_is_kept_for_a_gpu(device, option, kept, monkeypatch):
    # The public setter refuses a GPU that is not there.
    monkeypatch.setattr(device_config, "_device", device)
    batch = [(np.zeros((8, 6, 3), np.uint8), ROWS)] * 2
    ours = CheckedDetectionCollateFN(channels_last=option)(batch)[0]
    assert (ours.stride() == DetectionCollateFN()(batch)[0].stride()) == kept


def test_collated_images_are_contiguous_and_equal_stock():
    batch = [
        (
            np.random.default_rng(n).integers(0, 255, (8, 6, 3), np.uint8),
            np.ones((n, 5), np.float32),
        )
        for n in range(3)
    ]
    ours, stock = CheckedDetectionCollateFN(channels_last=False)(batch), DetectionCollateFN()(batch)
    assert (ours[0].is_contiguous(), stock[0].is_contiguous()) == (True, False)
    assert all(map(torch.equal, ours, stock))


def test_the_image_index_does_not_wrap():
    batch = [(np.zeros((2, 2, 3)), np.ones((1, 5), np.uint8))] * 300
    assert DetectionCollateFN()(batch)[1][-1, 0] == 43
    assert CheckedDetectionCollateFN()(batch)[1][-1, 0] == 299


@pytest.mark.parametrize("empty", [[], np.array([]), np.zeros((0, 5)), torch.zeros(0)])
def test_empty_labels_of_any_shape(empty):
    image = np.zeros((4, 4, 3))
    assert CheckedDetectionCollateFN()([(image, empty)])[1].shape == (0, 6)
    assert CheckedDetectionCollateFN()([(image, empty), (image, [[2] * 5])])[1].tolist() == [
        [1] + [2] * 5
    ]


def test_images_of_two_sizes():
    with refused("image-shape", "image 1", "DetectionPaddedRescale"):
        CheckedDetectionCollateFN()([(np.zeros((4, 4, 3)), []), (np.zeros((4, 5, 3)), [])])


def test_pixels_given_as_fractions_are_refused():
    with refused("target-not-normalized", "it is in pixels"):
        CheckedDetectionCollateFN("LABEL_NORMALIZED_CXCYWH")([(np.zeros((64, 96, 3)), ROWS)])
