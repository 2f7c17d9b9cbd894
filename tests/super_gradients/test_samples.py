"""`check --samples`."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import rc_context
from PIL import Image

import sample_data
from checkrail.super_gradients import checked_yolo_train
from checkrail.super_gradients.pictures.sample_sheet import training_batch
from helpers import check, cli

COMMAND = "super-gradients", "check", "data/data.yaml"


@pytest.fixture(autouse=True)
def data():
    return sample_data.shapes(Path("data"), train=8, valid=2, size=96)


def test_the_batch_is_the_first_that_training_gets():
    images, targets = training_batch(Path("data/data.yaml"))
    params = {"data_yaml": "data", "cache_images": False}
    loader = checked_yolo_train(params, {"batch_size": 6, "num_workers": 0})
    random.seed(0)
    np.random.seed(0)
    trained_images, trained_targets = next(iter(loader))
    np.testing.assert_array_equal(images[..., ::-1], trained_images.permute(0, 2, 3, 1))
    np.testing.assert_array_equal(targets, trained_targets)


def test_each_box_is_drawn_on_its_object_and_each_class_of_an_image_is_named(data):
    (data / "data.yaml").write_text("train: train/images\nnames: ['$\\oops{$', green, blue]")
    with rc_context({"svg.fonttype": "none"}):
        assert check(*COMMAND, "--samples", "sheet.svg")["errors"] == 0
    texts = [node.text for node in ElementTree.parse("sheet.svg").findall(".//{*}text")]
    images, targets = training_batch(data / "data.yaml")
    classes_by_image = np.unique(targets[:, :2].astype(int), axis=0)
    names = "$\\oops{$", "green", "blue"
    assert sorted(texts) == sorted(names[label] for _, label in classes_by_image)
    outlines = re.findall(r"fill: none; stroke: #(\w+)", Path("sheet.svg").read_text())
    colours = "1f77b4", "ff7f0e", "2ca02c"
    assert sorted(outlines) == sorted(colours[int(label)] for label in targets[:, 1])
    # The classes are red, green and blue, so a box's strongest channel is its class.
    strongest = [images[int(n), int(y), int(x)].argmax() for n, _, x, y, _, _ in targets]
    assert np.mean(strongest == targets[:, 1]) > 0.7


def test_one_image_fills_a_sheet_and_nothing_else_is_written():
    sample_data.shapes(Path("one"), train=1, valid=1)
    before = set(Path().rglob("*"))
    assert len(training_batch(Path("one"))[0]) == 6
    assert check("super-gradients", "check", "one", "--samples", "sheet.png")["errors"] == 0
    assert set(Path().rglob("*")) - before == {Path("sheet.png")}
    assert Image.open("sheet.png").size == (1440, 960)


@pytest.mark.parametrize("path", ["data/train/images/new.png", "photo.png", "balance.png"])
def test_the_sheet_replaces_no_other_file(path):
    Image.new("RGB", (4, 4)).save("photo.png")
    found = check(*COMMAND, "--plot", "balance.png", "--samples", path)
    assert (found["counts"], found["summary"]) == ({"output-taken": 1}, {})


def test_data_that_training_refuses_gives_no_sheet_and_says_so(data):
    (data / "train/labels/001.txt").write_text("7 0.5 0.5 0.2 0.2")
    result = cli(*COMMAND, "--samples", "sheet.png")
    assert (result.exit_code, Path("sheet.png").exists()) == (1, False)
    assert "sheet.png is not drawn" in result.stdout


@pytest.mark.slow
def test_what_super_gradients_prints_stays_out_of_the_json():
    command = [sys.executable, "-m", "checkrail", *COMMAND, "--samples", "sheet.png", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["summary"]["train"]["images"] == 8
    assert Image.open("sheet.png").format == "PNG"
