import copy
import json
import pickle
import uuid
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from detectron2.config import LazyCall, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog, get_detection_dataset_dicts
from detectron2.data.common import DatasetFromList, MapDataset
from detectron2.data.datasets import register_coco_instances
from detectron2.data.samplers import RepeatFactorTrainingSampler
from detectron2.evaluation import COCOEvaluator
from omegaconf import OmegaConf
from torch.utils.data import ConcatDataset, Dataset

import checkrail
from checkrail.detectron2 import SerializedList, load_coco, open_dataset, wrap_dataset
from checkrail.detectron2.datasets.datasets_file import read_declarations
from helpers import examples, python, ranks, refused


def coco_file(path, classes=("a", "b"), **changes):
    """Image 1 is ordinary, 2 has few keypoints, 3 only a crowd, and 4 nothing."""
    annotations = [
        {"id": n, "image_id": n, "category_id": 1 + (n == 2), "iscrowd": int(n == 3), "area": 4}
        | {"bbox": [1, 1, 2, 2], "keypoints": [1, 1, 2, 1, 1, 2 * (n == 1)], **changes}
        for n in (1, 2, 3)
    ]
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 9, "height": 9} for n in range(1, 5)]
    categories = [{"id": n, "name": name} for n, name in enumerate(classes, 1)]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )


def stock(**options):
    name = uuid.uuid4().hex
    coco_file(name, **options)
    register_coco_instances(name, {}, name, "images")
    return name


def shared(names, **options):
    """What stock's own code gets from a LazyConfig."""
    records = LazyCall(get_detection_dataset_dicts)(names=names, **options)
    return instantiate(LazyCall(DatasetFromList)(lst=records, copy=False, serialize=False))._lst


def by_function():
    name, records = uuid.uuid4().hex, DatasetCatalog.get(stock())
    DatasetCatalog.register(name, lambda: pickle.loads(pickle.dumps(records)))
    return name


@pytest.mark.parametrize("make", [stock, by_function])
@pytest.mark.parametrize("sets", [1, 2])
@pytest.mark.parametrize(
    ("options", "kept"), [({}, 2), ({"filter_empty": False}, 4), ({"min_keypoints": 2}, 1)], ids=str
)
def test_the_twin_gives_the_records_of_the_stock_name(make, sets, options, kept):
    names = [make() for _ in range(sets)]
    ours = shared([wrap_dataset(name) for name in names], **options)
    assert isinstance(ours, Dataset)
    assert list(pickle.loads(pickle.dumps(ours))) == get_detection_dataset_dicts(names, **options)
    assert len(ours) == kept * sets


def test_stock_skips_its_filter_for_a_dataset():
    name, source = uuid.uuid4().hex, stock()
    DatasetCatalog.register(name, lambda: SerializedList(DatasetCatalog.get(source)))
    assert len(get_detection_dataset_dicts(name, filter_empty=True)) == 4


def test_stock_filters_a_mix_of_list_and_dataset_by_which_comes_first():
    name, source = uuid.uuid4().hex, stock()
    DatasetCatalog.register(name, lambda: SerializedList(DatasetCatalog.get(source)))
    assert len(get_detection_dataset_dicts([name, source])) == 8
    assert len(get_detection_dataset_dicts([source, name])) == 4


def keep(records):
    return records


@pytest.mark.parametrize("make", [stock, by_function])
@pytest.mark.parametrize(
    "get",
    [
        DatasetCatalog.get,
        get_detection_dataset_dicts,
        lambda name: instantiate(LazyCall(get_detection_dataset_dicts)(names=name)),
        lambda name: instantiate(
            LazyCall(keep)(records=LazyCall(get_detection_dataset_dicts)(names=name))
        ),
    ],
)
def test_code_that_may_edit_records_gets_stocks_list(make, get, logged):
    logged.set_level("INFO", "detectron2.checkrail")
    name = make()
    ours = get(wrap_dataset(name))
    assert (type(ours), ours) == (list, get(name))
    assert "call checkrail.detectron2.open_dataset" in logged.text


@pytest.mark.parametrize("options", [{}, {"filter_empty": True}, {"min_keypoints": 2}], ids=str)
def test_open_dataset_shares_and_filters_as_stock_does(options):
    name = stock()
    expected = get_detection_dataset_dicts(name, **{"filter_empty": False, **options})
    for spelling in (f"checkrail/{name}", name):
        ours = open_dataset(spelling, **options)
        assert (ours.path.is_file(), list(ours)) == (True, expected)


def test_a_dataset_that_changes_or_is_registered_again_is_not_stale():
    name, pool = uuid.uuid4().hex, [1]
    DatasetCatalog.register(name, lambda: [{"image_id": n} for n in pool])
    MetadataCatalog.get(name).set(thing_classes=["old"], gone=1)
    twin = wrap_dataset(name)
    MetadataCatalog.get(twin).own = 1
    assert len(shared(twin)) == 1
    pool.append(2)
    assert len(shared(twin)) == len(DatasetCatalog.get(twin)) == 2
    DatasetCatalog.remove(name)
    MetadataCatalog.remove(name)
    coco_file(name)
    register_coco_instances(name, {}, name, "images")
    assert list(shared(twin)) == get_detection_dataset_dicts(name)
    expected = MetadataCatalog.get(name).as_dict() | {"name": twin, "own": 1}
    assert MetadataCatalog.get(twin).as_dict() == expected


@pytest.mark.slow
def test_wraps_serves_a_dataset_that_is_registered_later():
    Path("checkrail_datasets.yaml").write_text("mine: {wraps: later}")
    code = """
        from detectron2.data import DatasetCatalog, MetadataCatalog
        DatasetCatalog.register("later", lambda: [{"image_id": 7}])
        MetadataCatalog.get("later").thing_classes = ["a"]
        name = "checkrail/mine"
        print(DatasetCatalog.get(name), MetadataCatalog.get(name).thing_classes)
    """
    printed = python(code, variables={"DETECTRON2_ENV_MODULE": "checkrail.detectron2"})
    assert printed.splitlines()[-1] == "[{'image_id': 7}] ['a']"


@pytest.mark.parametrize("ours_first", [True, False])
def test_mixing_with_a_list_gives_stocks_records(ours_first, logged):
    names = [stock(), stock()]
    mixed = [wrap_dataset(names[0]), names[1]] if ours_first else [names[0], wrap_dataset(names[1])]
    assert shared(mixed) == get_detection_dataset_dicts(names)
    assert "dataset-not-shared" in logged.text


def test_proposal_files_are_applied():
    proposals = {
        "ids": [1, 2, 3, 4],
        "boxes": [np.ones((1, 4))] * 4,
        "objectness_logits": [np.ones(1)] * 4,
    }
    Path("p.pkl").write_bytes(pickle.dumps(proposals))
    records = shared([wrap_dataset(stock())], proposal_files=["p.pkl"])
    assert [record["proposal_boxes"].tolist() for record in records] == [[[1] * 4]] * 2


def test_repeat_factors_equal_stocks():
    names = [stock(), stock()]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency
    ours = factors(shared(list(map(wrap_dataset, names))), 2)
    assert ours.tolist() == factors(get_detection_dataset_dicts(names), 2).tolist() == [2] * 4


def test_clear_errors():
    with refused("metadata-conflict", "other thing_classes"):
        shared([wrap_dataset(stock()), wrap_dataset(stock(classes="ac"))])
    with refused("dataset-empty"):
        shared(wrap_dataset(stock(iscrowd=1)))
    with refused("unknown-name", "coco_2017_val"):
        wrap_dataset("coco_2017_va")


def test_records_that_need_pickle_stay_out_of_the_cache():
    name = uuid.uuid4().hex
    DatasetCatalog.register(name, lambda: [{"scale": Fraction(1, 2)}])
    assert list(shared(wrap_dataset(name))) == [{"scale": Fraction(1, 2)}]
    assert not list(Path("cache").rglob("*.store"))


def test_built_in_datasets_have_twins_with_their_metadata():
    checkrail.register("detectron2")
    for name in ("coco_2017_val", "lvis_v1_train", "voc_2007_test", "cityscapes_fine_sem_seg_val"):
        assert f"checkrail/{name}" in DatasetCatalog
        twin = MetadataCatalog.get(f"checkrail/{name}").as_dict()
        assert twin | {"name": name} == MetadataCatalog.get(name).as_dict()


def test_evaluation_sees_annotations_that_pycocotools_would_lose():
    twin = wrap_dataset(stock(image_id="1", id=1, keypoints=[], iscrowd="0"))
    get_detection_dataset_dicts(twin, filter_empty=False)
    truth = COCOEvaluator(twin, output_dir="out")._coco_api
    assert (len(truth.imgs), len(truth.getAnnIds([1], iscrowd=False))) == (4, 3)


@pytest.mark.slow
def test_datasets_are_declared_in_yaml_with_no_python(tmp_path):
    coco_file("my data/train.json")
    Path("my data/sets.yaml").write_text(
        "mine: {json_file: train.json, image_root: img, metadata: {a: 1}}"
    )
    variables = {
        "DETECTRON2_ENV_MODULE": "checkrail.detectron2",
        "CHECKRAIL_DATASETS": "my data/sets.yaml",
    }
    code = """
        from detectron2.data import DatasetCatalog, MetadataCatalog
        name = "checkrail/mine"
        print(DatasetCatalog.get(name)[0]["file_name"], MetadataCatalog.get(name).a)
    """
    assert python(code, variables=variables).splitlines()[-1] == f"{tmp_path}/my data/img/1.jpg 1"


def test_bad_declarations_come_together():
    Path("checkrail_datasets.yaml").write_text("a: {json: x, image_root: '${NO_SUCH_VARIABLE}/i'}")
    with refused("bad-option", "Did you mean 'json_file'", "a.json_file", "Set NO_SUCH_VARIABLE"):
        read_declarations()


@pytest.mark.slow
def test_a_bad_declaration_stops_detectron2_with_its_message():
    Path("checkrail_datasets.yaml").write_text("a: {image_root: i}")
    printed = python(
        "import detectron2", variables={"DETECTRON2_ENV_MODULE": "checkrail.detectron2"}, status=1
    )
    assert "a.json_file: It is not set" in printed


@pytest.mark.slow
def test_two_real_ranks_build_the_store_once():
    coco_file("coco.json")
    logs = ranks("""
        import logging
        from checkrail.detectron2 import load_coco
        logging.basicConfig(level="INFO")
        dist.barrier()
        records = load_coco("coco.json", "images", "mine")
        files = [None, None]
        dist.all_gather_object(files, (records.path.stat().st_ino, len(records)))
        assert files[0] == files[1]
    """)
    assert "".join(logs).count("Packing") == 1


def test_the_manuals_examples():
    exec(examples("docs/detectron2.md", "python")[-1], {})
    mine, skipping, mix, targets, fork, declaration = examples("docs/detectron2.md", "yaml")
    Path("checkrail_datasets.yaml").write_text(mine + skipping + mix)
    assert list(read_declarations()) == ["cells_train", "cells_valid", "usable", "both"]
    Path("checkrail_datasets.yaml").write_text(fork)
    assert read_declarations()["both"].batch_by_source
    Path("checkrail_datasets.yaml").write_text(declaration)
    assert read_declarations()["cells_train"].json_file == str(Path.cwd() / "train/coco.json")
    config = OmegaConf.create(targets.replace("my_dataset", stock()))
    assert (len(instantiate(config.dataset)), type(instantiate(config.dataset))) == (
        2,
        SerializedList,
    )
    assert next(iter(instantiate(config.sampler))) in range(4)


def test_names_in_the_datasets_file_stay_as_typed():
    Path("checkrail_datasets.yaml").write_text(
        "1.10: {json_file: 010, image_root: no, metadata: {thing_classes: [yes, 1.10], size: 3}}"
    )
    declared = read_declarations()["1.10"]
    assert (Path(declared.json_file).name, Path(declared.image_root).name) == ("010", "no")
    assert declared.metadata == {"thing_classes": ["yes", "1.10"], "size": 3}


EDITS = {
    "a record": lambda record: record.update(source=1),
    "its annotations": lambda record: record["annotations"].pop(),
    "an annotation": lambda record: record["annotations"][0].__setitem__("category_id", 1),
    "a box": lambda record: record["annotations"][0]["bbox"].__setitem__(0, 5),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("opened", [open_dataset, lambda name: load_coco(name, "images", name)])
def test_a_write_raises_but_lasts_in_a_copy_and_in_a_mapper(edit, opened):
    records = opened(stock())
    for record in (records[0], next(iter(records)), records[:1][0], ConcatDataset([records])[0]):
        with refused("record-read-only", "deepcopy"):
            EDITS[edit](record)
    mapped = MapDataset(records, lambda record: [EDITS[edit](record), record])[0][1]
    for copied in (copy.deepcopy(records), [copy.deepcopy(records[0])], records + records):
        EDITS[edit](copied[0])
        assert copied[0] == mapped != records[0]


@pytest.mark.parametrize("inside", [True, False])
def test_load_coco_stands_for_load_coco_json_in_a_dataset_function(inside):
    name, source = uuid.uuid4().hex, stock()
    early = load_coco(source, "images", name)
    DatasetCatalog.register(name, lambda: load_coco(source, "images", name) if inside else early)
    expected = get_detection_dataset_dicts(source)
    assert get_detection_dataset_dicts(name) == list(shared(wrap_dataset(name))) == expected
    assert type(DatasetCatalog.get(name)) is list or not inside


def test_a_name_has_its_sources_metadata_as_soon_as_that_does():
    name = uuid.uuid4().hex
    DatasetCatalog.register(name, list)
    twin = MetadataCatalog.get(wrap_dataset(name))
    assert not hasattr(twin, "ignore_label")
    MetadataCatalog.get(name).set(ignore_label=255)
    assert twin.ignore_label == twin.get("ignore_label") == 255
    assert pickle.loads(pickle.dumps(twin)).ignore_label == copy.deepcopy(twin).ignore_label == 255
    twin.own = 1
    with pytest.raises(AssertionError, match="different value"):
        twin.own = 2
    assert not hasattr(MetadataCatalog.get(name), "own")


def test_rotated_boxes_load_as_stocks():
    name = stock(bbox=[4, 4, 2, 2, 30.0])
    assert DatasetCatalog.get(wrap_dataset(name)) == DatasetCatalog.get(name)
