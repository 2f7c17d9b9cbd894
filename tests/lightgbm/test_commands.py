from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file

import launch
import sample_data
from checkrail.core import CheckrailError
from checkrail.lightgbm.runner.config import Config
from checkrail.lightgbm.runner.datasets import read_dataset
from checkrail.lightgbm.runner.schema import Schema
from helpers import check, cli, python, refused, run

CLEAN = "y,größe,b\n1,0.5,12\n0,-1.25,\n1,3,7\n"
BARE = CLEAN.split("\n", 1)[1]
QUIET = {"verbosity": -1}


def read(content, **params):
    Path("my table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dataset(Path("my table.csv"), params)


def test_the_shipped_config_writes_a_model_for_stock_lightgbm(tmp_path):
    printed = run(
        *launch.lightgbm(sample_data.digits(tmp_path), "num_trees=30", "objective_params.gamma=1")
    )
    assert "[30] valid_1 multi_logloss" in printed
    printed = python("""
        import sys
        sys.modules["checkrail"] = None
        import lightgbm, numpy
        table = numpy.loadtxt("valid.csv", delimiter=",", skiprows=1)
        numpy.save("stock.npy", lightgbm.Booster(model_file="model.txt").predict(table[:, 1:]))
        print((numpy.load("stock.npy").argmax(1) == table[:, 0]).mean())
    """)
    assert float(printed) > 0.85
    assert (
        cli(
            "lightgbm", "predict", "input_model=model.txt", "data=valid.csv", "output_result=p"
        ).exit_code
        == 0
    )
    np.testing.assert_array_equal(np.loadtxt("p"), np.load("stock.npy"))
    np.testing.assert_allclose(np.loadtxt("p").sum(1), 1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n\n") + ",,\n",
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ", ").replace(", \n", ", NA\n"),
        '"y","größe","b"\n"1","0,5","12"\n"0","-1,25",""\n"1","3","7"',
        "\ufeff" + BARE,
        "y,0,1\n" + BARE,
        CLEAN.replace("\n", "\r") + " \t",
    ],
    ids=range(11),
)
def test_tables_as_people_save_them(content):
    data = read(content)
    np.testing.assert_array_equal(np.concatenate(data.data), [[0.5, 12], [-1.25, np.nan], [3, 7]])
    assert data.label.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("content", "params", "words"),
    [
        ("Sales 2024\n" + CLEAN, {}, "title above the table"),
        ("Sales 2024,,\n" + CLEAN, {}, "title above the table"),
        (CLEAN + "1,abc,2\n", {}, "row 5, column 1 (größe): is no number: 'abc'"),
        (CLEAN + "1,2\n", {}, "row 5"),
        (CLEAN + ",2,2\n", {}, "data row 4: is missing"),
        (CLEAN.replace("y,", ","), {}, "index=False"),
        ("y\ta\n1\t1,234\n0\t7\n", {}, "decimals or thousands"),
        (CLEAN, {"label_column": "name:grösse"}, "Did you mean 'größe'"),
        (CLEAN.encode("latin-1"), {}, "UTF-8"),
        ("y,a\n", {}, "no rows"),
        ("", {}, "is empty"),
        ("exported,today\n" + CLEAN, {}, "title above the table"),
        ("Sales 2024,,\n" + BARE, {}, "title above the table"),
        ("1,#DIV/0!,12\n" + BARE, {}, "line 1: may be a header, or data"),
        (CLEAN + "\n \n1,abc,2\n", {}, "row 7, column 1"),
        (CLEAN + "1," * 2**23, {}, "line 5: is longer than"),
    ],
    ids=range(16),
)
def test_a_bad_table_is_refused_with_its_cause(content, params, words):
    with pytest.raises(CheckrailError) as caught:
        read(content, **params)
    assert words in str(caught.value)


def test_quoted_line_breaks_survive_the_cuts_between_blocks():
    rows = "".join(f'1,"two\nlines",{n}\n' for n in range(700_000))
    blocks = read("y,note,x\n" + rows, ignore_column="name:note").data
    assert len(blocks) > 1
    np.testing.assert_array_equal(np.concatenate(blocks)[:, 1], np.arange(700_000))


def test_an_open_quote_swallows_no_rows():
    rows = "y,x,note\n1,2,a\n0,3,{}\n1,4,c\n"
    assert read(rows.format('a 5" disk'), ignore_column="name:note").label.tolist() == [1, 0, 1]
    with refused("bad-table", "from row 3", "never closed"):
        read(rows.format('"open'), ignore_column="name:note")


def test_a_row_in_a_later_block_is_named_by_its_line():
    with refused("bad-table", "row 1500002", "'z'"):
        read("y,x\n" + "1,2.5\n" * 1_500_000 + "1,z\n")


@given(st.integers(0, len(CLEAN)), st.integers(0, 3), st.binary(max_size=3))
def test_damage_anywhere_gives_a_table_or_a_refusal(at, removed, inserted):
    try:
        data = read(CLEAN.encode()[:at] + inserted + CLEAN.encode()[at + removed :])
    except CheckrailError as refusal:
        outcome = refusal.findings
    else:
        outcome = np.isfinite(data.label).all()
    assert outcome


@pytest.mark.parametrize("form", ["tsv", "libsvm", "csv", "parquet"])
def test_lightgbms_own_config_and_files_give_its_own_model(problem, form):
    X, outputs = problem.X.round(3), problem.params["num_class"]
    X[:, 2] = np.arange(1200) % 5
    frame = pd.DataFrame(X).add_prefix("f").assign(target=problem.y)
    settings = "categorical_feature = 2\nignore_column = 0\n"
    if form == "tsv":
        np.savetxt("data", np.column_stack([problem.y, X]), "%g", "\t")
    elif form == "libsvm":
        dump_svmlight_file(X, problem.y, "data")
    else:
        getattr(frame, f"to_{form}")("data", index=False)
        settings = "label = name:target\ncat_feature = name:f2\nblacklist = name:f0\n"
    start = np.random.default_rng(0).normal(size=(1200, outputs)).round(3)
    np.savetxt("data.weight", problem.weights)
    np.savetxt("data.init", start, delimiter="\t")
    Path("train.conf").write_text(
        f"# comment\ntask = train\napp = {problem.built_in}\nnum_classes={outputs}\n"
        f"train = data  # beside\nnum_trees = 99\nshrinkage_rate = 2e-1\nverbose = -1\n{settings}"
    )
    assert (
        cli("lightgbm", "train", "train.conf", "n_iter=5", "model_out=m.txt", "test=data").exit_code
        == 0
    )
    X[:, 0] = 0
    params = {"objective": problem.built_in, "num_class": outputs, "learning_rate": 0.2, **QUIET}
    data = lgb.Dataset(
        X, problem.y, weight=problem.weights, init_score=start, categorical_feature=[2]
    )
    expected = lgb.train(params, data, 5).predict(X)
    assert cli("lightgbm", "predict", "train.conf", "input_model=m.txt").exit_code == 0
    np.testing.assert_allclose(np.loadtxt("LightGBM_predict_result.txt"), expected, atol=1e-6)


def test_training_goes_on_from_input_model(tmp_path):
    arguments = launch.lightgbm(sample_data.digits(tmp_path))[0][3:]
    for overrides in (
        ["num_trees=6", "output_model=whole.txt"],
        ["num_trees=3"],
        ["num_trees=3", "input_model=model.txt"],
    ):
        assert cli(*arguments, *overrides).exit_code == 0
    X = np.loadtxt("valid.csv", delimiter=",", skiprows=1)[:, 1:]
    whole, parts = (lgb.Booster(model_file=name).predict(X) for name in ("whole.txt", "model.txt"))
    np.testing.assert_allclose(parts, whole, atol=1e-6)


def test_validation_columns_are_matched_by_name():
    Path("t.csv").write_text(CLEAN)
    schema = Schema()
    first = read_dataset(Path("t.csv"), {}, None, schema)
    Path("v.csv").write_text("y,b,größe\n1,2,3\n")
    assert read_dataset(Path("v.csv"), {}, first, schema).data[0].tolist() == [[3, 2]]
    Path("v.csv").write_text("y,b,c\n1,2,3\n")
    with refused("bad-table", "'c'"):
        read_dataset(Path("v.csv"), {}, first, schema)


def test_a_companion_of_the_wrong_length():
    Path("my table.csv.weight").write_text("1\n2\n")
    with refused("bad-table", ".weight covers 2 rows, but the data has 3"):
        read(CLEAN)


def test_overrides_are_yaml_and_replace_aliases():
    Path("c.yaml").write_text("eta: 1e-3\nobjective_params: {gamma: 2}\ndata: a")
    assert Config.read(Path("c.yaml")).params["learning_rate"] == 0.001
    overrides = ["learning_rate=5e-2", "objective_params.alpha=[1, 2]", "train=010"]
    expected = {
        "learning_rate": 0.05,
        "objective_params": {"gamma": 2, "alpha": [1, 2]},
        "data": "010",
    }
    assert Config.read(Path("c.yaml"), overrides).params == expected
    with refused("bad-option", "Did you mean 'num_leaves'"):
        Config.read(Path("c.yaml"), ["num_leavs=3"])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("output_model=t.csv", "one of the inputs"),
        ("num_leaves=1", "lightgbm-refused"),
        ("data=gone.csv", "read-failed"),
    ],
)
def test_a_failed_run_harms_no_file(override, words):
    Path("t.csv").write_text(CLEAN)
    Path("m.txt").write_text("old")
    result = cli(
        "lightgbm", "train", "data=t.csv", "objective=binary", "output_model=m.txt", override
    )
    assert (result.exit_code, words in result.stderr) == (1, True)
    assert (Path("t.csv").read_text(), Path("m.txt").read_text()) == (CLEAN, "old")


def test_check_finds_cuda_crashes_and_bad_labels_and_prints_only_json():
    rows = np.arange(9000)
    np.savetxt("t.csv", np.column_stack([rows % 3, rows % 900]), "%d", ",")
    Path("c.yaml").write_text(
        "data: t.csv\nobjective: focal\nnum_class: 3\ncategorical_feature: [0]"
    )
    assert check("lightgbm", "check", "c.yaml")["findings"] == []
    on_cuda = check("lightgbm", "check", "c.yaml", "device=cuda", "verbosity=1")
    assert "cuda-too-many-bins" in on_cuda["counts"]
    assert check("lightgbm", "check", "c.yaml", "num_class=2")["counts"] == {"label-class": 1}
