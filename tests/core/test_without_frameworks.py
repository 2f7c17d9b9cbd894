"""This environment has no framework, so whatever works here needs none."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import sample_data
from helpers import FRAMEWORK_MODULES, check, cli, python, run


def test_no_framework_is_installed():
    assert [name for name in FRAMEWORK_MODULES if find_spec(name)] == []


def test_detection_data_is_checked_packed_and_verified(tmp_path):
    data = sample_data.shapes(tmp_path, train=8, valid=2)
    assert check("super-gradients", "check", data / "data.yaml")["summary"]["train"]["boxes"] == 16
    assert check("detectron2", "check", data / "train/coco.json")["summary"]["annotations"] == 16
    assert check("detectron2", "pack", data / "train/coco.json", "images", "-o", "s")["errors"] == 0
    assert check("detectron2", "verify", "s")["summary"]["records"] == 8


def test_speech_data_is_checked_and_estimated(tmp_path):
    data = sample_data.speech(tmp_path, utterances=60)
    assert check("nemo", "check", data / "train.json")["summary"]["kept"]["rows"] == 60
    plan = check("nemo", "estimate", data / "train.json", "--tokenizer", data / "tokenizer")
    assert len(plan["summary"]["bucket_duration_bins"]) > 1


def test_names_print_on_a_terminal_that_lacks_their_script(tmp_path):
    data = sample_data.shapes(tmp_path, train=8, valid=2) / "data.yaml"
    data.write_text("train: train/images\nnames: [細胞, b, c]", encoding="utf-8")
    command = [sys.executable, "-m", "checkrail", "super-gradients", "check", data]
    assert "\\u7d30\\u80de" in run(command, {"PYTHONIOENCODING": "cp1252"})


@pytest.mark.parametrize("framework", ["super-gradients", "detectron2", "lightgbm", "nemo"])
def test_a_wrong_call_exits_with_2(framework):
    assert cli(framework, "check").exit_code == 2
    assert cli(framework, "check", "no-such-file").exit_code == 2


def test_the_hook_needs_nothing_of_checkrail_and_adds_no_config_group():
    program = """
        import sys, hydra

        @hydra.main(version_base=None)
        def main(config):
            print(sorted(name for name in sys.modules if name.startswith(("checkrail.", "numpy"))))

        main()
    """
    assert python(program) == "[]\n"
    assert "checkrail" not in python(program, "--help")


def test_shipped_configs_are_printed():
    paths = [Path(line) for line in cli("configs").stdout.splitlines()]
    assert len(paths) == 6
    assert all(path.is_file() for path in paths)
    assert cli("configs", "checkrail_focal").stdout.strip().endswith("checkrail_focal.yaml")
