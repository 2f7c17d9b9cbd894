"""A user's own loss trains as the built-in one does, through every entry and wrapper."""

import copy
import pickle

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

from checkrail.core import CheckrailError
from checkrail.lightgbm import ChunkedObjective, Classifier, train
from entries import ENTRIES, FIT, HELD, QUIET, fit, task, wrapped
from helpers import refused
from own_losses import LOSSES, METRICS, OPTIONS, binary, l1, l2

pytestmark = pytest.mark.filterwarnings("ignore:The argument 'eval_set' is deprecated")
each_entry = pytest.mark.parametrize("entry", ENTRIES)
WRAPPERS = ("bare", "from_fobj", "chunked", "sklearn")
WEIGHTS = np.random.default_rng(1).uniform(0.2, 3, 1200)
CLASSIFIERS = ("binary", "multiclass")
FRAMES = {
    "numpy": lambda X: X,
    "pandas": lambda X: pd.DataFrame(X, columns=list("abcd")),
    "arrow": lambda X: pa.table(dict(zip("abcd", X.T, strict=True))),
    "polars": lambda X: pl.DataFrame(X, schema=list("abcd")),
}
# LightGBM's estimators take the other two from 4.7 on.
if tuple(map(int, lgb.__version__.split(".")[:2])) < (4, 7):
    del FRAMES["arrow"], FRAMES["polars"]


def own(loss, wrapper="chunked", entry="train", **options):
    params = wrapped(LOSSES[loss], wrapper, entry, **OPTIONS[loss], **options)
    return params | {"metric": METRICS[loss]} | ({"num_class": 3} if loss == "multiclass" else {})


def stocks_metric(name, booster, loss, X, y, weights):
    """What the built-in objective's own metric says of a model's scores."""
    scores = booster.predict(X[HELD], raw_score=True)
    params = QUIET | {"objective": loss, "metric": name, "num_class": scores.size // 300}
    weight = None if weights is None else weights[HELD]
    data = lgb.Dataset(np.zeros((300, 1)), y[HELD], weight=weight, init_score=scores, params=params)
    return lgb.Booster(params | {"is_provide_training_metric": True}, data).eval_train()[0][2]


@each_entry
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("loss", ["l2", "binary", "multiclass", "tweedie"])
def test_a_smooth_loss_gives_the_built_in_model(loss, wrapper, entry):
    X, y = task(loss)
    params = own(loss, wrapper, entry)
    ours, metrics = fit(entry, params, X, y, WEIGHTS, classes=loss in CLASSIFIERS)
    built_in = {key: params[key] for key in params.keys() & {"metric", "num_class"}}
    stock, expected = fit("train", built_in | {"objective": loss}, X, y, WEIGHTS)
    np.testing.assert_allclose(ours.predict(X), stock.predict(X), rtol=1e-4, atol=1e-5)
    assert metrics[METRICS[loss]] == pytest.approx(expected[METRICS[loss]], rel=1e-5)


@each_entry
@pytest.mark.parametrize("more", [{}, {"bagging_fraction": 0.6, "bagging_freq": 1}], ids=len)
@pytest.mark.parametrize("loss", ["l1", "quantile", "huber"])
def test_refitted_leaves_do_as_well_as_the_built_in_ones(loss, more, entry):
    X, y = task(loss)
    _, ours = fit(entry, own(loss) | more, X, y, WEIGHTS, 60)
    _, stock = fit("train", {"objective": loss} | more, X, y, WEIGHTS, 60)
    _, plain = fit(entry, own(loss, refit_leaves=False) | more, X, y, WEIGHTS, 60)
    # On 900 rows, either one is up to a tenth ahead by chance.
    assert ours[loss] < 1.15 * stock[loss]
    assert ours[loss] < plain[loss] / 2


def test_each_leaf_gets_the_median_of_its_rows_also_where_it_is_sampled():
    rng = np.random.default_rng(0)
    X = rng.integers(4, size=(40_000, 1))
    y = 100.0 * X[:, 0] ** 2 + rng.exponential(size=40_000)
    params = QUIET | {"objective": ChunkedObjective(l1), "learning_rate": 1}
    found = train(params, lgb.Dataset(X, y), 4).predict(np.arange(4)[:, None])
    np.testing.assert_allclose(found, 100 * np.arange(4) ** 2 + np.log(2), atol=0.1)


@pytest.mark.parametrize("loss", [torch.nn.HuberLoss, torch.nn.L1Loss])
def test_a_torch_loss_with_no_curvature_trains(loss):
    X, y = task("l1")
    params = {"objective": ChunkedObjective.from_loss(loss(reduction="none")), "metric": "l1"}
    assert (
        fit("train", params, X, y)[1]["l1"] < 1.1 * fit("train", {"objective": "l1"}, X, y)[1]["l1"]
    )


@pytest.mark.parametrize("entry", ENTRIES[:2])
def test_several_outputs_may_be_quantiles(entry):
    def pinball(scores, labels):
        return (scores >= labels[:, None]) - np.array([0.1, 0.5, 0.9]), np.ones_like(scores)

    X, y = task("quantile")
    booster, _ = fit(
        entry, {"objective": ChunkedObjective(pinball), "num_class": 3}, X, y, None, 40
    )
    below = (y[FIT, None] < booster.predict(X[FIT])).mean(0)
    np.testing.assert_allclose(below, [0.1, 0.5, 0.9], atol=0.03)


@pytest.mark.parametrize(
    "name", "l1 l2 rmse quantile huber fair mape poisson gamma gamma_deviance tweedie".split()
)
def test_each_metric_on_predictions_is_lightgbms(name):
    X, y = task("poisson")
    booster, metrics = fit("train", own("poisson") | {"metric": name}, X, y + 1, WEIGHTS, 3)
    expected = stocks_metric(name, booster, "poisson", X, y + 1, WEIGHTS)
    assert metrics[name] == pytest.approx(expected, rel=1e-5)


@each_entry
@pytest.mark.parametrize("option", [{"is_unbalance": True}, {"scale_pos_weight": 4}], ids=len)
def test_the_options_for_a_rare_class_count_or_are_refused(entry, option):
    X, y = task("binary")
    start = {"boost_from_average": False} | option
    ours, _ = fit(entry, own("binary") | start, X, y, classes=True)
    stock, _ = fit("train", {"objective": "binary"} | start, X, y)
    assert ours.predict(X).mean() == pytest.approx(stock.predict(X).mean(), abs=0.01)
    with refused("option-unused"):
        fit(entry, own("l2") | option, *task("l2"))


@pytest.mark.parametrize("source", ["dataset", "closure", "nowhere"])
def test_weights_count_exactly_once(source):
    X, y = task("l2")
    held = WEIGHTS[FIT] if source == "closure" else 1

    def fobj(preds, data):
        weights = data.get_weight() if source == "dataset" else held
        return (preds - data.get_label()) * weights, np.ones_like(preds) * weights

    ours, stock = (fit("train", {"objective": o}, X, y, WEIGHTS)[0] for o in (fobj, "l2"))
    np.testing.assert_allclose(ours.predict(X), stock.predict(X), rtol=1e-6)


def test_class_weight_counts_for_a_function_that_takes_no_weights():
    X, y = task("binary")
    shared = QUIET | {"class_weight": "balanced", "n_estimators": 9}
    ours = Classifier(**wrapped(binary, "bare", "estimator"), **shared).fit(X, y)
    stock = lgb.LGBMClassifier(**shared).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), stock.predict_proba(X), atol=1e-5)
    assert ours.predict(X).tolist() == stock.predict(X).tolist()


@each_entry
def test_a_link_that_cannot_be_told_is_asked_for_only_where_it_is_needed(entry):
    X, y = task("binary")
    assert fit(entry, wrapped(l2, "chunked", entry), X, y)[0].predict(X).mean() < 0.5
    with refused("metric-on-raw-scores", "link"):
        fit(entry, wrapped(l2, "chunked", entry) | {"metric": "binary_logloss"}, X, y)
    with refused("link-unknown"):
        fit("estimator", wrapped(l2, "chunked", entry), X, y, classes=True)


@each_entry
@pytest.mark.parametrize("wrapper", ["bare", "chunked"])
@pytest.mark.parametrize(
    ("function", "code"),
    [
        (lambda s, y: (s * np.nan, np.ones_like(s)), "objective-not-finite"),
        (lambda s, y: (s - y, np.zeros_like(s)), "hessian-zero"),
        (lambda s, y: (s - y, -np.ones_like(s)), "hessian-zero"),
        (lambda a, b: (b - a, np.ones_like(a)), "objective-climbs"),
    ],
)
def test_a_function_that_would_learn_nothing_is_refused(function, code, wrapper, entry):
    with refused(code):
        fit(entry, wrapped(function, wrapper, entry), *task("l2"))


def test_what_cannot_be_cut_runs_whole_and_its_count_of_rounds_is_true():
    rng = np.random.default_rng(0)
    X, exposure = rng.normal(size=(80_000, 2)), rng.uniform(0.1, 1, 80_000)
    data, rows = lgb.Dataset(X, rng.poisson(exposure * np.exp(X[:, 0] / 2))), []
    data.exposure = exposure

    def counting(preds, dataset):
        rows.append(len(preds))
        return preds - dataset.get_label(), np.ones_like(preds)

    def with_exposure(preds, dataset):
        mean = np.exp(preds) * dataset.exposure
        return mean - dataset.get_label(), mean

    train(QUIET | {"objective": ChunkedObjective.from_fobj(counting)}, data, 3)
    assert rows == [80_000] * 3
    booster = train(QUIET | {"objective": ChunkedObjective.from_fobj(with_exposure)}, data, 20)
    assert np.corrcoef(booster.predict(X), X[:, 0])[0, 1] > 0.9


@each_entry
@pytest.mark.parametrize(
    "option", [{"boosting_type": "dart"}, {"linear_tree": True}, {"mc": [1, 0, 0, 0]}], ids=str
)
def test_what_cannot_work_with_refitted_leaves_is_refused(entry, option):
    with refused("bad-option", "refit_leaves=False"):
        fit(entry, own("l1") | option, *task("l1"))


def test_bagging_by_query_is_refused():
    X, y = task("l2")
    params = QUIET | own("l2", by_group=False) | {"bagging_by_query": True}
    with refused("option-unused", "bagging_by_query"):
        train(params, lgb.Dataset(X, y, group=[20] * 60))


@each_entry
@pytest.mark.parametrize("more", [{}, {"linear_tree": True}], ids=len)
@pytest.mark.parametrize("loss", ["binary", "poisson"])
def test_a_callback_holds_a_model_that_predicts_as_the_finished_one(entry, loss, more):
    (X, y), kept = task(loss), []

    def keep(env):
        model = env.model.boosters[0] if entry == "cv" else env.model
        model.save_model("m.txt")
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        kept[:] = model, *copies, lgb.Booster(model_file="m.txt")
        kept.append(model.predict(X))

    params = own(loss) | more
    booster, _ = fit(entry, params, X, y, rounds=4, callbacks=[keep], classes=loss == "binary")
    for predictions in (kept.pop(), *(model.predict(X) for model in kept)):
        np.testing.assert_allclose(predictions, booster.predict(X))


@pytest.mark.parametrize("more", [{}, {"early_stopping_round": 2, "learning_rate": 1}], ids=len)
def test_a_tracker_around_lightgbms_train_gets_the_finished_model(monkeypatch, more):
    stock_train, logged = lgb.train, []

    def tracked(*arguments, **options):
        booster = stock_train(*arguments, **options)
        logged.append(booster.model_to_string())
        return booster

    # MLflow's autolog replaces the function in this way.
    tracked.__wrapped__ = stock_train
    monkeypatch.setattr(lgb, "train", tracked)
    X, y = task("binary")
    booster, _ = fit("train", own("binary") | more | {"calibrate": True}, X, y)
    assert (booster.num_trees() < 20) == bool(more)
    np.testing.assert_array_equal(lgb.Booster(model_str=logged[0]).predict(X), booster.predict(X))


@pytest.mark.parametrize("loss", ["l1", "poisson", "binary", "multiclass"])
def test_a_saved_model_converts_to_onnx(loss):
    import onnxmltools
    import onnxruntime
    from onnxmltools.convert.common.data_types import FloatTensorType

    X, y = task(loss)
    X = X.astype(np.float32)
    fit("train", own(loss), X, y, rounds=5)[0].save_model("m.txt")
    booster, options = lgb.Booster(model_file="m.txt"), {"zipmap": False}
    graph = onnxmltools.convert_lightgbm(
        booster, initial_types=[("X", FloatTensorType([None, 4]))], **options
    )
    found = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"X": X})[-1]
    expected = booster.predict(X).reshape(len(X), -1)
    np.testing.assert_allclose(found[:, -expected.shape[1] :], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", sorted(FRAMES.keys() - {"numpy"}))
def test_named_columns_are_matched_or_refused(kind):
    X, y = task("binary")
    frame, turned = FRAMES[kind](X), FRAMES["pandas"](X)[list("dcba")]
    turned = {"arrow": pa.Table.from_pandas, "polars": pl.from_pandas}.get(kind, lambda f: f)(
        turned
    )
    model = Classifier(objective="focal", n_estimators=5, **QUIET)
    model.fit(frame, y, eval_set=[(frame, y.copy()), (turned, y)])
    assert model.evals_result_["valid_0"] == model.evals_result_["valid_1"]
    np.testing.assert_array_equal(model.predict_proba(turned), model.predict_proba(frame))
    with refused("column-order", "lacks"):
        model.predict(FRAMES["pandas"](X).rename(columns={"a": "z"}))
    data = lgb.Dataset(frame, y)
    # In the second run, the training data is already binned.
    for _ in range(2):
        valid = [data.create_valid(frame, y), data.create_valid(turned, y), lgb.Dataset(turned, y)]
        scores = train({**QUIET, "objective": "focal"}, data, 5, valid).best_score
        assert scores["valid_0"] == scores["valid_1"] == scores["valid_2"]
        assert valid[1].data is turned


@settings(max_examples=120)
@given(
    st.sampled_from(sorted(LOSSES)),
    st.sampled_from(WRAPPERS),
    st.sampled_from(sorted(FRAMES)),
    st.sampled_from([None, WEIGHTS]),
    st.sampled_from(
        [
            {},
            {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0},
            {"data_sample_strategy": "goss", "learning_rate": 0.3},
            {"bagging_fraction": 0.7, "bagging_freq": 1, "feature_fraction": 0.8},
            {"linear_tree": True, "linear_lambda": 1},
        ]
    ),
    st.sampled_from([(HELD,), (FIT, HELD)]),
)
def test_any_set_up_is_refused_or_true(loss, wrapper, frame, weights, boosting, watched):
    X, y = task(loss)
    predictions = {}
    for entry in ENTRIES:
        params = own(loss, wrapper, entry) | boosting
        options = {"rounds": 6, "classes": loss in CLASSIFIERS}
        try:
            booster, metrics = fit(
                entry, params, FRAMES[frame](X), y, weights, watched=watched, **options
            )
        except CheckrailError as refusal:
            may_refuse = "boosting_type" in boosting or "linear_tree" in boosting
            predictions[entry] = None if may_refuse and refusal.findings else refusal
            continue
        true = stocks_metric(METRICS[loss], booster, loss, X, y, weights)
        assert metrics[METRICS[loss]] == pytest.approx(true, rel=1e-3)
        predictions[entry] = booster.predict(X)
        saved = lgb.Booster(model_str=booster.model_to_string())
        np.testing.assert_array_equal(saved.predict(X), predictions[entry])
        if entry != "cv":
            unwatched, _ = fit(entry, params, FRAMES[frame](X), y, weights, watched=(), **options)
            np.testing.assert_array_equal(unwatched.predict(X), predictions[entry])
    found = [each for each in predictions.values() if each is not None]
    for other in found:
        np.testing.assert_allclose(other, found[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("first", ["own", "built-in"])
def test_a_continued_model_keeps_its_link(first):
    X, y = task("poisson")
    params = own("poisson") if first == "own" else {"objective": "poisson"}
    earlier, _ = fit("train", params, X, y)
    again = QUIET | {"objective": ChunkedObjective(LOSSES["poisson"])}
    booster = train(again, lgb.Dataset(X, y), 5, init_model=earlier)
    assert booster.predict(X).mean() == pytest.approx(y.mean(), rel=0.05)


def test_derivatives_by_finite_differences_get_the_precision_that_they_need():
    def numeric(scores, labels, step=1e-5):
        below, at, above = (
            np.logaddexp(0, s) - labels * s for s in (scores - step, scores, scores + step)
        )
        return (above - below) / (2 * step), (above - 2 * at + below) / step**2

    X, y = task("binary")
    ours, stock = (
        fit("train", {"objective": o}, X, y)[0] for o in (ChunkedObjective(numeric), "binary")
    )
    np.testing.assert_allclose(ours.predict(X), stock.predict(X), atol=0.01)


def focal(scores, labels):
    sign = 2 * labels - 1
    p = expit(sign * scores)
    return sign * (1 - p) ** 2 * (2 * p * np.log(p) + p - 1), p * (1 - p)


@pytest.mark.parametrize(
    ("function", "is_logit"),
    [
        (focal, True),
        (lambda s, y: ((expit(s) - y) * (1 + 4 * y), np.ones_like(s)), True),
        (lambda s, y: (expit(2 * s) - y, np.ones_like(s)), False),
        (lambda s, y: ((1 - 2 * y) * np.exp((1 - 2 * y) * s), np.ones_like(s)), False),
        (lambda s, y: ((1 - 2 * y) * ((2 * y - 1) * s < 1), np.ones_like(s)), False),
    ],
    ids=["focal", "weighted", "steeper", "exponential", "hinge"],
)
def test_only_logits_are_taken_for_logits(function, is_logit):
    X, y = task("binary")
    booster, _ = fit("train", {"objective": ChunkedObjective(function)}, X, y, rounds=2)
    raw = booster.predict(X, raw_score=True)
    np.testing.assert_allclose(booster.predict(X), expit(raw) if is_logit else raw)


def test_a_function_for_lightgbm_3s_flat_scores_is_refused():
    def flat(preds, data):
        p = softmax(preds.reshape(3, -1).T, 1)
        return (p - np.eye(3)[data.get_label().astype(int)]).T.ravel(), (p * (1 - p)).T.ravel()

    with refused("objective-order", "take out the reshape"):
        fit("train", {"objective": flat, "num_class": 3}, *task("multiclass"))


def test_labels_on_which_the_loss_has_no_minimum_are_refused():
    X, y = task("binary")
    for labels in (y + 1, 2 * y - 1):
        with refused("label-class", "no minimum"):
            fit("train", {"objective": ChunkedObjective(binary)}, X, labels)


def test_no_metric_is_computed_on_the_logarithms_of_predictions():
    params = {"objective": ChunkedObjective(LOSSES["poisson"]), "metric": "l2"}
    with refused("metric-on-raw-scores", "link"):
        fit("train", params, *task("poisson"))


def test_a_function_with_a_memory_and_columns_for_results_trains():
    class Momentum:
        velocity = 0

        def __call__(self, preds, data):
            self.velocity = (self.velocity + preds - data.get_label()) / 2
            return self.velocity[:, None], np.ones((len(preds), 1))

    X, y = task("l2")
    assert fit("train", {"objective": Momentum(), "metric": "l1"}, X, y, rounds=60)[1]["l1"] < 40


@each_entry
@pytest.mark.parametrize("loss", ["l2", "l1", "huber", "quantile"])
def test_the_link_log_is_refused_for_a_loss_on_the_labels_own_scale(loss, entry):
    with refused("bad-option", "link", "exp(label)"):
        fit(entry, wrapped(LOSSES[loss], "chunked", entry, link="log"), *task("poisson"))


def test_the_link_log_is_taken_for_squared_error_on_logarithms():
    X, y = task("l2")
    on_logs = ChunkedObjective.from_formula(lambda s, y: (s - np.log(y)) ** 2, link="log")
    booster = fit("train", {"objective": on_logs}, X, y)[0]
    assert booster.predict(X).mean() == pytest.approx(y.mean(), rel=0.02)
