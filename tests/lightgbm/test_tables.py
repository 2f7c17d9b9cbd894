"""Tables as people have them, and LightGBM's own keys, through the command line."""

import gzip
import json
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

from checkrail.lightgbm import train
from helpers import cli

RUN = ("objective=focal", "num_iterations=8", "verbosity=-1", "output_model=m.txt")
TEXT = ("categorical_feature=name:city", "id_column=id")


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    size, city = rng.normal(size=400).round(3), rng.choice(["Lima", "Köln", "St. Paul"], 400)
    kind = np.where(city == "Lima", "cat", np.where(size > 0, "dog", "émeu"))
    ids = [f"{number:04}" for number in range(400)]
    return pd.DataFrame({"kind": kind, "id": ids, "size": size, "city": city, "big": size > 1})


@pytest.fixture
def numbers(frame):
    noise = np.random.default_rng(1).normal(size=(2, 400)).round(3)
    table = pd.DataFrame({"y": frame["size"] + noise[0] > 0, "a": frame["size"]})
    table = table.assign(y=table.y * 1, b=noise[0], c=noise[1])
    table.to_csv("n.csv", index=False)
    return table


def trained(data, *more):
    result = cli("lightgbm", "train", f"data={data}", *RUN, *more)
    assert result.exit_code == 0, result.output
    return lgb.Booster(model_file="m.txt")


def failure(*more):
    result = cli("lightgbm", "train", *RUN, *more)
    assert result.exit_code == 1, result.output
    return result.output


def predicted(data, *more):
    arguments = f"data={data}", "input_model=m.txt", "output_result=p.tsv", *more
    result = cli("lightgbm", "predict", *arguments)
    assert result.exit_code == 0, result.output


def in_parts(frame, name):
    Path(name).mkdir()
    for start in (0, 200):
        frame[start : start + 200].to_parquet(f"{name}/{start}.parquet")


@pytest.mark.parametrize(
    ("name", "save", "keys"),
    [
        ("t.csv", lambda f, n: f.to_csv(n, index=False), ()),
        ("t.csv.gz", lambda f, n: f.to_csv(n, index=False), ()),
        ("t.parquet", lambda f, n: f.astype({"city": "category"}).to_parquet(n), ()),
        ("parts", in_parts, ()),
        (
            "t.txt",
            lambda f, n: f.to_csv(n, index=False, sep="~", decimal=",", encoding="cp1252"),
            ("delimiter=~", "decimal_point=,", "encoding=cp1252"),
        ),
    ],
)
def test_text_classes_categories_and_ids(frame, name, save, keys):
    save(frame, name)
    booster = trained(name, *TEXT, *keys)
    assert booster.feature_name() == ["size", "city", "big"]
    predicted(name, "id_column=id", *keys)
    found = pd.read_csv("p.tsv", sep="\t", dtype={"id": str}).set_index("id")
    assert list(found.index) == list(frame.id)
    assert (found.idxmax(axis=1).to_numpy() == frame.kind).mean() > 0.98
    # Stock LightGBM codes a frame's categories as the model did.
    features = frame[booster.feature_name()].astype({"city": "category"})
    np.testing.assert_allclose(booster.predict(features), found)


def test_ids_stay_with_their_rows_in_a_long_table(frame):
    frame.to_csv("t.csv", index=False)
    trained("t.csv", *TEXT)
    long = pd.concat([frame] * 500).assign(id=range(200_000))
    long.to_csv("long.csv", index=False)
    predicted("long.csv", "id_column=id")
    found = pd.read_csv("p.tsv", sep="\t").to_numpy()
    np.testing.assert_array_equal(found[:, 0], long.id)
    np.testing.assert_array_equal(found[:, 1:], np.tile(found[:400, 1:], (500, 1)))


def test_undeclared_text_is_refused_with_the_remedy(frame):
    frame.to_csv("t.csv", index=False)
    printed = failure("data=t.csv", "id_column=id")
    assert "(city)" in printed
    assert "list it in categorical_feature" in printed


def test_new_categories_are_counted_and_new_classes_refused(frame, caplog):
    frame.to_csv("t.csv", index=False)
    trained("t.csv", *TEXT)
    frame[:7].assign(city="Oslo", kind="eel").to_csv("new.csv", index=False)
    predicted("new.csv")
    assert "7 rows of categories" in caplog.text
    assert "eel" in failure("data=t.csv", "valid=new.csv", *TEXT)


def test_alpha_may_name_the_classes(frame):
    frame.to_csv("t.csv", index=False)
    named = trained("t.csv", *TEXT, "objective_params.alpha={dog: 5, émeu: 2, cat: 1}")
    listed = trained("t.csv", *TEXT, "objective_params.alpha=[1, 5, 2]")
    assert named.model_to_string() == listed.model_to_string()


@pytest.mark.parametrize("missing", ["NA", "<NA>", "null", "None", "?", "\\N", "#N/A", "nan"])
def test_spellings_of_missing(numbers, missing):
    numbers.loc[::3, "a"] = np.nan
    numbers.to_csv("n.csv", index=False)
    numbers.to_csv("other.csv", index=False, na_rep=missing)
    assert trained("other.csv").model_to_string() == trained("n.csv").model_to_string()


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_predict_honours_pandas_categories(kind):
    store = np.random.default_rng(0).choice([10, 20, 30, 40], 400)
    frame = pd.DataFrame({"a": np.arange(400), "store": pd.Categorical(store)})
    booster = train({"objective": "focal", "verbosity": -1}, lgb.Dataset(frame, store >= 30), 5)
    booster.save_model("m.txt")
    getattr(frame, f"to_{kind}")("t", index=False)
    predicted("t")
    np.testing.assert_array_equal(np.loadtxt("p.tsv"), booster.predict(frame))


def test_continuing_matches_columns_and_codes_by_name(frame):
    frame.to_csv("t.csv", index=False)
    frame[["kind", "big", "city", "id", "size"]].to_csv("moved.csv", index=False)
    whole = trained("t.csv", *TEXT, "num_iterations=16").dump_model()["tree_info"]
    trained("t.csv", *TEXT, "snapshot_freq=8")
    resumed = trained("moved.csv", *TEXT, "input_model=m.txt.snapshot_iter_8")
    assert resumed.pandas_categorical == [["Köln", "Lima", "St. Paul"]]
    splits = [
        [tree["tree_structure"].get("split_feature") for tree in trees]
        for trees in (resumed.dump_model()["tree_info"], whole)
    ]
    assert splits[0] == splits[1]


def test_a_pandas_index_is_no_feature(numbers):
    numbers.set_index(pd.Index(np.arange(400) ** 2, name="customer")).to_parquet("t.parquet")
    assert trained("t.parquet").feature_name() == ["a", "b", "c"]


def test_a_dropped_column_is_named(numbers, caplog):
    data = lgb.Dataset(numbers[["a", "b", "c"]].to_numpy(), numbers.y)
    lgb.train({"verbosity": -1}, data, 2).save_model("m.txt")
    numbers[["a", "b", "c", "y"]].to_csv("last.csv", index=False)
    predicted("last.csv")
    assert "column 0 (a)" in caplog.text


def test_a_weight_column_wins_over_a_weight_file(numbers):
    numbers.assign(c=numbers.c.abs()).to_csv("n.csv", index=False)
    expected = trained("n.csv", "weight_column=name:c").model_to_string()
    np.savetxt("n.csv.weight", np.arange(400.0))
    assert trained("n.csv", "weight_column=name:c").model_to_string() == expected


def test_lightgbms_own_syntax(numbers):
    Path("bins.json").write_text(json.dumps([{"feature": 0, "bin_upper_bound": [0.7]}]))
    keys = "interaction_constraints=[0],[1,2]", "extra_trees=-", "use_missing=+"
    booster = trained("n.csv", *keys, "forcedbins_filename=bins.json", "max_bin=4")
    splits = booster.trees_to_dataframe().dropna(subset="split_feature")
    assert 0.7 in set(splits.threshold)
    assert all(
        used == {"a"} or "a" not in used
        for used in splits.groupby("tree_index").split_feature.agg(set)
    )


def test_keys_of_lightgbms_command_line_work_or_are_refused(numbers, caplog):
    by_split = trained("n.csv").feature_importance()
    booster = trained("n.csv", "save_binary=true", "saved_feature_importance_type=1")
    gain = int(booster.feature_importance("gain")[0])
    assert gain != by_split[0]
    assert f"\na={gain}\n" in Path("m.txt").read_text()
    features = numbers[["a", "b", "c"]]
    np.testing.assert_array_equal(trained("n.csv.bin").predict(features), booster.predict(features))
    for key in ("convert_model_language=cpp", "parser_config_file=x", "refit_decay_rate=0.5"):
        assert "is not supported" in failure("data=n.csv", key)
    trained("n.csv", "two_round=true")
    assert "two_round: is ignored" in caplog.text


def test_a_cut_off_archive_is_refused(numbers):
    Path("t.csv.gz").write_bytes(gzip.compress(Path("n.csv").read_bytes())[:-200])
    assert "[read-failed]" in failure("data=t.csv.gz")


def test_other_spellings_and_a_row_of_totals_are_named(frame, caplog):
    frame.loc[0, ["kind", "city"]] = "Total", "lima"
    frame.to_csv("t.csv", index=False)
    trained("t.csv", *TEXT)
    assert "keeps [['Lima', 'lima']] apart" in caplog.text
    assert "a single row of ['Total']" in caplog.text
