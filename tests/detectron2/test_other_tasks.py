"""The check beyond COCO's evaluator and loaders that are built from a config."""

import random
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import (
    DatasetCatalog,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.structures import Boxes, BoxMode, Instances
from PIL import Image
from torch.utils.data import DataLoader

from checkrail.detectron2 import check_config, open_dataset, wrap_dataset
from checkrail.detectron2.catalog import register_datasets
from faulty_datasets import (
    IMAGES,
    LEFT,
    NOISE,
    SIDE,
    config,
    image_of,
    register,
    reverse_classes,
    runs,
    scores,
    skipping,
    sound,
)
from helpers import refused

PERFECT = {x: label for label, x in enumerate(LEFT.values())}


def edited(edit, **metadata):
    """A function's dataset, whose records `edit` changes in each call."""
    source, name = register(sound("train"), "function"), uuid.uuid4().hex

    def records():
        found = DatasetCatalog.get(source)
        for record in found:
            edit(record)
        return found

    DatasetCatalog.register(name, records)
    MetadataCatalog.get(name).set(**metadata)
    return wrap_dataset(name)


def each_object(**values):
    return lambda record: [annotation.update(values) for annotation in record["annotations"]]


def voc(classes):
    name = uuid.uuid4().hex
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        Path(name, folder).mkdir(parents=True)
    objects = "".join(
        f"<object><name>{label}</name><pose/><truncated>0</truncated><difficult>0</difficult>"
        f"<bndbox><xmin>{x + 1}</xmin><ymin>5</ymin><xmax>{x + SIDE}</xmax><ymax>28</ymax></bndbox>"
        "</object>"
        for label, x in LEFT.items()
    )
    size = "<size><width>100</width><height>40</height></size>"
    for stem in "abc":
        Path(name, f"Annotations/{stem}.xml").write_text(
            f"<annotation>{size}{objects}</annotation>"
        )
        Image.fromarray(NOISE).save(f"{name}/JPEGImages/{stem}.jpg")
    Path(name, "ImageSets/Main/all.txt").write_text("a\nb\nc\n")
    # Stock's own reader of these files needs np.str, which NumPy has removed.
    boxes = [
        {"bbox": [x, 4, SIDE, SIDE], "bbox_mode": 1, "category_id": classes.index(label)}
        for label, x in LEFT.items()
    ]
    records = [
        {"file_name": f"{name}/JPEGImages/{stem}.jpg", "image_id": stem, "annotations": boxes}
        for stem in "abc"
    ]
    DatasetCatalog.register(name, lambda: records)
    MetadataCatalog.get(name).set(thing_classes=classes, dirname=name, split="all", year=2012)
    return name


def test_a_voc_test_set_must_have_the_training_sets_order():
    with refused("metadata-conflict"):
        check_config(config(voc(list(LEFT)), wrap_dataset(voc(list(LEFT)[::-1]))))
    test = wrap_dataset(voc(list(LEFT)))
    loader = build_detection_test_loader(config(wrap_dataset(voc(list(LEFT))), test), test)
    evaluator = PascalVOCDetectionEvaluator(test)
    evaluator.reset()
    for batch in loader:
        boxes = Boxes(torch.tensor([[x, 4.0, x + SIDE, 28] for x in PERFECT]))
        found = Instances((40, 100), pred_boxes=boxes, pred_classes=torch.arange(3))
        found.scores = torch.ones(3)
        evaluator.process(batch, [{"instances": found}])
    assert evaluator.evaluate()["bbox"]["AP"] == pytest.approx(100)


def test_no_image_is_left_out_of_a_voc_test_set():
    name = voc(list(LEFT))
    Path(name, "JPEGImages/a.jpg").unlink()
    shared = skipping(name)
    check_config(config(shared))
    with refused("bad-config", "as missed"):
        check_config(config(shared, shared))


def test_a_config_that_still_names_cocos_training_set_is_told_so():
    content = sound("test")
    for category, name in zip(content["categories"], ["car", "person", "dog"], strict=True):
        category["name"] = name
    test = wrap_dataset(register(content, "file"))
    cfg = config("coco_2017_train", test, 80)
    with refused("metadata-conflict", "not trained on coco_2017_train"):
        build_detection_test_loader(cfg, test)
    cfg.DATASETS.TRAIN = ()
    assert scores(cfg, PERFECT, evaluator_first=False)["AP"] == pytest.approx(100)


def test_without_a_config_images_and_the_order_of_classes_are_still_checked():
    content = sound("test")
    reverse_classes(content)
    train, test = (wrap_dataset(register(c, "file")) for c in (sound("train"), content))
    assert len(get_detection_dataset_dicts(train)) == IMAGES
    with refused("metadata-conflict", "--classes-of"):
        get_detection_dataset_dicts(test, filter_empty=False)
    image_of(content, 0).unlink()
    with refused("missing-image"):
        get_detection_dataset_dicts(test)


def semantic(labels, classes=("sky", "road", "car"), sized=True):
    Image.fromarray(labels.astype(np.uint8)).save(file := f"{uuid.uuid4().hex}.png")

    def edit(record):
        del record["annotations"]
        record["sem_seg_file_name"] = file
        if not sized:
            del record["height"], record["width"]

    return edited(edit, stuff_classes=list(classes))


def test_semantic_labels_are_held_to_the_model():
    def check(train, test=None):
        cfg = config(train, test)
        cfg.MODEL.META_ARCHITECTURE, cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES = "SemanticSegmentor", 3
        return next(iter(build_detection_train_loader(cfg)))

    labels = np.resize([0, 1, 2, 255], (40, 100))
    assert check(semantic(labels), semantic(labels))[0]["sem_seg"].max() == 255
    with refused("label-class", "the label 7"):
        check(semantic(labels.clip(0, 7)))
    assert check(semantic(labels, sized=False))
    for sized in (True, False):
        with refused("image-size", "their image's size, 100 x 40"):
            check(semantic(labels[:30], sized=sized))
    with refused("metadata-conflict", "stuff_classes"):
        check(semantic(labels), semantic(labels, ["car", "road", "sky"]))


@pytest.mark.parametrize("suffix", ["bmp", "tif"])
def test_other_formats_that_are_cut_short(suffix):
    Image.fromarray(NOISE).save(path := Path(f"cut.{suffix}"))
    name = edited(lambda record: record.update(file_name=str(path)))
    check_config(config(name))
    path.write_bytes(path.read_bytes()[:5000])
    with refused("unreadable-image"):
        check_config(config(name))


@pytest.mark.parametrize(
    "values",
    [
        {"bbox_mode": BoxMode.XYXY_REL},
        {"bbox_mode": BoxMode.XYXY_ABS},
        {"bbox": [500, 4, 9, 9]},
        {"bbox": [0.1, 0.1, 0.5, 0.5]},
    ],
)
def test_boxes_in_another_format(values):
    with refused("bad-record"):
        check_config(config(edited(each_object(**values))))
    if "bbox" in values:
        content = sound("train")
        each_object(**values)(content)
        with refused("bad-record", "15 of its 15 boxes"):
            check_config(config(register(content, "file")))


def test_a_test_set_needs_neither_sizes_nor_names():
    name = edited(lambda record: [record.pop("height"), record.pop("width")])
    assert scores(config(name, name), PERFECT, evaluator_first=False)["AP"] == pytest.approx(100)


def test_a_test_set_must_be_the_same_in_each_call():
    name = edited(lambda record: record.update(image_id=random.random()))
    with refused("bad-record", "each call"):
        check_config(config(name, name))


def test_a_test_sets_function_is_called_a_second_time_only_once():
    calls = []
    test = edited(calls.append)
    cfg = config(edited(dict), test)
    for _ in range(3):
        build_detection_test_loader(cfg, test)
    assert len(calls) == (3 + 1) * IMAGES
    source = test.removeprefix("checkrail/")
    records = DatasetCatalog.pop(source)()
    DatasetCatalog.register(source, lambda: [r | {"image_id": random.random()} for r in records])
    with refused("bad-record", "each call"):
        build_detection_test_loader(cfg, test)


def test_faults_of_the_config_cost_no_image():
    content = sound("train")
    content["annotations"][0]["segmentation"] = runs(40)
    with refused("coco-mask", "bitmask"):
        check_config(config(skipping(register(content, "file")), task="polygon"))
    for number in range(3):
        image_of(content, number).unlink()
    with refused("bad-config", "3 of 5"):
        check_config(config(skipping(register(content, "file"))))


def test_what_stocks_mapper_fails_on_late():
    with refused("keypoint-count", "1 keypoint_names"):
        check_config(config(edited(dict, keypoint_names=["a"]), task="keypoints"))
    cfg = config(edited(lambda record: record.update(annotations=[])), task="polygon")
    cfg.INPUT.CROP.ENABLED, cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = True, False
    with refused("bad-config", "crops masks"):
        check_config(cfg)


def mix_of(*names, more=""):
    name, parts = uuid.uuid4().hex, ", ".join(f"{{dataset: {n}, ratio: 1}}" for n in names)
    Path("checkrail_datasets.yaml").write_text(f"x{name}: {{mix: [{parts}], {more}}}")
    register_datasets()
    return f"checkrail/x{name}"


def test_a_mixs_parts_have_the_same_keypoints_and_keep_their_fields():
    parts = [edited(dict, keypoint_names=list(names)) for names in ("ab", "ba")]
    with refused("metadata-conflict", "keypoint_names"):
        check_config(config(mix_of(*parts), task="keypoints"))
    with refused("bad-option", "overwrite"):
        mix_of(*parts, more="source_field: image_id")


def test_new_workers_of_ones_own_loader_make_new_draws():
    torch.manual_seed(0)
    loader = DataLoader(open_dataset(mix_of(edited(dict), edited(dict))), None, num_workers=2)
    assert len({tuple(record["image_id"] for record in loader) for _ in range(3)}) == 3


class Candidates(list):
    add = discard = staticmethod(lambda index: None)


def test_a_batch_keeps_its_source_with_a_mappers_retries_and_without_stocks_reader():
    cfg = config(mix_of(edited(dict), edited(dict), more="source_field: s, batch_by_source: true"))
    cfg.SOLVER.IMS_PER_BATCH, cfg.DATALOADER.ASPECT_RATIO_GROUPING = 4, False
    np.random.seed(0)
    loader = build_detection_train_loader(cfg, mapper=lambda r: r if r["image_id"] != 1 else None)
    # 0.6 samples a retry's index from a set, which Python 3.11 and later refuse.
    loader.dataset.dataset._fallback_candidates = Candidates([0])
    retried = [batch for _, batch in zip(range(40), loader, strict=False)]
    # Read directly, there is no calling frame that could tell of a retry.
    mix = loader.dataset.dataset._dataset
    direct = [[mix[0] for _ in range(4)] for _ in range(40)]
    for batches in (retried, direct):
        assert {tuple({record["s"] for record in batch}) for batch in batches} == {(0,), (1,)}
