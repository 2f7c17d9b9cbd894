"""What stock does where checkrail does otherwise. A failure means a workaround is obsolete."""

import lightgbm as lgb
import numpy as np
import pytest

from checkrail.lightgbm import objective


def predictions(problem, function, **params):
    booster = lgb.train(problem.params | params | {"objective": function}, problem.dataset(), 3)
    return booster.predict(problem.X)


@pytest.mark.parametrize(("gradient", "hessian"), [(np.nan, 1), (1, 0)])
def test_useless_derivatives_train_a_constant_without_a_word(problem, gradient, hessian):
    def function(scores, _):
        return np.full_like(scores, gradient), np.full_like(scores, hessian)

    assert len(np.unique(predictions(problem, function))) == 1


def test_transposed_derivatives_are_taken(problem):
    focal = objective("focal")
    turned = predictions(problem, lambda *given: [part.T for part in focal(*given)])
    assert np.allclose(turned, predictions(problem, focal)) == (problem.built_in == "binary")


def test_a_custom_objective_starts_from_zero_and_predicts_raw_scores(problem):
    scores = predictions(problem, objective("focal"), learning_rate=1e-6)
    assert -1e-4 < scores.min() < 0 < scores.max() < 1e-4


def test_neg_bagging_fraction_is_ignored(problem):
    bagged = predictions(problem, objective("focal"), bagging_freq=1, neg_bagging_fraction=0.2)
    np.testing.assert_array_equal(bagged, predictions(problem, objective("focal")))


@pytest.mark.parametrize(
    "params",
    [{"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}, {"min_data_in_leaf": 800}],
    ids=["rf", "nothing to split"],
)
def test_a_custom_objective_fails(problem, params):
    with pytest.raises(lgb.basic.LightGBMError):
        predictions(problem, objective("focal"), **params)
