import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from super_gradients.training.datasets import YoloDarknetFormatDetectionDataset

import sample_data
from checkrail.core.report import Report
from checkrail.super_gradients import CheckedYoloDataset
from checkrail.super_gradients.yolo.label_files import LabelFormat, read_labels
from checkrail.super_gradients.yolo.label_kinds import LabelEvidence
from helpers import check, cli, refused

CLEAN = "2 0.5 0.25 0.4 0.1\n0 0.75 0.5 0.1 0.6\n"
BOXES = [[60, 20, 140, 30, 2], [140, 20, 160, 80, 0]]
NAMES = ["a", "b", "c"]


def one_image(labels):
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    Image.new("RGB", (200, 100)).save("images/x.jpg")
    Path("labels/x.txt").write_bytes(labels if isinstance(labels, bytes) else labels.encode())
    Path("data.yaml").write_text(f"train: images\nnames: {NAMES}")


def dataset(kind=CheckedYoloDataset, **options):
    return kind(".", "images", "labels", NAMES, **options)


def problems():
    found = check("super-gradients", "check", "data.yaml")["findings"]
    return [(f["severity"], f["code"], f["place"]) for f in found if f["code"] != "absent-class"]


@pytest.mark.parametrize(
    "labels",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").replace(" ", "\t"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", ","),
        CLEAN.replace(" ", ", "),
        CLEAN.replace(" ", ";").replace(".", ","),
        CLEAN.replace(".", ","),
        "# boxes\n2.0 .5 .25 .4 1e-1\n0.0 0.75 0.5 0.1 0.6",
        "2 0.3 0.2 0.7 0.2 0.7 0.3\n0 0.7 0.2 0.8 0.2 0.8 0.8 0.7 0.8\n",
    ],
)
def test_labels_as_people_save_them(labels):
    one_image(labels)
    np.testing.assert_allclose(dataset()[0][1], BOXES)
    assert problems() == []


def test_stock_loses_the_first_box_after_a_bom():
    one_image("\ufeff" + CLEAN)
    assert len(dataset(YoloDarknetFormatDetectionDataset)[0][1]) == 1


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("0 320 240 128 96", "label-pixels"),
        ("0 0.5 nan 0.2 0.2", "label-not-finite"),
        ("3 0.5 0.5 0.2 0.2", "label-class"),
        ("0.5 0.5 0.5 0.2 0.2", "label-class"),
        ("0 0.5 0.5 -0.2 0.2", "label-negative-size"),
        ("0 0.5 0.5 0.2 0.2 0.9", "label-syntax"),
        ("cat 0.5 0.5 0.2 0.2", "label-syntax"),
    ],
)
def test_a_bad_line_stops_training_or_is_skipped_and_listed(line, code, caplog):
    one_image(CLEAN + line)
    with refused(code, "x.txt, line 3", line):
        dataset()
    assert problems() == [("error", code, "labels/x.txt, line 3")]
    np.testing.assert_allclose(dataset(ignore_invalid_labels=True)[0][1], BOXES)
    assert line in caplog.text
    assert "Skipped." in caplog.text


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("2 0.5 0.25 0.4 0.1", "duplicate-box"),
        ("1 0.5 0.5 0 0", "empty-box"),
        ("1 1.3 0.5 0.1 0.1", "empty-box"),
    ],
)
def test_a_useless_line_is_reported_and_left_out(line, code):
    one_image(CLEAN + line)
    np.testing.assert_allclose(dataset()[0][1], BOXES)
    assert problems() == [("warning", code, "labels/x.txt, line 3")]


def test_background_images_are_kept_and_counted():
    one_image("")
    shutil.copy("images/x.jpg", "images/y.jpg")
    with refused("no-labels", "no usable box"):
        dataset()
    shutil.copy("images/x.jpg", "images/z.jpg")
    Path("labels/z.txt").write_text(CLEAN)
    assert [len(boxes) for _, boxes in dataset()] == [0, 0, 2]
    assert (
        check("super-gradients", "check", "data.yaml")["summary"]["train"]["background_images"] == 2
    )
    assert [code for _, code, _ in problems()] == ["background-image", "missing-label"]


def test_orphans_and_unreadable_images_are_reported_and_left_in_place():
    one_image(CLEAN)
    Path("labels/gone.txt").write_text(CLEAN)
    Path("labels/cut.txt").write_text(CLEAN)
    Image.effect_noise((200, 200), 50).save("images/cut.jpg")
    Path("images/cut.jpg").write_bytes(Path("images/cut.jpg").read_bytes()[:3000])
    before = sorted(Path().rglob("*"))
    assert problems() == [
        ("warning", "orphan-label", "labels/gone.txt"),
        ("error", "unreadable-image", "images/cut.jpg"),
    ]
    assert sorted(Path().rglob("*")) == before


def test_boxes_follow_a_photo_that_exif_turns():
    one_image(CLEAN)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 200)).save("images/x.jpg", exif=exif)
    image, boxes = dataset()[0]
    assert image.shape == (100, 200, 3)
    np.testing.assert_allclose(boxes, BOXES)


def test_ignored_classes_are_left_out_and_counted():
    one_image(CLEAN)
    data = dataset(class_ids_to_ignore=[2])
    np.testing.assert_allclose(data[0][1], BOXES[1:])
    assert [(f.code, f.value) for f in data.report.findings] == [("boxes-ignored", "1")]


def test_clean_data_equals_stock(tmp_path):
    arguments = str(sample_data.shapes(tmp_path)), "valid/images", "valid/labels", NAMES
    ours = CheckedYoloDataset(*arguments, input_dim=(96, 96))
    stock = YoloDarknetFormatDetectionDataset(*arguments, input_dim=(96, 96))
    for index, name in enumerate(stock.images_file_names):
        for mine, theirs in zip(
            ours[ours.images_file_names.index(name)], stock[index], strict=True
        ):
            np.testing.assert_array_equal(mine, theirs)


_LINES = st.tuples(st.integers(0, 2), *[st.floats(0.2, 0.4)] * 4).map(
    lambda values: " ".join(map(str, values)).encode()
)
_JUNK = st.binary(max_size=20) | st.text("0123456789.,;- \te", max_size=30).map(str.encode)


@given(st.lists(_LINES, min_size=1, max_size=4, unique=True), _JUNK)
def test_sound_lines_beside_any_bytes_give_their_boxes_or_findings(lines, junk):
    def read(content):
        Path("x.txt").write_bytes(content)
        report = Report()
        return read_labels(Path("x.txt"), LabelFormat(3), report, LabelEvidence()), report.findings

    expected = np.array([line.split() for line in lines], float)
    np.testing.assert_array_equal(read(b"\n".join(lines))[0], expected)
    boxes, findings = read(b"\n".join([*lines, junk]))
    if boxes is None:
        assert findings
    else:
        np.testing.assert_array_equal(boxes[: len(lines)], expected)
        assert np.isin(boxes[:, 0], range(3)).all()
        assert np.isfinite(boxes).all()
        assert (boxes[:, 3:] > 0).all()


@pytest.mark.parametrize(
    "yaml",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
        "nc: 3\nnames: [r, g, b]",
        "path: ../my data\ntrain: train/images\nnames: {2: b, 0: r, 1: g}",
        "\ufeffpath: elsewhere\r\ntrain: [train\\images]\r\nnc: '3'\r\nnames: [r, g, b]",
        "train: listed.txt\nnames: [r, g, b]",
    ],
    ids=["roboflow", "ultralytics", "windows", "list-file"],
)
def test_data_yaml_as_its_tools_write_it(tmp_path, yaml):
    data = sample_data.shapes(tmp_path / "my data", train=8, valid=2)
    (data / "listed.txt").write_text("".join(f"./train/images/{n:03}.png\n" for n in range(1, 9)))
    (data / "data.yaml").write_text(yaml)
    result = check("super-gradients", "check", data / "data.yaml")
    assert result["errors"] == 0
    assert result["summary"]["train"]["names"] == ["r", "g", "b"]
    assert result["summary"]["train"]["boxes_by_class"] == [8, 7, 1]


@pytest.mark.parametrize(
    ("yaml", "words"),
    [
        ("train: images\nnc: 2\nnames: [a]", "differs from the 1 names"),
        ("train: images\nnames: {0: a, 2: b}", "has gaps"),
        ("names: [a]", "train: It is not set"),
        ("train: nowhere\nnames: [a]", "does not exist"),
    ],
)
def test_a_bad_data_yaml(yaml, words):
    Path("data.yaml").write_text(yaml)
    result = cli("super-gradients", "check", "data.yaml")
    assert (result.exit_code, words in result.stdout) == (1, True)


def test_the_balance_is_printed_and_plotted_with_names_as_text():
    one_image(CLEAN)
    Path("data.yaml").write_text("train: images\nnames: ['$\\oops{$', b, c]")
    assert "50.00%" in cli("super-gradients", "check", "data.yaml", "--plot", "b.png").stdout
    assert Image.open("b.png").format == "PNG"


def test_class_names_stay_as_typed_and_cannot_drive_the_terminal():
    one_image(CLEAN)
    Path("data.yaml").write_text('train: images\nnames: [yes, 010, 1.10, "a\\e[2J"]')
    names = check("super-gradients", "check", "data.yaml")["summary"]["train"]["names"]
    assert names == ["yes", "010", "1.10", "a\x1b[2J"]
    printed = cli("super-gradients", "check", "data.yaml").stdout
    assert "a\\x1b[2J" in printed
    assert "\x1b" not in printed


def test_a_plot_goes_neither_over_an_image_nor_among_them():
    one_image(CLEAN)
    cv2.imwrite("photo.png", np.zeros((4, 4)))
    for path, errors in [("photo.png", 1), ("images/new.png", 1), ("p.png", 0), ("p.png", 0)]:
        assert check("super-gradients", "check", "data.yaml", "--plot", path)["errors"] == errors
    assert cv2.imread("photo.png").shape == (4, 4, 3)
