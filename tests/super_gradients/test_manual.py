"""The manual's script, diffs and overrides, each run from the stock original."""

import json
import re
import shutil
import sys
from pathlib import Path

import hydra
import pytest
import super_gradients
import torch
from omegaconf import OmegaConf
from super_gradients.training import dataloaders, models
from super_gradients.training.datasets.datasets_conf import COCO_DETECTION_CLASSES_LIST
from super_gradients.training.metrics import DetectionMetrics_050

import checkrail
import sample_data
from checkrail.super_gradients import checked_yolo_val
from helpers import ROOT, cli, examples, python, refused, run

PAGE = "docs/super-gradients.md"
HELPERS, BARE, RECIPE = examples(PAGE, "diff")
OVERRIDES = dict(
    re.findall(r"^\| `(\w+_s)` \| `(.*)` \|$", (ROOT / PAGE).read_text(), re.MULTILINE)
)
RECIPES = Path(super_gradients.__file__).parent / "recipes"

# The trainer writes its log at exit, so a relative folder would land in the checkout.
START = """
from os.path import abspath
from super_gradients import Trainer
from super_gradients.training import models
from super_gradients.training.losses import PPYoloELoss
from super_gradients.training.metrics import DetectionMetrics_050
from super_gradients.training.models.detection_models.pp_yolo_e import PPYoloEPostPredictionCallback

shared = {"data_dir": "data", "classes": ["red", "green", "blue"], "input_dim": [96, 96]}
train_params = {**shared, "images_dir": "train/images", "labels_dir": "train/labels"}
valid_params = {**shared, "images_dir": "valid/images", "labels_dir": "valid/labels"}
"""
WITH_HELPERS = """
from super_gradients.training.dataloaders.dataloaders import \
coco_detection_yolo_format_train, coco_detection_yolo_format_val
train = coco_detection_yolo_format_train(train_params, {"batch_size": 4, "num_workers": 0})
valid = coco_detection_yolo_format_val(valid_params, {"batch_size": 4, "num_workers": 0})
"""
WITH_BARE_LOADERS = """
from super_gradients.training.datasets import YoloDarknetFormatDetectionDataset
from super_gradients.training.datasets.samplers import ClassBalancedSampler
from super_gradients.training.transforms import DetectionPaddedRescale
from super_gradients.training.utils.collate_fn import DetectionCollateFN
from torch.utils.data import DataLoader
padded = [DetectionPaddedRescale(96)]
train_set = YoloDarknetFormatDetectionDataset(**train_params, transforms=padded)
valid_set = YoloDarknetFormatDetectionDataset(**valid_params, transforms=padded)
in_files = train_set.get_dataset_classes_information().sum(axis=0)
sampler = ClassBalancedSampler(train_set, oversample_threshold=2.5, oversample_aggressiveness=3)
train = DataLoader(train_set, 4, sampler=sampler, collate_fn=DetectionCollateFN())
valid = DataLoader(valid_set, 4, collate_fn=DetectionCollateFN())
"""
END = """
loss = PPYoloELoss(num_classes=3, use_static_assigner=False)
nms = PPYoloEPostPredictionCallback(
    score_threshold=0.01, nms_threshold=0.7, nms_top_k=1000, max_predictions=300
)
metric = DetectionMetrics_050(num_cls=3, post_prediction_callback=nms, normalize_targets=True)
params = {
    "max_epochs": 1, "initial_lr": 5e-4, "lr_mode": "CosineLRScheduler", "loss": loss,
    "valid_metrics_list": [metric], "metric_to_watch": "mAP@0.50",
}
model = models.get("yolo_nas_s", num_classes=3)
Trainer("moved", ckpt_root_dir=abspath("checkpoints")).train(model, params, train, valid)
found = model.predict("photo.jpg", fuse_model=False)
"""


@pytest.fixture(autouse=True)
def data():
    sample_data.shapes(Path("data"), train=8, valid=8, size=96)
    shutil.copy("data/valid/images/001.png", "photo.jpg")


def patched(text, diff):
    """A line is added after the one before it in the diff, which a minus then removes."""
    assert len(re.findall(r"^\+", diff, re.MULTILINE)) <= 5
    lines, at = text.splitlines(), 0
    for sign, line in ((entry[0], entry[1:]) for entry in diff.splitlines()):
        if sign == "+":
            lines.insert(at, line)
        else:
            at = lines.index(line)
        if sign == "-":
            del lines[at]
        else:
            at += 1
    return "\n".join(lines)


def perfect_score(loader, classes=3, names=None):
    """The mAP of the true boxes, taken from the COCO file and not from the loader."""
    truth = json.loads(Path("data/valid/coco.json").read_text())["annotations"]
    numbers = iter(int(Path(name).stem) for name in names or loader.dataset.images_file_names)
    metric = DetectionMetrics_050(classes, lambda found, device=None: found, normalize_targets=True)
    for images, targets, *_ in loader:
        found = []
        for _ in images:
            number = next(numbers)
            boxes = [(*a["bbox"], a["category_id"] - 1) for a in truth if a["image_id"] == number]
            found.append(torch.tensor([[x, y, x + w, y + h, 1.0, c] for x, y, w, h, c in boxes]))
        metric.update(found, targets, "cpu", images)
    return float(metric.compute()["mAP@0.50"])


def executed(code):
    variables = {}
    exec(code, variables)
    return variables


@pytest.mark.slow
def test_the_opening_script_trains_resumes_keeps_its_best_and_exports():
    script, inference = examples(PAGE, "python")[::3]
    # Each run is a new process, in which nothing has yet been allowed for torch.load.
    printed = python(script.replace("50, 640, 16", "1, 96, 4"))
    assert 0 <= float(re.search(r"^mAP: (\S+)", printed, re.MULTILINE)[1]) <= 1
    (best,) = Path("checkpoints").rglob("ckpt_best.pth")
    # Any score of the next epoch then beats it.
    torch.save(torch.load(best, weights_only=False) | {"acc": -1.0}, best)
    done = executed(script.replace("50, 640, 16", "2, 96, 4").replace("ME = False", "ME = True"))
    assert Path(done["checkpoint"]).samefile(best)
    assert torch.load(best)["acc"] >= 0
    assert torch.load(best.with_name("ckpt_latest.pth"))["epoch"] == 2
    assert list(done["found"].class_names) == list(sample_data.COLOURS)
    assert perfect_score(done["valid"]) == perfect_score(done["valid"], classes=80) == 1

    command = next(text for text in examples(PAGE, "sh") if " export " in text)
    arguments = command.replace("checkpoints/my_detector/RUN_…/ckpt_best.pth", str(best)).split()
    assert "boxes from onnxruntime are the model's" in cli(*arguments[1:]).stdout
    assert executed(inference)["names"] == list(sample_data.COLOURS)


@pytest.mark.slow
def test_the_manuals_coco_weights_and_early_stop():
    stop, start = examples(PAGE, "python")[1:3]
    coco = models.get("yolo_nas_s", num_classes=80).state_dict()
    torch.save({"net": coco}, "yolo_nas_s_coco.pth")
    given = "from super_gradients.training import models\nDATA, SIZE = 'data', 96\n"
    done = executed(f"{given}classes, params = 3, {{}}\n{stop}{start}")
    weights = done["model"].state_dict()
    assert {key for key in coco if not torch.equal(coco[key], weights[key])} == {
        key for key in coco if "cls_pred" in key
    }
    assert checked_yolo_val(done["data"]).dataset[0][0].max() <= 1
    assert done["params"]["phase_callbacks"][0].patience == 10


@pytest.mark.parametrize(
    ("stock", "diff"), [(WITH_HELPERS, HELPERS), (WITH_BARE_LOADERS, BARE)], ids=["helpers", "bare"]
)
def test_a_moved_script_trains_validates_and_predicts(stock, diff):
    done = executed(patched(START + stock + END, diff))
    assert type(done["train"].sampler).__name__ == "RepeatFactorSampler"
    assert list(done["found"].class_names) == list(sample_data.COLOURS)
    assert perfect_score(done["valid"]) == 1
    if diff is BARE:
        drawn = torch.cat([targets[:, 1] for _, targets in done["train"]])
        assert (drawn == 2).float().mean() > 4 * done["in_files"][2] / done["in_files"].sum()


def test_the_bare_script_fails_on_stock_and_the_loss_alone_names_the_cure():
    original = START + WITH_BARE_LOADERS
    assert perfect_score(executed(original)["valid"], classes=97) == 0
    # Stock's memory order can crash the process first.
    original = original.replace(
        "DetectionCollateFN()", "lambda b: contiguous(*DetectionCollateFN()(b))"
    )
    original += "contiguous = lambda images, targets: (images.contiguous(), targets)" + END
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|Class values"):
        executed(original)
    checked = "from checkrail.super_gradients import CheckedPPYoloELoss as PPYoloELoss"
    with refused("swapped-layout", 'CheckedDetectionCollateFN(target_format="XYXY_LABEL")'):
        executed(
            original.replace("from super_gradients.training.losses import PPYoloELoss", checked)
        )


def as_coco():
    categories = [{"id": n, "name": name} for n, name in enumerate(COCO_DETECTION_CLASSES_LIST, 1)]
    Path("coco/annotations").mkdir(parents=True)
    overrides = []
    for ours, theirs in {"train": "train", "valid": "val"}.items():
        shutil.copytree(f"data/{ours}/images", f"coco/images/{theirs}2017")
        content = json.loads(Path(f"data/{ours}/coco.json").read_text()) | {
            "categories": categories
        }
        Path(f"coco/annotations/instances_{theirs}2017.json").write_text(json.dumps(content))
        overrides.append(
            f"dataset_params.{theirs}_dataset_params.data_dir={Path('coco').resolve()}"
        )
    return overrides


def as_roboflow():
    for split in ("train", "valid"):
        folder = shutil.copytree(f"data/{split}/images", Path("rf100/bccd-ouzjz", split))
        content = json.loads(Path(f"data/{split}/coco.json").read_text())
        content["categories"].insert(0, {"id": 0, "name": "shapes"})
        (folder / "_annotations.coco.json").write_text(json.dumps(content))
    return ["dataset_name=bccd-ouzjz", f"dataset_params.data_dir={Path('rf100').resolve()}"]


TRAIN, VAL = "dataset_params.train_dataset_params", "dataset_params.val_dataset_params"
SIZES = [f"{TRAIN}.input_dim=[96,96]", f"{VAL}.input_dim=[96,96]"]
SMALL = {
    "coco2017_yolo_nas_s": [
        *SIZES,
        f"{VAL}.transforms.1.DetectionPadToSize.output_size=[96,96]",
        f"{VAL}.transforms.4.DetectionTargetsFormatTransform.input_dim=[96,96]",
    ],
    "coco2017_ppyoloe_s": [
        "dataset_params.train_dataloader_params.collate_fn.PPYoloECollateFN.random_resize_sizes=[96]",
        f"{VAL}.transforms.0.DetectionRescale.output_shape=[96,96]",
        "arch_params.backbone.pretrained_weights=null",
    ],
    "roboflow_yolo_nas_s": [
        *SIZES,
        "checkpoint_params.pretrained_weights=null",
        "dataset_params.train_dataloader_params.min_samples=24",
    ],
}


def trained(recipe, *overrides):
    """What the stock command prints in one small epoch on a CPU."""
    small = ["epochs=1", "batch_size=4", "num_workers=0", "multi_gpu=Off", "num_gpus=1"]
    small += [f"ckpt_root_dir={Path.cwd()}"]
    command = [sys.executable, "-m", "super_gradients.train_from_recipe", f"--config-name={recipe}"]
    printed = run([*command, *overrides, *small])
    assert 0 < float(re.search(r"Checkedppyoloeloss/loss = (\S+)", printed)[1]) < 1000
    assert "Map@0.50" in printed
    return int(re.search(r"RepeatFactorSampler: (\d+) draws", printed)[1])


def validation_loader(recipe, *overrides):
    hydra.core.global_hydra.GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(RECIPES), version_base=None):
        config = hydra.compose(recipe, [*overrides, "num_workers=0"])
    params = OmegaConf.to_container(config.dataset_params, resolve=True)
    loader = params["val_dataloader_params"] | {"num_workers": 0}
    return dataloaders.get(config.get("val_dataloader"), params["val_dataset_params"], loader)


@pytest.mark.parametrize("recipe", SMALL)
@pytest.mark.slow
def test_stock_recipes_take_the_loss_and_the_sampler_by_overrides(recipe):
    roboflow = recipe.startswith("roboflow")
    overrides = [
        *(as_roboflow if roboflow else as_coco)(),
        *SMALL[recipe],
        *OVERRIDES[recipe].split(),
    ]
    assert trained(recipe, *overrides) == (24 if roboflow else 10)
    names = sorted(Path("data/valid/images").iterdir())
    assert perfect_score(validation_loader(recipe, *overrides), names=names) == 1


@pytest.mark.slow
def test_a_stock_recipe_after_the_diff():
    Path("mine").mkdir()
    Path("mine/moved.yaml").write_text(
        patched((RECIPES / "coco2017_yolo_nas_s.yaml").read_text(), RECIPE)
    )
    assert trained("moved", "--config-dir=mine", *as_coco(), *SMALL["coco2017_yolo_nas_s"]) == 10


@pytest.mark.slow
def test_the_shipped_recipe_needs_only_a_data_yaml():
    overrides = [f"data_yaml={Path('data/data.yaml').resolve()}", "image_size=96"]
    overrides.append("train_dataloader=checked_yolo_train")
    assert trained("checkrail_yolo_nas_s", *overrides) == 10
    loader = validation_loader("checkrail_yolo_nas_s", *overrides)
    assert (loader.dataset.classes, perfect_score(loader)) == (list(sample_data.COLOURS), 1)


def test_stocks_roboflow_loader_takes_no_sampler_and_ours_does():
    as_roboflow()
    checkrail.register("super_gradients")
    params = {"data_dir": "rf100", "dataset_name": "bccd-ouzjz"}
    with pytest.raises(TypeError, match="unexpected keyword argument 'min_samples'"):
        dataloaders.get("roboflow_train_yolox", params, {"sampler": "RepeatFactorSampler"})
    assert len(dataloaders.get("balanced_roboflow_train", params).sampler) == 512
