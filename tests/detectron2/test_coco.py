import copy
import json
import math
import os
import uuid
from pathlib import Path

import pytest
from detectron2.data import DatasetMapper, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.data.detection_utils import read_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from checkrail.core import CheckrailError
from checkrail.core.io.json_stream import JsonStream
from checkrail.detectron2 import SerializedList, load_coco
from helpers import check, cli, refused

TRIANGLE = [1, 2.25, 9, 2, 5, 8.5]
CLEAN = {
    "info": {"year": 2000},
    "annotations": [
        {
            "id": 5,
            "image_id": 9,
            "category_id": 7,
            "iscrowd": 0,
            "bbox": [1, 2, 8, 6.5],
            "segmentation": [TRIANGLE],
            "area": 26,
        },
        {
            "id": 6,
            "image_id": 2,
            "category_id": 3,
            "iscrowd": 1,
            "bbox": [0, 0, 2, 2],
            "segmentation": {"size": [4, 5], "counts": [2, 3, 15]},
        },
        {
            "id": 7,
            "image_id": 9,
            "category_id": 3,
            "bbox": [3, 3, 1, 1],
            "segmentation": {"size": [4, 5], "counts": "23?"},
            "keypoints": [1, 2, 2, 0, 0, 0],
        },
    ],
    "images": [{"id": n, "file_name": f"ɛ {n}.jpg", "width": 5, "height": 4} for n in (9, 2, 4)],
    "categories": [{"id": 7, "name": "tram"}, {"id": 3, "name": "träin"}],
}


def write(content=CLEAN, path="coco.json", encoding="utf-8", **changes):
    """`changes` go to annotation 5; a value of ... removes the key."""
    content = copy.deepcopy(content)
    if changes:
        content["annotations"][0] = {
            k: v for k, v in (content["annotations"][0] | changes).items() if v is not ...
        }
    Path(path).write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding)
    return path


def name():
    return uuid.uuid4().hex


def findings(severity):
    found = check("detectron2", "check", "coco.json")["findings"]
    return [
        (f["code"], f["place"].removeprefix("coco.json, "))
        for f in found
        if f["severity"] == severity
    ]


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("extra", [None, ["area"]])
def test_records_equal_stocks(named, extra):
    ours = load_coco(write(), "root", name() if named else None, extra)
    assert ours.path.is_file()
    assert repr(list(ours)) == repr(
        load_coco_json("coco.json", "root", name() if named else None, extra)
    )


@given(st.data())
def test_generated_files_equal_stocks(data):
    ids = data.draw(st.lists(st.integers(0, 2**66), min_size=1, max_size=4, unique=True))
    ids = data.draw(st.sampled_from([ids, list(map(str, ids))]))
    number = st.integers(0, 600) | st.floats(0, 600)
    annotation = st.fixed_dictionaries(
        {
            "image_id": st.sampled_from([*ids, -1]),
            "category_id": st.sampled_from([3, 7]),
            "bbox": st.lists(number, min_size=4, max_size=4),
        },
        optional={
            "iscrowd": st.booleans(),
            "segmentation": st.lists(
                st.lists(number, min_size=6, max_size=6) | st.lists(number, min_size=8, max_size=8),
                max_size=2,
            ),
            "keypoints": st.lists(number, min_size=6, max_size=6),
        },
    )
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 5, "height": 4} for n in ids],
        "annotations": [
            a | {"id": n} for n, a in enumerate(data.draw(st.lists(annotation, max_size=6)))
        ],
        "categories": CLEAN["categories"],
    }
    write({key: content[key] for key in data.draw(st.permutations(list(content)))})
    assert list(load_coco("coco.json", "r", name())) == load_coco_json("coco.json", "r", name())


@given(st.data())
def test_any_wrong_value_gives_records_or_a_refusal(data):
    content = copy.deepcopy(CLEAN)
    entry = data.draw(
        st.sampled_from(
            [*content["annotations"], *content["images"], *content["categories"], content]
        )
    )
    wrong = [
        None,
        "",
        "x",
        -1,
        1.5,
        10**400,
        math.nan,
        [],
        [[]],
        [None],
        {},
        {"counts": []},
        [["x"] * 6],
        True,
    ]
    entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(st.sampled_from(wrong))
    errors = check("detectron2", "check", write(content))["errors"]
    if errors:
        with pytest.raises(CheckrailError):
            load_coco("coco.json", "r", name())
    else:
        assert len(list(load_coco("coco.json", "r", name()))) == 3


@pytest.mark.parametrize(
    "variant",
    [
        {"iscrowd": "0"},
        {"iscrowd": None},
        {"image_id": "9"},
        {"category_id": "7"},
        {"bbox": ["1", "2", "8", "6.5"]},
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
    ],
    ids=str,
)
def test_other_spellings_give_the_clean_records(variant):
    expected = load_coco_json(write(path="clean.json"), "r", name())
    assert list(load_coco(write(**variant), "r", name())) == expected
    assert findings("warning") == findings("error") == []


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ({"id": 6}, AssertionError),
        ({"id": ...}, KeyError),
        ({"category_id": 1}, KeyError),
        ({"encoding": "utf-8-sig"}, json.JSONDecodeError),
    ],
    ids=str,
)
def test_stock_fails(changes, failure):
    with pytest.raises(failure):
        load_coco_json(write(**changes), "r", name())


def test_stock_loses_or_misreads_an_annotation_without_a_word():
    def annotations(**changes):
        return load_coco_json(write(**changes), "r", name())[-1]["annotations"]

    assert len(annotations(image_id="9")) == len(annotations()) - 1
    assert annotations(iscrowd="0")[0]["iscrowd"] != 0
    assert math.isnan(annotations(bbox=[math.nan, 2, 8, 6])[0]["bbox"][0])


@pytest.mark.parametrize(
    ("changes", "code", "place", "kept"),
    [
        ({"id": 6}, "coco-annotation-id", "annotation id 6", 3),
        ({"id": ...}, "coco-annotation-id", "annotation at position 0", 3),
        ({"segmentation": []}, "coco-box-only", "annotation id 5", 3),
        ({"segmentation": [[1, 1, 4, 4]]}, "coco-polygon", "annotation id 5", 3),
        ({"segmentation": [[1, 1], TRIANGLE]}, "coco-stray-points", "annotation id 5", 3),
        ({"bbox": [1, 1, 0, 0]}, "empty-box", "annotation id 5", 3),
        ({"bbox": [5, 1, 2, 2]}, "empty-box", "annotation id 5", 3),
        ({"keypoints": [1, 1, 2]}, "coco-keypoints", "annotation id 7", 3),
        (
            {"segmentation": {"size": [4, 5], "counts": [2, 3]}},
            "coco-box-only",
            "annotation id 5",
            3,
        ),
        ({"image_id": 1}, "coco-unknown-image", "annotation id 5", 2),
    ],
)
def test_warnings_name_the_annotation_on_every_load(changes, code, place, kept, logged):
    write(**changes)
    for _ in range(2):
        assert sum(len(record["annotations"]) for record in load_coco("coco.json", "r")) == kept
    # Its box stays, as an object with no mask.
    follows = [("coco-box-only", place)] * (code == "coco-polygon")
    assert findings("warning") == [(code, place), *follows]
    assert logged.text.count(f"[{code}]") == 2


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"category_id": 8}, "coco-unknown-category"),
        ({"bbox": [math.nan, 1, 2, 3]}, "coco-not-finite"),
        ({"segmentation": [[math.inf] * 6]}, "coco-not-finite"),
        ({"bbox": [1, 1, -2, 3]}, "coco-bbox"),
        ({"bbox": ...}, "coco-field"),
        ({"segmentation": TRIANGLE}, "coco-field"),
        ({"ignore": 1}, "coco-ignore"),
    ],
)
def test_errors_stop_the_load_or_are_skipped_and_listed(changes, code, logged):
    with refused(code, "coco.json, annotation id 5"):
        load_coco(write(**changes), "r")
    assert findings("error") == [(code, "annotation id 5")]
    assert sum(len(r["annotations"]) for r in load_coco("coco.json", "r", skip_bad=True)) == 2
    assert "Skipped." in logged.text


@pytest.mark.parametrize(
    ("text", "code"),
    [("[]", "not-coco"), ("{}", "not-coco"), ("", "bad-json"), ('{"images": [{"id', "bad-json")],
)
def test_other_files_are_refused(text, code):
    Path("coco.json").write_text(text)
    with refused(code, "coco.json"):
        load_coco("coco.json", "r")


def test_a_cache_hit_restores_the_metadata_and_builds_nothing():
    first, again = load_coco(write(), "r", name()), name()
    built = first.path.stat().st_ino
    assert load_coco("coco.json", "r", again).path.stat().st_ino == built
    assert MetadataCatalog.get(again).thing_classes == ["träin", "tram"]
    assert MetadataCatalog.get(again).thing_dataset_id_to_contiguous_id == {3: 0, 7: 1}


def test_the_cache_follows_content_and_options():
    paths = {
        load_coco(write(), "r").path,
        load_coco("coco.json", "s").path,
        load_coco("coco.json", "r", name()).path,
    }
    before = os.stat("coco.json")
    os.utime(write(bbox=[1, 2, 9, 6.5]), ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = load_coco("coco.json", "r")
    assert changed[2]["annotations"][0]["bbox"][2] == 9
    assert len(paths | {changed.path}) == 4


def test_a_damaged_cache_is_rebuilt(logged):
    path = load_coco(write(), "r").path
    size = path.stat().st_size
    path.unlink()
    path.write_bytes(b"?" * size)
    assert len(load_coco("coco.json", "r")) == 3
    assert "Rebuilding" in logged.text


def test_a_cache_that_cannot_be_written_falls_back(monkeypatch, logged):
    # Permissions do not stop root, but a file in the folder's place does.
    monkeypatch.setenv("CHECKRAIL_CACHE", write())
    assert len(load_coco("coco.json", "r")) == 3
    assert "cache-unusable" in logged.text


def test_pack_fills_the_cache_which_can_be_listed_and_cleared():
    packed = Path(check("detectron2", "pack", write(), "r")["summary"]["path"])
    assert load_coco("coco.json", "r", name()).path == packed
    assert "coco.json" in cli("cache").stdout
    assert "Removed 1" in cli("cache", "--clear").stdout
    assert not packed.exists()


def test_check_can_look_at_the_images():
    def faults():
        found = check("detectron2", "check", write(), "--image-root", ".")["findings"]
        return [f["code"] for f in found if f["severity"] == "error"], str(found)

    Path("ɛ 9.jpg").touch()
    assert faults()[0] == ["unreadable-image", "missing-image", "missing-image"]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (5, 4)).save("ɛ 9.jpg", exif=exif)
    Image.new("RGB", (4, 5)).save("ɛ 2.jpg", exif=exif)
    Image.new("RGB", (5, 4)).save("ɛ 4.jpg")
    codes, text = faults()
    assert (codes, "loads as 4 x 5" in text, "EXIF" in text) == (["image-size"], True, True)
    assert [read_image(f"ɛ {n}.jpg").shape[:2] for n in (9, 2)] == [(5, 4), (4, 5)]


@pytest.mark.parametrize(
    ("mask", "mask_format", "code"),
    [
        ([TRIANGLE], "polygon", None),
        ([TRIANGLE], "bitmask", None),
        ({"size": [4, 5], "counts": [2, 3, 15]}, "bitmask", None),
        ({"size": [4, 5], "counts": [2, 3, 15]}, "polygon", "coco-mask"),
        ({"size": [5, 5], "counts": [2, 3, 20]}, "bitmask", "coco-mask"),
        ([], "polygon", "coco-no-mask"),
    ],
)
def test_check_foresees_whether_masks_train(mask, mask_format, code):
    write(CLEAN | {"annotations": CLEAN["annotations"][:2]}, segmentation=mask)
    found = check("detectron2", "check", "coco.json", "--mask-format", mask_format)["findings"]
    assert [f["code"] for f in found if f["severity"] == "error"] == ([code] if code else [])
    Image.new("RGB", (5, 4)).save("ɛ 9.jpg")
    options = {"use_instance_mask": True, "instance_mask_format": mask_format}
    mapper = DatasetMapper(True, augmentations=[], image_format="RGB", **options)
    try:
        trains = mapper(load_coco_json("coco.json", ".", name())[-1])["instances"].has("gt_masks")
    except (AssertionError, ValueError):
        trains = False
    assert trains == (code is None)


def test_classes_of_one_name():
    write(CLEAN | {"categories": [{"id": 7, "name": "tram"}, {"id": 3, "name": "tram"}]})
    assert findings("warning") == [("coco-class-name", "category id 3")]


@pytest.mark.parametrize(("kind", "key"), [("images", "width"), ("categories", "name")])
def test_one_bad_entry_gives_one_finding(kind, key):
    content = copy.deepcopy(CLEAN)
    content[kind][0][key] = None
    write(content)
    assert (len(findings("error")), findings("warning")) == (1, [])


def test_a_file_of_nothing_but_crowds():
    write(CLEAN | {"annotations": CLEAN["annotations"][1:2]})
    assert findings("error") == [("dataset-empty", "coco.json")]


ODD_VALUES = [
    *(..., None, True, 0, -1, 1, 2.0, 2**63, 10**400, "3", "", "\ud800", math.nan, [], {}),
    *([1, 1, 0, 1], [1, 1, -1, 1], [9, 9, 1, 1], [1, 1, 1], [1, 1, True, 1], [1, 1, 10**400, 1]),
    *([[]], [[1] * 4], [[1] * 7], [[1] * 6, [1] * 5], [[math.inf] * 6], [["1"] * 6], [1, 2, 2]),
    *({"size": [4, 5], "counts": [2, 3, 15]}, {"counts": 1}, [1, 1, 2, 2, 45], [1, 2, 2] * 2),
]


@pytest.mark.parametrize(
    "key", [*CLEAN["annotations"][0], "ignore", "keypoints", "num_keypoints", "other"]
)
def test_parsing_in_batches_changes_no_record_and_no_finding(key, monkeypatch):
    def outcome():
        path = f"{name()}.store"
        found = check("detectron2", "pack", "coco.json", "r", "--skip-bad", "-o", path)
        records = SerializedList.open(path)
        return found["findings"], repr(list(records)), repr(records._store.metadata)

    for value in ODD_VALUES:
        usual = CLEAN["annotations"][0]
        if "keypoints" in key:
            usual = usual | {"keypoints": [1, 2.5, 2, 0, 0, 0], "num_keypoints": 1}
        annotations = [usual | {"id": n} for n in (3, 1, 2)]
        annotations[0] = {k: v for k, v in (annotations[0] | {key: value}).items() if v is not ...}
        content = {key: CLEAN[key] for key in ("images", "categories")}
        Path("coco.json").write_text(json.dumps(content | {"annotations": annotations}))
        batched = outcome()
        with monkeypatch.context() as one_by_one:
            one_by_one.setattr(JsonStream, "_objects", lambda *_: [])
            assert batched == outcome(), value


def test_a_large_file_equals_stocks_and_a_repeated_id_is_found_across_batches():
    annotations = [CLEAN["annotations"][n % 997 == 0] | {"id": n} for n in range(1, 3000)]
    write(CLEAN | {"annotations": annotations})
    assert repr(list(load_coco("coco.json", "r"))) == repr(load_coco_json("coco.json", "r"))
    annotations[2500]["id"] = 1
    write(CLEAN | {"annotations": annotations})
    assert findings("warning") == [("coco-annotation-id", "annotation id 1")]
