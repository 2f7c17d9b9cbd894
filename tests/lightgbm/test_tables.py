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
    for number in range(20):
        frame[20 * number : 20 * number + 20].to_parquet(f"{name}/part.{number}.parquet")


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
    caplog.set_level("INFO")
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
    assert "Lima" in resumed.pandas_categorical[0]
    splits = [
        [tree["tree_structure"].get("split_feature") for tree in trees]
        for trees in (resumed.dump_model()["tree_info"], whole)
    ]
    assert splits[0] == splits[1]


def test_a_pandas_index_is_no_feature(numbers):
    numbers.set_index(pd.Index(np.arange(400) ** 2, name="customer")).to_parquet("t.parquet")
    assert trained("t.parquet").feature_name() == ["a", "b", "c"]


@pytest.mark.parametrize("saved_again", [False, True])
def test_row_numbers_are_neither_label_nor_feature(numbers, saved_again):
    expected = trained("n.csv").model_to_string()
    numbers.to_csv("t.csv")
    if saved_again:
        pd.read_csv("t.csv").to_csv("t.csv", index=False)
    assert "Set label_column" in failure("data=t.csv")
    assert trained("t.csv", "label_column=name:y").model_to_string() == expected


def test_without_names_the_label_is_where_the_model_or_the_config_says(numbers):
    features = numbers[["a", "b", "c"]].to_numpy()
    numbers[["a", "b", "c", "y"]].to_csv("last.csv", index=False, header=False)
    booster = trained("last.csv", "label_column=3")
    predicted("last.csv")
    np.testing.assert_array_equal(np.loadtxt("p.tsv"), booster.predict(features))
    booster = lgb.train({"verbosity": -1}, lgb.Dataset(features, numbers.y), 2)
    booster.save_model("m.txt")
    assert (
        "Set label_column" in cli("lightgbm", "predict", "data=last.csv", "model_in=m.txt").stderr
    )
    predicted("last.csv", "label_column=3")
    np.testing.assert_array_equal(np.loadtxt("p.tsv"), booster.predict(features))
    numbers[["y", "a", "b"]].to_csv("short.csv", index=False, header=False)
    result = cli("lightgbm", "predict", "data=short.csv", "model_in=m.txt", "label_column=0")
    assert "fewer than the model's 3 features" in result.stderr


def test_an_empty_last_column_is_not_taken_for_a_missing_label(numbers):
    numbers.to_csv("t.csv", index=False, header=False)
    booster = trained("t.csv")
    numbers.assign(c=np.nan).to_csv("t.csv", index=False, header=False)
    assert "Set label_column" in cli("lightgbm", "predict", "data=t.csv", "model_in=m.txt").stderr
    predicted("t.csv", "label_column=0")
    expected = booster.predict(numbers.assign(c=np.nan).to_numpy()[:, 1:])
    np.testing.assert_array_equal(np.loadtxt("p.tsv"), expected)


CODES = {
    "diagnoses": ["250.01", "250.02", "250.4", "250.40"],
    "decimals": ["0.5", "0.25", "0.75", "1e-3"],
    "barcodes": [f"400638133393100000{n}" for n in range(4)],
    "zeros": ["007", "07", "7", "0"],
    "signed": ["-1", "-2", "-3", "4"],
    "cases": ["a", "A", "None", "true"],
}


@pytest.mark.parametrize("kind", CODES)
def test_a_category_is_its_distinct_value_whatever_it_looks_like(kind):
    cost = np.arange(800) % 4 * 10
    table = pd.DataFrame({"cost": cost, "code": CODES[kind] * 200})
    table.to_csv("t.csv", index=False)
    keys = "objective=l2", "num_iterations=60", "categorical_feature=name:code"
    booster = trained("t.csv", *keys)
    table[::-1].to_csv("reversed.csv", index=False)
    predicted("reversed.csv")
    np.testing.assert_allclose(np.loadtxt("p.tsv")[::-1], cost, atol=0.1)
    as_text = {"code": str} if kind in ("diagnoses", "zeros", "cases") else None
    frame = pd.read_csv("t.csv", dtype=as_text, keep_default_na=False)[["code"]]
    np.testing.assert_allclose(booster.predict(frame.astype("category")), cost, atol=0.1)


def test_a_model_holds_only_the_categories_that_it_uses(frame):
    frame["mail"] = [f"user{n % 200}@example.org" for n in range(400)]
    frame.loc[::2, "mail"] = np.where(frame["size"][::2] > 0, "big", "small")
    frame.to_csv("t.csv", index=False)
    keys = "categorical_feature=name:city,mail", "id_column=id", "snapshot_freq=4"
    booster = trained("t.csv", *keys)
    for name in ("m.txt", "m.txt.snapshot_iter_4"):
        assert "example.org" not in Path(name).read_text()
    predicted("t.csv", "id_column=id")
    found = pd.read_csv("p.tsv", sep="\t").set_index("id")
    features = frame[booster.feature_name()].astype({"city": "category", "mail": "category"})
    np.testing.assert_allclose(booster.predict(features), found)
    resumed = trained("t.csv", *keys, "input_model=m.txt.snapshot_iter_4", "num_iterations=4")
    np.testing.assert_allclose(resumed.predict(features), found, atol=1e-6)


def test_another_spelling_of_a_known_value_is_that_value(frame):
    frame.to_csv("t.csv", index=False)
    trained("t.csv", *TEXT)
    predicted("t.csv")
    expected = Path("p.tsv").read_text()
    frame.assign(city=frame.city.str.upper(), kind=frame.kind + ".").to_csv("v.csv", index=False)
    trained("t.csv", *TEXT, "valid=v.csv")
    predicted("v.csv")
    assert Path("p.tsv").read_text() == expected


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_query_ids_are_exact_and_their_rows_are_grouped(numbers, kind):
    numbers["query"] = 2**60 + np.arange(400) % 20
    getattr(numbers, f"to_{kind}")("t", index=False)
    booster = trained("t", "objective=lambdarank", "group_column=name:query")
    ordered = numbers.sort_values("query", kind="stable")
    features = ordered[["a", "b", "c", "query"]].assign(query=0)
    data = lgb.Dataset(features, ordered.y, group=[20] * 20)
    stock = lgb.train({"objective": "lambdarank", "verbosity": -1}, data, 8)
    np.testing.assert_allclose(booster.predict(features), stock.predict(features))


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
    assert "two_round: A table is held whole" in caplog.text


def test_a_cut_off_archive_is_refused(numbers):
    Path("t.csv.gz").write_bytes(gzip.compress(Path("n.csv").read_bytes())[:-200])
    assert "[read-failed]" in failure("data=t.csv.gz")


def test_two_spellings_are_two_categories_but_two_classes_only_if_stated(frame, caplog):
    frame.loc[0, ["kind", "city"]] = "Cat", "lima"
    frame.to_csv("t.csv", index=False)
    assert "[['Cat', 'cat']] may be spellings" in failure("data=t.csv", *TEXT)
    assert trained("t.csv", *TEXT, "num_class=4").num_model_per_iteration() == 4
    assert "keeps [['Lima', 'lima']] apart" in caplog.text


def test_ids_and_classes_stay_text_in_a_spreadsheet(frame, caplog):
    frame.loc[:3, "id"] = "=1+1", "@SUM(A1)", "-17", "-x_3"
    frame.replace("cat", "=cat").to_csv("t.csv", index=False)
    trained("t.csv", *TEXT)
    for _ in range(2):
        predicted("t.csv", "id_column=id")
    found = pd.read_csv("p.tsv", sep="\t")
    assert [found.columns[1], *found.id[:4]] == ["'=cat", "'=1+1", "'@SUM(A1)", "-17", "-x_3"]
    assert "would run 3 cells" in caplog.text


@pytest.mark.parametrize("codes", [["US  ", "DE  ", "F   "], ["NA", "EU", "AS"], [10, 20, 30]])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_models_and_category_frames_go_between_stock_and_the_command(codes, kind):
    frame = pd.DataFrame({"y": [1, 2, 3, 4] * 100, "c": pd.Categorical([*codes, None] * 100)})
    getattr(frame, f"to_{kind}")("t", index=False)
    data = lgb.Dataset(frame[["c"]], frame.y)
    lgb.train({"verbosity": -1}, data, 60).save_model("m.txt")
    predicted("t")
    np.testing.assert_allclose(np.loadtxt("p.tsv"), frame.y, atol=0.01)
    keys = ["categorical_feature=name:c"] if kind == "csv" else []
    booster = trained("t", "objective=l2", "num_iterations=60", *keys)
    predicted("t")
    np.testing.assert_allclose(np.loadtxt("p.tsv"), frame.y, atol=0.01)
    if kind == "parquet":
        np.testing.assert_allclose(booster.predict(frame[["c"]]), frame.y, atol=0.01)
    elif codes[0] == 10:
        with pytest.raises(ValueError, match="categorical_feature do not match"):
            booster.predict(frame[["c"]])


def test_a_row_of_totals_is_refused_beside_categories_and_means(frame):
    table = frame[["size", "city"]].assign(cost=frame["size"].abs(), age=np.arange(400))
    table.loc[400] = 7, "Total", table.cost.sum(), table.age.mean()
    table.to_csv("t.csv", index=False)
    assert "row of totals" in failure("data=t.csv", "categorical_feature=name:city")


def test_check_refuses_what_lightgbm_would(numbers):
    for key in ("objective=lambdarank", "monotone_constraints=1"):
        assert cli("lightgbm", "check", "data=n.csv", key).exit_code == 1
