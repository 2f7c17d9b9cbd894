import json
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from checkrail.lightgbm import ChunkedObjective, train
from checkrail.lightgbm.models.record import record_in
from helpers import RELEASED, cli, unpickled
from stored_losses import log_cosh

MODEL = RELEASED / "lightgbm/model.txt"
EXPECTED = json.loads((RELEASED / "lightgbm/expected.json").read_text())
ROWS = np.array(EXPECTED["rows"])
X = np.column_stack([np.arange(90.0) % 30, np.arange(90.0) % 7])
Y = (X[:, 0] // 10).astype(int)


def test_a_model_predicts_in_stock_lightgbm_and_on_the_command_line():
    stock = lgb.Booster(model_file=MODEL).predict(ROWS)
    np.testing.assert_allclose(stock, EXPECTED["model"], atol=1e-6)
    np.savetxt("rows.csv", ROWS, delimiter=",")
    cli("lightgbm", "predict", f"input_model={MODEL}", "data=rows.csv", "output_result=p.tsv")
    np.testing.assert_allclose(np.loadtxt("p.tsv"), EXPECTED["model"], atol=1e-6)


def test_a_model_continues_as_an_unbroken_run():
    params = {"objective": "focal", "objective_params": {"gamma": 1.5}, "num_class": 3}
    params |= {"num_leaves": 3, "min_data_in_leaf": 5, "verbosity": -1}
    continued = train(params, lgb.Dataset(X, Y), 2, init_model=MODEL)
    unbroken = train(params, lgb.Dataset(X, Y), 4)
    np.testing.assert_allclose(continued.predict(X), unbroken.predict(X), atol=1e-5)


def test_a_pickled_classifier_predicts_and_fits_again():
    model = unpickled("lightgbm/classifier.pickle")
    assert model.predict(ROWS).tolist() == ["a", "b", "c"]
    for each in (model, clone(model).fit(X, Y)):
        np.testing.assert_allclose(each.predict_proba(ROWS), EXPECTED["classifier"], atol=1e-6)


@pytest.mark.parametrize("name", EXPECTED["derivatives"])
def test_a_pickled_objective_gives_the_same_derivatives(name):
    objective = unpickled("lightgbm/objectives.pickle")[name]
    derivatives = objective.derivatives(EXPECTED["scores"], [0, 1, 2])
    np.testing.assert_allclose(derivatives, EXPECTED["derivatives"][name], atol=1e-6)


def test_a_record_of_format_1_keeps_its_classes_categories_and_objective():
    model = RELEASED / "lightgbm/record_1.txt"
    Path("rows.csv").write_text("shop,x\nsouth,1\nnorth,15\nsouth,28\n")
    cli("lightgbm", "predict", f"input_model={model}", "data=rows.csv", "output_result=p.tsv")
    predicted = pd.read_csv("p.tsv", sep="\t")
    assert predicted.idxmax(axis=1).tolist() == ["ant", "bee", "cat"]
    stock = lgb.Booster(model_file=model).predict([[1, 1], [15, 0], [28, 1]])
    np.testing.assert_allclose(predicted, stock, atol=1e-6)
    rows = np.column_stack([X[:, 0], X[:, 1] % 2])
    continued = train({"verbosity": -1}, lgb.Dataset(rows, Y), 1, init_model=model)
    assert record_in(continued.model_to_string())["options"]["gamma"] == 1.5


# Each later release has a folder, with the same names in it.
each_release = pytest.mark.parametrize("release", ["ab15f94", "0.2.0"])
CLASSES = ["ant", "bee", "cat"]


def stored(release, name):
    return RELEASED / "lightgbm" / release / name


def expected_of(release):
    return json.loads(stored(release, "expected.json").read_text())


@each_release
def test_a_releases_command_line_model_predicts_and_continues(release):
    model, expected = stored(release, "model.txt"), expected_of(release)
    Path("rows.csv").write_text("shop,x\nsouth,1\nnorth,15\nsouth,28\n")
    cli("lightgbm", "predict", f"input_model={model}", "data=rows.csv", "output_result=p.tsv")
    predicted = pd.read_csv("p.tsv", sep="\t")
    assert list(predicted) == CLASSES
    np.testing.assert_allclose(predicted, expected["model"], atol=1e-6)
    rows = np.column_stack([X[:, 0], X[:, 1] % 2])
    continued = train({"verbosity": -1}, lgb.Dataset(rows, Y), 1, init_model=model)
    assert continued.current_iteration() == 3
    assert record_in(continued.model_to_string())["options"]["gamma"] == 1.5


@each_release
def test_a_releases_classifier_predicts_and_fits_again(release):
    model, expected = unpickled(f"lightgbm/{release}/classifier.pickle"), expected_of(release)
    rows = np.array(expected["rows"])
    assert model.predict(rows).tolist() == CLASSES
    for each in (model, clone(model).fit(X, Y)):
        np.testing.assert_allclose(each.predict_proba(rows), expected["classifier"], atol=1e-6)


@each_release
def test_a_releases_regressor_predicts_and_fits_again(release):
    model, expected = unpickled(f"lightgbm/{release}/regressor.pickle"), expected_of(release)
    np.testing.assert_allclose(model.predict(np.array(expected["rows"])), expected["regressor"])
    labels = X[:, 0] / 2 + 100
    assert clone(model).set_params(n_estimators=50).fit(X, labels).score(X, labels) > 0.9


@each_release
def test_a_releases_objectives_give_the_same_derivatives(release):
    objectives, expected = unpickled(f"lightgbm/{release}/objectives.pickle"), expected_of(release)
    assert objectives.keys() == expected["derivatives"].keys()
    for name, objective in objectives.items():
        derivatives = objective.derivatives(expected["scores"], [0, 1, 2])
        np.testing.assert_allclose(derivatives, expected["derivatives"][name], atol=1e-6)


def test_a_snapshot_resumes_with_its_own_parameters():
    expected = expected_of("0.2.0")
    snapshot = stored("0.2.0", "snapshot.txt")
    resumed = train({"verbosity": -1}, lgb.Dataset(X, Y), 2, init_model=snapshot)
    np.testing.assert_allclose(resumed.predict(expected["rows"]), expected["resumed"], atol=1e-5)


def test_a_formulas_model_predicts_and_knows_its_formula(caplog):
    model, expected = stored("0.2.0", "formula.txt"), expected_of("0.2.0")
    predicted = lgb.Booster(model_file=model).predict(expected["rows"])
    np.testing.assert_allclose(predicted, expected["formula"])
    params = {"objective": ChunkedObjective.from_formula(log_cosh), "verbosity": -1}
    continued = train(params, lgb.Dataset(X, X[:, 0] / 2 + 100), 1, init_model=model)
    assert continued.current_iteration() == 3
    assert "objective-replaced" not in caplog.text


def test_a_cured_model_predicts_from_the_users_columns():
    expected = expected_of("0.2.0")
    rows = np.array(expected["cured_rows"], float)
    np.savetxt("rows.csv", rows, delimiter=",")
    model = stored("0.2.0", "cured.txt")
    np.testing.assert_allclose(lgb.Booster(model_file=model).predict(rows), expected["cured"])
    cli("lightgbm", "predict", f"input_model={model}", "data=rows.csv", "output_result=p.tsv")
    np.testing.assert_allclose(np.loadtxt("p.tsv"), expected["cured"])
