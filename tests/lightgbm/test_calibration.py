from pathlib import Path

import lightgbm as lgb
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from checkrail.lightgbm import Classifier, cv, train
from helpers import cli, refused

DISTORTING = {"objective": "focal", "objective_params": {"gamma": 3, "alpha": "balanced"}}
TRAIN, VALID, TEST = slice(6000), slice(6000, 10000), slice(10000, None)


@pytest.fixture(params=[2, 3])
def table(request):
    """Rows whose true probabilities are known."""
    rng, classes = np.random.default_rng(0), request.param
    X = rng.normal(size=(14000, 3))
    logits = X[:, :classes] - 2 * np.arange(classes)
    y, truth = (logits + rng.gumbel(size=logits.shape)).argmax(1), softmax(logits, 1)
    params = {"num_class": classes if classes > 2 else 1, "num_leaves": 4, "verbosity": -1}
    return X, y, truth if classes > 2 else truth[:, 1], params


def fit(table, rounds=60, **more):
    X, y, _, params = table
    arguments = {key: more.pop(key) for key in ("init_model", "callbacks") if key in more}
    data, valid = (lgb.Dataset(X[rows], y[rows]) for rows in (TRAIN, VALID))
    return train(params | more, data, rounds, [valid], **arguments)


@pytest.mark.parametrize(
    "more",
    [
        DISTORTING,
        {**DISTORTING, "linear_tree": True},
        {**DISTORTING, "boosting": "dart"},
        {"learning_rate": 0.1, "is_unbalance": True, "sigmoid": 2},
    ],
    ids=["focal", "linear", "dart", "built-in"],
)
def test_stock_lightgbm_predicts_calibrated_probabilities_from_the_file(table, more):
    X, _, truth, params = table
    more = {"objective": "ova" if params["num_class"] > 1 else "binary", **more}
    fit(table, **more, calibrate=True).save_model("m.txt")
    before = np.abs(fit(table, **more).predict(X[TEST]) - truth[TEST]).mean()
    after = np.abs(lgb.Booster(model_file="m.txt").predict(X[TEST]) - truth[TEST]).mean()
    assert after < 0.04
    assert after < before / 2


def test_a_forest_takes_the_bias_in_every_round(table):
    X, y, _, params = table
    name = "multiclass" if params["num_class"] > 1 else "binary"
    forest = {"objective": name, "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}
    before, after = (fit(table, 9, **forest, calibrate=on).predict(X[VALID]) for on in (0, 1))
    assert log_loss(y[VALID], after) < log_loss(y[VALID], before)
    share = np.bincount(y[VALID]) / 4000
    np.testing.assert_allclose(after.mean(0), share if after.ndim > 1 else share[1], atol=1e-3)


def test_it_is_fitted_to_the_best_round(table):
    X, stop = table[0], [lgb.early_stopping(3, verbose=False)]
    more = {**DISTORTING, "calibrate": True, "learning_rate": 1}
    stopped = fit(table, 200, **more, callbacks=stop)
    assert stopped.best_iteration < 190
    expected = fit(table, stopped.best_iteration, **more).predict(X)
    np.testing.assert_allclose(stopped.predict(X), expected, atol=1e-6)


def test_a_calibrated_model_continues_as_it_was_trained(table):
    more = {**DISTORTING, "calibrate": True}
    continued = fit(table, 5, **more, init_model=fit(table, 5, **more))
    expected = fit(table, 10, **more).predict(table[0])
    np.testing.assert_allclose(continued.predict(table[0]), expected, atol=1e-5)


def test_the_classifier_and_the_command_line_agree_with_train(table):
    X, y, _, params = table
    expected = fit(table, 10, **DISTORTING, calibrate=True).predict(X)
    model = Classifier(**DISTORTING, num_leaves=4, n_estimators=10, calibrate=True, verbosity=-1)
    found = model.fit(X[TRAIN], y[TRAIN], eval_set=[(X[VALID], y[VALID])]).predict_proba(X)
    np.testing.assert_allclose(found if expected.ndim > 1 else found[:, 1], expected, atol=1e-5)
    for name, rows in (("t.csv", TRAIN), ("v.csv", VALID)):
        np.savetxt(name, np.c_[y, X][rows], delimiter=",")
    Path("run.yaml").write_text(str(params | DISTORTING | {"data": "t.csv", "calibrate": True}))
    assert "needs validation data" in cli("lightgbm", "train", "run.yaml").output
    assert cli("lightgbm", "train", "run.yaml", "valid=v.csv", "num_trees=10").exit_code == 0
    found = lgb.Booster(model_file="LightGBM_model.txt").predict(X)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_what_cannot_be_calibrated_is_refused_before_training(table):
    X, y, _, params = table
    params = params | DISTORTING | {"calibrate": True}
    data = lgb.Dataset(X, y, free_raw_data=False)
    for valid in ([], [data]):
        with refused("bad-option", "needs validation data"):
            train(params, data, 1, valid)
    with refused("bad-option", "needs validation data"):
        Classifier(**DISTORTING, calibrate=True).fit(X, y)
    with refused("bad-option", "no validation row of the classes [1"):
        train(params, data, 1, [lgb.Dataset(X[y == 0], y[y == 0])])
    with refused("bad-option", "free_raw_data=False"):
        train(params, data, 1, [lgb.Dataset(X, y, reference=data).construct()])
    with refused("bad-option", "Use it with train"):
        cv(params, data, 1)
    with refused("bad-option", "predicts probabilities"):
        train({"objective": "l2", "calibrate": True}, data, 1)
