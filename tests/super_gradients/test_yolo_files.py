"""Kinds of label, of image and of folder layout, on which `check` and training must agree."""

import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from checkrail.super_gradients import CheckedYoloDataset, checked_yolo_train, load_image
from checkrail.super_gradients.yolo.label_kinds import LabelEvidence
from helpers import check, refused

BOX, CORNERS = "0 0.4 0.5 0.2 0.5", [[48, 24, 80, 72, 0]]
GREY = np.full((96, 160), 30, np.uint8)
GREY[24:72, 48:80] = 250
PICTURE = Image.fromarray(GREY).convert("RGB")


def put(path, content, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content) if isinstance(content, str) else content.save(path, **options)


def case(line=BOX, yaml="", picture=PICTURE, name="a.png", **options):
    put("data.yaml", f"train: train/images\nnames: [thing]\n{yaml}")
    put("train/labels/a.txt", line)
    put(f"train/images/{name}", picture, **options)


def codes():
    found = check("super-gradients", "check", "data.yaml")["findings"]
    return [finding["code"] for finding in found if finding["code"] != "absent-class"]


def train_set():
    return CheckedYoloDataset.from_data_yaml("data.yaml", "train")


@pytest.mark.parametrize(
    ("rest", "shape"),
    [
        ("0.35 0.3 0.45 0.3 0.35 0.7 0.45 0.7", [4, 2]),
        ("0.35 0.3 2 0.45 0.7 2", [2, 3]),
        ("0.35 0.3 1 0 0 0", [2, 3]),
        ("0.35 0.3 2.000000", [1, 3]),
    ],
)
def test_pose_labels_give_their_box_or_are_named(rest, shape):
    case(f"{BOX} {rest}", f"kpt_shape: {shape}")
    np.testing.assert_allclose(train_set()[0][1], CORNERS)
    assert codes() == ["keypoints-ignored"]
    case(f"{BOX} {rest}")
    (code,) = codes()
    with refused(code, "a pose label", "kpt_shape", "a.txt, line 1"):
        train_set()


def test_a_line_that_does_not_fit_kpt_shape():
    case(f"{BOX} 0.35 0.3 2", "kpt_shape: [2, 3]")
    with refused("label-syntax", "has 8 values, where kpt_shape means 11"):
        train_set()


@pytest.mark.parametrize(
    ("rest", "words"),
    [("0.87", "confidence column"), ("0.87 1", "track id"), ("0.87 12", "track id")],
)
def test_predictions_and_tracks_are_named(rest, words):
    case(f"{BOX} {rest}")
    (code,) = codes()
    with refused(code, words):
        train_set()


def test_data_yaml_can_say_that_doubtful_lines_are_polygons():
    case(f"{BOX} 0.87 1", "task: segment")
    np.testing.assert_allclose(train_set()[0][1], [[32, 48, 139.2, 96, 0]])


@pytest.mark.parametrize("points", [3, 4, 5, 8, 20])
def test_small_sets_of_polygons_pass_and_of_poses_do_not(points):
    rng = np.random.default_rng(points)
    for _ in range(200):
        polygons, poses = LabelEvidence(), LabelEvidence()
        for _ in range(10):
            centre, size = rng.uniform(0.3, 0.7, 2), rng.uniform(0.05, 0.6, 2)
            angles = np.sort(rng.uniform(0, 2 * np.pi, points)) + rng.uniform(0, 2 * np.pi)
            outline = centre + size / 2 * np.column_stack([np.cos(angles), np.sin(angles)])
            polygons.note_polygon(outline.ravel().tolist(), "", "")
            limbs = centre + size * rng.uniform(-0.5, 0.5, (points + 2, 2))
            poses.note_polygon([*centre, *size, *limbs.ravel()], "", "")
        polygons.raise_if_no_polygons()
        with refused("label-kind"):
            poses.raise_if_no_polygons()


def test_a_box_far_outside_is_named_and_one_that_overhangs_is_clipped():
    case("0 0.9 0.2 1.04 0.4 0.9 0.6 0.76 0.4")
    np.testing.assert_allclose(train_set()[0][1], [[121.6, 19.2, 160, 57.6, 0]])
    assert codes() == []
    case("0 0.8 0.7 0.9 0.95")
    assert codes() == ["box-outside"]
    assert "41% of its box" in str(train_set().report.findings[0])


# What undoes each EXIF orientation.
STORED = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_box_lies_on_the_object_of_a_turned_image(suffix, orientation, mode):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = PICTURE.convert(mode).transpose(Image.Transpose(STORED[orientation]))
    case(picture=stored, name=f"a.{suffix}", exif=exif)
    image, boxes = train_set()[0]
    np.testing.assert_array_equal(image[..., 0] > 140, GREY > 140)
    np.testing.assert_array_equal(load_image(f"train/images/a.{suffix}")[..., ::-1], image)
    np.testing.assert_allclose(boxes, CORNERS)
    assert codes() == []


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGBA", "PNG"), ("P", "PNG"), ("CMYK", "JPEG"), ("1", "TIFF"), ("P", "GIF"), ("RGB", "TGA")],
)
def test_what_check_decodes_also_trains_whatever_its_name(mode, kind):
    case(picture=PICTURE.convert(mode, dither=Image.Dither.NONE), name="a.jpg", format=kind)
    assert codes() == []
    np.testing.assert_array_equal(train_set()[0][0][..., 0] > 140, GREY > 140)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_tiff_that_opencv_cannot_load_is_an_error(dtype):
    case(picture=Image.fromarray(GREY.astype(dtype)), name="a.tif")
    assert cv2.imread("train/images/a.tif") is None
    assert codes() == ["unreadable-image"]
    with refused("unreadable-image", "32 bits"):
        train_set()


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_16_bit_files_keep_their_contrast_in_training_and_for_predict(name, channels, bits):
    case(name=name, yaml=f"image_bits: {bits}")
    deep = np.dstack([GREY.astype(np.uint16)] * channels)
    cv2.imwrite(f"train/images/{name}", deep << (bits - 8))
    assert codes() == []
    np.testing.assert_array_equal(train_set()[0][0], np.dstack([GREY] * 3))
    np.testing.assert_array_equal(load_image(f"train/images/{name}", bits), np.dstack([GREY] * 3))
    put("data.yaml", "train: train/images\nnames: [thing]")
    if bits == 16:
        np.testing.assert_array_equal(train_set()[0][0], load_image(f"train/images/{name}"))
    else:
        assert codes() == ["image-bits"]
        with refused("image-bits", f"image_bits: {bits}"):
            load_image(f"train/images/{name}")


@pytest.mark.parametrize(("bits", "given"), [(12, 12), (16, None)])
def test_a_dark_frame_gets_the_gain_of_the_others(bits, given):
    case()
    put("train/labels/b.txt", BOX)
    for name, darker in (("a", 0), ("b", 2)):
        cv2.imwrite(f"train/images/{name}.png", GREY.astype(np.uint16) << (bits - 8 - darker))
    light, dark = CheckedYoloDataset(data_yaml="data.yaml", image_bits=given)
    assert (light[0].max(), dark[0].max()) == (250, 62)
    np.testing.assert_array_equal(load_image("train/images/b.png", bits), dark[0])


def test_image_bits_that_are_too_few_or_changed_or_given_twice():
    case()
    cv2.imwrite("train/images/a.png", GREY.astype(np.uint16) << 4)
    read = partial(CheckedYoloDataset, ".", "train/images", "train/labels", 1)
    assert [read(image_bits=bits)[0][0].max() for bits in (12, 14)] == [250, 62]
    with refused("image-bits", "reach 4,000", "image_bits: 12"):
        read(image_bits=10)
    case(yaml="image_bits: 12")
    with refused("bad-option", "differs from data_yaml's 12"):
        CheckedYoloDataset(data_yaml="data.yaml", image_bits=14)


@pytest.mark.parametrize("folder", ["train/labels", "train", "."])
@pytest.mark.parametrize(
    ("listed", "found"),
    [
        ("cat\ndog\n", []),
        ("\ufeffcat \r\ndog\r\n\r\n", []),
        ("cat", []),
        ("cat\ndog\nnever used", []),
        ("Katze\nHund", ["classes-renamed"]),
        ("Dog\nCat", ["class-order"]),
        ("person\ntv\ncat\ndog", ["class-order"]),
    ],
)
def test_a_classes_txt_is_held_to_the_names(folder, listed, found):
    case()
    put("data.yaml", "train: train/images\nnames: [cat, dog]")
    put(f"{folder}/classes.txt", listed)
    assert codes() == found
    by_folders = partial(CheckedYoloDataset, ".", "train/images", "train/labels", ["cat", "dog"])
    for read in (train_set, by_folders):
        if found == ["class-order"]:
            with refused("class-order", "classes.txt"):
                read()
        else:
            assert read().classes == ["cat", "dog"]


def test_classes_may_rename_those_of_a_data_yaml_but_not_reorder_them():
    case()
    put("data.yaml", "train: train/images\nnames: [cat, dog]")
    assert CheckedYoloDataset(data_yaml="data.yaml", classes=["a", "dog"]).classes == ["a", "dog"]
    with refused("bad-option", "another order", "class_inclusion_list"):
        CheckedYoloDataset(data_yaml="data.yaml", classes=["dog", "cat"])


def test_a_thermal_cameras_narrow_band_is_refused():
    case()
    cv2.imwrite("train/images/a.png", GREY.astype(np.uint16) * 4 + 29_000)
    assert codes() == ["flat-image"]
    with refused("flat-image", "29,120 to 30,000"):
        train_set()


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_an_image_that_is_cut_short_is_refused_before_training_and_a_trailer_is_not(name):
    noise = np.random.default_rng(0).integers(0, 256, (96, 160, 3), np.uint8)
    case(picture=Image.fromarray(noise), name=name)
    whole = (path := Path("train/images", name)).read_bytes()
    path.write_bytes(whole + b"a phone's own data")
    assert len(train_set()) == 1
    path.write_bytes(whole[: len(whole) // 2])
    with refused("unreadable-image", name):
        CheckedYoloDataset(data_yaml="data.yaml", cache_images=False)
    with refused("unreadable-image", name):
        load_image(path)


@pytest.mark.parametrize("inner", [".", "My Project.v3"])
@pytest.mark.parametrize("key", ["data_yaml", "data_dir"])
def test_an_exports_folder_stands_for_its_data_yaml(inner, key):
    case()
    put("hyp.yaml", "lr0: 0.01")
    shutil.copytree(".", Path("export", inner), ignore=shutil.ignore_patterns("export", "cache"))
    assert check("super-gradients", "check", "export")["summary"]["train"]["boxes"] == 1
    assert checked_yolo_train({key: "export"}).dataset.classes == ["thing"]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["train/_annotations.coco.json"], "a COCO export"),
        (["obj.names"], "a Darknet export"),
        (["classes.txt"], "Label Studio"),
        (["a/data.yaml", "b/data.yaml"], "a/data.yaml and b/data.yaml"),
        (["images/a.txt"], "Write a data.yaml"),
    ],
)
def test_what_is_missing_from_a_folder_is_named(files, words):
    for name in files:
        put(f"export/{name}", "")
    assert words in str(check("super-gradients", "check", "export")["findings"])
    with refused("no-data-yaml", words):
        checked_yolo_train({"data_dir": "export"})


@pytest.mark.parametrize(
    ("yaml", "images", "listed"),
    [
        ("train: [one/images, two/images]", ["one/images/a", "two/images/a"], ""),
        ("train: one", ["one/images/a"], ""),
        ("train: one", ["one/a"], ""),
        ("train: images/train", ["images/train/a"], ""),
        ("train: train.txt", ["one/images/a"], "./one/images/a.png"),
        ("train: train.txt", ["obj_train_data/a"], "data/obj_train_data/a.png"),
        ("Train: train.txt\npath: .", ["images/Train/a"], "data/images/Train/a.png"),
    ],
)
def test_every_layout_that_check_accepts_trains_under_its_names(yaml, images, listed):
    put("data.yaml", yaml + "\nnames: {0: thing}")
    put("train.txt", listed)
    for image in images:
        put(f"{image}.png", PICTURE)
        put(f"{image.replace('images', 'labels')}.txt", BOX)
    assert codes() == []
    params = {"data_yaml": "data.yaml", "input_dim": None, "transforms": []}
    loader = checked_yolo_train(params, {"batch_size": len(images), "num_workers": 0})
    assert loader.dataset.get_dataset_preprocessing_params()["class_names"] == ["thing"]
    ((_, targets),) = loader
    np.testing.assert_allclose(targets[:, 1:], [[0, 64, 48, 32, 48]] * len(images))


@pytest.mark.parametrize(
    "path",
    ["/content/cells/train/images", "C:\\cells\\train\\images", "Train/Images", "train/image"],
)
def test_a_missing_folder_is_named_with_the_one_that_is_probably_meant(path):
    case()
    put("data.yaml", f"train: {path}\nnames: [thing]")
    assert codes() == ["no-images"]
    with refused("no-images", repr(path), "Probably train/images is meant"):
        train_set()


def test_a_listed_image_that_is_missing_is_named_and_counted():
    case()
    put("data.yaml", "train: train.txt\nnames: [thing]")
    put("train.txt", "/content/train/images/a.png")
    with refused("missing-image", "train.txt, line 1", "Probably train/images/a.png"):
        train_set()
    put("train.txt", "train/images/a.png\ntrain/images/b.png")
    assert codes() == ["missing-image"]
    kept = CheckedYoloDataset.from_data_yaml("data.yaml", "train", ignore_invalid_labels=True)
    assert (len(kept), kept.report.counts["warning", "missing-image"]) == (1, 1)


def test_validation_images_that_are_training_images_under_another_name(caplog):
    case(yaml="valid: valid/images", name="a.bmp")
    other = PICTURE.copy()
    other.putpixel((0, 0), (1, 2, 3))
    put("valid/images/a.bmp", other)
    put("valid/labels/a.txt", BOX)
    assert codes() == []
    shutil.copy("train/images/a.bmp", "valid/images/b.bmp")
    put("valid/labels/b.txt", BOX)
    assert codes() == ["no-images"]
    put("train/images/c.png", PICTURE)
    put("train/labels/c.txt", BOX)
    assert codes() == ["split-overlap"]
    assert train_set().images_file_names == ["train/images/c.png"]
    assert len(CheckedYoloDataset.from_data_yaml("data.yaml", "val")) == 2
    assert "1 of its 2 images are in another split too" in caplog.text


def test_the_very_same_folder_may_serve_both_splits():
    case(yaml="val: train/images")
    assert (codes(), len(train_set())) == (["same-source"], 1)


def test_corners_in_place_of_centres_are_refused():
    case("\n".join(f"0 0.0{n} 0.1 0.9 0.8" for n in range(6)))
    assert "label-corners" in codes()


def test_labels_under_a_slightly_different_name_do_not_leave_a_background_image():
    case()
    put("train/images/b.png", PICTURE)
    put("train/labels/b.png.txt", BOX)
    with refused("label-misnamed", "b.png.txt"):
        train_set()


def test_what_training_would_refuse_of_a_data_yaml():
    case()
    with refused("no-images", "has no split 'val'"):
        CheckedYoloDataset.from_data_yaml("data.yaml", "val")
    with refused("bad-option", "differs from the 1 classes"):
        CheckedYoloDataset.from_data_yaml("data.yaml", "train", classes=3)
    with refused("bad-option", "images_dir: 'other' conflicts with data_yaml"):
        CheckedYoloDataset.from_data_yaml("data.yaml", "train", images_dir="other")
    put("data.yaml", "train: train/images\nnames: [thing, thing]")
    assert codes() == ["bad-option"]
