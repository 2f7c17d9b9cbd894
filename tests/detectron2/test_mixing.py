import json
import pickle
from collections import Counter
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
from detectron2.config import get_cfg
from detectron2.data import (
    DatasetCatalog,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.data.datasets import register_coco_instances
from detectron2.data.samplers import RepeatFactorTrainingSampler

import sample_data
from checkrail.core.report import Report
from checkrail.detectron2 import open_dataset
from checkrail.detectron2.catalog import register_datasets
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.checks.records import checked_split
from checkrail.detectron2.datasets.datasets_file import read_declarations
from checkrail.detectron2.datasets.sources import SOURCES
from helpers import ranks, refused

DECLARED = """
small: {json_file: data/valid/coco.json, image_root: data/valid/images}
both:
  mix: [{dataset: large, ratio: 1, repeat_threshold: 0.9}, {dataset: small, ratio: 4}]
  source_field: dataset_source
"""


@pytest.fixture
def declared(monkeypatch):
    for catalog in (DatasetCatalog, MetadataCatalog):
        monkeypatch.setattr(catalog, "data", {})
    for name in list(SOURCES):
        monkeypatch.delitem(SOURCES, name)
    sample_data.shapes(Path("data"), train=16, valid=4, size=64)
    content = json.loads(Path("data/valid/coco.json").read_text())
    content["annotations"] = [a for a in content["annotations"] if a["image_id"] != 4]
    Path("data/valid/coco.json").write_text(json.dumps(content))
    Path("checkrail_datasets.yaml").write_text(DECLARED)
    register_datasets()
    register_coco_instances("large", {}, "data/train/coco.json", "data/train/images")


def config(*names, **options):
    cfg = get_cfg()
    cfg.DATASETS.TRAIN = names or ("checkrail/both",)
    cfg.DATALOADER.NUM_WORKERS, cfg.SOLVER.IMS_PER_BATCH = 0, 4
    cfg.DATALOADER.update(options)
    return cfg


def batches(cfg, count, mapper=dict):
    return list(islice(build_detection_train_loader(cfg, mapper=mapper), count))


def drawn(cfg, count=2048):
    # detectron2 draws its shared seed from NumPy.
    np.random.seed(0)
    records = chain.from_iterable(batches(cfg, count))
    return Counter((record.get("dataset_source"), record["image_id"]) for record in records)


def by_source(counts, source):
    return np.array([n for (each, _), n in sorted(counts.items(), key=str) if each == source])


def redeclare(text):
    for name in [name for name in DatasetCatalog.list() if name.startswith("checkrail/")]:
        DatasetCatalog.remove(name)
    Path("checkrail_datasets.yaml").write_text(text)
    register_datasets()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", ["TrainingSampler", "RepeatFactorTrainingSampler"])
def test_draws_follow_the_ratio_and_stocks_repeat_factors(declared, sampler, workers):
    if sampler != "TrainingSampler":
        redeclare(DECLARED.replace(", repeat_threshold: 0.9", ""))
    counts = drawn(config(SAMPLER_TRAIN=sampler, REPEAT_THRESHOLD=0.9, NUM_WORKERS=workers), 1024)
    large, small = by_source(counts, 0), by_source(counts, 1)
    assert (len(large), len(small)) == (16, 3)
    assert small.sum() / large.sum() == pytest.approx(4, rel=0.03)
    stock = get_detection_dataset_dicts("large")
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(stock, 0.9).numpy()
    shares = np.array([counts[0, record["image_id"]] for record in stock]) / large.sum()
    assert shares == pytest.approx(factors / factors.sum(), rel=0.12)
    assert MetadataCatalog.get("checkrail/both").thing_classes == list(sample_data.COLOURS)


def test_a_name_beside_a_mix_has_the_share_of_its_images(declared):
    counts = drawn(config("checkrail/both", "checkrail/small"))
    assert by_source(counts, None).sum() / counts.total() == pytest.approx(3 / 22, abs=0.01)
    assert by_source(counts, 1).sum() / by_source(counts, 0).sum() == pytest.approx(4, rel=0.05)


def test_a_loader_of_ones_own_gets_the_ratio_after_the_filters(declared):
    mix = pickle.loads(pickle.dumps(open_dataset("both", filter_empty=True)))
    sources = Counter(mix[0]["dataset_source"] for _ in range(4096))
    assert (len(mix), sources[1] / sources[0]) == (19, pytest.approx(4, rel=0.01))
    with refused("record-read-only"):
        mix[0]["dataset_source"] = 2


def test_uses_in_which_the_ratio_would_not_hold_are_refused(declared):
    with refused("mix-use", "open_dataset"):
        DatasetCatalog.get("checkrail/both")
    with refused("mix-use", "no test set"):
        build_detection_test_loader(config(), "checkrail/both")
    with refused("mix-use", "Beside large"):
        batches(config("large", "checkrail/both"), 1)
    with refused("bad-config", "RandomSubsetTrainingSampler"):
        batches(config(SAMPLER_TRAIN="RandomSubsetTrainingSampler"), 1)
    redeclare(DECLARED + "  batch_by_source: true")
    with refused("mix-use", "batch_by_source"):
        open_dataset("both")


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("grouping", [True, False])
@pytest.mark.parametrize("sampler", ["TrainingSampler", "RepeatFactorTrainingSampler"])
def test_batches_come_from_one_source_at_the_ratio(declared, workers, grouping, sampler):
    for name, size in {"boxes": 37, "tags": 50}.items():
        records = [
            {"image_id": n, "width": 5 + n % 3, "height": 6, "annotations": []} for n in range(size)
        ]
        DatasetCatalog.register(name, partial(list, records))
    mix = "[{dataset: boxes, ratio: 1}, {dataset: tags, ratio: 4}]"
    redeclare(f"both: {{mix: {mix}, source_field: source, batch_by_source: true}}")
    cfg = config(NUM_WORKERS=workers, ASPECT_RATIO_GROUPING=grouping, SAMPLER_TRAIN=sampler)
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS, cfg.SOLVER.IMS_PER_BATCH = False, 5
    np.random.seed(0)
    found = batches(cfg, 400)
    sources = [{record["source"] for record in batch} for batch in found]
    assert sources.count({0}) + sources.count({1}) == 400
    assert sources.count({1}) / 400 == pytest.approx(0.8, abs=0.05)
    assert len({(record["source"], record["image_id"]) for b in found for record in b}) == 87


def test_the_stored_repeat_factors_are_stocks(declared):
    split = checked_split("large", Needs(filter_empty=True), Report(), training=True)
    stock = get_detection_dataset_dicts("large")
    expected = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(stock, 0.9)
    assert split.summary.repeat_factors(split.kept, 0.9) == pytest.approx(expected.numpy())


def test_parts_with_other_classes_are_refused(declared):
    path = Path("data/train/coco.json")
    path.write_text(path.read_text().replace("green", "lime"))
    with refused("metadata-conflict", "checkrail/small", "other thing_classes"):
        open_dataset("both")


def test_bad_mixes_come_together():
    Path("checkrail_datasets.yaml").write_text(
        "a: {mix: [{dataset: b, ration: 1}], skip_bad: true}"
    )
    with refused("bad-option", "Did you mean 'ratio'", "a.skip_bad", "does not go with mix"):
        read_declarations()


@pytest.mark.slow
def test_two_ranks_draw_the_mix_from_one_copy_with_stocks_loader(declared, monkeypatch):
    monkeypatch.setenv("DETECTRON2_ENV_MODULE", "checkrail.detectron2")
    ranks("""
        import itertools
        from detectron2.config import get_cfg
        from detectron2.data import build_detection_train_loader
        from detectron2.data.datasets import register_coco_instances

        register_coco_instances("large", {}, "data/train/coco.json", "data/train/images")
        cfg = get_cfg()
        cfg.merge_from_list(["DATASETS.TRAIN", ("checkrail/both",), "DATALOADER.NUM_WORKERS", 1])
        loader = build_detection_train_loader(cfg, mapper=dict)
        drawn = [r["dataset_source"] for batch in itertools.islice(loader, 200) for r in batch]
        assert 0.75 < sum(drawn) / len(drawn) < 0.85
        mapped = {line.split()[-1] for line in open("/proc/self/maps") if ".store" in line}
        both = [None, None]
        dist.all_gather_object(both, mapped)
        assert both[0] == both[1] and len(mapped) == 2
    """)
    assert len(list(Path("cache").rglob("*.store"))) == 2
