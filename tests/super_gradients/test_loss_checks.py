import math

import numpy as np
import pytest
import torch
from super_gradients.training import models
from super_gradients.training.datasets.data_formats import ConcatenatedTensorFormatConverter
from super_gradients.training.datasets.data_formats.default_formats import (
    DEFAULT_CONCATENATED_TENSOR_FORMATS as FORMATS,
)
from super_gradients.training.losses import PPYoloELoss
from torch.overrides import TorchFunctionMode

import sample_data
from checkrail.super_gradients import (
    CheckedDetectionCollateFN,
    CheckedPPYoloELoss,
    CheckedYoloDataset,
)
from detection_batches import predictions, targets
from helpers import refused


def convert(rows, name):
    converter = ConcatenatedTensorFormatConverter(
        FORMATS["LABEL_CXCYWH"], FORMATS[name], (128, 160)
    )
    return torch.cat([rows[:, :1], converter(rows[:, 1:].clone())], 1)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_loss_through_the_collate_function(name):
    outputs, rows = predictions(size=(160, 128)), targets(size=(160, 128))
    expected, converted = PPYoloELoss(5)(outputs, rows)[1], convert(rows, name).numpy()
    images = range(int(rows[:, 0].max()) + 1)
    batch = [(np.zeros((128, 160, 3)), converted[converted[:, 0] == n, 1:]) for n in images]
    items = CheckedPPYoloELoss(5)(outputs, CheckedDetectionCollateFN(name)(batch)[1])[1]
    torch.testing.assert_close(items, expected, rtol=1e-4, atol=0)


def test_swapped_rows_crash_stock_and_are_explained_here():
    rows = convert(targets(), "XYXY_LABEL")
    with pytest.raises(IndexError):
        PPYoloELoss(5, use_static_assigner=False)(predictions(), rows)
    with refused("swapped-layout", "targets, row 0", 'FN(target_format="XYXY_LABEL")'):
        CheckedPPYoloELoss(5)(predictions(), rows)


@pytest.mark.parametrize("seed", range(20))
def test_swapped_rows_that_pass_every_range_check_are_still_caught(seed):
    outputs, rows = (
        predictions(classes=200),
        convert(targets(classes=200, seed=seed), "XYXY_LABEL").round(),
    )
    assert PPYoloELoss(200, use_static_assigner=False)(outputs, rows)[0].isfinite()
    with refused("swapped-layout", "XYXY_LABEL"):
        CheckedPPYoloELoss(200)(outputs, rows)
    assert CheckedPPYoloELoss(200, check_layout=False)(outputs, rows)[0].isfinite()


def test_corners_taken_for_centres_are_refused_once_that_is_clear():
    loss, rows = CheckedPPYoloELoss(5), convert(targets(boxes=10), "LABEL_XYXY")
    loss(predictions(), rows)
    with refused("doubtful-layout", "also fits LABEL_XYXY"):
        loss(predictions(), rows)


@pytest.mark.parametrize(
    ("column", "value", "code"),
    [
        (0, 2, "target-image-index"),
        (0, -1, "target-image-index"),
        (0, 0.5, "target-image-index"),
        (1, 5, "target-class-range"),
        (1, -1, "target-class-range"),
        (1, 1.5, "target-class-fraction"),
        (4, -7, "target-negative-size"),
        (2, math.nan, "target-not-finite"),
        (5, math.inf, "target-not-finite"),
    ],
)
def test_a_bad_row_is_named_with_its_value(column, value, code):
    rows = targets()
    rows[7, column] = value
    with refused(code, "targets, row 7", str(float(value)), "1 of 12 rows"):
        CheckedPPYoloELoss(5)(predictions(), rows)


def test_fractions_are_not_taken_for_pixels():
    with refused("target-normalized", "LABEL_NORMALIZED_CXCYWH"):
        CheckedPPYoloELoss(5)(
            predictions(), convert(targets(size=(160, 128)), "LABEL_NORMALIZED_CXCYWH")
        )


def test_wrong_shapes():
    with refused("target-shape", "[2, 6, 5]", "collate_fn"):
        CheckedPPYoloELoss(5)(predictions(), torch.ones(2, 6, 5))
    with refused("class-count", "predicts 5 classes, but the loss has 80"):
        CheckedPPYoloELoss(80)(predictions(), targets())


def test_bad_options_come_together():
    with refused("bad-option", "class_weights", "iou_loss_weight") as caught:
        CheckedPPYoloELoss(3, class_weights=[1, 2], iou_loss_weight=None)
    assert len(caught.value.findings) == 2


def overflowed(dtype):
    logits, bins, *rest = predictions()
    bins = bins.detach().to(dtype)
    bins[0, 0, 0] = math.inf
    return logits.detach().to(dtype).requires_grad_(), bins.requires_grad_(), *rest


def test_bad_predictions_are_not_blamed_on_labels():
    with refused("predictions-not-finite", "box predictions", "labels are valid"):
        CheckedPPYoloELoss(5)(overflowed(torch.float32), targets())


def test_a_gradient_scaler_recovers_from_overflow():
    loss, scaler = CheckedPPYoloELoss(5), torch.amp.GradScaler("cpu", init_scale=8)
    gain = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([gain], lr=0.01)
    history = []
    for logits, bins, *rest in (overflowed(torch.float16), predictions()):
        optimizer.zero_grad()
        outputs = (logits * gain).half(), (bins * gain).half(), *rest
        scaler.scale(loss(outputs, targets())[0]).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((gain.item() == 1, scaler.get_scale()))
    assert history == [(True, 4), (False, 4)]


def test_overflow_that_never_ends_stops_training():
    loss = CheckedPPYoloELoss(5)
    assert all(loss(overflowed(torch.float16), targets())[0].isnan() for _ in range(50))
    with refused("predictions-not-finite", "51"):
        loss(overflowed(torch.float16), targets())


def test_the_checks_fetch_from_the_device_once():
    calls = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **(kwargs or {}))

    # The last check to run is the one on predictions, so this call makes them all.
    outputs, rows, loss = overflowed(torch.float32), targets(), CheckedPPYoloELoss(5)
    with Watch(), refused("predictions-not-finite"):
        loss(outputs, rows)
    waiting = {"cpu", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__", "__index__"}
    assert [name for name in calls if name in waiting] == ["cpu"]


@pytest.mark.parametrize("classes", [3, 200])
def test_stock_augmentations_raise_no_alarm(tmp_path, classes, caplog):
    import random

    random.seed(0)
    np.random.seed(0)
    size = {"input_dim": (160, 160)}
    affine = {"degrees": 10, "scales": (0.1, 2), "shear": 2, "target_size": (160, 160)}
    transforms = [
        {"DetectionMosaic": {**size, "prob": 0.7}},
        {"DetectionRandomAffine": {**affine, "filter_box_candidates": False}},
        {"DetectionMixup": {**size, "mixup_scale": (0.5, 1.5), "prob": 0.5}},
        {"DetectionPaddedRescale": size},
        {"DetectionTargetsFormatTransform": {**size, "output_format": "LABEL_CXCYWH"}},
    ]
    data = sample_data.shapes(tmp_path)
    dataset = CheckedYoloDataset(
        data, "train/images", "train/labels", classes, transforms=transforms, **size
    )
    loss, outputs = CheckedPPYoloELoss(classes), predictions(1, classes)
    for index in range(300):
        assert loss(outputs, CheckedDetectionCollateFN()([dataset[index % 32]])[1])[0].isfinite()
    assert loss.boxes_seen > 600
    assert "layout" not in caplog.text


@pytest.mark.parametrize("name", ["yolox_n", "yolo_nas_pose_n"])
@pytest.mark.parametrize("training", [True, False])
def test_other_heads_are_refused(name, training):
    outputs = models.get(name, num_classes=3).train(training)(torch.rand(2, 3, 64, 64))
    with refused("other-head", "YOLO-NAS or PP-YOLOE"):
        CheckedPPYoloELoss(3)(outputs, torch.tensor([[0, 1, 30, 30, 20, 20.0]]))
