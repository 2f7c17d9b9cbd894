"""Write a detector as ONNX, once onnxruntime has given the model's boxes from it.

Stock's `model.export` is not used. It runs pip, and needs an exporter that fails on these models.
https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/module_interfaces/exportable_detector.py
"""

from __future__ import annotations

import copy
import inspect
import io
import json
import warnings
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from super_gradients.training.utils.predict import DetectionPrediction

from checkrail.core.errors import CheckrailError
from checkrail.core.io.outputs import FileKind, Output
from checkrail.super_gradients import codes
from checkrail.super_gradients.exporting.detector import Detector
from checkrail.super_gradients.exporting.trained_model import TrainedModel
from checkrail.super_gradients.pixels.decoding import read_rgb
from checkrail.super_gradients.yolo.bit_depth import ALL_BITS

Image = NDArray[np.uint8]

_OPSET = 17
_SIGNATURE = "Exported by checkrail"
_OUTPUTS = ["boxes", "scores", "labels"]
# OpenCV and ONNX round a resized pixel differently. This is a share of the pixels' range.
_PIXEL_TOLERANCE = 0.01
_SCORE_TOLERANCE, _BOX_TOLERANCE = 0.01, 0.01
_CANDIDATES = 100


def export_checkpoint(checkpoint: Path, name: str, path: Path, image: Path | None) -> list[str]:
    """Returns what to tell the user."""
    kind = FileKind("an ONNX file that checkrail wrote", _is_signed)
    output = Output(path, kind, [checkpoint])
    images = {"a made-up image": _made_up(300, 417)}
    if image is not None:
        # The file and the model get the same pixels, so the true depth does not matter here.
        images[str(image)] = read_rgb(image, ALL_BITS)
    model = TrainedModel.load(checkpoint, name)
    graph = _traced(model)
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    lines = [_compared(model, session, pixels, place) for place, pixels in images.items()]
    # The last output was only for that comparison.
    graph.graph.output.pop()
    with output.open() as file:
        file.write(graph.SerializeToString())
    height, width = model.size
    return [*lines, f"Wrote {path}: {len(model.classes):,} classes, at {width} x {height} px."]


def _is_signed(path: Path) -> bool:
    return _SIGNATURE.encode() in path.read_bytes()


def _made_up(height: int, width: int) -> Image:
    patches = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    return cv2.resize(patches, (width, height), interpolation=cv2.INTER_NEAREST)


def _traced(model: TrainedModel) -> onnx.ModelProto:
    network = copy.deepcopy(model.network)
    network.prep_model_for_conversion(input_size=model.size)
    example = torch.from_numpy(_made_up(200, 150)), torch.tensor(0.0)
    axes = {"image": {0: "height", 1: "width"}} | {name: {0: "found"} for name in _OUTPUTS}
    # Since torch 2.9 the default is the exporter that fails.
    older_exporter = {}
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        older_exporter["dynamo"] = False
    file = io.BytesIO()
    with warnings.catch_warnings():
        # They are about values that a trace may freeze, which the comparison would show.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Detector(network, model.steps, model.nms).eval(),
            example,
            file,
            input_names=["image", "conf"],
            output_names=[*_OUTPUTS, "pixels"],
            dynamic_axes=axes,
            opset_version=_OPSET,
            **older_exporter,
        )
    graph = onnx.load_from_string(file.getvalue())
    graph.doc_string = _SIGNATURE
    onnx.helper.set_model_props(graph, {"class_names": json.dumps(model.classes)})
    return graph


def _compared(
    model: TrainedModel, session: onnxruntime.InferenceSession, image: Image, place: str
) -> str:
    """Each box of the file must be one of the model's, and the best must score as the model's does.

    Which of two near-equal boxes survives NMS may differ, so the model's are taken before it.
    """

    def run(conf: float) -> list[np.ndarray]:
        return session.run(None, {"image": image, "conf": np.array(conf, np.float32)})

    processing = model.network.get_processing_params()
    expected_pixels, steps_taken = processing.preprocess_image(image)
    if expected_pixels.shape[2] == 3:
        expected_pixels = expected_pixels.transpose(2, 0, 1)
    *_, pixels = run(conf=1)
    error = np.abs(pixels[0] - expected_pixels).max() / max(np.ptp(expected_pixels), 1)
    if not error <= _PIXEL_TOLERANCE:
        raise _differs(place, f"The network's input is off by up to {error:.0%} of its range.")

    # The model gets the file's own pixels, as one level in them can move a young model's boxes.
    with torch.no_grad():
        (all_boxes, all_scores), _ = model.network(torch.from_numpy(pixels))
    expected_scores = all_scores[0].numpy()
    unused = np.zeros(all_boxes.shape[1])
    found = DetectionPrediction(all_boxes[0].numpy(), "xyxy", unused, unused, pixels.shape[1:])
    expected_boxes = processing.postprocess_predictions(found, steps_taken).bboxes_xyxy

    least = np.sort(expected_scores, axis=None)[-_CANDIDATES:][0]
    boxes, scores, labels, _ = run(max(least - _SCORE_TOLERANCE, 0))
    reach = 1 + _BOX_TOLERANCE * (boxes[:, 2:] - boxes[:, :2]).max(1)
    matched = 0
    for box, score, label, most in zip(boxes, scores, labels, reach, strict=True):
        near = np.abs(expected_boxes - box).max(1) <= most
        matched += bool((np.abs(expected_scores[near, label] - score) <= _SCORE_TOLERANCE).any())
    best, expected_best = scores.max(initial=0), expected_scores.max()
    all_match = len(boxes) > 0 and matched == len(boxes)
    if not (all_match and abs(best - expected_best) <= _SCORE_TOLERANCE):
        raise _differs(
            place,
            f"{matched:,} of the file's {len(boxes):,} boxes are the model's. Its best score is "
            f"{best:.3f}, and the model's {expected_best:.3f}.",
        )
    return f"On {place}, all {len(boxes):,} boxes from onnxruntime are the model's."


def _differs(place: str, problem: str) -> CheckrailError:
    return codes.EXPORT_DIFFERS.refusal(
        place=place,
        problem=f"{problem} Nothing was written.",
        remedy="Check that the model predicts finite values, and update onnxruntime.",
    )
