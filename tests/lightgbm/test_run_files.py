"""The files that a run writes, and those that it must not trust."""

import os
import sys
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pytest

from checkrail.lightgbm import train
from checkrail.lightgbm.models.model_file import require_whole
from helpers import cli, refused, run

CONFIG = "data: t.tsv\nobjective: l2\nnum_iterations: 3\nverbosity: -1\noutput_model: m.txt\n"


@pytest.fixture(autouse=True)
def _trained():
    Path("c.yaml").write_text(CONFIG)
    Path("t.tsv").write_text("".join(f"{n / 7:.3f}\t{n % 9}.1\n" for n in range(200)))
    Path("t.tsv.weight").write_text("1\n" * 200)
    Path("other.tsv").write_text("0.869\t0.5\n1\t2\n")
    np.savetxt("full.tsv", np.full((3, 5), 0.1), "%.17g", "\t")
    Path("counts").write_text("3\n4\n")
    Path("labelled.tsv").write_text("a\tb\n1\t2\n")
    assert command("train").exit_code == 0


def command(name, *overrides):
    return cli("lightgbm", name, "c.yaml", *overrides)


def files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("key", ["output_model", "output_result"])
def test_no_output_replaces_an_input_or_another_kind_of_file(key):
    before = files()
    for path in before:
        name = "train" if key == "output_model" else "predict"
        assert "[output-taken]" in command(name, "input_model=m.txt", f"{key}={path}").stderr
    assert files() == before


@pytest.mark.parametrize("override", ["num_leaves=1", "data=gone.csv"])
def test_a_failed_run_harms_no_file(override):
    before = files()
    assert command("train", override).exit_code == 1
    assert files() == before


def test_earlier_results_are_replaced_and_stay_private():
    for key in ("predict_leaf_index", "predict_contrib", "predict_raw_score"):
        for _ in range(2):
            assert command("predict", f"{key}=true", f"output_result={key}").exit_code == 0
            Path(key).chmod(0o600)
        assert command("predict", f"output_result={key}").exit_code == 0
    Path("m.txt").chmod(0o600)
    assert command("train", "num_iterations=4", "snapshot_freq=2").exit_code == 0
    assert lgb.Booster(model_file="m.txt").num_trees() == 4
    for name in ("m.txt", "m.txt.snapshot_iter_2", "predict_contrib"):
        assert Path(name).stat().st_mode & 0o777 == 0o600


def test_predictions_go_through_a_pipe():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert command("predict", "output_result=pipe").exit_code == 0
        assert len(pipe.read().split()) == 200


def test_a_model_that_is_cut_short_is_refused():
    text = Path("m.txt").read_text().rstrip()
    for length in range(len(text)):
        with refused("bad-model"):
            require_whole(text[:length], "m.txt")
    Path("cut.txt").write_text(text[: len(text) // 3])
    for name in ("train", "predict"):
        assert "cut.txt: The model is cut short" in command(name, "input_model=cut.txt").stderr
    with refused("bad-model", "cut.txt"):
        train({}, lgb.Dataset(np.ones((9, 1)), np.ones(9)), init_model="cut.txt")


def test_an_old_binary_file_never_stands_in_for_its_source():
    def write(sign):
        Path("d.svm").write_text("".join(f"{sign * n} 0:{n} 1:{n % 3}\n" for n in range(200)))

    write(1)
    assert command("train", "data=d.svm", "save_binary=true").exit_code == 0
    os.utime("d.svm.bin", (0, 0))
    write(-1)
    with refused("stale-binary", "d.svm.bin"):
        train({}, lgb.Dataset("d.svm"))
    for overrides in (["data=d.svm", "save_binary=true"], ["data=d.svm.bin"]):
        assert command("train", *overrides).exit_code == 0
        assert lgb.Booster(model_file="m.txt").predict([[199, 1]])[0] < -100


@pytest.mark.slow
def test_a_model_goes_through_stdout_without_the_log():
    arguments = "lightgbm train c.yaml verbosity=1 valid=t.tsv output_model=/dev/stdout"
    printed = run(["sh", "-c", f'"$0" -m checkrail {arguments} 2>log', sys.executable])
    require_whole(printed, "stdout")
    assert "[LightGBM]" in Path("log").read_text()
