"""Whichever evaluator the user builds, the score is right or the run is refused at its start."""

import json
import uuid
from pathlib import Path

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import COCOEvaluator, DatasetEvaluators, inference_on_dataset
from detectron2.structures import Boxes, Instances
from PIL import Image

from checkrail.detectron2 import check_config, load_coco, wrap_dataset
from faulty_datasets import (
    FAULTS,
    LEFT,
    SIDE,
    config,
    image_of,
    register,
    rename,
    reverse_classes,
    sound,
    without_dogs,
)
from helpers import check, refused


class Perfect(torch.nn.Module):
    def __init__(self, task="boxes"):
        super().__init__()
        self.task, self.unused = task, torch.nn.Linear(1, 1)

    def forward(self, batch):
        boxes = torch.tensor([[x, 4.0, x + SIDE, 28] for x in LEFT.values()])
        found = Instances((40, 100), pred_boxes=Boxes(boxes), pred_classes=torch.arange(3))
        found.scores = torch.ones(3)
        if self.task == "polygon":
            found.pred_masks = torch.zeros(3, 40, 100, dtype=torch.bool)
            for mask, x in zip(found.pred_masks, LEFT.values(), strict=True):
                mask[4:28, x : x + SIDE] = True
        if self.task == "keypoints":
            points = [[[x + 2.5, 9.5, 1], [x + 9.5, 9.5, 1]] for x in LEFT.values()]
            found.pred_keypoints = torch.tensor(points)
        return [{"instances": found} for _ in batch]


def trainer(task, **options):
    class Trainer(DefaultTrainer):
        @classmethod
        def build_model(cls, cfg):
            return Perfect(task)

        @classmethod
        def build_evaluator(cls, cfg, name):
            return DatasetEvaluators([COCOEvaluator(name, **options)])

    return Trainer


def served(content, task="boxes", how="file"):
    train = wrap_dataset(register(sound("train"), "file"))
    return config(train, wrap_dataset(register(content, how)), task=task)


def scored(cfg, evaluator, task="boxes"):
    loader = build_detection_test_loader(cfg, cfg.DATASETS.TEST[0])
    return rounded(inference_on_dataset(Perfect(task), loader, evaluator))


def rounded(results):
    return {task: round(scores["AP"]) for task, scores in results.items()}


def boxes_only():
    content = sound("test")
    for annotation in content["annotations"]:
        annotation["segmentation"] = []
        del annotation["keypoints"], annotation["num_keypoints"]
    return content


def test_a_test_set_in_another_order_is_refused_as_its_plain_name_would_score_33():
    content = sound("test")
    reverse_classes(content)
    cfg = served(content)
    for start in (check_config, build_detection_train_loader, trainer("boxes")):
        with refused("metadata-conflict", "--classes-of"):
            start(cfg)
    (test,) = cfg.DATASETS.TEST
    with refused("metadata-conflict", "--classes-of"):
        build_detection_test_loader(cfg, test)
    cfg.DATASETS.TEST = (test.removeprefix("checkrail/"),)
    assert scored(cfg, COCOEvaluator(cfg.DATASETS.TEST[0])) == {"bbox": 33}


@pytest.mark.parametrize("fault", [reverse_classes, without_dogs, FAULTS["an unused class 0"]])
def test_a_renumbered_file_scores_100_under_both_its_names(fault):
    content = sound("test")
    rename(content, "Owl")
    fault(content)
    train = register(sound("train"), "file")
    arguments = register(content, "file"), "--classes-of", train, "--output", "new.json"
    assert check("detectron2", "repair", *arguments)["errors"] == 0
    register_coco_instances(name := uuid.uuid4().hex, {}, "new.json", ".")
    cfg = config(wrap_dataset(train), wrap_dataset(name))
    check_config(cfg)
    for spelling in (name, wrap_dataset(name)):
        assert scored(cfg, COCOEvaluator(spelling)) == {"bbox": 100}


def test_renumbering_refuses_a_class_that_the_training_set_lacks():
    content = sound("test")
    rename(content, "bird")
    arguments = register(content, "file"), "--classes-of", register(sound("train"), "file")
    result = check("detectron2", "repair", *arguments, "--output", "new.json")
    assert (result["counts"], Path("new.json").exists()) == ({"metadata-conflict": 1}, False)


def test_renumbering_an_lvis_file_moves_its_images_class_lists():
    for split in ("train", "test"):
        content = sound(split)
        for image in content["images"]:
            image |= {"coco_url": f"a/{image['file_name']}", "neg_category_ids": [1]}
        if split == "test":
            reverse_classes(content)
        Path(split).write_text(json.dumps(content))
    check("detectron2", "repair", "test", "--classes-of", "train", "-o", "new", "--format", "lvis")
    assert json.loads(Path("new").read_text())["images"][0]["neg_category_ids"] == [3]


def test_a_test_set_may_lack_the_last_class_or_have_a_further_unused_one():
    fewer, more = sound("test"), sound("test")
    del fewer["categories"][-1]
    fewer["annotations"] = [a for a in fewer["annotations"] if a["category_id"] != 3]
    more["categories"].append({"id": 9, "name": "elk"})
    for content in (fewer, more):
        cfg = served(content)
        assert scored(cfg, COCOEvaluator(cfg.DATASETS.TEST[0])) == {"bbox": 100}
        assert MetadataCatalog.get(cfg.DATASETS.TEST[0]).thing_classes[:3] == list(LEFT)


@pytest.mark.parametrize("sigmas", [[], [0.1] * 3, [0.1, 0.0]], ids=str)
def test_sigmas_that_do_not_fit_the_keypoints_are_refused_at_the_start(sigmas):
    cfg = served(sound("test"), "keypoints")
    # The config's are right, but a trainer need not hand them on.
    with refused("bad-config", "the evaluator of", "2 positive numbers"):
        trainer("keypoints", kpt_oks_sigmas=sigmas)(cfg)
    cfg.TEST.KEYPOINT_OKS_SIGMAS = sigmas
    for start in (check_config, build_detection_train_loader, DefaultTrainer.build_train_loader):
        with refused("bad-config", "TEST.KEYPOINT_OKS_SIGMAS", "2 positive numbers"):
            start(cfg)
    cfg.DATASETS.TEST = ()
    check_config(cfg)


def test_sigmas_that_only_the_trainers_evaluator_has_are_enough():
    cfg = served(sound("test"), "keypoints")
    cfg.TEST.KEYPOINT_OKS_SIGMAS = []
    started = trainer("keypoints", kpt_oks_sigmas=[0.1, 0.1])(cfg)
    assert rounded(started.test(cfg, started.model)) == {"bbox": 100, "keypoints": 100}


def test_a_lazy_configs_evaluator_is_held_to_the_keypoints_and_the_test_set():
    cfg = model_zoo.get_config("COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.py")
    cfg.model.roi_heads.num_classes, cfg.model.roi_heads.keypoint_head.num_keypoints = 3, 2
    cfg.dataloader.train.dataset.names = register(sound("train"), "file")
    cfg.dataloader.test.dataset.names = register(sound("test"), "file")
    with refused("bad-config", "kpt_oks_sigmas"):
        check_config(cfg)
    cfg.dataloader.evaluator.kpt_oks_sigmas = [0.1, 0.1]
    check_config(cfg)
    cfg.dataloader.test.dataset.names = register(boxes_only(), "file")
    with refused("keypoint-count", 'tasks=("bbox",)'):
        check_config(cfg)
    cfg.dataloader.evaluator = [LazyCall(COCOEvaluator)(dataset_name="any", tasks=["bbox"])]
    check_config(cfg)


@pytest.mark.parametrize("how", ["file", "function"])
@pytest.mark.parametrize(
    ("task", "code"), [("polygon", "coco-no-mask"), ("keypoints", "keypoint-count")]
)
def test_a_test_set_of_boxes_gets_a_box_score_and_no_other(task, code, how):
    cfg = served(boxes_only(), task, how)
    (test,) = cfg.DATASETS.TEST
    started = trainer(task, tasks=("bbox",))(cfg)
    assert rounded(started.test(cfg, started.model)) == {"bbox": 100}
    with refused(code, 'tasks=("bbox",)'):
        trainer(task)(cfg)
    with refused(code):
        build_detection_test_loader(cfg, test, mapper=DatasetMapper(cfg, True))
    # With no trainer among the callers, the evaluator is not known. It still gives no false score.
    build_detection_train_loader(cfg)
    assert scored(cfg, COCOEvaluator(test, tasks=("bbox",)), task) == {"bbox": 100}
    with pytest.raises((KeyError, IndexError)):
        scored(cfg, COCOEvaluator(test, kpt_oks_sigmas=[0.1, 0.1]), task)


def test_faulty_test_masks_pass_only_where_boxes_alone_are_known_to_be_scored():
    content = sound("test")
    FAULTS["a mask of another size"](content)
    cfg = served(content, "polygon")
    started = trainer("polygon", tasks=("bbox",))(cfg)
    given = COCOEvaluator(cfg.DATASETS.TEST[0], tasks=("bbox",))
    assert rounded(DefaultTrainer.test(cfg, started.model, given)) == {"bbox": 100}
    with refused("coco-mask"):
        build_detection_train_loader(cfg)


def unsized():
    content = sound("test")
    content["images"][0].update(width=0, height=0)
    content["images"][1].update(width=0)
    return content


@pytest.mark.parametrize("how", ["file", "function"])
def test_a_size_of_0_is_taken_from_the_image_for_mappers_and_evaluators(how):
    cfg = served(unsized(), "polygon", how)
    (test,) = cfg.DATASETS.TRAIN = cfg.DATASETS.TEST
    for mapper in (None, dict):
        loader = build_detection_train_loader(cfg, mapper=mapper)
        records = [record for _, (record,) in zip(range(10), loader, strict=False)]
        assert {(record["height"], record["width"]) for record in records} == {(40, 100)}
    assert scored(cfg, COCOEvaluator(test), "polygon") == {"bbox": 100, "segm": 100}
    assert DatasetCatalog.get(test.removeprefix("checkrail/"))[0]["width"] == 0


def test_a_size_of_0_follows_its_image_and_is_repaired():
    content = unsized()
    file = register(content, "file")
    assert load_coco(file, ".")[0]["width"] == 100
    Image.new("RGB", (120, 40)).save(image_of(content, 0))
    assert load_coco(file, ".")[0]["width"] == 120
    assert check("detectron2", "check", file)["counts"] == {"coco-no-size": 2}
    assert check("detectron2", "repair", file, "-o", "new.json")["errors"] == 1
    check("detectron2", "repair", file, "-o", "new.json", "--image-root", ".")
    assert json.loads(Path("new.json").read_text())["images"][0]["width"] == 120
    image_of(content, 0).unlink()
    with refused("missing-image"):
        check_config(config(file))
