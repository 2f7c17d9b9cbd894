"""Faulty datasets and configs are refused before the first step, or train and score right."""

import random
import sys
from itertools import combinations, islice
from pathlib import Path

import numpy as np
import pytest
from detectron2.config import LazyConfig, instantiate
from detectron2.data import (
    DatasetCatalog,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from PIL import Image

import launch
import sample_data
from checkrail.core import CheckrailError
from checkrail.detectron2 import check_config, wrap_dataset
from checkrail.detectron2.checks import images as image_checks
from faulty_datasets import (
    FAULTS,
    IMAGE_FAULTS,
    IMAGES,
    MASK_FAULTS,
    NOISE,
    PLACED,
    config,
    image_of,
    learnt,
    register,
    rename,
    reverse_classes,
    scores,
    skipping,
    sound,
    turn,
)
from helpers import refused, run


def must_work(faults, task, classes, skips):
    """Whether nothing in the case stands in the way of a right run."""
    for split, fault in faults:
        is_skipped = skips and (split == "train" or fault in IMAGE_FAULTS)
        stops = {
            "reversed classes": ("train", fault) not in faults or ("test", fault) not in faults,
            "a class fewer": True,
            "an unused class 0": True,
            "another name": True,
            "a run-length mask": task == "polygon" and split == "train",
            "a keypoint fewer": task == "keypoints" and not is_skipped,
        }
        needs_it = fault in IMAGE_FAULTS or (
            fault in MASK_FAULTS and task in ("polygon", "bitmask")
        )
        if stops.get(fault, needs_it and not is_skipped):
            return False
    return True


PAIRS = random.Random(0).sample(list(combinations(PLACED, 2)), 90)
CASES = [()] * 12 + [(placed,) for placed in PLACED] * 3 + PAIRS


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_a_run_is_refused_at_the_start_or_trains_and_scores_100(seed):
    draw, faults = random.Random(seed), CASES[seed]
    contents = {split: sound(split) for split in ("train", "test")}
    # Renaming both sides, or renaming twice, would be no fault or another one.
    if len([fault for _, fault in faults if fault.startswith("another n")]) > 1:
        faults = faults[:1]
    for split, fault in sorted(faults, key=lambda placed: placed[1] != "another name"):
        if fault != "another case" or (split, "another name") not in faults:
            FAULTS[fault](contents[split])
    hows, skips = ["file", "function", "function and file"], draw.random() < 0.3
    serve = skipping if skips else wrap_dataset
    names = [serve(register(content, draw.choice(hows))) for content in contents.values()]
    task, classes = (
        draw.choice(["boxes", "polygon", "bitmask", "keypoints"]),
        draw.choice([3, 4, 80]),
    )
    cfg = config(*names, classes, task)
    try:
        loader = build_detection_train_loader(cfg)
    except CheckrailError:
        assert not must_work(faults, task, classes, skips)
        with pytest.raises(CheckrailError):
            check_config(cfg)
        return
    check_config(cfg)
    labels = learnt(loader, cfg, len(contents["train"]["annotations"]) // IMAGES)
    found = scores(cfg, labels, draw.random() < 0.5)
    by_class = {key[3:].lower(): round(ap) for key, ap in found.items() if ap == ap and "-" in key}
    tested = {c["name"].lower() for c in contents["test"]["categories"]} - {"pets"}
    assert (round(found["AP"]), by_class) == (100, dict.fromkeys(tested, 100))


@pytest.mark.parametrize("fault", sorted(IMAGE_FAULTS | MASK_FAULTS - {"an empty polygon"}))
def test_stock_starts_and_then_dies_where_ours_names_the_image(fault):
    content = sound("train")
    FAULTS[fault](content)
    name = register(content, "file")
    loader = build_detection_train_loader(cfg := config(name, task="polygon"))
    with pytest.raises((OSError, ValueError, KeyError, AssertionError)):
        learnt(loader, cfg, 3)
    with pytest.raises(CheckrailError, match=r"train\d\.jpg"):
        build_detection_train_loader(config(wrap_dataset(name), task="polygon"))


@pytest.mark.parametrize(("first", "words"), [(1, "the label 3"), (-1, "the label -1")])
def test_a_function_that_does_not_count_from_0(first, words):
    name = wrap_dataset(register(sound("train"), "function", first))
    with refused("label-class", words, "from 0"):
        build_detection_train_loader(config(name, classes=80))


def test_roboflows_class_0_names_the_number_to_set():
    content = sound("train")
    FAULTS["an unused class 0"](content)
    with refused("label-class", "MODEL.ROI_HEADS.NUM_CLASSES is 3", "Set it to 4", "'pets'"):
        build_detection_train_loader(config(wrap_dataset(register(content, "file"))))


def test_thing_classes_may_rename_the_files_but_not_move_them():
    for names, is_sound in ((["Katze", "Hund", "owl"], True), (["dog", "cat", "owl"], False)):
        name = wrap_dataset(register(sound("train"), "file"))
        MetadataCatalog.get(name).thing_classes = names
        if is_sound:
            check_config(config(name))
            continue
        with refused("metadata-conflict", "its file has ['cat', 'dog', 'owl']"):
            check_config(config(name))


def test_a_test_set_without_the_prefix_is_held_to_the_models_classes_if_it_is_there():
    train, content = wrap_dataset(register(sound("train"), "file")), sound("test")
    reverse_classes(content)
    test = register(content, "file")
    with refused("metadata-conflict", "--classes-of"):
        build_detection_train_loader(config(train, test))
    absent = build_detection_train_loader(config(train, "coco_2017_val"))
    assert len(next(iter(absent))) == 1


def test_a_forks_model_may_be_tested_on_other_classes():
    content = sound("test")
    rename(content, "bird")
    cfg = config(*(wrap_dataset(register(c, "file")) for c in (sound("train"), content)))
    cfg.MODEL.META_ARCHITECTURE = "OpenVocabularyDetector"
    check_config(cfg)
    assert MetadataCatalog.get(cfg.DATASETS.TEST[0]).thing_classes == ["cat", "dog", "bird"]


def test_two_classes_of_one_name_are_scored_apart():
    content = sound("train")
    rename(content, "cat")
    name = wrap_dataset(register(content, "file"))
    found = scores(config(name, name), {4: 0, 36: 1}, evaluator_first=False)
    assert (round(found["AP-cat (0)"]), found["AP-cat"]) == (100, 0)


def test_a_mapper_of_ones_own_may_read_images_in_its_own_way(monkeypatch):
    content = sound("train")
    name = wrap_dataset(register(content, "file"))
    image_of(content, 0).unlink()
    with refused("missing-image", "skip_bad"):
        build_detection_train_loader(config(name), mapper=dict)
    for number in range(1, IMAGES):
        image_of(content, number).unlink()
    opened, fault = [], image_checks.image_fault
    monkeypatch.setattr(image_checks, "image_fault", lambda *a: opened.append(a) or fault(*a))
    assert next(iter(build_detection_train_loader(config(name), mapper=dict)))
    assert not opened
    with refused("missing-image"):
        build_detection_train_loader(config(name))


def test_16_bit_images_are_refused_as_stocks_mapper_clips_them():
    content = sound("train")
    Image.fromarray(NOISE[..., 0].astype(np.uint16) * 16 + 256).save("train1.jpg", "PNG")
    name = register(content, "file")
    loader = build_detection_train_loader(config(name))
    assert any(record["image"].min() == 255 for (record,) in islice(loader, IMAGES))
    with refused("image-depth", "train1.jpg"):
        build_detection_train_loader(config(wrap_dataset(name)))


def test_verdicts_are_cached_until_an_image_changes(monkeypatch):
    content = sound("train")
    cfg, opened = config(register(content, "file")), []
    fault = image_checks.image_fault
    monkeypatch.setattr(image_checks, "image_fault", lambda *a: opened.append(a) or fault(*a))
    check_config(cfg)
    check_config(cfg)
    assert len(opened) == IMAGES
    turn(content)
    with refused("image-size", "EXIF"):
        check_config(cfg)


def test_test_records_that_share_an_id_are_refused():
    content = sound("test")
    name = register(content, "function")
    records = [record | {"image_id": 0} for record in DatasetCatalog.get(name)]
    DatasetCatalog.remove(name)
    DatasetCatalog.register(name, lambda: records)
    with refused("bad-record", "5 of its records have the image_id 0"):
        build_detection_test_loader(config(name), wrap_dataset(name))


def test_a_lazy_config_is_checked_as_its_loader_is_built():
    cfg = LazyConfig.load(launch.shipped("checkrail_lazy_retinanet.py"))
    cfg.dataloader.train.num_workers = 0
    cfg.dataloader.train.dataset.names = wrap_dataset(register(sound("train"), "file"))
    content = sound("test")
    cfg.dataloader.test.dataset.names = wrap_dataset(register(content, "file"))
    instantiate(cfg.dataloader.train)
    reverse_classes(content)
    cfg.dataloader.test.dataset.names = wrap_dataset(register(content, "file"))
    with refused("metadata-conflict", "['owl', 'dog', 'cat']"):
        instantiate(cfg.dataloader.train)
    cfg.model.num_classes = 2
    for start in (lambda: instantiate(cfg.dataloader.train), lambda: check_config(cfg)):
        with refused("label-class", "model.num_classes is 2"):
            start()


@pytest.mark.slow
def test_the_command_checks_a_config_with_its_overrides():
    data = sample_data.shapes(Path("data").absolute(), train=8, valid=2, size=64)
    variables = launch.detectron2(data)[1]
    command = [sys.executable, "-m", "checkrail", "detectron2", "check", "--config-file"]
    yaml, lazy = map(launch.shipped, ("checkrail_faster_rcnn.yaml", "checkrail_lazy_retinanet.py"))
    assert "checkrail/my_train: 8 images" in run([*command, yaml], variables)
    printed = run([*command, yaml, "MODEL.MASK_ON", "True"], variables, status=1)
    assert "001.png: An object has no mask" in printed
    assert "[label-class]" in run([*command, lazy, "model.num_classes=2"], variables, status=1)
