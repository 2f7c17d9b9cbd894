import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog, get_detection_dataset_dicts
from detectron2.data.datasets import load_lvis_json, register_lvis_instances
from detectron2.evaluation import LVISEvaluator
from detectron2.structures import Boxes, Instances
from PIL import Image

from checkrail.detectron2 import open_dataset, wrap_dataset
from checkrail.detectron2.catalog import register_datasets
from helpers import check, cli, refused


@pytest.fixture(autouse=True)
def empty_catalogs(monkeypatch):
    for catalog in (DatasetCatalog, MetadataCatalog):
        monkeypatch.setattr(catalog, "data", {})


def write(change=lambda entry: None, category_ids=(1, 2, 3)):
    """Large enough for the parser's batches. `change` may edit each entry."""
    images = [
        {"id": n, "coco_url": f"site/{split}/{n}.jpg", "width": 90, "height": 80}
        | {"neg_category_ids": [1], "not_exhaustive_category_ids": []}
        for n, split in ((7, "val2017"), (3, "train2017"), (5, "train2017"))
    ]
    annotations = [
        {"id": n + 1, "image_id": (7, 3)[n % 2], "category_id": category_ids[1 + n % 2]}
        | {"area": 9.5, "bbox": [n % 40, n // 40 * 3, 9, 2.5], "note": n}
        | {"segmentation": [[1, 2.25, 9, 2, 5, n / 7]]}
        for n in range(560)
    ]
    categories = [{"id": n, "name": f"class {n}", "frequency": "c"} for n in category_ids]
    for entry in (*images, *annotations, *categories):
        change(entry)
    content = {"annotations": annotations, "images": images, "categories": categories}
    Path("lvis.json").write_text(json.dumps(content, indent=1))


def declared(more=""):
    text = f"mine: {{json_file: lvis.json, image_root: coco, format: lvis{more}}}"
    Path("checkrail_datasets.yaml").write_text(text)
    register_datasets()
    return "checkrail/mine"


@pytest.mark.parametrize(
    ("name", "category_ids"),
    [("my_v1", (1, 2, 1203)), ("my_v0.5", (4, 9, 1230)), ("my_cocofied", (1, 13, 90))],
)
def test_a_registered_file_streams_into_stocks_records(name, category_ids):
    write(category_ids=category_ids)
    register_lvis_instances(name, {}, "lvis.json", "coco/")
    ours = open_dataset(name)
    classes = MetadataCatalog.get(f"checkrail/{name}").thing_classes
    assert repr(list(ours)) == repr(DatasetCatalog.get(name))
    assert classes == MetadataCatalog.get(name).thing_classes
    assert str(Path("lvis.json").resolve()) in cli("cache").stdout
    assert get_detection_dataset_dicts(f"checkrail/{name}") == get_detection_dataset_dicts(name)


@pytest.mark.parametrize("extra", [None, ["note"]])
def test_a_declared_file_has_stocks_records_and_its_own_classes(extra):
    write(lambda entry: entry.update(iscrowd=1, ignore=1) if entry.get("note") == 5 else None)
    name = declared(f", extra_annotation_keys: {extra}" if extra else "")
    stock = load_lvis_json("lvis.json", f"{Path.cwd()}/coco/", None, extra)
    assert repr(list(open_dataset(name))) == repr(stock)
    metadata = MetadataCatalog.get(name)
    assert (metadata.evaluator_type, metadata.thing_classes[2]) == ("lvis", "class 3")
    assert os.fspath(metadata.json_file) == str(Path("lvis.json").absolute())


FAULTS = {
    "none": lambda entry: None,
    "ids from 0": lambda entry: "note" in entry and entry.update(id=entry["note"]),
    "no area": lambda entry: entry.pop("area", None),
    "no negative classes": lambda entry: entry.pop("neg_category_ids", None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_perfect_predictions_score_100(fault, monkeypatch):
    # lvis 0.5.3 still uses this name, which NumPy has dropped.
    monkeypatch.setattr(np, "float", float, raising=False)
    write(FAULTS[fault], category_ids=(1, 4, 9))
    evaluator = LVISEvaluator(declared())
    evaluator.reset()
    for record in open_dataset("mine", filter_empty=True):
        boxes = torch.tensor([a["bbox"] for a in record["annotations"]])
        boxes[:, 2:] += boxes[:, :2]
        found = Instances((80, 90), pred_boxes=Boxes(boxes), scores=torch.ones(len(boxes)))
        found.pred_classes = torch.tensor([a["category_id"] for a in record["annotations"]])
        evaluator.process([record], [{"instances": found}])
    assert evaluator.evaluate()["bbox"]["AP"] == pytest.approx(100)


def test_classes_that_detectron2_does_not_have():
    write(category_ids=(1, 2, 1204))
    for name, code in (("my_v1", "coco-unknown-category"), ("unversioned", "unknown-name")):
        register_lvis_instances(name, {}, "lvis.json", "coco/")
        with refused(code, "format: lvis"):
            DatasetCatalog.get(wrap_dataset(name))


def test_the_commands_take_the_format():
    write(lambda entry: entry.pop("frequency", None))
    assert "give its format as lvis" in str(check("detectron2", "check", "lvis.json"))
    Path("coco/train2017").mkdir(parents=True)
    for n in (3, 5):
        Image.new("RGB", (90, 80)).save(f"coco/train2017/{n}.jpg")
    found = check("detectron2", "check", "lvis.json", "--format", "lvis", "--image-root", "coco")
    assert found["counts"] == {"lvis-frequency": 3, "missing-image": 1}
    packed = check("detectron2", "pack", "lvis.json", Path.cwd() / "coco", "--format", "lvis")
    assert packed["summary"]["path"] == str(open_dataset(declared()).path)
    repaired = check("detectron2", "repair", "lvis.json", "-o", "new.json", "--format", "lvis")
    assert repaired["summary"]["changed"] == 0
