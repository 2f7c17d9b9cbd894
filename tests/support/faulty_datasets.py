"""Small detectron2 datasets with chosen faults, and a perfect model's score on them."""

import copy
import json
import uuid
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.data import (
    DatasetCatalog,
    MetadataCatalog,
    build_detection_test_loader,
)
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, BoxMode, Instances
from PIL import Image
from pycocotools.mask import frPyObjects

from checkrail.detectron2.catalog import register_datasets

IMAGES = 5
# An object's place tells its class, whatever number a file gives that.
LEFT = {"cat": 4, "dog": 36, "owl": 68}
SIDE, NOISE = 24, np.random.default_rng(0).integers(0, 256, (40, 100, 3), np.uint8)


def sound(split):
    content = {"info": {}, "images": [], "annotations": []}
    content["categories"] = [{"id": n, "name": name} for n, name in enumerate(LEFT, 1)]
    for n in range(1, IMAGES + 1):
        Image.fromarray(NOISE).save(name := f"{split}{n}.jpg")
        content["images"].append({"id": n, "file_name": name, "width": 100, "height": 40})
        for category, x in enumerate(LEFT.values(), 1):
            shape = {"bbox": [x, 4, SIDE, SIDE], "area": SIDE**2, "iscrowd": 0}
            shape |= {"segmentation": [[x, 4, x + SIDE, 4, x + SIDE, 28, x, 28]]}
            shape |= {"keypoints": [x + 2, 9, 2, x + 9, 9, 2], "num_keypoints": 2}
            ids = {"id": len(content["annotations"]) + 1, "image_id": n, "category_id": category}
            content["annotations"].append(ids | shape)
    return content


def reverse_classes(content):
    top = max(category["id"] for category in content["categories"]) + 1
    for entry in content["categories"]:
        entry["id"] = top - entry["id"]
    for entry in content["annotations"]:
        entry["category_id"] = top - entry["category_id"]


def without_dogs(content):
    (dog,) = [c["id"] for c in content["categories"] if c["name"] == "dog"]
    content["categories"] = [c for c in content["categories"] if c["id"] != dog]
    content["annotations"] = [a for a in content["annotations"] if a["category_id"] != dog]


def image_of(content, number):
    return Path(content["images"][number]["file_name"])


def turn(content):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(NOISE).save(image_of(content, 3), exif=exif)


def rename(content, name):
    next(c for c in content["categories"] if c["name"] == "owl")["name"] = name


def change(number, **values):
    return lambda content: content["annotations"][number].update(values)


def runs(height):
    return {"size": [height, 100], "counts": [200, 50, height * 100 - 250]}


FAULTS = {
    "reversed classes": reverse_classes,
    "a class fewer": without_dogs,
    "an unused class 0": lambda c: c["categories"].insert(0, {"id": 0, "name": "pets"}),
    "another case": lambda c: rename(c, "Owl"),
    "another name": lambda c: rename(c, "bird"),
    "ids from 0": lambda c: [a.update(id=a["id"] - 1) for a in c["annotations"]],
    "no mask": change(0, segmentation=[]),
    "an empty polygon": change(2, segmentation=[[]]),
    "a run-length mask": change(3, segmentation=runs(40)),
    "a mask of another size": change(5, segmentation=runs(30)),
    "a keypoint fewer": change(6, keypoints=[9, 9, 2], num_keypoints=1),
    "a missing image": lambda c: image_of(c, 1).unlink(),
    "a cut image": lambda c: image_of(c, 2).write_bytes(image_of(c, 2).read_bytes()[:1500]),
    "a turned image": turn,
    "another size": lambda c: c["images"][4].update(width=101),
}
MASK_FAULTS = {"no mask", "an empty polygon", "a run-length mask", "a mask of another size"}
IMAGE_FAULTS = {"a missing image", "a cut image", "a turned image", "another size"}
PLACED = [(split, fault) for split in ("train", "test") for fault in FAULTS]


def register(content, how, first_label=0):
    """A function numbers the classes in the order of their ids, as a file does."""
    name = uuid.uuid4().hex
    Path(name).write_text(json.dumps(content))
    categories = sorted(content["categories"], key=lambda category: category["id"])
    label_of = {category["id"]: n for n, category in enumerate(categories, first_label)}
    records = [{**image, "image_id": image["id"], "annotations": []} for image in content["images"]]
    for entry in copy.deepcopy(content["annotations"]):
        entry |= {"bbox_mode": BoxMode.XYWH_ABS, "category_id": label_of[entry["category_id"]]}
        if isinstance(mask := entry["segmentation"], dict):
            entry["segmentation"] = frPyObjects(mask, *mask["size"])
        elif not any(mask):
            del entry["segmentation"]
        records[entry["image_id"] - 1]["annotations"].append(entry)
    if how == "file":
        register_coco_instances(name, {}, name, ".")
    else:
        DatasetCatalog.register(name, lambda: copy.deepcopy(records))
        MetadataCatalog.get(name).thing_classes = [category["name"] for category in categories]
    if how == "function and file":
        MetadataCatalog.get(name).json_file = name
    MetadataCatalog.get(name).set(keypoint_names=["a", "b"], keypoint_flip_map=[("a", "b")])
    return name


def skipping(name):
    Path("checkrail_datasets.yaml").write_text(f"x{name}: {{wraps: '{name}', skip_bad: true}}")
    register_datasets()
    return f"checkrail/x{name}"


def config(train, test=None, classes=3, task="boxes"):
    cfg = get_cfg()
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (train,), (test,) if test else ()
    cfg.DATALOADER.NUM_WORKERS, cfg.SOLVER.IMS_PER_BATCH = 0, 1
    cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.RANDOM_FLIP = (40,), 40, "none"
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = classes
    cfg.MODEL.MASK_ON = task in ("polygon", "bitmask")
    cfg.INPUT.MASK_FORMAT = "bitmask" if task == "bitmask" else "polygon"
    cfg.MODEL.KEYPOINT_ON, cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS = task == "keypoints", 2
    cfg.TEST.KEYPOINT_OKS_SIGMAS = [0.1, 0.1]
    return cfg


def learnt(loader, cfg, objects):
    """After two epochs, the label that a perfect model has for each place."""
    labels = {}
    for (record,) in islice(loader, 2 * IMAGES):
        truth = record["instances"]
        assert len(truth) == objects
        assert truth.has("gt_masks") == cfg.MODEL.MASK_ON
        assert not cfg.MODEL.KEYPOINT_ON or truth.gt_keypoints.tensor.shape == (objects, 2, 3)
        for box, label in zip(truth.gt_boxes.tensor, truth.gt_classes.tolist(), strict=True):
            assert 0 <= label < cfg.MODEL.ROI_HEADS.NUM_CLASSES
            assert labels.setdefault(round(float(box[0])), label) == label
    return labels


def scores(cfg, labels, evaluator_first):
    (name,) = cfg.DATASETS.TEST
    early = COCOEvaluator(name) if evaluator_first else None
    loader = build_detection_test_loader(cfg, name)
    evaluator = early or COCOEvaluator(name)
    evaluator.reset()
    boxes = [[x, 4, x + SIDE, 28] for x in labels] + [[0, 0, 2, 2]]
    # A real model also has a faint guess at its last class.
    classes = [*labels.values(), cfg.MODEL.ROI_HEADS.NUM_CLASSES - 1]
    found = Instances((40, 100), pred_boxes=Boxes(torch.tensor(boxes).float()))
    found.pred_classes = torch.tensor(classes)
    found.scores = torch.tensor([1.0] * len(labels) + [0.01])
    for batch in loader:
        evaluator.process(batch, [{"instances": found}])
    return evaluator.evaluate()["bbox"]
