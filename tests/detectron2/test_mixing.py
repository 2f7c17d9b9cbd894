import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog, get_detection_dataset_dicts
from detectron2.data.build import filter_images_with_only_crowd_annotations
from detectron2.data.datasets import register_coco_instances
from detectron2.data.samplers import RepeatFactorTrainingSampler
from hypothesis import given
from hypothesis import strategies as st

import sample_data
from checkrail.detectron2 import open_dataset
from checkrail.detectron2.catalog import register_datasets
from checkrail.detectron2.datasets_file import read_declarations
from checkrail.detectron2.mixing import places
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
    sample_data.shapes(Path("data"), train=16, valid=4, size=64)
    content = json.loads(Path("data/valid/coco.json").read_text())
    content["annotations"] = [a for a in content["annotations"] if a["image_id"] != 4]
    Path("data/valid/coco.json").write_text(json.dumps(content))
    Path("checkrail_datasets.yaml").write_text(DECLARED)
    register_datasets()
    register_coco_instances("large", {}, "data/train/coco.json", "data/train/images")


def test_a_mix_lists_every_image_by_ratio_and_repeat_factor(declared):
    mix = pickle.loads(pickle.dumps(open_dataset("both", filter_empty=True)))
    listed = Counter((record["dataset_source"], record["image_id"]) for record in mix)
    large, small = ([n for (s, _), n in listed.items() if s == source] for source in (0, 1))
    assert (len(large), len(small)) == (16, 3)
    assert sum(small) / sum(large) == pytest.approx(4, rel=0.01)
    stock = get_detection_dataset_dicts("large")
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(stock, 0.9).numpy()
    assert np.array(large) / sum(large) == pytest.approx(factors / factors.sum(), rel=0.07)
    assert mix[0] == stock[0] | {"dataset_source": 0}
    assert mix[-1]["image_id"] == 3
    assert MetadataCatalog.get("checkrail/both").thing_classes == list(sample_data.COLOURS)


def test_the_ratio_survives_stocks_filter_in_a_plain_list(declared, logged):
    records = get_detection_dataset_dicts("checkrail/both")
    sources = Counter(record["dataset_source"] for record in records)
    assert (type(records), sources[1] / sources[0]) == (list, pytest.approx(4, rel=0.05))
    assert "mix-unfiltered" not in logged.text


def test_a_fork_that_filters_by_itself_is_told_how_to_keep_the_ratio(declared, logged):
    def ratio(records):
        kept = filter_images_with_only_crowd_annotations(list(records))
        sources = Counter(record["dataset_source"] for record in kept)
        return sources[1] / sources[0]

    assert ratio(open_dataset("both", filter_empty=True)) == pytest.approx(4, rel=0.05)
    assert "mix-unfiltered" not in logged.text
    assert ratio(DatasetCatalog.get("checkrail/both")) == pytest.approx(3, rel=0.05)
    assert "mix-unfiltered" in logged.text


def test_parts_with_other_classes_are_refused(declared):
    path = Path("data/train/coco.json")
    path.write_text(path.read_text().replace("green", "lime"))
    with refused("metadata-conflict", "checkrail/small", "other classes"):
        open_dataset("both")


@given(
    st.lists(
        st.tuples(st.lists(st.floats(1, 9), min_size=1, max_size=30), st.floats(0.1, 10)),
        min_size=1,
        max_size=3,
    )
)
def test_places_keep_the_ratios_and_miss_no_image(parts):
    factors, ratios = [np.array(part) for part, _ in parts], np.array([r for _, r in parts])
    counts = places("mix", factors, ratios, 16)
    sums = np.array([part.sum() for part in counts])
    assert sums / sums.sum() == pytest.approx(ratios / ratios.sum(), rel=0.07)
    assert min(part.min() for part in counts) >= 15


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
