"""An objective and a metric that were written for stock LightGBM, unchanged."""

import pickle
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pytest
from scipy.special import expit, softmax

from checkrail.lightgbm import ChunkedObjective, Regressor, cv, objective, preflight, train
from helpers import cli, refused

QUIET = {"verbosity": -1, "num_threads": 1}


def log_loss(preds, dataset):
    labels, weights = dataset.get_label().astype(int), dataset.get_weight()
    assert preds.dtype == np.float64
    if preds.ndim == 1:
        p = expit(preds)
        return (p - labels) * weights, p * (1 - p) * weights
    p, weights = softmax(preds, 1), weights[:, None]
    return (p - np.eye(p.shape[1])[labels]) * weights, p * (1 - p) * weights


def flattened(order):
    return lambda preds, dataset: [part.ravel(order) for part in log_loss(preds, dataset)]


def squared_error(preds, dataset):
    return preds - dataset.get_label(), np.ones_like(preds)


@pytest.mark.parametrize("fobj", [log_loss, flattened("F")], ids=["shaped", "flat"])
@pytest.mark.parametrize("options", [{}, {"chunk_rows": 70, "threads": 2}])
def test_stock_training_gives_the_model_of_the_bare_function(problem, fobj, options):
    bare, chunked = (
        lgb.train({**problem.params, "objective": each}, problem.dataset(), 8).predict(problem.X)
        for each in (fobj, ChunkedObjective.from_fobj(fobj, **options))
    )
    np.testing.assert_array_equal(chunked, bare)


def test_it_can_be_pickled(problem):
    copy = pickle.loads(pickle.dumps(ChunkedObjective.from_fobj(log_loss, chunk_rows=99)))
    data, scores = problem.dataset().construct(), np.zeros((900, 4))
    np.testing.assert_allclose(copy(scores, data), log_loss(scores, data), rtol=1e-6)


def test_its_metric_gets_raw_scores(problem):
    seen = []

    def feval(preds, dataset):
        seen.append(preds.copy())
        return "mine", 0.0, False

    chunked = ChunkedObjective.from_fobj(log_loss, probabilities=True)
    params = {**problem.params, "objective": chunked}
    booster = train(params, problem.dataset(), 4, [problem.held_out()], feval=feval)
    np.testing.assert_allclose(seen[-1], booster.predict(problem.X[900:], raw_score=True))
    assert booster.predict(problem.X).min() > 0


def test_a_metric_that_may_expect_raw_scores_is_told(problem, caplog):
    params = {**problem.params, "objective": objective("focal")}
    train(params, problem.dataset(), 1, feval=lambda preds, data: ("mine", 0, False))
    assert "[feval-probabilities]" in caplog.text


def test_a_bare_function_can_be_as_in_stock(problem):
    params = {**problem.params, "objective": log_loss, "boost_from_average": False}
    stock = lgb.train(params, problem.dataset(), 3)
    ours = train(params | {"objective_params": {"link": "identity"}}, problem.dataset(), 3)
    np.testing.assert_array_equal(ours.predict(problem.X), stock.predict(problem.X))


def test_a_function_of_a_dataset_is_pointed_to_from_fobj(problem):
    with refused("bad-call", "from_fobj"):
        train({**problem.params, "objective": ChunkedObjective(log_loss)}, problem.dataset(), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda **o: ChunkedObjective(lambda s, y: (s - y + y.mean(), np.ones_like(s)), **o),
        lambda **o: ChunkedObjective(lambda s, y: (s - s.mean() - y, np.ones_like(s)), **o),
        lambda **o: ChunkedObjective.from_fobj(
            lambda s, d: ((s - d.get_label()) / d.num_data(), np.ones_like(s)), **o
        ),
    ],
    ids=["labels", "scores", "rows"],
)
def test_a_function_of_all_rows_is_refused_where_it_would_be_cut(make):
    labels = (np.arange(5000) > 4990).astype(np.float32)
    with refused("not-row-wise", "assume_row_wise"):
        make(chunk_rows=1000).derivatives(np.zeros(5000), labels)
    for allowed in (make(chunk_rows=5000), make(chunk_rows=1000, assume_row_wise=True)):
        assert allowed.derivatives(np.zeros(5000), labels)[0].shape == (5000,)


def test_a_function_that_cannot_be_cut_says_so_once_and_gets_all_rows(caplog):
    labels = np.linspace(0, 1, 100_000, dtype=np.float32)
    whole = ChunkedObjective.from_fobj(lambda s, d: (s - labels, np.ones_like(s)))
    for _ in range(2):
        gradient, _ = whole.derivatives(np.zeros(len(labels)), labels)
        np.testing.assert_array_equal(gradient, -labels)
    assert caplog.text.count("[no-chunks]") == 1


def test_a_function_that_holds_values_for_every_row_is_refused():
    weights = np.linspace(1, 2, 5000)
    chunked = ChunkedObjective.from_fobj(lambda s, d: (s * weights, weights), chunk_rows=1000)
    with refused("not-row-wise", "fails on a part"):
        chunked.derivatives(np.zeros(5000), np.zeros(5000))


@pytest.mark.parametrize("problem", [4], indirect=True)
def test_results_flattened_row_by_row_are_refused(problem):
    with refused("objective-order", "order='F'"):
        chunked = ChunkedObjective.from_fobj(flattened("C"))
        train({**problem.params, "objective": chunked}, problem.dataset(), 1)
    with refused("objective-order", "order='F'"):
        train({**problem.params, "objective": flattened("C")}, problem.dataset(), 1)


@pytest.mark.parametrize("fobj", [squared_error, ChunkedObjective.from_fobj(squared_error)])
def test_any_objective_starts_from_its_best_constant(problem, fobj):
    X, y = problem.X, 100 + problem.X[:, 0]
    params = {**QUIET, "objective": fobj, "metric": "l2"}
    stock = lgb.train({**params, "objective": "l2"}, lgb.Dataset(X, y), 5).predict(X)
    np.testing.assert_allclose(train(params, lgb.Dataset(X, y), 5).predict(X), stock, atol=1e-4)
    ours, theirs = (
        run(each, lgb.Dataset(X, y), 3, stratified=False)["valid l2-mean"]
        for run, each in ((cv, params), (lgb.cv, {**params, "objective": "l2"}))
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_the_regressor_is_lightgbms_with_the_same_loss(problem):
    X, y, shared = problem.X, 100 + problem.X[:, 0], {"n_estimators": 5, **QUIET}
    chunked = ChunkedObjective(lambda scores, y: (scores - y, np.ones_like(y)))
    ours = Regressor(objective=chunked, **shared)
    stock = lgb.LGBMRegressor(**shared).fit(X, y, problem.weights)
    np.testing.assert_allclose(ours.fit(X, y, problem.weights).predict(X), stock.predict(X), 1e-5)


def test_a_config_names_functions_beside_it_and_a_model_imports_nothing(problem):
    Path("project").mkdir()
    Path("project/beside_config.py").write_text(
        "import numpy as np\n"
        "def fobj(preds, data): return preds - data.get_label(), np.ones_like(preds)\n"
        "def feval(preds, data): return 'mine', np.abs(preds - data.get_label()).mean(), False\n"
    )
    Path("project/run.yaml").write_text(
        "objective: beside_config:fobj\nfeval: beside_config:feval\n"
        "data: t.csv\nvalid: t.csv\nnum_iterations: 3\noutput_model: m.txt\nverbosity: -1\n"
    )
    np.savetxt("t.csv", np.c_[problem.y, problem.X], delimiter=",")
    result = cli("lightgbm", "train", "project/run.yaml")
    assert "valid_1 mine" in result.output
    stock = lgb.train({**QUIET, "objective": "l2"}, lgb.Dataset(problem.X, problem.y), 3)
    ours = lgb.Booster(model_file="m.txt")
    np.testing.assert_allclose(ours.predict(problem.X), stock.predict(problem.X), atol=1e-6)
    with refused("bad-option", "beside_config:fobj", "Give that objective again"):
        train(QUIET, problem.dataset(), 1, init_model="m.txt")


@pytest.mark.parametrize("name", ["no_such_module:fobj", "json:no_such_name", "math:pi"])
def test_a_name_that_is_no_function_is_refused(problem, name):
    with refused("bad-option", name):
        train({**QUIET, "objective": name}, problem.dataset(), 1)


def test_a_metric_that_nobody_asked_for_does_not_stop_training(problem):
    def best(run):
        rising = iter(range(1000))
        return run(
            {**problem.params, "objective": objective("focal"), "learning_rate": 1},
            problem.dataset(),
            40,
            [problem.held_out()],
            feval=lambda preds, data: ("mine", next(rising), True),
            callbacks=[lgb.early_stopping(3, verbose=False)],
        ).best_iteration

    assert best(train) == best(lgb.train) == 40


def test_a_kept_booster_evaluates_probabilities(problem):
    def results(name, **more):
        params = {**problem.params, "objective": name, **more}
        kept = train(params, problem.dataset(), 5, [problem.held_out()], keep_training_booster=True)
        return {r[1]: r[2] for r in kept.eval_valid(lambda p, data: ("least", p.min(), False))}

    ours = results("focal", objective_params={"gamma": 0})
    assert ours == pytest.approx(results(problem.built_in), rel=1e-4)


@pytest.mark.parametrize(("metric", "ignored"), [("l2", True), ("quantile", False)])
def test_an_option_of_built_in_objectives_is_reported_unless_a_metric_reads_it(
    problem, metric, ignored
):
    params = {**QUIET, "objective": squared_error, "alpha": 0.5, "metric": metric}
    codes = [finding.code for finding in preflight(params, problem.dataset())]
    assert codes == ["option-unused"] * ignored
