import shlex
import sys
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

import launch
import sample_data
from checkrail.lightgbm.runner.config import Config
from helpers import check, cli, examples, python, refused, run

CLEAN = "y,größe,b\n1,0.5,12\n0,-1.25,\n1,3,7\n"
QUIET = {"verbosity": -1}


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
        ["num_trees=3", "output_model=half.txt"],
        ["num_trees=3", "input_model=half.txt"],
    ):
        assert cli(*arguments, *overrides).exit_code == 0
    X = np.loadtxt("valid.csv", delimiter=",", skiprows=1)[:, 1:]
    whole, parts = (lgb.Booster(model_file=name).predict(X) for name in ("whole.txt", "model.txt"))
    np.testing.assert_allclose(parts, whole, atol=1e-6)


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


def test_check_finds_cuda_crashes_and_bad_labels_and_prints_only_json():
    rows = np.arange(9000)
    np.savetxt("t.csv", np.column_stack([rows % 3, rows % 900]), "%d", ",")
    Path("c.yaml").write_text(
        "data: t.csv\nobjective: focal\nnum_class: 3\ncategorical_feature: [0]"
    )
    assert check("lightgbm", "check", "c.yaml")["findings"] == []
    on_cuda = check("lightgbm", "check", "c.yaml", "device=cuda", "verbosity=1")
    assert "gpu-cured" in on_cuda["counts"]
    assert check("lightgbm", "check", "c.yaml", "num_class=2")["counts"] == {"label-class": 1}


@pytest.mark.parametrize("how", ["yaml", "conf", "overrides"])
def test_names_of_files_and_columns_stay_as_typed(how):
    Path("010").write_text("1.10,no,010,x\n" + "".join(f"{n},{n % 2},a,{n}\n" for n in range(99)))
    Path("1.50").write_text(Path("010").read_text())
    keys = {"train": "010", "test": "1.50", "label": "no", "blacklist": "name:010,1.10"}
    lines = [f"{key}{': ' if how == 'yaml' else '='}{value}" for key, value in keys.items()]
    Path("c").write_text("\n".join(lines))
    given = lines if how == "overrides" else ["c"]
    assert check("lightgbm", "check", *given, "objective=binary")["findings"] == []


@pytest.mark.parametrize(
    ("command", "override"),
    [
        *(("train", f"num_iterations={n}") for n in ("1e400", ".nan", "9" * 5000, "[1]", "-1")),
        *(("train", f"{key}=x") for key in ("num_class", "metric_freq", "header", "save_binary")),
        *(("train", f"label_column={n}") for n in ("9" * 5000, "0,1", "²")),
        *(("train", f"{key}=é") for key in ("delimiter", "decimal_point", "quote", "encoding")),
        ("train", "num_threads=10000000"),
        ("predict", "num_iteration_predict=ten"),
        ("predict", "predict_raw_score=maybe"),
        ("predict", "num_iterations=3"),
        ("predict", "output_result=p.parquet"),
    ],
    ids=lambda value: value[:30],
)
def test_an_absurd_option_gets_a_finding(command, override):
    Path("t.csv").write_text(CLEAN)
    result = cli("lightgbm", command, "data=t.csv", override)
    assert result.exit_code == 1
    assert override.partition("=")[0] in result.stderr


@pytest.mark.slow
def test_the_quick_start_for_tables_prints_what_the_manual_shows():
    page = "docs/lightgbm-tables.md"
    Path("iris.yaml").write_text(examples(page, "yaml")[0])
    starts = {"python": [sys.executable], "checkrail": [sys.executable, "-m", "checkrail"]}
    printed = ""
    for line in "".join(examples(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        printed += run([*starts[program], *arguments])
    assert set(examples(page, "text")[0].splitlines()) <= set(printed.splitlines())
    assert Path("predictions.tsv").read_text().startswith("setosa\tversicolor\tvirginica\n")
