"""Runs on recoded columns, forced on under device=cpu, beside stock on the user's own."""

import random
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import special
from sklearn.metrics import log_loss

from checkrail.lightgbm import Classifier, Regressor, cv, preflight, train
from cuda_cases import cures_on_any_device, reported_run
from helpers import cli, refused

QUIET = {"verbosity": -1, "num_threads": 1, "num_leaves": 15}
NAMES = ["gap", "shop", "plain", "tier"]


@pytest.fixture(autouse=True)
def forced():
    with cures_on_any_device():
        yield


def table(rows=6000, seed=0):
    """NaN beside negative values, 400 categories, a plain column, and a largest category of 32."""
    rng = np.random.default_rng(seed)
    effects = np.random.default_rng(0).normal(size=400)
    gap, plain = rng.normal(size=(2, rows)).astype(np.float32)
    shop, tier = rng.integers(400, size=rows), rng.integers(33, size=rows)
    gap[::5] = np.nan
    y = np.nan_to_num(gap, nan=2) + effects[shop] + plain + 2 * (tier == 32)
    return np.column_stack([gap, shop * 3, plain, tier]), y


def as_pandas(X):
    frame = pd.DataFrame(X, columns=NAMES)
    return frame.astype({"shop": str}).astype({"shop": "category", "tier": "category"})


FORMS = {
    "array": lambda X: X,
    "float32": lambda X: X.astype(np.float32),
    "pandas": as_pandas,
    "Arrow": lambda X: pa.table(dict(zip(NAMES, X.T, strict=True))),
    "Polars": lambda X: pl.DataFrame(dict(zip(NAMES, X.T, strict=True))).fill_nan(None),
}
if lgb.__version__ < "4.7":
    del FORMS["Polars"]
OBJECTIVES = ["regression", "l1", "focal", "binary", "multiclass"]


def labels_for(objective, y):
    return {"focal": y > 0, "binary": y > 0, "multiclass": np.digitize(y, [0, 1])}.get(objective, y)


def metric_of(objective, predicted, y):
    if objective in ("regression", "l1"):
        return np.mean(np.abs(predicted - y) ** (1 if objective == "l1" else 2))
    return log_loss(y, predicted)


@pytest.mark.parametrize("seed", range(30))
def test_the_saved_model_scores_on_the_users_columns_what_training_reported(seed, caplog):
    draw = random.Random(seed)
    form, objective = draw.choice(list(FORMS)), draw.choice(OBJECTIVES)
    (X, y), (held_X, held_y) = table(seed=seed), table(1500, seed + 100)
    # Categories that training never saw, and values beyond its range.
    held_X[:20, 1], held_X[20:30, 0], held_X[30:40, 0] = 1, -np.inf, np.inf
    y, held_y = labels_for(objective, y) * 1.0, labels_for(objective, held_y) * 1.0
    given, held = FORMS[form](X), FORMS[form](held_X)
    params = QUIET | {"objective": objective, "num_class": 3 if objective == "multiclass" else 1}
    params |= draw.choice([{}, {"max_bin": 15}, {"bagging_freq": 1, "bagging_fraction": 0.7}])
    params |= draw.choice([{}, {"monotone_constraints": [0, 0, 1, 0]}]) if objective != "l1" else {}
    params |= draw.choice([{}, {"interaction_constraints": [[0, 2], [1, 3]]}])
    columns = {} if form == "pandas" else {"categorical_feature": [1, 3]}
    earlier = None
    if draw.random() < 0.5:
        # Its frame has other categories, and so other codes.
        first = lgb.Dataset(FORMS[form](X[:600]), y[:600], **columns)
        earlier = train(params | {"min_data_per_group": 1, "cat_smooth": 1}, first, 3)
    history, seen = {}, []

    def look(env):
        seen.append((env.iteration, env.model.num_feature(), env.model.predict(held)))

    params |= {"snapshot_freq": 1, "output_model": "model.txt"}
    calls = [lgb.record_evaluation(history), look]
    data, valid = lgb.Dataset(given, y, **columns), lgb.Dataset(held, held_y)
    model = train(params, data, 5, [valid], init_model=earlier, callbacks=calls)
    assert "train as 2 columns" in caplog.text or earlier is not None
    assert "train as ranks" in caplog.text

    model.save_model("model.txt")
    saved, before = lgb.Booster(model_file="model.txt"), 3 * (earlier is not None)
    (reported,) = history["valid_0"].values()
    for rounds, value in enumerate(reported, before + 1):
        predicted = saved.predict(held, num_iteration=rounds)
        assert metric_of(objective, predicted, held_y) == pytest.approx(value, rel=1e-6)
        assert seen[rounds - before - 1][:2] == (rounds - 1, 4)
        assert np.array_equal(seen[rounds - before - 1][2], predicted)
        snapshot = lgb.Booster(model_file=f"model.txt.snapshot_iter_{rounds}")
        assert np.array_equal(snapshot.predict(held), predicted)
    if earlier is not None:
        assert np.array_equal(saved.predict(held, num_iteration=3), earlier.predict(held))
    assert saved.feature_importance().shape == (4,)
    assert saved.feature_name() == model.feature_name()
    assert (saved.feature_name() == NAMES) == (form not in ("array", "float32"))
    assert not saved.params.get("max_bin_by_feature")
    assert "max_bin_by_feature" not in model.params
    assert np.array_equal(X, table(seed=seed)[0], equal_nan=True)


def test_a_nan_that_lightgbms_sample_missed_goes_where_training_sent_it():
    X, y = table()
    X[:, 0] = np.nan_to_num(X[:, 0])
    X[7, 0], history = np.nan, {}
    params = QUIET | {"bin_construct_sample_cnt": 300}
    valid = lgb.Dataset(X[7:8], y[7:8])
    model = train(params, lgb.Dataset(X, y), 9, [valid], callbacks=[lgb.record_evaluation(history)])
    assert history["valid_0"]["l2"][-1] == pytest.approx((model.predict(X[7:8])[0] - y[7]) ** 2)


def test_early_stopping_schedules_and_calibration_count_the_earlier_rounds():
    (X, y), (held_X, held_y) = table(), table(1500, 1)
    params = QUIET | {"objective": "binary"}
    earlier = train(params, lgb.Dataset(X, y > 0, categorical_feature=[1, 3]), 4)
    rates, history = [], {}
    params |= {"learning_rate": lambda n: rates.append(n) or 0.9, "early_stopping_round": 2}
    data, valid = lgb.Dataset(X, y > 0, categorical_feature=[1, 3]), lgb.Dataset(held_X, held_y > 0)
    calls = [lgb.record_evaluation(history)]
    model = train(
        params | {"calibrate": True}, data, 99, [valid], init_model=earlier, callbacks=calls
    )
    losses = history["valid_0"]["binary_logloss"]
    assert model.num_trees() == model.best_iteration == 4 + np.argmin(losses) + 1
    assert rates[1:] == list(range(4, 4 + len(losses)))
    assert log_loss(held_y > 0, model.predict(held_X)) <= min(losses)


@pytest.mark.parametrize("form", ["array", "pandas"])
def test_estimators_and_cv(form):
    (X, y), (held_X, held_y) = table(), table(1500, 1)
    X, held_X = FORMS[form](X), FORMS[form](held_X)
    columns = {} if form == "pandas" else {"categorical_feature": [1, 3]}
    earlier = None
    for rounds in (4, 8):
        model = Regressor(n_estimators=4, **QUIET)
        model.fit(X, y, eval_set=[(X, y), (held_X, held_y)], init_model=earlier, **columns)
        for name, features, labels in (("training", X, y), ("valid_1", held_X, held_y)):
            error = np.mean((model.predict(features) - labels) ** 2)
            assert model.evals_result_[name]["l2"][-1] == pytest.approx(error)
        assert (model.n_features_in_, len(model.feature_importances_)) == (4, 4)
        assert model.booster_.num_trees() == rounds
        earlier = model
    classifier = Classifier(objective="focal", n_estimators=30, **QUIET).fit(X, y > 0, **columns)
    assert classifier.score(held_X, held_y > 0) > 0.8
    folds = [(np.arange(4000), np.arange(4000, 6000))]
    found = cv(QUIET, lgb.Dataset(X, y, **columns), 5, folds, return_cvbooster=True)
    error = np.mean((found["cvbooster"].predict(X[4000:])[0] - y[4000:]) ** 2)
    assert found["valid l2-mean"][-1] == pytest.approx(error)


def test_a_table_with_text_trains_and_predicts_through_the_commands(caplog):
    X, y = table()
    frame = as_pandas(X).assign(shop=[f"s{shop:.0f}" for shop in X[:, 1]])
    frame.insert(0, "label", y)
    frame.to_csv("rows.csv", index=False)
    Path("config.yaml").write_text(
        "data: rows.csv\nvalid: rows.csv\nnum_iterations: 5\nheader: true\n"
        "categorical_feature: name:shop"
    )
    printed = cli("lightgbm", "train", "config.yaml").output
    assert "gpu-cured" in caplog.text
    cli("lightgbm", "predict", "input_model=LightGBM_model.txt", "data=rows.csv", "header=true")
    predicted = pd.read_csv("LightGBM_predict_result.txt", header=None).to_numpy()[-len(y) :, 0]
    reported = float(printed.split("[5] valid_1 l2 ")[1].split()[0])
    assert np.mean((predicted.astype(float) - y) ** 2) == pytest.approx(reported, rel=1e-5)


def test_a_continued_model_keeps_its_categories_on_any_device():
    X, y = table()
    early, late = as_pandas(X[X[:, 3] > 9]), as_pandas(X[X[:, 3] < 25])
    params = QUIET | {"preflight_ignore": ["cuda-too-many-bins", "cuda-category-bitset"]}
    earlier = train(params, lgb.Dataset(early, y[X[:, 3] > 9]), 5)
    labels = y[X[:, 3] < 25]
    ours = train(params, lgb.Dataset(late, labels), 1, init_model=earlier)
    fitted = Regressor(n_estimators=1, **params).fit(late, labels, init_model=earlier)
    stock = lgb.train(QUIET, lgb.Dataset(late, labels), 1, init_model=earlier)
    for model, keeps in ((ours, True), (fitted, True), (stock, False)):
        assert (
            np.array_equal(model.predict(early, num_iteration=5), earlier.predict(early)) == keeps
        )


def test_where_nothing_can_be_folded_back_the_run_is_refused_with_the_reason():
    X, y = table()
    with refused("cuda-too-many-bins", "keep_training_booster"):
        data = lgb.Dataset(X, y, categorical_feature=[1])
        train(QUIET | {"device": "cuda"}, data, keep_training_booster=True)


def reported_focal(scores, dataset):
    """A whole-array function of a Dataset, as that report has."""
    truth = np.eye(4)[dataset.get_label().astype(int)]
    shares = special.softmax(scores.reshape(len(truth), 4, order="F"), axis=-1)
    own = (shares * truth).sum(1, keepdims=True)
    slope = (1 - own) ** 2 - 2 * own * (1 - own) * np.log(own)
    return slope * (shares - truth), slope * shares * (1 - shares)


@pytest.mark.slow
def test_the_run_of_issue_6300_loses_no_category():
    params, X, y = reported_run(30_000)
    params |= {"objective": reported_focal}

    def data():
        return lgb.Dataset(X[:20_000], y[:20_000], categorical_feature=[0])

    findings = preflight(params, data())
    assert [f.code for f in findings if f.severity == "error"] == []
    assert "its 400 categories" in str([f.problem for f in findings])
    params |= {"device": "cpu"}
    ours, uncapped = train(params, data(), 40), lgb.train(params, data(), 40)
    saved = lgb.Booster(model_str=ours.model_to_string())
    assert set(saved.dump_model()["feature_infos"]["Column_0"]["values"]) == set(range(-1, 400))
    assert np.array_equal(saved.predict(X), ours.predict(X))
    losses = [
        log_loss(y[20_000:], special.softmax(model.predict(X[20_000:], raw_score=True), 1))
        for model in (saved, uncapped)
    ]
    assert losses[0] < 1.02 * losses[1]


def test_fields_that_were_set_later_and_values_that_lightgbm_takes_for_zero():
    X, y = table()
    X[1::3, 0], X[2::3, 0], history = 1e-50, 0, {}
    y = 100 + y + 5 * (X[:, 0] > 0)
    data = (
        lgb.Dataset(X, y * 0, free_raw_data=False, params=QUIET).construct().set_field("label", y)
    )
    model = train(QUIET, data, 20, [data], callbacks=[lgb.record_evaluation(history)])
    assert history["training"]["l2"][-1] == pytest.approx(np.mean((model.predict(X) - y) ** 2))


def test_a_custom_metric_gets_the_users_datasets_and_a_callback_cannot_add_one():
    X, y = table()
    data, seen = lgb.Dataset(X, y, categorical_feature=[1]), []
    valid = lgb.Dataset(X[:50], y[:50], reference=data)

    def feval(predicted, dataset):
        seen.append(dataset)
        return "least", np.nanmin(dataset.get_data()[:, 0]), False

    for _ in range(2):
        assert train(QUIET, data, 1, [data, valid], feval=feval).best_score["training"]["least"] < 0
    assert seen == [data, valid] * 2
    with refused("bad-call", "valid_sets"):
        train(QUIET, data, 1, callbacks=[lambda env: env.model.eval(lgb.Dataset(X, y), "new")])


@pytest.mark.parametrize("name", ["feature_contri", "feature_penalty"])
def test_a_callback_resets_an_option_for_each_of_the_users_features(name):
    X, y = table()
    data = lgb.Dataset(X, y, categorical_feature=[1, 3])
    shop_then_others = lgb.reset_parameter(**{name: [[0, 1, 0, 0]] * 2 + [[1, 0, 1, 1]] * 9})
    model = train(QUIET, data, 11, callbacks=[shop_then_others])
    first_rounds = model.feature_importance(iteration=2)
    assert (first_rounds > 0).tolist() == [False, True, False, False]
    assert (model.feature_importance() > first_rounds).tolist() == [True, False, True, True]
    assert "\n[feature_contri: 1,0,1,1]\n" in model.model_to_string()
