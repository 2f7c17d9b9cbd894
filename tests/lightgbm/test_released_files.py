import json
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from checkrail.lightgbm import train
from checkrail.lightgbm.models.record import record_in
from helpers import RELEASED, cli, unpickled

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
