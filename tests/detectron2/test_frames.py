"""Where a fork's code stands in place of a frame that checkrail reads, it is right or refused.

test_scoring.py has the same for a run without `DefaultTrainer`.
"""

import copy
import json
import uuid
from pathlib import Path

import pytest
import torch
from detectron2.data import (
    DatasetCatalog,
    MapDataset,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances

from checkrail.detectron2 import load_coco, open_dataset, wrap_dataset
from checkrail.detectron2.catalog import register_datasets
from faulty_datasets import IMAGES, LEFT, SIDE, config, image_of, register, reverse_classes, sound
from helpers import refused


def mix(more=""):
    name, part = f"x{uuid.uuid4().hex}", register(sound("train"), "file")
    parts = f"[{{dataset: '{part}', ratio: 1}}]"
    Path("checkrail_datasets.yaml").write_text(f"{name}: {{mix: {parts}, {more}}}")
    register_datasets()
    return f"checkrail/{name}"


def test_a_forks_own_getter_gets_a_whole_list_to_filter_and_no_mix():
    def get_detection_dataset_dicts(names, filter_empty=True):
        return [DatasetCatalog.get(name) for name in names]

    content = sound("train")
    del content["annotations"][:3]
    name = register(content, "file")
    (records,) = get_detection_dataset_dicts([wrap_dataset(name)])
    assert (type(records), len(records), records) == (list, IMAGES, DatasetCatalog.get(name))
    with refused("mix-use"):
        get_detection_dataset_dicts([mix()])


def test_a_forks_own_from_config_gets_a_filtered_list_of_checked_images():
    def _train_loader_from_config(cfg, mapper=None):
        return get_detection_dataset_dicts(cfg.DATASETS.TRAIN)

    content = sound("train")
    del content["annotations"][:3]
    name = register(content, "file")
    cfg = config(wrap_dataset(name))
    assert _train_loader_from_config(cfg) == get_detection_dataset_dicts(name)
    image_of(content, 1).unlink()
    with refused("missing-image"):
        _train_loader_from_config(cfg)
    with refused("mix-use", "batches are not known"):
        _train_loader_from_config(config(mix("batch_by_source: true")))


def test_a_dataset_function_that_is_called_past_the_catalog_loses_no_write():
    file, name = register(sound("train"), "file"), uuid.uuid4().hex

    def marked():
        records = load_coco(file, ".")
        records[0]["mark"] = 1
        return records

    DatasetCatalog.register(name, marked)
    assert DatasetCatalog.get(name)[0]["mark"] == 1
    with refused("record-read-only"):
        DatasetCatalog[name]()


def test_a_forks_own_map_dataset_must_copy_a_record_to_edit_it():
    class ForksMapDataset(MapDataset):
        def __getitem__(self, index):
            return self._map_func(self._dataset[index])

    records = open_dataset(register(sound("train"), "file"))
    assert ForksMapDataset(records, lambda record: copy.deepcopy(record).pop("width"))[0] == 100
    with refused("record-read-only"):
        ForksMapDataset(records, lambda record: record.pop("width"))[0]


def test_batches_by_source_are_refused_where_a_retry_would_not_show(monkeypatch):
    def read_until_mapped(self, index):
        while (mapped := self._map_func(self._dataset[index])) is None:
            pass
        return mapped

    monkeypatch.setattr(MapDataset, "__getitem__", read_until_mapped)
    assert next(iter(build_detection_train_loader(config(mix()))))
    with refused("mix-use", "MapDataset"):
        build_detection_train_loader(config(mix("batch_by_source: true")))


class RenamingEvaluator(COCOEvaluator):
    """Runs detectron2's own scoring, from a frame of another name."""

    _eval_predictions = type(COCOEvaluator._eval_predictions)(
        COCOEvaluator._eval_predictions.__code__.replace(co_name="_score"),
        COCOEvaluator._eval_predictions.__globals__,
        argdefs=COCOEvaluator._eval_predictions.__defaults__,
    )


@pytest.mark.parametrize("kind", [COCOEvaluator, RenamingEvaluator])
def test_scores_are_listed_under_the_right_names_by_a_renamed_method_too(kind):
    content = sound("test")
    name = register(content, "function")
    # The function numbers the classes as the model does, and its file in the other order.
    reverse_classes(content)
    Path("reversed.json").write_text(json.dumps(content))
    MetadataCatalog.get(name).json_file = "reversed.json"
    test = wrap_dataset(name)
    loader = build_detection_test_loader(config(test, test), test)
    x = LEFT["cat"]
    cats = Instances((40, 100), pred_boxes=Boxes(torch.tensor([[x, 4.0, x + SIDE, 28]])))
    cats.pred_classes, cats.scores = torch.tensor([0]), torch.ones(1)
    evaluator = kind(test)
    evaluator.reset()
    for batch in loader:
        evaluator.process(batch, [{"instances": cats}])
    scores = evaluator.evaluate()["bbox"]
    assert [round(scores[f"AP-{label}"]) for label in LEFT] == [100, 0, 0]
    assert MetadataCatalog.get(test).thing_classes == list(LEFT)
