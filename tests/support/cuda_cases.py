"""Each known fault of LightGBM's CUDA learner: a run that triggers it, and runs that work."""

from collections import namedtuple
from unittest import mock

import lightgbm as lgb
import numpy as np

BASE = {"objective": "regression", "num_leaves": 8, "learning_rate": 0.5, "num_iterations": 3}
BASE |= {"device_type": "cuda", "verbosity": -1}
BAGGING = {"bagging_fraction": 0.5, "bagging_freq": 1}


def run(params=None, shape=(3000, 6), *, values=None, categories=None, nan=None, **more):
    """A function that makes parameters, a Dataset, and its features and labels.

    Features are normal, or take as many `values`. The first may be of `categories`, drawn evenly
    from that list, or be NaN in a fifth of the rows once `nan` has been applied to it.
    """

    def make():
        rng = np.random.default_rng(0)
        X = rng.normal(size=shape) if values is None else rng.integers(values, size=shape) * 1.0
        y, options = X[:, 0] + X[:, 1], {}
        if categories is not None:
            X[:, 0] = rng.permutation(np.resize(categories, len(X)))
            y, options = X[:, 1] + 3 * (X[:, 0] % 4 == 0), {"categorical_feature": [0]}
        if nan is not None:
            X[:, 0] = nan(X[:, 0])
            X[::5, 0], y[::5] = np.nan, 5
        if more.get("weights"):
            options["weight"] = rng.uniform(0.5, 2, len(X))
        y = y - y.min()
        dataset = lgb.Dataset(X, y, free_raw_data=not more.get("keep_raw"), **options)
        return BASE | (params or {}), dataset.construct() if more.get("on_cpu") else dataset, X, y

    return make


def cures_on_any_device():
    """Within this, a run on the CPU is recoded as it would be for CUDA."""
    return mock.patch("checkrail.lightgbm.cures.cure.learning_device", return_value="cuda")


def reported_run(rows):
    """LightGBM's issue 6300, less its objective and max_depth, with a column of 400 categories."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 48)).astype(np.float32)
    X[:, 0] = shops = rng.integers(400, size=rows)
    y = (rng.normal(size=(400, 4))[shops] + X[:, 1:5] + rng.gumbel(size=(rows, 4))).argmax(1)
    params = {"task": "train", "max_bin": 63, "num_leaves": 255, "min_data_in_leaf": 20}
    params |= {"learning_rate": 0.05, "feature_fraction": 0.8, **BAGGING, "bagging_fraction": 0.8}
    return params | {"num_class": 4, "device": "cuda", "verbosity": -1}, X, y


def _with_category(largest):
    return run(categories=[*range(20), largest])


_WIDE, _GOSS = (6000, 41), {"data_sample_strategy": "goss"}
_UNBUNDLED = {"enable_bundle": False}

Case = namedtuple("Case", "code trigger controls is_cured", defaults=[(), False])
CASES = {
    "257 bins": Case("cuda-too-many-bins", run({"max_bin": 257}), [run({"max_bin": 256})]),
    "max_bin 511": Case("cuda-too-many-bins", run({"max_bin": 511}, (3000, 20))),
    "400 categories": Case(
        "cuda-too-many-bins",
        run({"max_bin": 63}, _WIDE, categories=range(400)),
        [
            run({"max_bin": 63}, _WIDE, categories=range(250)),
        ],
        is_cured=True,
    ),
    **{
        f"largest category {bad}": Case(
            "cuda-category-bitset", _with_category(bad), [_with_category(good)], is_cured=True
        )
        for bad, good in [(32, 31), (96, 95), (128, 33), (4096, 4097)]
    },
    "193 categories": Case(
        "cuda-category-bitset",
        run(shape=_WIDE, categories=[*range(193), 192]),
        is_cured=True,
    ),
    "GOSS": Case("cuda-goss", run(_GOSS)),
    "GOSS, one round fewer": Case("cuda-goss", run(_GOSS | {"num_iterations": 2})),
    "a Dataset for the CPU": Case(
        "cuda-dataset-device",
        run(on_cpu=True, keep_raw=True),
        [run({"max_bin": 63}, on_cpu=True, keep_raw=True)],
        is_cured=True,
    ),
    "505 features of 5 values": Case(
        "cuda-too-many-columns",
        run(shape=(3000, 505), values=5),
        [run(shape=(3000, 504), values=5), run(_UNBUNDLED | {"max_bin": 12}, (3000, 600))],
    ),
    "1,200 binary features": Case(
        "cuda-too-many-columns",
        run(shape=(3000, 1200), values=2),
        [run(_UNBUNDLED, (3000, 600), values=2)],
    ),
    "max_depth": Case("cuda-max-depth", run({"max_depth": 3, "num_leaves": 31})),
    "quantized gradients": Case("cuda-quantized", run({"use_quantized_grad": True})),
    "NaN and negatives": Case(
        "cuda-missing-values", run(nan=np.positive), [run(nan=np.abs)], is_cured=True
    ),
    "NaN, negatives and bagging": Case(
        "cuda-missing-values",
        run(BAGGING, nan=np.positive),
        [run(BAGGING, nan=np.abs)],
        is_cured=True,
    ),
    **{
        name: Case("cuda-option-ignored", run({name: value}), [run({name: neutral})])
        for name, value, neutral in [
            ("monotone_constraints", [-1, 0, 0, 0, 0, 0], [0] * 6),
            ("max_delta_step", 0.1, 0),
            ("feature_contri", [0, 1, 1, 1, 1, 1], [1] * 6),
            ("cegb_penalty_split", 0.5, 0),
        ]
    },
    "l1 with weights": Case(
        "cuda-weighted-percentile",
        run({"objective": "l1"}, weights=True),
        [run({"objective": "l1"}), run(weights=True)],
    ),
    "the metric tweedie": Case(
        "cuda-tweedie-metric",
        run({"objective": "tweedie"}),
        [run({"objective": "tweedie", "metric": "l2"})],
    ),
}
