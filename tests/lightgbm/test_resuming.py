"""Snapshots, signals, and what a model file records of its objective."""

import signal
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

from checkrail.lightgbm import Classifier, Regressor, train
from checkrail.lightgbm.models.links import Link
from checkrail.lightgbm.models.model_text import with_link
from helpers import python, refused

FOCAL = {"objective": "focal", "objective_params": {"gamma": 1, "alpha": "balanced"}}


def same(first, second, X):
    np.testing.assert_allclose(first.predict(X), second.predict(X), atol=1e-6)


@pytest.mark.parametrize("rate", [0.1, {"knots": [0, 11], "values": [0.3, 0.05]}])
def test_a_snapshot_is_a_whole_model_and_resumes_as_the_unbroken_run(problem, rate):
    params = {**problem.params, **FOCAL, "learning_rate": rate}
    whole = train({**params, "snapshot_freq": 5, "output_model": "m"}, problem.dataset(), 12)
    assert {path.name for path in Path().glob("m.*")} == {"m.snapshot_iter_5", "m.snapshot_iter_10"}
    snapshot = lgb.Booster(model_file="m.snapshot_iter_5")
    np.testing.assert_array_equal(snapshot.predict(problem.X), whole.predict(problem.X, 0, 5))
    same(train(params, problem.dataset(), 7, init_model="m.snapshot_iter_5"), whole, problem.X)


def test_a_model_that_a_callback_saved_resumes_as_the_unbroken_run(problem):
    def save(env):
        if env.iteration == 3:
            env.model.save_model("saved.txt")

    params = {**problem.params, **FOCAL}
    whole = train(params, problem.dataset(), 9, callbacks=[save])
    same(train(params, problem.dataset(), 5, init_model="saved.txt"), whole, problem.X)


def test_the_estimators_write_snapshots(problem):
    model = Classifier(**FOCAL, n_estimators=4, snapshot_freq=4, output_model="m", verbosity=-1)
    model.fit(problem.X, problem.y)
    same(lgb.Booster(model_file="m.snapshot_iter_4"), model.booster_, problem.X)


def test_a_random_run_is_not_resumed_in_silence(problem):
    params = {**problem.params, **FOCAL, "feature_fraction": 0.5}
    train({**params, "snapshot_freq": 2, "output_model": "m"}, problem.dataset(), 2)
    with refused("resume-differs", "feature_fraction", "preflight_ignore"):
        train(params, problem.dataset(), 2, init_model="m.snapshot_iter_2")
    params["preflight_ignore"] = ["resume-differs"]
    assert train(params, problem.dataset(), 2, init_model="m.snapshot_iter_2").num_trees() >= 4


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_saves_the_rounds_so_far(problem, kind):
    np.savez("data", X=problem.X, y=problem.y)
    params = {**problem.params, **FOCAL, "output_model": "m"}
    printed = python(
        f"""
        import os, signal, lightgbm, numpy as np
        from checkrail.lightgbm import train
        signal.signal(signal.SIGINT, signal.default_int_handler)
        data = np.load("data.npz")
        stop = lambda env: env.iteration == 2 and os.kill(os.getpid(), {int(kind)})
        train({params}, lightgbm.Dataset(data["X"], data["y"]), 50, callbacks=[stop])
        """,
        status=-kind,
    )
    assert "input_model=m.snapshot_iter_3 num_iterations=47" in printed
    expected = train(params, lgb.Dataset(problem.X, problem.y), 3)
    same(lgb.Booster(model_file="m.snapshot_iter_3"), expected, problem.X)


def test_the_signal_handlers_are_put_back(problem):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    train({**problem.params, **FOCAL, "output_model": "m"}, problem.dataset(), 1)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


def test_the_objective_outlives_saving_by_stock_lightgbm(problem, capfd):
    params = {**problem.params, **FOCAL}
    whole = train(params, problem.dataset(), 8)
    train(params, problem.dataset(), 4).save_model("first.txt")
    lgb.Booster(model_file="first.txt").save_model("again.txt")
    assert "Warning" not in capfd.readouterr().out
    same(train(problem.params, problem.dataset(), 4, init_model="again.txt"), whole, problem.X)
    for booster in (whole, lgb.Booster(model_file="again.txt")):
        same(train({**booster.params, "num_iterations": 8}, problem.dataset()), whole, problem.X)


def test_refitting_does_not_fall_back_to_log_loss(problem):
    booster = train({**problem.params, **FOCAL}, problem.dataset(), 2)
    booster.save_model("m.txt")
    for each in (booster, lgb.Booster(model_file="m.txt")):
        with pytest.raises(lgb.basic.LightGBMError, match=r"objective|non-multiclass"):
            each.refit(problem.X, problem.y)


def test_going_on_with_another_objective_is_reported(problem, caplog):
    first = train({**problem.params, **FOCAL}, problem.dataset(), 2)
    train({**problem.params, "objective": problem.built_in}, problem.dataset(), 1, init_model=first)
    assert "focal(alpha=balanced, gamma=1.0" in caplog.text
    assert "[objective-replaced]" in caplog.text
    with refused("objective-changed", "gamma=1.0", "gamma=2.0"):
        train({**problem.params, "objective": "focal"}, problem.dataset(), 1, init_model=first)


def test_short_runs_with_sampling_do_not_repeat_their_draws(problem):
    params = {**problem.params, **FOCAL, "feature_fraction": 0.13}
    booster = None
    for _ in range(8):
        booster = train(params, problem.dataset(), 1, init_model=booster)
    assert (booster.feature_importance() > 0).sum() > booster.num_model_per_iteration()


@pytest.mark.parametrize(("damage", "words"), [("%3A2", "Upgrade"), ("%3A", "damaged")])
def test_a_record_that_cannot_be_read_is_refused(problem, damage, words):
    text = train({**problem.params, **FOCAL}, problem.dataset(), 1).model_to_string()
    Path("m.txt").write_text(text.replace("format%22%3A1", f"format%22{damage}"))
    with refused("bad-model", words):
        train(problem.params, problem.dataset(), 1, init_model="m.txt")


def test_an_edit_that_matches_nothing_is_an_error():
    with refused("bad-model"):
        with_link("tree\nversion=v9\n", Link("logit", 1))


def test_a_frame_with_moved_columns_is_refused(problem):
    frame, params = pd.DataFrame(problem.X, columns=list("abcdefgh")), {**problem.params, **FOCAL}
    first = train(params, lgb.Dataset(frame, problem.y), 1)
    moved = lgb.Dataset(frame[list("bacdefgh")], problem.y)
    with refused("column-order", "['b', 'a']"):
        train(params, moved, 1, init_model=first)
    data = lgb.Dataset(frame, problem.y)
    binned = lgb.Dataset(frame[list("bacdefgh")], problem.y, reference=data, free_raw_data=False)
    with refused("column-order", "valid_sets[0]"):
        train(params, data, 1, [binned.construct()])


@pytest.mark.parametrize(
    "loss", [{"objective": "binary", "sigmoid": 2}, {"objective": "quantile", "alpha": 0.2}]
)
@pytest.mark.parametrize("problem", [2], indirect=True)
def test_a_built_in_loss_goes_on_unless_another_is_named(problem, loss):
    whole = train(problem.params | loss, problem.dataset(), 6)
    first = train(problem.params | loss, problem.dataset(), 3)
    parts = train(problem.params, problem.dataset(), 3, init_model=first)
    np.testing.assert_allclose(parts.predict(problem.X), whole.predict(problem.X), atol=1e-6)


def test_a_snapshot_brings_the_parameters_of_its_run(problem):
    rates = {"name": "PiecewiseLinear", "knots": [0, 6], "values": [0.5, 0.1]}
    params = {**problem.params, **FOCAL, "eta": rates, "lambda_l2": 3, "snapshot_freq": 3}
    whole = train(params, problem.dataset(), 6)
    snapshot = "LightGBM_model.txt.snapshot_iter_3"
    parts = train({"verbosity": -1}, problem.dataset(), 3, init_model=snapshot)
    np.testing.assert_allclose(parts.predict(problem.X), whole.predict(problem.X), atol=1e-6)
    train(params | {"feature_fraction": 0.5}, problem.dataset(), 3)
    with refused("resume-differs"):
        train({}, problem.dataset(), 3, init_model=snapshot)


def test_no_default_takes_the_place_of_a_models_loss(problem):
    def squared(scores, data):
        return scores - data.get_label(), np.ones_like(scores)

    own = lgb.train({"objective": squared, "verbosity": -1}, problem.dataset(), 2)
    with refused("bad-option", "trained with a function"):
        train({}, problem.dataset(), 1, init_model=own)
    first = Regressor(objective="quantile", n_estimators=2, verbosity=-1).fit(problem.X, problem.y)
    with refused("objective-changed", "quantile"):
        Regressor(verbosity=-1).fit(problem.X, problem.y, init_model=first)
