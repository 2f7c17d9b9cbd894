import inspect
import pickle
from contextlib import suppress

import dask.array as da
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import shap
from distributed import Client, LocalCluster
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

from checkrail.lightgbm import (
    ChunkedObjective,
    Classifier,
    DaskClassifier,
    Regressor,
    objective,
    train,
)
from helpers import python, refused
from own_losses import LOSSES

SMALL = {"num_leaves": 8, "verbosity": -1, "n_jobs": 1}


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize(
    "named",
    [
        {"objective": "focal", "objective_params": {"gamma": 0}},
        {"objective": objective("cross_entropy")},
        {},
    ],
)
def test_it_equals_lgbmclassifier(problem, named, class_weight):
    labels = np.array(list("dcba"))[problem.y]
    ours, stock = (
        kind(**SMALL, **options, learning_rate=0.4, class_weight=class_weight).fit(
            problem.X[:900],
            labels[:900],
            sample_weight=problem.weights[:900],
            eval_set=[(problem.X[900:], labels[900:])],
            eval_metric=["error", lambda y, p: ("top", p.max(), False)],
            callbacks=[lgb.early_stopping(3, first_metric_only=True, verbose=False)],
        )
        for kind, options in ((Classifier, named), (lgb.LGBMClassifier, {}))
    )
    ours = pickle.loads(pickle.dumps(ours))
    np.testing.assert_allclose(
        ours.predict_proba(problem.X), stock.predict_proba(problem.X), atol=1e-5
    )
    assert ours.predict(problem.X).tolist() == stock.predict(problem.X).tolist()
    assert ours.best_iteration_ == stock.best_iteration_ < 90
    assert dict(ours.best_score_["valid_0"]) == pytest.approx(
        dict(stock.best_score_["valid_0"]), abs=1e-5
    )


def test_it_can_be_searched_refitted_and_scheduled(problem):
    options = {"objective": "focal", "learning_rate": {"knots": [0, 5], "values": [0.3, 0.1]}}
    grid = {"objective_params": [{"gamma": 1}, {"gamma": 3}]}
    best = (
        GridSearchCV(Classifier(**SMALL, **options, n_estimators=5), grid, cv=2)
        .fit(problem.X, problem.y)
        .best_estimator_
    )
    expected = train(
        problem.params | options | {"objective_params": best.objective_params},
        lgb.Dataset(problem.X, problem.y),
        5,
    )
    for model in (best.fit(problem.X, problem.y), clone(best).fit(problem.X, problem.y)):
        np.testing.assert_allclose(model.booster_.predict(problem.X), expected.predict(problem.X))


@pytest.fixture(scope="module")
def client():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.slow
def test_two_dask_workers_train_the_built_in_model(problem, client):
    # The workers get different shares of the classes.
    order = np.argsort(problem.y + np.random.default_rng(0).normal(0, 3, 1200))
    workers = list(client.nthreads())

    def spread(values):
        halves = [
            da.from_array(half, -1).persist(workers=[w])
            for half, w in zip(np.split(values[order], 2), workers, strict=True)
        ]
        return da.concatenate(halves)

    # Each feature is binned by one worker or the other, so both must see all of its values.
    X, y = spread(problem.X.round().clip(-1, 1)), spread(problem.y)
    shared = {"client": client, "n_estimators": 5, "num_leaves": 8, "verbosity": -1, "time_out": 1}
    ours = DaskClassifier(**shared, objective="focal", objective_params={"gamma": 0}).fit(X, y)
    stock = lgb.DaskLGBMClassifier(**shared).fit(X, y)
    assert "[num_machines: 2]" in ours.booster_.model_to_string()
    np.testing.assert_allclose(
        ours.predict_proba(X).compute(), stock.predict_proba(X).compute(), atol=1e-5
    )
    assert (
        ours.to_local().predict(problem.X).tolist() == stock.to_local().predict(problem.X).tolist()
    )


def squared_error(scores, labels):
    return scores - labels, np.ones_like(scores)


def passed_checks(estimator):
    if "on_fail" in inspect.signature(check_estimator).parameters:
        results = check_estimator(estimator, on_fail=None, on_skip=None)
        return {result["check_name"] for result in results if result["status"] == "passed"}
    passed = set()
    for instance, check in check_estimator(estimator, generate_only=True):
        with suppress(Exception):
            check(instance)
            passed.add(check.func.__name__)
    return passed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (Classifier(), lgb.LGBMClassifier()),
        (Classifier(objective="focal", objective_params={"gamma": 1}), lgb.LGBMClassifier()),
        (Regressor(), lgb.LGBMRegressor()),
        (
            Regressor(objective=ChunkedObjective(squared_error)),
            lgb.LGBMRegressor(),
        ),
    ],
    ids=["classifier", "focal", "regressor", "own loss"],
)
@pytest.mark.slow
def test_every_scikit_learn_check_that_lightgbm_passes(ours, stock):
    expected = passed_checks(stock.set_params(n_estimators=20, **SMALL))
    assert len(expected) > 30
    assert not expected - passed_checks(ours.set_params(n_estimators=20, **SMALL))


def test_a_grid_search_reaches_the_objectives_options(problem):
    model = Classifier(objective="focal", n_estimators=5, **SMALL)
    grid = {"objective_params__gamma": [0, 1, 5]}
    search = GridSearchCV(model, grid, cv=2, scoring="neg_log_loss").fit(problem.X, problem.y)
    assert len(set(search.cv_results_["mean_test_score"])) == 3
    with refused("bad-option", "objective__gamma"):
        model.set_params(objective__gamma=1)


def test_alpha_is_read_by_key(problem):
    labels = np.array(list("dcba"))[problem.y]
    by_label = 1 / pd.Series(labels).value_counts(normalize=True)
    models = [
        Classifier(objective="focal", objective_params={"alpha": alpha}, n_estimators=3, **SMALL)
        for alpha in (by_label.sort_index().tolist(), by_label, by_label.to_dict())
    ]
    expected, *found = (m.fit(problem.X, labels).predict_proba(problem.X) for m in models)
    np.testing.assert_array_equal(found, [expected, expected])


def test_thirty_rows_fit_as_in_stock(problem):
    X, y = problem.X[:30], problem.y[:30]
    ours = Classifier(objective="focal", objective_params={"gamma": 0}, **SMALL).fit(X, y)
    stock = lgb.LGBMClassifier(**SMALL).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), stock.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("problem", [2], indirect=True)
def test_shap_explains_probabilities(problem):
    X = problem.X[:20]
    model = Classifier(objective="focal", n_estimators=5, **SMALL).fit(problem.X, problem.y)
    assert {"focal": 1, "binary": 2}[model.objective] == 1
    model.booster_.save_model("m.txt")
    for explained in (model.booster_, lgb.Booster(model_file="m.txt")):
        explainer = shap.TreeExplainer(explained, X, model_output="probability")
        total = explainer.expected_value + explainer.shap_values(X).sum(1)
        np.testing.assert_allclose(total, model.predict_proba(X)[:, 1], atol=1e-5)


@pytest.mark.slow
def test_what_cannot_work_across_workers_is_refused(problem, client):
    X, y = da.from_array(problem.X, (600, -1)), da.from_array(problem.y, 600)
    shared = {"client": client, "n_estimators": 2, "verbosity": -1, "time_out": 1}
    own = ChunkedObjective(LOSSES[problem.built_in], refit_leaves=True)
    workers = list(client.nthreads())
    X, y = (
        da.concatenate([a.blocks[n].persist(workers=[workers[n]]) for n in range(2)])
        for a in (X, y)
    )
    with refused("bad-option", "several machines"):
        DaskClassifier(**shared, objective=own).fit(X, y)


@pytest.mark.slow
def test_without_dask_the_refusal_names_the_extra():
    program = """
        import sys
        sys.modules["dask"] = sys.modules["distributed"] = None
        from checkrail.lightgbm import Classifier
        from checkrail.lightgbm import DaskClassifier
    """
    assert "Install checkrail with the extra [dask]." in python(program, status=1)
