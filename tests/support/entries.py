"""One job through `train`, `cv` and the estimators."""

import lightgbm as lgb
import numpy as np
from scipy.special import expit, softmax

from checkrail.lightgbm import ChunkedObjective, Classifier, Regressor, cv, train

ENTRIES = ("train", "cv", "estimator")
QUIET = {"verbosity": -1, "num_threads": 1, "num_leaves": 8, "feature_pre_filter": False}
FIT, HELD = slice(900), slice(900, None)


def task(loss):
    """Features of few values, so that all rows and a fold of them give the same bins."""
    rng = np.random.default_rng(0)
    X = rng.integers(-6, 7, (1200, 4)) / 3
    signal = X[:, 0] + X[:, 1] * X[:, 2] / 2
    if loss == "binary":
        return X, (rng.random(1200) < expit(signal - 1)) * 1
    if loss == "multiclass":
        return X, (softmax(2 * X[:, :3], 1).cumsum(1) < rng.random((1200, 1))).sum(1)
    if loss in ("poisson", "tweedie"):
        return X, rng.poisson(20 * np.exp(signal / 2)) * 1.0
    return X, 1000 + 100 * signal + 30 * rng.normal(size=1200)


def wrapped(function, wrapper, entry, **options):
    """Parameters that name a function of `(scores, labels)` in one of the ways that people do."""

    def fobj(preds, data):
        return function(preds, data.get_label())

    def for_sklearn(y_true, y_pred):
        return function(y_pred, y_true)

    if wrapper == "bare":
        bare = for_sklearn if entry == "estimator" else fobj
        return {"objective": bare} | ({"objective_params": options} if options else {})
    if wrapper == "from_fobj":
        return {"objective": ChunkedObjective.from_fobj(fobj, **options)}
    return {
        "objective": ChunkedObjective(for_sklearn if wrapper == "sklearn" else function, **options)
    }


def fit(entry, params, X, y, weights=None, rounds=20, watched=(HELD,), callbacks=(), classes=False):
    """The booster, and its last metrics on the held-out rows."""
    params, history = QUIET | params, {}
    callbacks = [lgb.record_evaluation(history), *callbacks]

    def part(rows):
        return X[rows], y[rows], None if weights is None else weights[rows]

    def dataset(features, labels, weight):
        return lgb.Dataset(features, labels, weight=weight, free_raw_data=False)

    own = part(FIT)
    sets = [own if rows == FIT else part(rows) for rows in watched]
    if entry == "train":
        data = dataset(*own)
        valid = [data if each is own else dataset(*each) for each in sets]
        booster = train(params, data, rounds, valid, callbacks=callbacks)
    elif entry == "cv":
        folds = [(np.arange(900), np.arange(900, 1200))]
        result = cv(
            params,
            dataset(X, y, weights),
            rounds,
            folds,
            callbacks=callbacks,
            eval_train_metric=FIT in watched,
            return_cvbooster=True,
        )
        booster = result["cvbooster"].boosters[0]
    else:
        model = (Classifier if classes else Regressor)(**params, n_estimators=rounds)
        evaluated = {
            "eval_set": [each[:2] for each in sets],
            "eval_sample_weight": [each[2] for each in sets],
        }
        model.fit(*own, callbacks=callbacks, **(evaluated if sets else {}))
        booster = model.booster_
    held = [values for name, values in history.items() if name.startswith("valid")]
    metrics = held[-1].items() if held else ()
    return booster, {name.removesuffix("-mean"): values[-1] for name, values in metrics}
