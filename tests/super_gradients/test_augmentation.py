"""Painted objects, whose pixels tell where each box should be."""

import gc
import pickle
import random
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from super_gradients.training.dataloaders import dataloaders
from super_gradients.training.datasets import YoloDarknetFormatDetectionDataset
from super_gradients.training.transforms import transforms as stock
from super_gradients.training.utils.callbacks import PhaseContext, YoloXTrainingStageSwitchCallback
from torch.utils.data import DataLoader, Subset

from checkrail.super_gradients import (
    CheckedDetectionCollateFN,
    CheckedYoloDataset,
    RepeatFactorSampler,
    checked_yolo_train,
    checked_yolo_val,
)
from checkrail.super_gradients.augmentation.recycling import empty_floats
from checkrail.super_gradients.pixels import resized_images
from helpers import cli, refused

FOLDERS = {"data_dir": ".", "images_dir": "images", "labels_dir": "labels"}
PLACE = FOLDERS | {"classes": ["blue", "green", "red"]}
ONE_PROCESS = {"batch_size": 4, "num_workers": 0}
# A pure colour keeps this much more in its own channel after HSV and half of a mixup.
VIVID = 70


def paint(labels, shapes=((96, 128),), suffix="png", thin=False, seed=0):
    """One rectangle on black in each image. Its class is the channel that it fills."""
    rng = np.random.default_rng(seed)
    for folder in ("images", "labels"):
        Path(folder).mkdir(exist_ok=True)
    for number, label in enumerate(labels):
        height, width = shapes[number % len(shapes)]
        shares = rng.permutation([0.8, 0.035]) if thin else rng.uniform(0.15, 0.6, 2)
        w, h = (shares * [width, height]).astype(int)
        x, y = int(rng.integers(4, width - w - 3)), int(rng.integers(4, height - h - 3))
        image = np.zeros((height, width, 3), np.uint8)
        image[y : y + h, x : x + w, label] = 255
        cv2.imwrite(f"images/{number:03}.{suffix}", image)
        box = (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
        Path(f"labels/{number:03}.txt").write_text(" ".join(map(str, [label, *box])))


def seeded(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def faults(image, rows):
    """Of a channels-first image and its rows of class, cx, cy, w, h."""
    image, found = np.asarray(image), []
    height, width = image.shape[1:]
    for label in range(3):
        # Another object's colour may be blended in, so the least channel is the background.
        strength = image[label] - image.min(0)
        others = np.delete(image, label, 0).max(0) > image.min(0) + 20
        is_white = image.min(0) > 95
        own = [row[1:] for row in np.asarray(rows) if row[0] == label]
        boxes = [(x - w / 2, y - h / 2, x + w / 2, y + h / 2) for x, y, w, h in own]
        covered = np.zeros((height, width), bool)
        for x1, y1, x2, y2 in boxes:
            area = np.s_[max(int(y1) - 2, 0) : int(y2) + 3, max(int(x1) - 2, 0) : int(x2) + 3]
            covered[area] = True
            ys, xs = np.nonzero((strength > 25)[area] | is_white[area] & others[area])
            spans = (np.ptp(xs) + 3, np.ptp(ys) + 3) if len(xs) else (0, 0)
            if min(x2 - x1, y2 - y1) > 6 and min(spans / np.array([x2 - x1, y2 - y1])) < 0.8:
                found.append(f"the box {x1, y1, x2, y2} is not filled by class {label}")
        bare = ((strength > VIVID) & ~covered).astype(np.uint8)
        _, parts, sizes, _ = cv2.connectedComponentsWithStats((strength > VIVID).astype(np.uint8))
        for part, (x, y, w, h, _) in enumerate(sizes[1:], 1):
            is_whole = x > 0 and y > 0 and x + w < width and y + h < height
            is_clear = min(w, h) > 4 if is_whole else w * h > 0.3 * width * height
            if is_clear and bare[parts == part].any():
                found.append(f"class {label} at {x, y, w, h} has no box")
    return found


def drawn_transforms(draw, size):
    affine = {
        "degrees": draw.choice([0, 10, 30]),
        "translate": draw.choice([0.1, 0.25]),
        "scales": draw.choice([[0.1, 2], [0.5, 1.5], [0.2, 0.3]]),
        "shear": draw.choice([0, 2]),
        "target_size": draw.choice([size, None]),
        "filter_box_candidates": True,
    }
    mixup = {"input_dim": draw.choice([size, None]), "mixup_scale": [0.5, 1.5], "prob": 0.7}
    steps = [
        {"DetectionMosaic": {"input_dim": size, "prob": draw.choice([0.5, 1])}},
        {"DetectionRandomAffine": affine},
        {"DetectionMixup": mixup},
        {"DetectionHSV": {"prob": 1, "hgain": 2, "sgain": 20, "vgain": 20}},
        {"DetectionHorizontalFlip": {"prob": 0.5}},
    ]
    chosen = [step for step in steps if draw.random() < 0.75]
    # A warp that keeps a mosaic's size would have its limits in other pixels than the batch's.
    if steps[0] in chosen:
        affine["target_size"] = size
    return [*chosen, {"DetectionPaddedRescale": {"input_dim": size}}]


def logged_shares(text):
    rows = re.findall(r"^(blue|green|red) .* (\S+)%$", text, re.MULTILINE)
    return np.array([float(dict(rows)[name]) for name in PLACE["classes"]]) / 100


@pytest.mark.parametrize("seed", range(24))
def test_boxes_cover_their_objects_and_classes_have_the_logged_shares(seed, caplog):
    draw = random.Random(seed)
    shapes = draw.choice([[(96, 128)], [(200, 120), (90, 90), (130, 400)], [(420, 560)]])
    paint([0] * 44 + [1] * 13 + [2] * 3, shapes, thin=seed % 4 == 3, seed=seed)
    size = draw.choice([[128, 128], [96, 192], [160, 96]])
    params = PLACE | {"input_dim": size, "cache_images": draw.random() < 0.5}
    if seed % 2:
        params["transforms"] = drawn_transforms(draw, size)
    sampler = {"RepeatFactorSampler": {"oversample_threshold": 0.7, "num_samples": 600}}
    with caplog.at_level("INFO"):
        loader = checked_yolo_train(
            params, {"batch_size": 20, "num_workers": draw.choice([0, 0, 2]), "sampler": sampler}
        )
    seeded(seed)
    found, labels = [], []
    for number, (images, targets) in enumerate(loader):
        assert list(images.shape[2:]) == size
        labels += targets[:, 1].int().tolist()
        for index, image in enumerate(images if number < 5 else ()):
            found += faults(image, targets[targets[:, 0] == index, 1:])
    assert found == []
    logged = logged_shares(caplog.text)
    assert logged[2] > 2 * 3 / 60
    np.testing.assert_allclose(np.bincount(labels) / len(labels), logged, atol=0.05)


def test_the_same_checks_find_stocks_three_faults(caplog):
    paint([0] * 44 + [1] * 13 + [2] * 3)
    seeded(0)

    def stock_set(size):
        params = PLACE | {"input_dim": size}
        return dataloaders.coco_detection_yolo_format_train(params, dict(ONE_PROCESS)).dataset

    square = stock_set([128, 128])
    assert any("has no box" in fault for n in range(60) for fault in faults(*square[n]))
    assert all((stock_set([96, 192])[0][0][:, :, 48:] == 114).all() for _ in range(2))
    with caplog.at_level("INFO"):
        sampler = RepeatFactorSampler(square, oversample_threshold=0.7, num_samples=600)
    labels = np.concatenate([square[index][1][:, 0] for index in sampler])
    drawn = square.get_dataset_classes_information()[list(sampler), 2].mean()
    assert np.mean(labels == 2) < 0.09 < 0.12 < drawn
    # On stock's dataset, the sampler logs the thinner balance that is trained on.
    assert np.mean(labels == 2) == pytest.approx(logged_shares(caplog.text)[2], abs=0.015)


@pytest.mark.parametrize("seed", range(20))
def test_the_default_pipeline_gives_stocks_picture_from_the_same_random_numbers(seed):
    # One image, as stock's order of files is the file system's.
    paint([0], [(150, 200)], seed=seed)
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    cv2.imwrite("images/000.png", cv2.resize(colours, (200, 150)))
    samples = []
    for helper in (checked_yolo_train, dataloaders.coco_detection_yolo_format_train):
        dataset = helper(PLACE | {"input_dim": [160, 160]}, ONE_PROCESS | {"sampler": None}).dataset
        seeded(seed)
        samples.append(dataset[0])
    (image, boxes), (stock_image, stock_boxes) = samples
    assert (image.dtype, boxes.dtype) == (stock_image.dtype, stock_boxes.dtype)
    assert np.median(np.abs(image - stock_image)) <= 2
    for box in stock_boxes:
        is_cut = min(*(box[1:3] - box[3:] / 2), *(160 - box[1:3] - box[3:] / 2)) < 0.1
        assert is_cut or np.abs(boxes - box).max(1).min() < 0.01


@pytest.mark.parametrize("seed", range(10))
def test_colours_flips_and_padding_are_stocks_to_the_bit(seed):
    paint([0], [(150, 200)])
    cv2.imwrite(
        "images/000.png", np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)
    )
    samples = []
    for kind in (CheckedYoloDataset, YoloDarknetFormatDetectionDataset):
        steps = [
            stock.DetectionHSV(1, 60, 90, 90),
            stock.DetectionHorizontalFlip(0.5),
            stock.DetectionPaddedRescale((96, 160), pad_value=(1, 2, 3)),
        ]
        dataset = kind(**PLACE, transforms=steps)
        seeded(seed)
        samples.append(dataset[0])
    np.testing.assert_array_equal(samples[0][0], samples[1][0])
    np.testing.assert_allclose(samples[0][1], samples[1][1], atol=1e-4)


def test_a_users_own_transform_runs_and_may_write_into_its_image():
    class Darker(stock.DetectionHorizontalFlip):
        def apply_to_sample(self, sample):
            sample.image //= 2
            return sample

    paint([0])
    dataset = CheckedYoloDataset(**PLACE, transforms=[Darker(1)])
    assert [dataset[0][0].max() for _ in range(2)] == [127, 127]


def test_stocks_callback_still_closes_the_mosaic():
    paint([0, 1, 2])
    loader = checked_yolo_train(PLACE | {"input_dim": [96, 128]}, ONE_PROCESS)
    context = PhaseContext(epoch=1, train_loader=loader, criterion=torch.nn.Identity())
    YoloXTrainingStageSwitchCallback(1)(context)
    assert [loader.dataset[index][1][:, 0].tolist() for index in range(3)] == [[0], [1], [2]]


def test_a_flip_after_the_channels_are_moved_is_refused_where_stock_loses_the_box():
    paint([0])
    steps = [stock.DetectionPaddedRescale(128), stock.DetectionHorizontalFlip(1)]
    assert len(YoloDarknetFormatDetectionDataset(**PLACE, transforms=steps)[0][1]) == 0
    with refused("bad-option", "Move it before DetectionPaddedRescale"):
        CheckedYoloDataset(**PLACE, transforms=steps)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("cache", [True, False])
def test_a_mosaic_takes_no_image_from_outside_its_fold(workers, cache):
    paint([0] * 8 + [1] * 8)
    params = PLACE | {"input_dim": [64, 64], "cache_images": cache}
    dataset = checked_yolo_train(params, ONE_PROCESS).dataset
    folds = Subset(dataset, range(8)), Subset(dataset, range(8, 16))
    options = {"collate_fn": CheckedDetectionCollateFN(), "num_workers": workers}
    loaders = [DataLoader(fold, 4, sampler=RepeatFactorSampler(fold), **options) for fold in folds]
    for label, loader in enumerate(loaders):
        assert {int(found) for _, targets in loader for found in targets[:, 1]} == {label}


def resized(**options):
    dataset = checked_yolo_val(PLACE | {"input_dim": [64, 64]} | options).dataset
    return [dataset[index][0] for index in range(len(dataset))]


@pytest.mark.parametrize("room", [0, 30_000, 2**30])
def test_the_cache_changes_no_pixel_whatever_its_room_and_follows_the_files(room, monkeypatch):
    monkeypatch.setattr(resized_images, "MAX_BYTES", room)
    paint([0, 1, 2, 0, 1], [(96, 128), (300, 100)], "jpg")
    plain = resized(cache_images=False)
    assert not Path("cache").exists()
    np.testing.assert_equal([resized(), resized()], [plain, plain])
    (stored,) = Path("cache").rglob("pixels")
    assert stored.stat().st_size <= room
    paint([1, 1, 1, 1, 1], [(96, 128), (300, 100)], "jpg")
    np.testing.assert_equal(resized(), resized(cache_images=False))


def test_a_pickled_dataset_maps_the_cache_and_needs_no_file_and_outlives_it():
    paint([0, 1, 2], [(300, 400)])
    dataset = checked_yolo_val(PLACE | {"input_dim": [320, 320]}).dataset
    stored, expected = pickle.dumps(dataset), dataset[1]
    assert len(stored) < 100_000
    Path("images").rename("away")
    np.testing.assert_equal(pickle.loads(stored)[1], expected)
    Path("away").rename("images")
    del dataset
    gc.collect()
    cli("cache", "--clear")
    assert not list(Path("cache").rglob("pixels"))
    np.testing.assert_equal(pickle.loads(stored)[1], expected)


@pytest.mark.parametrize("side", [700, 1500])
def test_a_large_jpeg_decoded_small_keeps_its_box(side):
    paint([2], [(side, side + 333)], "jpg")
    steps = [stock.DetectionRandomAffine(0, 0, 0, 0, None), stock.DetectionPaddedRescale(160)]
    image, ((x1, y1, x2, y2, _),) = CheckedYoloDataset(**PLACE, input_dim=160, transforms=steps)[0]
    ys, xs = np.nonzero(image[2] - image[0] > 127)
    edges = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
    np.testing.assert_allclose(edges, (x1, y1, x2, y2), atol=1.3)


def test_a_subclass_that_reads_its_own_images_is_not_cached():
    class Inverted(CheckedYoloDataset):
        def _load_image(self, image_path):
            return 255 - super()._load_image(image_path)

    paint([0])
    plain, inverted = (kind(**PLACE)[0][0] for kind in (CheckedYoloDataset, Inverted))
    np.testing.assert_array_equal(inverted, 255 - plain)


def test_memory_is_used_again_only_when_nothing_holds_its_image():
    paint([0, 1, 2] * 4)
    loader = checked_yolo_train(PLACE | {"input_dim": [64, 64]}, ONE_PROCESS)
    # Only views are kept: of a sample, and of a batch.
    held = [torch.from_numpy(loader.dataset[0][0][1:])[0], next(iter(loader))[0][1].numpy()[2]]
    before = [view.tolist() for view in held]
    assert sum(len(images) for _ in range(4) for images, _ in loader) == 48
    assert [view.tolist() for view in held] == before

    empty_floats((7, 11)).fill(5)
    first, second = empty_floats((7, 11)), empty_floats((7, 11))
    assert (first == 5).all()
    assert not np.shares_memory(first, second)
