import inspect
from contextlib import nullcontext

import lightgbm as lgb
import numpy as np
import pytest
from sklearn.metrics import log_loss

from checkrail.core import PiecewiseLinear
from checkrail.lightgbm import cv, objective, train
from contract import PluginContract
from helpers import examples, refused

OURS = {"objective": "focal", "objective_params": {"gamma": 0}}


class TestContract(PluginContract):
    framework, preload = "lightgbm", "import lightgbm"


def assert_same_model(ours, stock, problem):
    np.testing.assert_allclose(ours.predict(problem.X), stock.predict(problem.X), atol=2e-6)


def test_the_signatures_are_lightgbms():
    for ours, stock in ((train, lgb.train), (cv, lgb.cv)):
        names = [
            n
            for n in inspect.signature(stock).parameters
            if n not in ("feature_name", "categorical_feature")
        ]
        assert list(inspect.signature(ours).parameters) == names


@pytest.mark.parametrize(
    "extra", [{}, {"boost_from_average": False}, {"min_gain_to_split": 1e9}], ids=str
)
@pytest.mark.parametrize("keep", [False, True])
def test_cross_entropy_gives_the_built_in_model_and_saves_it_for_stock(problem, extra, keep):
    stock = lgb.train(
        problem.params | extra | {"objective": problem.built_in}, problem.dataset(), 10
    )
    ours = train(problem.params | extra | OURS, problem.dataset(), 10, keep_training_booster=keep)
    assert_same_model(ours, stock, problem)
    assert_same_model(lgb.Booster(model_str=ours.model_to_string()), stock, problem)


def test_metrics_and_early_stopping_equal_the_built_in_ones(problem):
    metrics = (
        ["multi_logloss", "multi_error"]
        if problem.built_in == "multiclass"
        else ["binary", "auc", "binary_error", "rmse"]
    )
    shared = problem.params | {
        "metric": metrics,
        "early_stopping_round": 3,
        "first_metric_only": True,
        "eta": 0.4,
    }
    outcomes = []
    for function, named in ((train, OURS), (lgb.train, {"objective": problem.built_in})):
        history, data = {}, problem.dataset()
        booster = function(
            shared | named,
            data,
            valid_sets=[data, problem.held_out()],
            feval=lambda p, _: ("top", p.max(), False),
            callbacks=[lgb.record_evaluation(history)],
        )
        outcomes.append((booster, {(d, m): v for d in history for m, v in history[d].items()}))
    (ours, our_history), (stock, stock_history) = outcomes
    assert list(our_history) == list(stock_history)
    np.testing.assert_allclose(list(our_history.values()), list(stock_history.values()), atol=1e-5)
    assert 1 < ours.best_iteration == stock.best_iteration < 90
    assert_same_model(ours, stock, problem)


def test_stock_computes_log_loss_on_raw_scores(problem):
    name = "multi_logloss" if problem.built_in == "multiclass" else "binary_logloss"
    params = problem.params | {"objective": objective("focal"), "metric": name}
    ours, stock = (
        f(params, problem.dataset(), 5, [problem.held_out()]) for f in (train, lgb.train)
    )
    true = log_loss(
        problem.y[900:], ours.predict(problem.X[900:]), sample_weight=problem.weights[900:]
    )
    assert ours.best_score["valid_0"][name] == pytest.approx(true)
    assert stock.best_score["valid_0"][name] > 2 * true


def test_continued_training_equals_one_run_schedule_and_all(problem):
    params = problem.params | {
        "objective": "focal",
        "learning_rate": {"knots": [0, 9], "values": [0.3, 0.03]},
    }
    train(params, problem.dataset(), 4).save_model("first.txt")
    continued = train(params, problem.dataset(), 6, [problem.held_out()], init_model="first.txt")
    assert_same_model(continued, train(params, problem.dataset(), 10), problem)


def test_datasets_are_left_as_they_were_and_their_own_initial_score_is_kept(problem):
    data, valid = problem.dataset(), problem.held_out()
    first = train(problem.params | OURS, data, 3, [valid])
    assert data.get_init_score() is valid.get_init_score() is None
    assert_same_model(train(problem.params | OURS, data, 3, [valid]), first, problem)
    start = np.random.default_rng(0).normal(size=900 * problem.params["num_class"])
    ours = train(problem.params | OURS, problem.dataset(init_score=start), 3)
    assert_same_model(
        ours,
        lgb.train(
            problem.params | {"objective": problem.built_in}, problem.dataset(init_score=start), 3
        ),
        problem,
    )


def test_cv_equals_the_built_in_one(problem):
    options = {
        "num_boost_round": 5,
        "nfold": 3,
        "return_cvbooster": True,
        "eval_train_metric": True,
    }
    ours = cv(problem.params | OURS, problem.dataset(), **options)
    stock = lgb.cv(problem.params | {"objective": problem.built_in}, problem.dataset(), **options)
    for mine, theirs in zip(
        ours.pop("cvbooster").boosters, stock.pop("cvbooster").boosters, strict=True
    ):
        assert_same_model(mine, theirs, problem)
    assert list(ours) == list(stock)
    np.testing.assert_allclose(list(ours.values()), list(stock.values()), atol=1e-6)


@pytest.mark.parametrize(
    "extra",
    [{"boosting": "dart"}, {"linear_tree": True}, {"data_sample_strategy": "goss"}],
    ids=str,
)
def test_other_boosters_report_the_loss_of_the_model_that_they_return(problem, extra):
    booster = train(
        problem.params | extra | {"objective": "focal"}, problem.dataset(), 15, [problem.held_out()]
    )
    true = log_loss(
        problem.y[900:], booster.predict(problem.X[900:]), sample_weight=problem.weights[900:]
    )
    # LightGBM scores linear leaves on features that it has rounded to float32.
    tolerance = 1e-3 if "linear_tree" in extra else 1e-4
    assert list(booster.best_score["valid_0"].values()) == pytest.approx([true], rel=tolerance)


def test_patience_as_text_is_a_type_error_and_zero_turns_early_stopping_off(problem):
    def run(rounds):
        params = problem.params | OURS | {"early_stopping_round": rounds}
        return train(params, problem.dataset(), 3, [problem.held_out()])

    assert run(0).current_iteration() == 3
    with pytest.raises(TypeError, match="early_stopping_round"):
        run("None")


DART = {"boosting": "dart", "skip_drop": 0, "drop_rate": 1, "uniform_drop": True}


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("names", [None, ["held", "own"]])
def test_a_metric_on_the_training_set_leaves_a_dart_model_as_it_is(problem, names, continues):
    params = problem.params | {"objective": "focal"}
    earlier = train(params, problem.dataset(), 2) if continues else None
    plain = train(params | DART, problem.dataset(), 8, init_model=earlier)
    own = problem.dataset()
    watched = train(params | DART, own, 8, [problem.held_out(), own], names, init_model=earlier)
    assert_same_model(watched, plain, problem)
    assert list(watched.best_score) == (names or ["valid_0", "training"])[::-1]
    true = log_loss(
        problem.y[:900], plain.predict(problem.X[:900]), sample_weight=problem.weights[:900]
    )
    (found,) = next(iter(watched.best_score.values())).values()
    assert found == pytest.approx(true, rel=1e-4)


def test_stock_spoils_such_a_dart_model_and_a_bare_function_is_kept_from_it():
    X, y = np.arange(300.0)[:, None], np.arange(300.0)
    params = DART | {"objective": lambda s, d: (s - d.get_label(), np.ones_like(s))}
    params["boost_from_average"] = False

    def predictions(run, is_watched):
        own, feval = lgb.Dataset(X, y), lambda scores, _: ("mean", scores.mean(), True)
        return run(params | {"verbosity": -1}, own, 8, [own] * is_watched, feval=feval).predict(X)

    right = predictions(lgb.train, False)
    np.testing.assert_allclose(predictions(lgb.train, True), -right)
    np.testing.assert_allclose(predictions(train, True), right)


@pytest.mark.parametrize("boosting", ["dart", "gbdt"])
@pytest.mark.parametrize("name", ["focal", "binary"])
def test_a_kept_booster_is_refused_just_when_eval_train_would_change_it(name, boosting):
    X, y = np.arange(300.0)[:, None], np.arange(300) // 150
    params = DART | {"objective": name, "boosting": boosting, "verbosity": -1}
    is_refused = name == "focal" and boosting == "dart"
    if is_refused:
        with refused("dart-kept-booster"):
            train(params, lgb.Dataset(X, y), 8, keep_training_booster=True)
        params["preflight_ignore"] = "dart-kept-booster"
    booster = train(params, lgb.Dataset(X, y), 8, keep_training_booster=True)
    before = booster.predict(X)
    booster.eval_train(lambda scores, _: ("mean", scores.mean(), True))
    assert np.array_equal(booster.predict(X), before) != is_refused


@pytest.mark.parametrize(
    "schedule",
    [
        PiecewiseLinear([0, 2], [0.3, 0.1]),
        {"name": "PiecewiseLinear", "knots": [0, 2], "values": [0.3, 0.1]},
    ],
)
def test_built_in_objectives_pass_through_with_a_schedule(problem, schedule):
    params = problem.params | {"objective": problem.built_in}
    stock = lgb.train(
        params,
        problem.dataset(),
        4,
        callbacks=[lgb.reset_parameter(learning_rate=[0.3, 0.2, 0.1, 0.1])],
    )
    assert_same_model(train(params | {"eta": schedule}, problem.dataset(), 4), stock, problem)


def test_conflicts_come_together(problem):
    params = {
        "objective": "focal",
        "boosting": "rf",
        "learning_rate": {"knots": [0, 9], "values": [0.1, 0]},
    }
    with refused("bad-option", "values[1]", "above 0", "boosting") as caught:
        train(params, problem.dataset())
    assert len(caught.value.findings) == 2
    with refused("bad-option", "poisson"):
        train(problem.params | {"objective": "focal", "metric": "poisson"}, problem.dataset())
    with refused("bad-option", "Did you mean 'focal'"):
        train({"objective": "focall"}, problem.dataset())
    with refused("bad-option", "would be ignored"):
        train({"objective": "binary", "objective_params": {"gamma": 2}}, problem.dataset())


def test_data_that_cannot_be_split(problem):
    with refused("no-usable-feature", "min_data_in_leaf"):
        train(problem.params | OURS | {"min_data_in_leaf": 800}, problem.dataset())


def test_options_that_a_custom_objective_ignores_are_refused(problem):
    params = problem.params | OURS | {"neg_bagging": 0.5, "scale_pos_weight": 1.0}
    with refused("option-unused") as caught:
        train(params, problem.dataset(), 1)
    assert [finding.place for finding in caught.value.findings] == ["neg_bagging_fraction"]


@pytest.mark.parametrize("problem", [2], indirect=True)
@pytest.mark.parametrize("option", [{"is_unbalance": True}, {"scale_pos_weight": 3}])
def test_the_options_for_rare_classes_raise_recall_as_in_stock(problem, option):
    def recall(run, params):
        booster = run(problem.params | params, problem.dataset(), 30)
        return (booster.predict(problem.X[900:])[problem.y[900:] == 1] > 0.5).mean()

    stock = recall(lgb.train, {"objective": "binary", **option})
    assert recall(train, OURS | option) == pytest.approx(stock, abs=0.03)
    assert recall(train, OURS) < stock - 0.03


@pytest.mark.parametrize(
    "code", examples("docs/lightgbm.md", "python"), ids=["own", "named", "outputs", "loss"]
)
def test_the_manuals_examples(code):
    assert "assert" in code
    exec(code, {})


def test_an_alias_that_loses_is_reported(problem, caplog, recwarn):
    params = {**problem.params, "objective": "focal", "n_iter": 6, "num_iterations": 2}
    assert train(params, problem.dataset()).current_iteration() == 2
    assert "n_iter" in caplog.text + str([str(each.message) for each in recwarn])


@pytest.mark.parametrize(
    ("name", "labels", "is_sound"),
    [
        ("binary", [0, 1], True),
        ("binary", [-1, 1], True),
        ("binary", [1, 2], False),
        ("binary", [0, 1, 2], False),
        ("binary", [0, 0.3, 0.9], False),
        ("multiclass", [0.5, 1.5, 2.5], False),
    ],
)
def test_labels_that_a_built_in_objective_would_merge_are_refused(name, labels, is_sound):
    y = np.resize(labels, 300)
    params = {"objective": name, "num_class": 1 if name == "binary" else 3, "verbosity": -1}
    with nullcontext() if is_sound else refused("label-class"):
        assert train(params, lgb.Dataset(y[:, None], y), 3).num_trees() == 3


@pytest.mark.parametrize(
    "option", [{"metric": "mapee"}, {"subsample": 0.5}, {"is_unbalance": True}]
)
@pytest.mark.parametrize("problem", [2], indirect=True)
def test_what_a_built_in_objective_would_ignore_is_refused(problem, option):
    params = problem.params | {"objective": "l2"}
    plain, stock = (lgb.train(given, problem.dataset(), 3) for given in (params, params | option))
    np.testing.assert_array_equal(stock.predict(problem.X), plain.predict(problem.X))
    with refused("option-unused"):
        train(params | option, problem.dataset(), 3, valid_sets=[problem.held_out()])
