"""The compiled kernel of the extra `fast`, beside the NumPy path."""

import lightgbm as lgb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkrail.lightgbm import objective, train
from checkrail.lightgbm.derivatives.fused import LEAST_SCORES
from helpers import python, refused


def large(classes, scale=3.0):
    rng, outputs = np.random.default_rng(0), classes if classes > 2 else 1
    rows = LEAST_SCORES // outputs + 37
    scores = rng.normal(0, scale, (outputs, rows)).T.squeeze()
    return scores, rng.integers(classes, size=rows).astype("f4"), rng.random(rows, "f4")


def by_numpy(loss, scores, labels, weights):
    """The kernel takes only LightGBM's own types."""
    return np.array(loss.derivatives(scores, labels.astype(np.float64), weights))


@settings(max_examples=25)
@given(
    st.sampled_from([2, 3, 4, 17]),
    st.sampled_from([0, 0.01, 0.5, 1, 2, 5]),
    st.sampled_from(["safe", "exact"]),
    st.sampled_from([0.1, 3, 30, 1e30]),
    st.booleans(),
)
def test_it_equals_numpy(classes, gamma, hessian, scale, weighted):
    scores, labels, weights = large(classes, scale)
    # If every row were saturated, the exact Hessian would be all zero, and refused.
    scores[0] = 0
    alpha = np.linspace(0.2, 1, classes).tolist() if weighted else None
    loss = objective("focal", gamma=gamma, hessian=hessian, alpha=alpha)
    arguments = scores, labels, weights if weighted else None
    expected = by_numpy(loss, *arguments)
    assert np.abs(np.array(loss.derivatives(*arguments)) - expected).max() < 4e-6


@pytest.mark.parametrize("classes", [2, 4])
def test_it_depends_on_neither_chunks_nor_threads(classes):
    arguments = large(classes)
    whole = np.array(objective("focal", gamma=1.5, threads=1).derivatives(*arguments))
    # Only the last digits show that the kernel ran.
    assert not np.array_equal(whole, by_numpy(objective("focal", gamma=1.5), *arguments))
    for chunk_rows, threads in [(1001, 1), (77_777, 3), (10**9, 2)]:
        parts = objective("focal", gamma=1.5, chunk_rows=chunk_rows, threads=threads)
        assert np.array_equal(parts.derivatives(*arguments), whole)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    ("field", "value", "code"),
    [
        (0, np.nan, "objective-not-finite"),
        (2, np.inf, "objective-not-finite"),
        *[(1, label, "label-class") for label in (-1, 0.5, 4, np.nan)],
    ],
)
def test_a_bad_row_is_named(classes, field, value, code):
    for gamma in (0, 1.5, 2):
        arguments = large(classes)
        arguments[field][300_000, ...].flat[-1] = value
        with refused(code, "row 300000"):
            objective("focal", gamma=gamma).derivatives(*arguments)


def test_weights_of_zero_are_refused_as_before():
    scores, labels, weights = large(4)
    with refused("hessian-zero"):
        objective("focal").derivatives(scores, labels, weights * 0)


def test_training_gives_the_built_in_model():
    scores, labels, weights = large(4)
    X = (scores[:, :2] + labels[:, None]).round()
    params = {"num_class": 4, "num_leaves": 4, "verbosity": -1}
    ours, stock = (
        train(params | {"objective": name}, lgb.Dataset(X, labels, weight=weights), 3)
        for name in ("cross_entropy", "multiclass")
    )
    np.testing.assert_allclose(ours.predict(X[:999]), stock.predict(X[:999]), atol=1e-6)


TRAIN = """
    import sys, lightgbm, numpy as np
    from checkrail.lightgbm import train
    for rows in (1000, 2**19):
        X = np.arange(rows)[:, None] % 4.0
        params = {"objective": "focal", "num_class": 4, "verbosity": -1}
        model = train(params, lightgbm.Dataset(X, X[:, 0]), 2)
        print("ran", model.predict([[3]]).argmax(), "numba" in sys.modules)
"""


def test_only_large_data_loads_numba():
    assert [line for line in python(TRAIN).splitlines() if line.startswith("ran")] == [
        "ran 3 False",
        "ran 3 True",
    ]


def test_a_broken_numba_is_reported_once_and_numpy_goes_on(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs NumPy 1.0 or less')")
    printed = python(TRAIN, variables={"PYTHONPATH": str(tmp_path)})
    assert (printed.count("ran 3 False"), printed.count("needs NumPy 1.0")) == (2, 1)
