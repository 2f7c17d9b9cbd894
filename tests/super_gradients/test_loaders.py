import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from super_gradients.common.environment.cfg_utils import load_dataset_params
from super_gradients.common.factories.processing_factory import ProcessingFactory
from super_gradients.training.dataloaders import dataloaders
from super_gradients.training.processing.processing import get_pretrained_processing_params
from super_gradients.training.transforms.transforms import DetectionPaddedRescale

import checkrail
import sample_data
from checkrail.super_gradients import (
    CheckedYoloDataset,
    RepeatFactorSampler,
    checked_yolo_train,
    checked_yolo_val,
    load_image,
)
from helpers import refused

SMALL = {"batch_size": 4, "num_workers": 0}
YAML = {"data_yaml": "data/data.yaml", "input_dim": [96, 96]}


@pytest.fixture(autouse=True)
def data():
    return sample_data.shapes(Path("data"), train=8, valid=2, size=96)


@pytest.mark.parametrize(
    ("split", "ours"), [("train", checked_yolo_train), ("val", checked_yolo_val)]
)
def test_settings_and_validation_samples_equal_those_of_stocks_helper(split, ours):
    # One image, as stock's order of files is the file system's.
    sample_data.shapes(Path("one"), train=1, valid=0)
    params = {
        "data_dir": "one",
        "images_dir": "train/images",
        "labels_dir": "train/labels",
        "classes": ["r", "g", "b"],
        "input_dim": [96, 96],
    }
    results = []
    for helper in (ours, getattr(dataloaders, f"coco_detection_yolo_format_{split}")):
        loader = helper(dict(params), {"batch_size": 1})
        settings = loader.batch_size, loader.num_workers, loader.drop_last, loader.pin_memory
        sample = loader.dataset[0] if split == "val" else None
        results.append([sample, settings, loader.dataset.classes])
    np.testing.assert_equal(*results)


def test_stocks_helper_ignores_the_checked_dataset():
    params = {"data_dir": "data", "images_dir": "train/images", "labels_dir": "train/labels"}
    named = {"dataset": "CheckedYoloDataset"}
    stock = dataloaders.coco_detection_yolo_format_train(dict(params), dict(named))
    assert not isinstance(stock.dataset, CheckedYoloDataset)
    assert isinstance(checked_yolo_train(params, named).dataset, CheckedYoloDataset)


def test_a_recipe_names_them_over_stocks_own_defaults():
    checkrail.register("super_gradients")
    stock = load_dataset_params("coco_detection_yolo_format_base_dataset_params")
    params = {**stock.train_dataset_params, "data_yaml": "data/data.yaml"}
    loader = dataloaders.get("checked_yolo_train", params, stock.train_dataloader_params)
    assert loader.dataset.classes == list(sample_data.COLOURS)
    assert type(loader.sampler) is RepeatFactorSampler
    assert type(loader.collate_fn).__name__ == "CheckedDetectionCollateFN"


def test_the_callers_parameters_stay_as_they_were():
    given = (
        dict(YAML),
        {**SMALL, "sampler": {"RepeatFactorSampler": {"seed": 3}}, "min_samples": 50},
    )
    before = copy.deepcopy(given)
    sampler = checked_yolo_train(*given).sampler
    assert (given, sampler.seed, len(sampler)) == (before, 3, 50)


def test_the_sampler_can_be_left_out_and_background_images_are_kept(data):
    (data / "train/labels/001.txt").write_text("")
    loader = checked_yolo_train(YAML, {**SMALL, "sampler": None})
    assert type(loader.sampler) is torch.utils.data.RandomSampler
    assert sum(len(images) for images, _ in loader) == 8
    assert len(checked_yolo_train({**YAML, "ignore_empty_annotations": True}).dataset) == 7


def test_own_transforms_without_a_format_still_give_stocks_targets():
    own = {**YAML, "transforms": [DetectionPaddedRescale((96, 96))]}
    (ours,), (usual,) = checked_yolo_val(own, SMALL), checked_yolo_val(YAML, SMALL)
    torch.testing.assert_close(ours[1].float(), usual[1].float())


def test_names_as_a_map_and_folders_beside_a_data_yaml():
    params = {"data_dir": "data", "split": "valid", "classes": {1: "b", 0: "a", 2: "c"}}
    assert checked_yolo_val(params).dataset.classes == ["a", "b", "c"]
    with refused("bad-option", "data_dir: 'elsewhere' conflicts with data_yaml"):
        checked_yolo_val({**YAML, "data_dir": "elsewhere"})


@pytest.mark.parametrize("sampler", ["RepeatFactorSampler", None])
def test_fewer_images_than_a_batch_still_train(sampler):
    loader = checked_yolo_train(YAML, {"batch_size": 16, "num_workers": 0, "sampler": sampler})
    assert [len(images) for images, _ in loader] == [10 if sampler else 8]


def test_validation_keeps_a_box_that_is_under_a_pixel(data):
    (data / "valid/labels/001.txt").write_text("0 0.5 0.5 0.005 0.3")
    assert len(checked_yolo_val(YAML, SMALL).dataset[0][1]) == 1


def test_pixels_for_the_coco_weights_are_what_their_own_predict_gives():
    params = YAML | {"input_dim": [640, 640], "pixels": "rgb_0_1"}
    Image.new("RGB", (640, 640), (250, 120, 10)).save("data/valid/images/001.png")
    photo, dataset = load_image("data/valid/images/001.png"), checked_yolo_val(params).dataset
    for settings in (
        get_pretrained_processing_params("yolo_nas_s", "coco"),
        dataset.get_dataset_preprocessing_params(),
    ):
        given, _ = ProcessingFactory().get(settings["image_processor"]).preprocess_image(photo)
        np.testing.assert_allclose(dataset[0][0][:, 9:-9, 9:-9], given[:, 9:-9, 9:-9])
    image, _ = checked_yolo_train(YAML | {"pixels": "rgb_0_1"}).dataset[0]
    assert 0.2 < image.max() <= 1
    with refused("bad-option", "DetectionRGB2BGR"):
        checked_yolo_val(params | {"transforms": [DetectionPaddedRescale(96)]})
