"""`checkrail super-gradients export`, beside `model.predict`."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from super_gradients.training import models
from super_gradients.training.transforms import transforms as stock

import sample_data
from checkrail.super_gradients import checked_yolo_val, load_image
from checkrail.super_gradients.exporting import detector
from helpers import cli

NO_DOWNLOAD = {"backbone": models.get_arch_params("ppyoloe_s_arch_params")["backbone"]}
NO_DOWNLOAD["backbone"]["pretrained_weights"] = None
VALIDATIONS = {
    "default": {},
    "rgb": {"pixels": "rgb_0_1"},
    "centred": {
        "input_dim": [92, 124],
        "transforms": [stock.DetectionPadToSize((96, 128), 114), stock.DetectionImagePermute()],
    },
    "stretched": {
        "transforms": [
            stock.DetectionRescale((96, 128)),
            stock.DetectionNormalize([120, 110, 100], [60, 50, 40]),
            stock.DetectionImagePermute(),
        ]
    },
}


def photo(height, width):
    colours = np.random.default_rng(height).integers(0, 256, (5, 7, 3), np.uint8)
    cv2.imwrite(name := f"{height}.png", cv2.resize(colours, (width, height)))
    return name


def saved(name="yolo_nas_s", validation="default"):
    """A model whose scores differ from place to place, in a checkpoint as the trainer's."""
    sample_data.shapes(Path(), train=1, valid=2, size=96)
    params = {"data_yaml": "data.yaml", "input_dim": [96, 128]} | VALIDATIONS[validation]
    for name_of_image, height in {"001": 96, "002": 97}.items():
        Path(photo(height, 128)).replace(f"valid/images/{name_of_image}.png")
    loader = checked_yolo_val(params, {"num_workers": 0})
    torch.manual_seed(0)
    model = models.get(name, NO_DOWNLOAD if name.startswith("pp") else None, 3)
    for key, weight in model.named_parameters():
        if "pred" in key and weight.ndim == 4:
            torch.nn.init.normal_(weight, std=0.01)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(next(iter(loader))[0])
    processing = loader.dataset.get_dataset_preprocessing_params()
    stale = {key: value * 0 for key, value in model.state_dict().items()}
    weights = {"net": stale, "ema_net": model.state_dict()}
    torch.save(weights | {"processing_params": processing}, "best.pth")
    model.set_dataset_processing_params(**processing)
    return model


def exported(*more, model="yolo_nas_s", checkpoint="best.pth"):
    return cli("super-gradients", "export", checkpoint, "--model", model, "-o", "m.onnx", *more)


@pytest.mark.parametrize(
    ("name", "validation"),
    [("yolo_nas_s", v) for v in ("default", "rgb", "centred")] + [("ppyoloe_s", "stretched")],
)
@pytest.mark.slow
def test_onnxruntime_gives_the_boxes_of_predict(name, validation):
    model = saved(name, validation)
    result = exported("--image", photo(200, 300), model=name)
    assert result.exit_code == 0, result.stderr
    session = onnxruntime.InferenceSession("m.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    assert names == list(sample_data.COLOURS)
    assert exported("--image", photo(1301, 167), model=name).exit_code == 0
    # A random model magnifies a pixel's rounding, so these sizes need no resizing.
    sizes = {"centred": [(92, 124), (92, 51)], "stretched": [(96, 128)]}
    for size in sizes.get(validation, [(96, 128), (96, 70), (41, 128)]):
        image = load_image(photo(*size))
        expected = model.predict(image, conf=1e-4, fuse_model=False).prediction
        conf = np.array(expected.confidence[10], np.float32)
        boxes, scores, labels = session.run(None, {"image": image, "conf": conf})
        np.testing.assert_allclose(scores[:8], expected.confidence[:8], rtol=1e-3)
        # Near-equal scores may change places.
        for box, label in zip(expected.bboxes_xyxy[:5], expected.labels, strict=False):
            assert np.abs(boxes[labels == label] - box).max(1).min() < 0.1
    nothing = session.run(None, {"image": image, "conf": np.array(1, np.float32)})
    assert [output.shape for output in nothing] == [(0, 4), (0,), (0,)]


@pytest.mark.slow
def test_a_file_that_differs_from_the_model_is_not_written(monkeypatch):
    saved()
    prepared = detector.Detector._prepared

    def unscaled(self, image):
        pixels, scale, offset = prepared(self, image)
        return pixels, scale * 1.2, offset

    monkeypatch.setattr(detector.Detector, "_prepared", unscaled)
    assert "[export-differs]" in exported().stderr
    assert not Path("m.onnx").exists()


@pytest.mark.slow
def test_what_cannot_be_exported_is_named():
    saved()
    assert "not those of yolo_nas_m with 3 classes" in exported(model="yolo_nas_m").stderr
    assert "Did you mean" in exported(model="yolonas_s").stderr
    Path("cut.pth").write_bytes(Path("best.pth").read_bytes()[:99_999])
    for damaged in ("cut.pth", "data.yaml"):
        assert "[bad-checkpoint]" in exported(checkpoint=damaged).stderr
    torch.save({"net": {}}, "bare.pth")
    assert "no processing_params" in exported(checkpoint="bare.pth").stderr
    Path("m.onnx").write_text("my own")
    assert "[output-taken]" in exported().stderr
