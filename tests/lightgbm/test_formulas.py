"""A loss for one row: its derivatives on each back end, its refusals, and its training."""

import math
import pickle
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn.datasets import load_diabetes

from checkrail.lightgbm import ChunkedObjective, Classifier, Regressor, cv, train
from checkrail.lightgbm.autograd import Differentiated
from checkrail.lightgbm.derivatives import fused
from formulas import FORMULAS, focal, log_loss, pseudo_huber, rows_for, tweedie
from helpers import cli, python, refused

from_formula = ChunkedObjective.from_formula
QUIET = {"verbosity": -1, "num_threads": 1}


def exact(formula, **options):
    made = from_formula(formula, hessian="exact", **options)
    made.needs_hessian = False
    return made


def by_torch(case, scores, labels):
    function = Differentiated(case.in_torch, exact=True, classes=False, swapped=False)
    return np.array(
        [part.numpy() for part in function(torch.tensor(scores), torch.tensor(labels).double())]
    )


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("back_end", ["numpy", "numba", "torch"])
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), reach=st.sampled_from([0.01, 0.1, 1]))
def test_derivatives_are_torchs(name, back_end, seed, reach):
    case = FORMULAS[name]
    scores, labels = rows_for(case, 700, case.reach * reach, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "LEAST_SCORES", 1 if back_end == "numba" else 2**40)
        made = exact(case.formula, device="cpu" if back_end == "torch" else None)
        found = made.derivatives(scores, labels)
    np.testing.assert_allclose(found, by_torch(case, scores, labels), rtol=1e-6, atol=1e-7)


ON_TRITON = """
    import numpy as np, torch
    from checkrail.lightgbm.autograd import Differentiated
    from checkrail.lightgbm.formula import Formula
    from checkrail.lightgbm.formulas import cuda_kernel
    from formulas import FORMULAS, rows_for
    for name, case in FORMULAS.items():
        formula, labels = Formula(case.formula, "exact", False), rows_for(case, 700)[1]
        program = formula.traced(case.outputs, labels).program
        if not all(step.op in cuda_kernel.SPELLING for step in program.steps):
            print("unfused:", name)
            continue
"""
SUPPORT = {"PYTHONPATH": str(Path(__file__).parents[1] / "support")}


@pytest.mark.slow
def test_the_cuda_kernel_gives_torchs_derivatives_in_tritons_interpreter():
    check = """
        for seed, reach in enumerate([0.01, 0.1, 1]):
            scores, labels = map(torch.tensor, rows_for(case, 700, case.reach * reach, seed))
            found = cuda_kernel.run(program, scores.reshape(700, -1).T, labels)
            wanted = Differentiated(case.in_torch, True, False, False)(scores, labels.double())
            wanted = torch.cat([part.reshape(700, -1).T for part in wanted])
            torch.testing.assert_close(found.double(), wanted, rtol=1e-6, atol=1e-7)
        print("equal:", name)
    """
    printed = python(ON_TRITON + check, variables=SUPPORT | {"TRITON_INTERPRET": "1"})
    assert (printed.count("equal:"), printed.count("unfused:")) == (len(FORMULAS) - 1, 1)


@pytest.mark.slow
def test_the_cuda_kernel_compiles_for_a_card():
    check = """
        import triton
        from triton.backends.compiler import GPUTarget
        types = dict(scores="*fp64", labels="*fp64", constants="*fp64", results="*fp32", rows="i32")
        source = triton.compiler.ASTSource(cuda_kernel.kernel(program), types)
        built = triton.compile(source, GPUTarget("cuda", 90, 32)).asm
        print("kernels:", built["ptx"].count(".entry"), len(built["cubin"]) > 0)
    """
    printed = python(ON_TRITON + check, variables=SUPPORT | {"TRITON_CACHE_DIR": "triton"})
    assert printed.count("kernels: 1 True") == len(FORMULAS) - 1


def test_the_kernel_depends_on_neither_chunks_nor_threads_and_names_a_bad_row(monkeypatch):
    scores, labels = rows_for(FORMULAS["focal"], 5000, 5)
    weights = np.random.default_rng(0).random(5000, np.float32)
    by_numpy = np.array(from_formula(focal).derivatives(scores, labels, weights))
    monkeypatch.setattr(fused, "LEAST_SCORES", 1)
    whole = np.array(from_formula(focal).derivatives(scores, labels, weights))
    np.testing.assert_allclose(whole, by_numpy, rtol=1e-6, atol=1e-12)
    parts = from_formula(focal, chunk_rows=701, threads=3)
    assert np.array_equal(parts.derivatives(scores, labels, weights), whole)
    scores[4000, 1] = np.nan
    with refused("objective-not-finite", "row 4000"):
        parts.derivatives(scores, labels)


@pytest.mark.parametrize(
    ("formula", "label", "expected"),
    [
        (FORMULAS["log loss with corners"].formula, 1, (-0.5, 0.25)),
        (lambda s, y: np.maximum(s, 0) - s * y + np.log1p(np.exp(-abs(s))), 0, (0.5, 0.25)),
        (lambda s, y: abs(s - y) ** 1.5, 0, (0, 0)),
        (lambda s, y: np.sqrt((s - y) ** 2), 0, (0, 0)),
        (lambda s, y: (s - y) ** 0 + abs(s - y) ** 2.0, 0, (0, 2)),
        (lambda s, y: np.where(s > 1, np.log(s), s * s), 0, (0, 2)),
        (lambda s, y: np.log(np.cosh(s - y)), 1e6, (-1, 0)),
    ],
)
def test_corners_and_powers_of_zero(formula, label, expected):
    found = exact(formula).derivatives(np.zeros(1), [label])
    assert np.ravel(found) == pytest.approx(expected, abs=1e-9)


def with_an_if(score, label):
    if score > label:
        return score - label
    return label - score


@pytest.mark.parametrize(
    ("formula", "outputs", "words"),
    [
        (with_an_if, 1, ["'if score > label:'", "np.where"]),
        (lambda s, y: max(s - y, 0), 1, ["max(s - y, 0)", "np.maximum"]),
        (lambda s, y: np.mean((s - y) ** 2), 1, ["np.mean((s", "one row"]),
        (lambda s, y: ((s - y) ** 2).sum() / len(y), 1, ["sum over rows"]),
        (lambda s, y: s[:, 0] ** 2, 3, ["score[k]"]),
        (lambda s, y: np.exp(s).sum(axis=1), 3, ["sum over rows"]),
        (lambda s, y: math.exp(s) - y * s, 1, ["np.exp for math.exp"]),
        (lambda s, y: special.logsumexp(s) - s[y], 3, ["special.logsumexp", "np.exp and np.sum"]),
        (lambda s, y: s[y], 1, ["num_class"]),
        (lambda s, y: (s - y) ** 2, 3, ["3 values", "np.sum"]),
        (lambda s, y: (s - y, 1), 1, ["not its derivatives"]),
        (lambda s, y: special.i0(s), 1, ["cannot call i0"]),
        (lambda s, y: y * y, 1, ["does not depend"]),
        (lambda s, y: (s - y + np.random.default_rng().random()) ** 2, 1, ["random"]),
        (lambda s, y: s * s if y > 1 else -s, 1, ["if y > 1", "there is a label 0.5"]),
    ],
)
def test_what_cannot_be_traced_is_refused(formula, outputs, words):
    data = lgb.Dataset(np.arange(90.0)[:, None], np.arange(90) % 3 / 2)
    with refused("not-a-formula", *words):
        train({"objective": from_formula(formula), "num_class": outputs, **QUIET}, data)


def test_a_score_outside_the_loss_is_refused_although_it_has_a_slope():
    with refused("objective-not-finite", "row 1"):
        from_formula(lambda s, y: s - y * np.log(s)).derivatives([1.0, -1], [2, 2])


def test_a_value_that_changes_between_rounds_is_followed():
    scale = [1.0]
    made = from_formula(lambda s, y: scale[0] * (s - y) ** 2)
    assert made.derivatives([1.0], [0])[0] == 2
    scale[0] = 3.0
    assert made.derivatives([1.0], [0])[0] == 6


def test_a_hundred_classes():
    scores = np.random.default_rng(0).normal(size=(50, 100))
    found = exact(lambda s, y: focal(s, y, 0)).derivatives(scores, np.arange(50))
    np.testing.assert_allclose(found[0], special.softmax(scores, 1) - np.eye(100)[:50], atol=1e-7)


def test_cross_entropy_trains_the_built_in_model_and_reports_its_loss(problem):
    formula = log_loss if problem.built_in == "binary" else lambda s, y: focal(s, y, 0)
    histories, models = ({}, {}), []
    for chosen, history in zip((from_formula(formula), problem.built_in), histories, strict=True):
        params, calls = problem.params | {"objective": chosen}, [lgb.record_evaluation(history)]
        models.append(train(params, problem.dataset(), 8, [problem.held_out()], callbacks=calls))
    saved = lgb.Booster(model_str=models[0].model_to_string())
    np.testing.assert_allclose(saved.predict(problem.X), models[1].predict(problem.X), atol=1e-5)
    assert list(histories[0]["valid_0"]) == ["loss"]
    np.testing.assert_allclose(*(list(h["valid_0"].values()) for h in histories), rtol=1e-5)


def test_tweedie_and_l1_get_a_link_and_refitted_leaves():
    X, y = load_diabetes(return_X_y=True)
    for name, made, allowed in [
        ("tweedie", from_formula(tweedie, link="log"), 1e-4),
        ("l1", from_formula(lambda y_true, y_pred: abs(y_true - y_pred)), 0.03),
    ]:
        errors = [
            abs(train({"objective": chosen, **QUIET}, lgb.Dataset(X, y), 20).predict(X) - y).mean()
            for chosen in (made, name)
        ]
        assert errors[0] == pytest.approx(errors[1], rel=allowed)


def test_estimators_cv_pickles_and_continued_models(problem):
    X, y = load_diabetes(return_X_y=True)
    model = Regressor(objective=from_formula(pseudo_huber), n_estimators=4, **QUIET)
    model.fit(X[:300], y[:300], eval_set=[(X[300:], y[300:])])
    loss = pseudo_huber(model.predict(X[300:]), y[300:]).mean()
    assert model.evals_result_["valid_0"]["loss"][-1] == pytest.approx(loss)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    params = {"objective": "formula", "objective_params": {"loss": pseudo_huber}, **QUIET}
    assert "valid loss-mean" in cv(params, lgb.Dataset(X, y), 2, stratified=False)
    assert train(params, lgb.Dataset(X, y), 2, init_model=model.booster_).num_trees() == 6
    formula = log_loss if problem.built_in == "binary" else focal
    named = Classifier(objective="formula", objective_params={"loss": formula}, **QUIET)
    assert (
        named.set_params(n_estimators=20).fit(problem.X, problem.y).score(problem.X, problem.y)
        > 0.8
    )


def test_a_config_names_a_formula_in_a_file_beside_it():
    Path("job").mkdir()
    Path("job/own_formula.py").write_text("def squared(score, label): return (score - label) ** 2")
    np.savetxt("job/rows.csv", np.column_stack(load_diabetes(return_X_y=True)[::-1]), delimiter=",")
    Path("job/config.yaml").write_text(
        "data: rows.csv\nvalid: rows.csv\nnum_iterations: 2\n"
        "objective: formula\nobjective_params: {loss: 'own_formula:squared'}"
    )
    assert "[2] valid_1 loss" in cli("lightgbm", "train", "job/config.yaml").output


def with_a_margin(score, label):
    doubled, same = 2 * score.copy(), np.zeros_like(score)
    alias = doubled
    doubled -= 0.5 * np.eye(3)[label]
    same[label] = 1
    weight = 1 + ((score[0] > 0) + (score[1] > 0))
    return weight * (np.log(np.exp(alias).sum()) - alias @ same)


def ordinal(score, label):
    cuts = np.array([-50, -1, 1, 50])
    return -np.log(special.expit(cuts[label + 1] - score) - special.expit(cuts[label] - score))


@pytest.mark.parametrize(("formula", "shape"), [(with_a_margin, (30, 3)), (ordinal, (30,))])
def test_it_means_what_it_does_in_numpy(formula, shape):
    scores, labels = np.random.default_rng(0).normal(size=shape), np.arange(30) % 3
    traced = from_formula(formula).function.traced(scores.size // 30, labels)
    np.testing.assert_allclose(traced.losses(scores, labels), list(map(formula, scores, labels)))


def test_the_sigmoid_that_is_written_for_each_sign():
    def formula(score, label):
        small = np.exp(-abs(score))
        p = np.where(score >= 0, 1 / (1 + small), small / (1 + small))
        return -label * np.log(p) - (1 - label) * np.log(1 - p)

    found = exact(formula).derivatives([100.0, -100, 0], [0, 1, 1])
    np.testing.assert_allclose(found, [[1, -1, -0.5], [0, 0, 0.25]], atol=1e-9)


QUANTILES = np.array([0.1, 0.5, 0.9])


def uncrossed(s, y):
    pinball = np.maximum(QUANTILES * (y - s), (QUANTILES - 1) * (y - s))
    return pinball.mean() + np.sum(np.maximum(s[:-1] - s[1:], 0) ** 2)


@pytest.mark.parametrize(
    ("formula", "as_label"),
    [
        (lambda s, y: (np.log1p(s) - np.log1p(y)) ** 2, lambda z: np.exp(12 + 0.3 * z)),
        (lambda s, y: ((s - y) / y) ** 2, lambda z: np.exp(12 + 0.3 * z)),
        (lambda s, y: 1 - np.exp(-(((s - y) / 0.02) ** 2)), lambda z: z / 100),
        (lambda s, y: np.maximum(0, 1 - (2 * y - 1) * s), lambda z: z > 0),
        (lambda s, y: s - y * np.log(s), lambda z: 20 + z),
        (uncrossed, lambda z: z),
    ],
    ids=["MSLE", "MSPE", "Welsch", "hinge", "Poisson on the mean", "quantiles"],
)
def test_it_learns_whatever_its_scale_and_curvature(formula, as_label):
    X = np.random.default_rng(0).normal(size=(1000, 2))
    y = as_label(X[:, 0] + X[::-1, 1] / 4) * 1.0
    params = {"objective": from_formula(formula), "num_class": 3 if formula is uncrossed else 1}
    predicted = train(params | QUIET, lgb.Dataset(X, y), 40).predict(X).reshape(1000, -1)
    assert np.corrcoef(predicted.mean(1), y)[0, 1] > 0.8


def test_a_label_that_may_come_first_is_asked_about():
    for make in (from_formula, ChunkedObjective.from_loss):
        with refused("objective-climbs", "(y_true, y_pred)"):
            make(lambda actual, forecast: abs(actual - forecast))


def test_a_snapshot_knows_its_formula_and_leaves_follow_a_changing_one():
    X, y = load_diabetes(return_X_y=True)
    share = {"below": 0.1}

    def pinball(s, y):
        return np.maximum(share["below"] * (y - s), (share["below"] - 1) * (y - s))

    params = {"objective": from_formula(pinball), **QUIET}
    train(params | {"snapshot_freq": 1, "output_model": "m"}, lgb.Dataset(X, y), 1)
    assert train(params, lgb.Dataset(X, y), 1, init_model="m.snapshot_iter_1").num_trees() == 2
    model = train(params, lgb.Dataset(X, y), callbacks=[lambda env: share.update(below=0.9)])
    assert (y < model.predict(X)).mean() > 0.8
    with refused("objective-changed"):
        train(params, lgb.Dataset(X, y), 1, init_model="m.snapshot_iter_1")


def test_a_regressor_of_two_outputs_predicts():
    X, y = load_diabetes(return_X_y=True)
    chosen = from_formula(FORMULAS["mean and spread"].formula)
    model = Regressor(objective=chosen, num_class=2, n_estimators=2, **QUIET).fit(X, y / 100)
    assert model.predict(X).shape == (len(X), 2)
