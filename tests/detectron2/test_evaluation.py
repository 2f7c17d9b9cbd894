"""Perfect predictions must score 100, whatever the file's faults and whichever is built first."""

import json
import os
import uuid
from pathlib import Path

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json, register_coco_instances
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances

from checkrail.detectron2 import load_coco, wrap_dataset
from helpers import check


def content(change=lambda annotation: {}, shift=0):
    """`change` gives new values for an annotation; ... removes the key."""
    annotations = []
    for n in range(1, 5):
        sound = {"id": n, "image_id": n, "category_id": 3, "iscrowd": 0, "area": 900}
        sound["bbox"] = [10 * n + shift, 10, 40, 40]
        annotations.append({k: v for k, v in (sound | change(sound)).items() if v is not ...})
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 200, "height": 200} for n in range(1, 5)]
    categories = [{"id": 3, "name": "cell"}]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def registered(data, encoding="utf-8"):
    name = uuid.uuid4().hex
    Path("coco.json").write_text(json.dumps(data), encoding)
    register_coco_instances(name, {}, "coco.json", "images")
    return name


def perfect_scores(name, evaluator_first=True):
    records = None if evaluator_first else DatasetCatalog.get(name)
    evaluator = COCOEvaluator(name)
    evaluator.reset()
    for record in records or DatasetCatalog.get(name):
        boxes = torch.tensor([a["bbox"] for a in record["annotations"]]).float().reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        found = Instances((200, 200), pred_boxes=Boxes(boxes), scores=torch.ones(len(boxes)))
        found.pred_classes = torch.zeros(len(boxes), dtype=torch.long)
        evaluator.process([record], [{"instances": found}])
    return {key: round(score, 1) for key, score in evaluator.evaluate()["bbox"].items()}


FAULTS = {
    "repeated ids": lambda a: {"id": 1},
    "ids from 0": lambda a: {"id": a["id"] - 1},
    "ids as text": lambda a: {"id": f"ann-{a['id']}"},
    "no ids": lambda a: {"id": ...},
    "no area": lambda a: {"area": ...},
    "area as text": lambda a: {"area": "900"},
    "no iscrowd": lambda a: {"iscrowd": ...},
    "references as text": lambda a: {"image_id": str(a["image_id"]), "category_id": "3"},
    "box as text": lambda a: {"bbox": list(map(str, a["bbox"]))},
    "a lost polygon": lambda a: {"segmentation": [[1, 1, 9, 1] + [5, 5] * (a["id"] > 1)]},
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("evaluator_first", [True, False])
def test_a_faulty_file_scores_100_where_stock_does_not(fault, evaluator_first):
    name = registered(content(FAULTS[fault]))
    assert perfect_scores(wrap_dataset(name), evaluator_first)["AP"] == 100
    assert check("detectron2", "check", "coco.json")["findings"]
    try:
        stock = perfect_scores(name)["AP"]
    except (AssertionError, KeyError, TypeError, ValueError, RuntimeError):
        stock = None
    assert stock != 100


def test_a_byte_order_mark_and_no_info():
    data = {key: value for key, value in content().items() if key != "info"}
    assert perfect_scores(wrap_dataset(registered(data, "utf-8-sig")))["AP"] == 100


@pytest.mark.parametrize("fault", [lambda a: {}, FAULTS["ids from 0"]])
def test_json_file_is_a_real_path_and_the_users_own_if_that_is_sound(fault):
    metadata = MetadataCatalog.get(wrap_dataset(registered(content(fault))))
    assert (type(metadata.json_file), os.path.isfile(metadata.json_file)) == (str, True)
    assert (metadata.json_file == "coco.json") == (fault is not FAULTS["ids from 0"])
    assert json.loads(json.dumps(metadata.as_dict()))["json_file"] == "coco.json"


def test_boxes_with_empty_polygons_are_trained_and_scored_as_the_original_scores_them():
    name = registered(content(lambda a: {"segmentation": [[]]} if a["id"] == 1 else {}))
    assert [len(record["annotations"]) for record in DatasetCatalog.get(name)] == [0, 1, 1, 1]
    twin = wrap_dataset(name)
    assert [len(record["annotations"]) for record in DatasetCatalog.get(twin)] == [1] * 4
    assert perfect_scores(twin)["AP"] == 100


@pytest.mark.parametrize("prefixed", [True, False])
def test_a_dataset_with_its_own_loader_is_scored_on_a_corrected_copy(prefixed):
    registered(content(FAULTS["ids from 0"]))
    name, load = uuid.uuid4().hex, load_coco_json if prefixed else load_coco
    DatasetCatalog.register(name, lambda: load("coco.json", "images", name))
    MetadataCatalog.get(name).json_file = "coco.json"
    assert perfect_scores(wrap_dataset(name) if prefixed else name, False)["AP"] == 100


def test_a_function_that_changes_is_scored_on_its_new_labels():
    name = uuid.uuid4().hex
    DatasetCatalog.register(name, lambda: load_coco_json("coco.json", "images", name))
    for shift in (0, 60):
        registered(content(shift=shift))
        assert perfect_scores(wrap_dataset(name), False)["AP"] == 100


def test_the_copy_keeps_the_files_own_areas():
    scores = perfect_scores(wrap_dataset(registered(content(FAULTS["ids from 0"]))))
    assert scores["APs"] == 100


def test_corrected_labels_are_never_scored_against_the_old_ones():
    twin = wrap_dataset(registered(content(FAULTS["repeated ids"])))
    assert perfect_scores(twin)["AP"] == 100
    Path("coco.json").write_text(json.dumps(content(FAULTS["repeated ids"], shift=60)))
    assert perfect_scores(twin)["AP"] == 100


def test_a_cache_that_cannot_be_written(monkeypatch):
    twin = wrap_dataset(registered(content(FAULTS["ids from 0"])))
    monkeypatch.setenv("CHECKRAIL_CACHE", "coco.json")
    assert perfect_scores(twin)["AP"] == 100
    assert check("detectron2", "pack", "coco.json", "images")["counts"]["write-failed"] == 1


def test_repair_changes_only_what_it_lists():
    data = content(lambda a: {"note": a["id"]})
    first, second, third, _ = data["annotations"]
    first["id"] = 0
    del second["area"], third["area"]
    second["segmentation"] = [[0, 0, 10, 0, 10, 4]]
    third |= {"segmentation": {"size": [4, 5], "counts": "23?"}, "keypoints": [1, 2, 2, 0, 0, 0]}
    registered(data | {"licenses": [{"id": 1}]})
    before = Path("coco.json").read_bytes()
    result = check("detectron2", "repair", "coco.json", "--output", "fixed.json")
    first["id"], second["area"], third["area"], third["num_keypoints"] = 5, 20, 3, 1
    assert json.loads(Path("fixed.json").read_text()) == data | {"licenses": [{"id": 1}]}
    assert (result["summary"]["changed"], result["counts"]["coco-changed"]) == (4, 4)
    left = check("detectron2", "check", "fixed.json")["counts"]
    assert set(left) == {"coco-box-only", "coco-run-length"}
    assert Path("coco.json").read_bytes() == before


@pytest.mark.parametrize("command", [["repair"], ["pack", "images"]])
def test_an_output_replaces_only_an_earlier_one(command):
    data = content(lambda a: {})
    for name in ("coco.json", "val.json"):
        Path(name).write_text(json.dumps(data))
    arguments = "detectron2", command[0], "coco.json", *command[1:], "--output"
    for name in ("coco.json", "val.json"):
        assert "output-taken" in check(*arguments, name)["counts"]
        assert Path(name).read_text() == json.dumps(data)
    for _ in range(2):
        assert check(*arguments, "result")["errors"] == 0


def test_annotations_of_two_images_with_one_id_go_to_neither(logged):
    data = content()
    data["images"][1]["id"] = data["annotations"][1]["image_id"] = 1
    registered(data)
    assert check("detectron2", "check", "coco.json")["counts"] == {"coco-id-clash": 1}
    assert check("detectron2", "repair", "coco.json", "--output", "fixed.json")["errors"] == 1
    assert not Path("fixed.json").exists()
    records = list(load_coco("coco.json", "images", skip_bad=True))
    assert [record["image_id"] for record in records] == [3, 4]
    assert "All are left out, with 2 annotations" in logged.text
    result = check("detectron2", "repair", "coco.json", "--output", "fixed.json", "--skip-bad")
    assert (result["summary"]["removed"], list(load_coco("fixed.json", "images"))) == (4, records)


def test_a_numeric_category_name_is_taken_as_stock_takes_it():
    name = registered(content() | {"categories": [{"id": 3, "name": 7}]})
    assert DatasetCatalog.get(wrap_dataset(name)) == DatasetCatalog.get(name)
    assert MetadataCatalog.get(f"checkrail/{name}").thing_classes == [7]
