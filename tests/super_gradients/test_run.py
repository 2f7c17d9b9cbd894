"""Resuming, stopping early and scoring, in the real trainer with a small network."""

import inspect
import random
import re
import shutil
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from super_gradients import Trainer
from super_gradients.training import models
from super_gradients.training.losses import PPYoloELoss
from super_gradients.training.metrics import DetectionMetrics_050
from super_gradients.training.models.detection_models.pp_yolo_e import PPYoloEPostPredictionCallback
from super_gradients.training.utils.callbacks import Callback
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchmetrics import Metric

import sample_data
from checkrail.super_gradients import (
    CheckedEarlyStop,
    CheckedPPYoloELoss,
    checked_yolo_train,
    checked_yolo_val,
    detection_metric,
    load_image,
)
from helpers import python, refused
from small_detector import SmallDetector

DATA = {"data_yaml": "data.yaml", "input_dim": [96, 96]}
ONE_PROCESS = {"batch_size": 4, "num_workers": 0}


@pytest.fixture(autouse=True)
def data():
    sample_data.shapes(Path(), train=4, valid=2, size=96)


class Score(Metric):
    """Stands for mAP, with a given value after each epoch."""

    def __init__(self, values, network):
        super().__init__()
        self.score = lambda: values[int(network.epochs) - 1]

    def update(self, preds, target):
        pass

    def compute(self):
        return torch.tensor(self.score())


class CountEpochs(Callback):
    def on_train_loader_end(self, context):
        context.net.epochs += 1


def trained(
    epochs, scores=(0.0,) * 9, trainer=None, loaders=(), callbacks=(), network=None, **params
):
    network = network or SmallDetector(3)
    network.register_buffer("epochs", torch.tensor(0.0))
    usual = {
        "max_epochs": epochs,
        "initial_lr": 1e-4,
        "lr_mode": "CosineLRScheduler",
        "loss": CheckedPPYoloELoss(3, use_static_assigner=False),
        "valid_metrics_list": [Score(scores, network)],
        "metric_to_watch": "score",
        "phase_callbacks": [CountEpochs(), *callbacks],
        "silent_mode": True,
        "sg_logger_params": {"monitor_system": False},
    }
    loaders = loaders or (
        make(DATA, ONE_PROCESS) for make in (checked_yolo_train, checked_yolo_val)
    )
    trainer = trainer or Trainer("run", ckpt_root_dir=str(Path.cwd()))
    trainer.train(network, usual | params, *loaders)
    return trainer


def best_epoch(trainer):
    return int(torch.load(Path(trainer.checkpoints_dir_path, "ckpt_best.pth"))["net"]["epochs"])


@pytest.mark.parametrize("sign", [1, -1], ids=["greater-is-better", "less-is-better"])
@pytest.mark.parametrize(
    ("scores", "best"), [((0.2, 0.3, 0.9), 3), ((0.9, 0.2, 0.5), 1), ((0.2, 0.9, 0.5), 2)]
)
@pytest.mark.parametrize("again", [False, True], ids=["new-trainer", "same-trainer"])
def test_a_resumed_run_keeps_the_best_of_all_epochs(sign, scores, best, again):
    params = {"scores": [sign * s for s in scores], "greater_metric_to_watch_is_better": sign > 0}
    first = trained(2, **params)
    assert best_epoch(trained(3, trainer=first if again else None, resume=True, **params)) == best


def hidden(loader):
    """The trainer then never asks checkrail's dataset for its length."""
    rows = Subset(loader.dataset, range(len(loader.dataset)))
    return DataLoader(rows, 4, collate_fn=loader.collate_fn)


@pytest.mark.parametrize(("ours", "best"), [("nothing", 1), ("sampler", 2), ("dataset", 2)])
def test_stock_alone_loses_the_best_and_one_part_is_enough(ours, best):
    for epochs in (1, 2):
        train, valid = (make(DATA, ONE_PROCESS) for make in (checked_yolo_train, checked_yolo_val))
        train = train if ours == "sampler" else hidden(train)
        loaders, loss = (train, valid if ours == "dataset" else hidden(valid)), PPYoloELoss(3)
        trainer = trained(epochs, (0.2, 0.9), loaders=loaders, loss=loss, resume=epochs > 1)
    assert best_epoch(trainer) == best


def test_a_run_that_is_resumed_into_a_new_folder_has_a_best_there():
    latest = shutil.copy(Path(trained(1).checkpoints_dir_path, "ckpt_latest.pth"), "kept.pth")
    assert best_epoch(trained(2, (0.2, 0.9), resume_path=latest)) == 2


@pytest.mark.slow
def test_numpy_values_open_once_a_name_is_imported_and_other_objects_still_do_not():
    latest = "numbers.pth"
    torch.save({"scores": np.zeros(2), "rate": np.float64(1)}, latest)
    printed = python(f"""
        import fractions, pickle, torch
        torch.save(fractions.Fraction(1), "other.pth")

        def opens(path):
            try:
                return bool(torch.load(path))
            except pickle.UnpicklingError:
                return False

        before = opens("{latest}")
        from checkrail.super_gradients import load_image
        print("opens:", before, opens("{latest}"), opens("other.pth"))
    """)
    assert "opens: False True False" in printed


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ({"mode": "max", "patience": 2}, 5),
        ({"mode": "max", "patience": 2, "min_delta": 0.15}, 4),
        ({"mode": "min", "patience": 1}, 2),
        ({"mode": "max", "threshold": 0.4}, 2),
    ],
)
def test_early_stop(options, epochs):
    stop = CheckedEarlyStop("VALIDATION_EPOCH_END", "Score", **options)
    trainer = trained(8, (0.1, 0.5, 0.6, 0.5, 0.5, 0.9, 0.9, 0.9), callbacks=[stop])
    assert trainer.net.epochs == epochs


def crowd(side):
    cells = [(n + 0.5) / side for n in range(side)]
    lines = [f"0 {x} {y} {0.7 / side} {0.7 / side}\n" for x in cells for y in cells]
    Path("valid/labels/001.txt").write_text("".join(lines))
    return checked_yolo_val(DATA | {"input_dim": [320, 320]}, {"batch_size": 1, "num_workers": 0})


def stock_metric(**options):
    nms = PPYoloEPostPredictionCallback(
        score_threshold=0.01, nms_threshold=0.7, nms_top_k=1000, max_predictions=300
    )
    return DetectionMetrics_050(3, nms, **{"normalize_targets": True} | options)


def perfect_score(metric, loader, key="mAP@0.50"):
    """Each object is predicted by 13 anchors, as training asks, and with its own score."""
    for images, targets in loader:
        centres, sizes = targets[:, 2:4], targets[:, 4:]
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
        scores = torch.eye(3)[targets[:, 1].long()] * torch.linspace(0.5, 1, len(boxes))[:, None]
        decoded = boxes.repeat(13, 1)[None], scores.repeat(13, 1)[None]
        metric.update((decoded, None), targets, "cpu", images)
    return metric.compute()[key]


@pytest.mark.parametrize("side", [3, 14, 25])
def test_perfect_predictions_score_1_however_crowded_the_image(side):
    loader = crowd(side)
    assert perfect_score(detection_metric(3), loader) == 1
    assert perfect_score(detection_metric(3, iou_thres=[0.5, 0.95]), loader, "mAP@0.50:0.95") == 1
    assert (perfect_score(stock_metric(), loader) == 1) == (side == 3)
    assert loader.dataset.get_dataset_preprocessing_params()["max_predictions"] > side**2


def test_the_metric_is_stocks_on_an_uncrowded_image():
    ((images, targets),) = checked_yolo_val(DATA, ONE_PROCESS)
    torch.manual_seed(0)
    corner = torch.rand(2, 90, 2) * 60
    decoded = torch.cat([corner, corner + 20 + 25 * torch.rand(2, 90, 2)], 2), torch.rand(2, 90, 3)
    metrics = detection_metric(3), stock_metric()
    for metric in metrics:
        metric.update((decoded, None), targets, "cpu", images)
    assert metrics[0].compute() == metrics[1].compute()
    assert 0 < metrics[0].compute()["mAP@0.50"] < 1


def test_a_metric_that_would_misread_the_targets_is_refused():
    def run(metric):
        return trained(1, valid_metrics_list=[metric], metric_to_watch="mAP@0.50")

    with refused("metric-misreads", "normalize_targets=True"):
        run(stock_metric(normalize_targets=False))
    crowd(14)
    with refused("metric-misreads", "top_k_predictions", "would miss 96 of the 198"):
        run(stock_metric())
    assert run(stock_metric(top_k_predictions=300)).best_metric >= 0
    assert run(detection_metric(3)).best_metric >= 0


def loader(make=checked_yolo_val, **params):
    return make(DATA | params, ONE_PROCESS)


def reordered():
    return loader(class_inclusion_list=["blue", "green", "red"])


def both(**params):
    return loader(checked_yolo_train, **params), loader(**params)


def own_list(*transforms):
    targets = {"DetectionTargetsFormatTransform": {"output_format": "LABEL_CXCYWH"}}
    return [{"DetectionPaddedRescale": {"input_dim": [96, 96]}}, *transforms, targets]


def test_the_two_loaders_feed_the_same():
    with refused("pixels-differ", "BGR from 0 to 255", "RGB from 0 to 1"):
        trained(
            1, loaders=(loader(checked_yolo_train, pixels="rgb_0_1"), loader(transforms=own_list()))
        )
    with refused("classes-differ", "the training loader"):
        trained(1, loaders=(loader(checked_yolo_train), reordered()))
    with refused("metric-misreads", "2 classes"):
        trained(1, valid_metrics_list=[detection_metric(2)], metric_to_watch="mAP@0.50")
    assert trained(1, loaders=(loader(checked_yolo_train), loader(transforms=own_list())))


def test_a_resumed_run_has_the_same_classes_and_pixels():
    path = Path(trained(1).checkpoints_dir_path, "ckpt_latest.pth")
    # The trainer stores these only for a model that can predict.
    stored = loader().dataset.get_dataset_preprocessing_params()
    torch.save(torch.load(path) | {"processing_params": stored}, path)
    for code, params in {
        "pixels-differ": {"pixels": "rgb_0_1"},
        "classes-differ": {"classes": ["a", "b", "c"]},
    }.items():
        with refused(code, "the resumed run"):
            trained(
                2, resume=True, loaders=(loader(checked_yolo_train, **params), loader(**params))
            )
    assert trained(2, resume=True).start_epoch == 1


class Started(Exception):
    pass


class StopAtFirstStep(Callback):
    def on_train_batch_loss_end(self, context):
        raise Started


def starts(network, loaders, **params):
    with pytest.raises(Started):
        trained(1, network=network, loaders=loaders, callbacks=[StopAtFirstStep()], **params)
    return True


@pytest.fixture(scope="module")
def rgb_weights(tmp_path_factory):
    """A checkpoint of 80 classes, with the processing of YOLO-NAS's COCO weights."""
    path = tmp_path_factory.mktemp("weights") / "rgb.pth"
    steps = [{"StandardizeImage": {"max_value": 255.0}}, {"ImagePermute": {}}]
    stored = {
        "class_names": [f"class {number}" for number in range(80)],
        "image_processor": {"ComposeProcessing": {"processings": steps}},
    }
    weights = models.get("yolo_nas_s", num_classes=80).state_dict()
    torch.save({"net": weights, "processing_params": stored}, path)
    return partial(models.get, "yolo_nas_s", checkpoint_path=str(path), checkpoint_num_classes=80)


@pytest.mark.parametrize("ours", ["loss", "sampler", "dataset"])
def test_fine_tuning_on_other_pixels_is_refused_by_any_one_part(rgb_weights, ours):
    train, valid = both()
    if ours == "loss":
        train = hidden(train)
    elif ours == "dataset":
        sampler = DistributedSampler(train.dataset, 1, 0)
        train = DataLoader(train.dataset, 4, sampler=sampler, collate_fn=train.collate_fn)
    loss = CheckedPPYoloELoss(3) if ours == "loss" else PPYoloELoss(3)
    with refused("pixels-differ", "the model's weights RGB from 0 to 1", "rgb_0_1"):
        trained(1, network=rgb_weights(num_classes=3), loaders=(train, hidden(valid)), loss=loss)


@pytest.mark.slow
def test_fine_tuning_on_the_same_pixels_or_on_purpose_or_from_no_record(rgb_weights):
    assert starts(rgb_weights(num_classes=3), both(pixels="rgb_0_1"))
    assert starts(rgb_weights(num_classes=3), both(), allow_other_pixels=True)
    told, (train, valid) = rgb_weights(num_classes=3), both()
    told.set_dataset_processing_params(**valid.dataset.get_dataset_preprocessing_params())
    assert starts(told, (train, valid))
    assert starts(models.get("yolo_nas_s", num_classes=3), both(pixels="rgb_0_1"))


def test_a_head_with_more_classes_than_names_is_refused(rgb_weights):
    with refused("unnamed-classes", "the loss", "5 classes", "num_classes=3"):
        trained(1, network=SmallDetector(5), loss=CheckedPPYoloELoss(5))
    with refused("unnamed-classes", "the model", "checkpoint_num_classes=80"):
        trained(1, network=rgb_weights(num_classes=80), loaders=both(pixels="rgb_0_1"))
    with refused("unnamed-classes", "num_classes=2"):
        trained(1, loaders=both(class_inclusion_list=["green", "red"]))


@pytest.mark.parametrize(
    ("params", "classes"),
    [
        ({"class_ids_to_ignore": [1]}, 3),
        ({"class_ids_to_ignore": [2]}, 2),
        ({"class_inclusion_list": ["green", "red"]}, 2),
    ],
)
def test_a_head_for_some_of_the_classes_trains(params, classes):
    assert starts(SmallDetector(classes), both(**params), loss=CheckedPPYoloELoss(classes))


def test_loaders_that_scale_16_bit_files_differently_are_refused():
    with refused("pixels-differ", "image_bits"):
        trained(1, loaders=(loader(checked_yolo_train, image_bits=12), loader(image_bits=14)))


def test_each_resumed_epoch_has_new_augmentations():
    draws = []

    class Record(Callback):
        def on_train_batch_start(self, context):
            draws.append(random.random())

    for epochs in (1, 2, 3):
        trained(epochs, resume=epochs > 1, callbacks=[Record()], seed=1)
    assert len(set(draws)) == len(draws) == 3


def test_a_test_is_held_to_the_model():
    model = models.get("yolo_nas_s", num_classes=3)
    model.set_dataset_processing_params(**loader().dataset.get_dataset_preprocessing_params())
    test = partial(Trainer("run", ckpt_root_dir=str(Path.cwd())).test, model, silent_mode=True)
    assert "mAP@0.50" in test(loader(), test_metrics_list=[detection_metric(3)])
    with refused("pixels-differ", "the model"):
        test(loader(pixels="rgb_0_1"), test_metrics_list=[detection_metric(3)])
    with refused("classes-differ"):
        test(reordered(), test_metrics_list=[detection_metric(3)])
    with refused("metric-misreads", "normalize_targets"):
        test(loader(), test_metrics_list=[DetectionMetrics_050(3, post_prediction_callback=list)])


@pytest.mark.parametrize("name", ["a%20é", "8a1f03bc-a é", "a e\u0301"])
def test_label_files_that_an_export_renamed(name):
    Path("valid/images/001.png").rename("valid/images/a é.png")
    Path("valid/labels/001.txt").rename(f"valid/labels/{name}.txt")
    with refused("label-misnamed"):
        loader()


def test_two_pictures_cannot_share_a_label_file():
    Image.open("valid/images/001.png").save("valid/images/001.jpg")
    assert len(loader().dataset) == 3
    Image.open("valid/images/002.png").save("valid/images/001.jpg")
    with refused("label-misnamed", "001.jpg"):
        loader()


@pytest.mark.parametrize("keypoints", ["0.61 0.7", "0.61 0.7 0.62 0.71"])
def test_pose_labels_of_few_keypoints_are_no_polygons(keypoints):
    for path in Path("valid/labels").iterdir():
        path.write_text(f"0 0.6 0.7 0.2 0.2 {keypoints}")
    with refused("label-kind", "kpt_shape"):
        loader()


def test_a_hot_pixel_is_clipped_and_proves_no_depth():
    pixels = np.full((20, 20), 1000, np.uint16)
    pixels[9, 9] = 65535
    Image.fromarray(pixels).save("deep.png")
    with refused("image-bits"):
        load_image("deep.png")
    assert np.unique(load_image("deep.png", image_bits=12)).tolist() == [62, 255]


def forked(*methods, **renamed):
    """A subclass in another module with its own copy of these methods, as a fork would have."""
    copies = {}
    for name in methods:
        source = textwrap.dedent(inspect.getsource(getattr(Trainer, name)))
        source = source.replace(f"def {name}(", "def their_own(")
        for old, new in renamed.items():
            source = re.sub(rf"(?<![.\w]){old}\b(?!=)", new, source)
        module = vars(inspect.getmodule(Trainer)) | {"__name__": "their_fork"}
        exec(source, module)
        copies[name] = module["their_own"]
    return type("Fork", (Trainer,), copies)("run", ckpt_root_dir=str(Path.cwd()))


def test_a_forks_copy_of_the_trainer_is_checked_and_resumes_right():
    fork = partial(forked, "train", "_train_epoch", "evaluate")
    with refused("unnamed-classes"):
        trained(1, trainer=fork(), network=SmallDetector(5), loss=CheckedPPYoloELoss(5))
    for epochs in (1, 2):
        trainer = trained(epochs, (0.2, 0.9), trainer=fork(), resume=epochs > 1)
    assert (best_epoch(trainer), trainer.train_loader.sampler.epoch) == (2, 2)
    with refused("metric-misreads"):
        fork().test(SmallDetector(3), loader(), test_metrics_list=[detection_metric(2)])


def test_a_fork_that_renames_the_context_resumes_right_too():
    for epochs in (1, 2):
        fork = forked("train", context="state")
        trainer = trained(epochs, (0.2, 0.9), trainer=fork, resume=epochs > 1)
    assert (best_epoch(trainer), trainer.train_loader.sampler.epoch) == (2, 2)


def test_a_test_is_checked_under_any_sampler():
    valid = loader()
    sampler = DistributedSampler(valid.dataset, 1, 0)
    shared = DataLoader(valid.dataset, 4, sampler=sampler, collate_fn=valid.collate_fn)
    trainer = Trainer("run", ckpt_root_dir=str(Path.cwd()))
    with refused("metric-misreads"):
        trainer.test(SmallDetector(3), shared, test_metrics_list=[detection_metric(2)])


def test_a_users_own_loop_with_the_trainers_names_is_left_alone():
    def train(self, test_loaders, context):
        criterion = CheckedPPYoloELoss(5).to("cpu")
        return [criterion(self(images), targets)[0] for images, targets in test_loaders]

    (loss,) = train(SmallDetector(5), loader(checked_yolo_train), "of their own")
    assert loss.isfinite()
