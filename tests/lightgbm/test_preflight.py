from dataclasses import replace

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

from checkrail.lightgbm import Classifier, preflight, train
from checkrail.lightgbm.checks.cuda_rules import Run, any_device, on_cuda
from helpers import refused

CUDA = {"objective": "binary", "device": "cuda", "verbosity": -1}
REPORTED = Run(rows=35_322_835, bins={f"f{n}": 50 for n in range(48)}, outputs=4, leaves=255)


def found(findings):
    return {
        f.code: f.severity for f in findings if f.code != "cuda-missing" and f.severity != "info"
    }


def categorical(categories, rows=20_000):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=rows), (rng.random(rows) ** 2 * categories).astype(int)])
    return X, (X[:, 0] + X[:, 1] % 3 > 1).astype(int)


def dataset(categories=10):
    return lgb.Dataset(
        *categorical(categories), feature_name=["x", "shop"], categorical_feature=["shop"]
    )


def test_the_reported_size_alone_breaks_no_rule():
    assert found([*on_cuda(REPORTED), *any_device(REPORTED.rows, 4, custom=True)]) == {}


@pytest.mark.parametrize(
    ("safe", "unsafe", "code", "severity"),
    [
        ({"bins": {"a": 256}}, {"bins": {"a": 257}}, "cuda-too-many-bins", "error"),
        (
            {"categories": {"a": [32], "b": [33]}},
            {"categories": {"a": [64], "b": [33]}},
            "cuda-category-bitset",
            "warning",
        ),
        ({"rows": 262_140_000}, {"rows": 262_140_001}, "cuda-too-many-rows", "warning"),
        (
            {"rows": 5 * 10**8, "bagged_share": 0.5},
            {"rows": 5 * 10**8, "bundled": False},
            "cuda-too-many-rows",
            "error",
        ),
        (
            {"rows": 9, "bins": dict.fromkeys(range(504), 3)},
            {"rows": 9, "bins": dict.fromkeys(range(505), 3)},
            "cuda-too-many-columns",
            "warning",
        ),
        (
            {"quantized": True, "rows": 2**31 // 48},
            {"quantized": True, "rows": 2**31 // 48 + 1},
            "cuda-quantized-overflow",
            "warning",
        ),
        ({"leaves": 447_392}, {"leaves": 447_393}, "cuda-histogram-overflow", "error"),
        ({"max_depth": 254}, {"max_depth": 15}, "cuda-max-depth", "warning"),
        ({"card_bytes": 12 * 2**30}, {"card_bytes": 4 * 2**30}, "cuda-memory", "warning"),
    ],
)
def test_each_rule_at_its_limit(safe, unsafe, code, severity):
    assert found(on_cuda(replace(REPORTED, **safe))) == {}
    assert found(on_cuda(replace(REPORTED, **unsafe))) == {code: severity}


def test_scores_overflow_on_any_device():
    assert found(any_device(2**29, 4, custom=True)) == {}
    assert found(any_device(2**29 + 1, 4, custom=True)) == {"scores-overflow": "error"}


@pytest.mark.parametrize(
    ("categories", "params", "expected"),
    [
        (10, {}, {}),
        (900, {"max_bin": 63}, {"cuda-too-many-bins": "error"}),
        (900, {"max_categories": 200}, {}),
        (900, {"preflight_ignore": "cuda-too-many-bins"}, {}),
        (900, {"device": "cpu"}, {}),
        (33, {}, {"cuda-category-bitset": "warning"}),
        (10, {"max_bins": 400}, {"cuda-too-many-bins": "error"}),
        (10, {"boosting_type": "goss"}, {"cuda-goss": "error"}),
        (10, {"data_sample_strategy": "goss", "num_trees": 10}, {"cuda-goss": "warning"}),
    ],
)
def test_rules_read_real_data_and_leave_it_unconstructed(categories, params, expected):
    data = dataset(categories)
    assert found(preflight(CUDA | params, data)) == expected
    assert data.data is not None


def test_a_dataset_constructed_too_early():
    assert found(preflight(CUDA, dataset().construct())) == {"cuda-dataset-device": "error"}


def test_training_stops_before_lightgbm_starts():
    with refused("cuda-too-many-bins", "feature shop", "max_categories", "preflight_ignore"):
        train(CUDA, dataset(900))
    with refused("cuda-too-many-bins"):
        Classifier(**CUDA).fit(*categorical(900), categorical_feature=[1])
    with refused("cuda-missing", "USE_CUDA"):
        train(CUDA, dataset())


@pytest.mark.parametrize("as_frame", [False, True])
def test_limited_categories_need_no_mapping_and_alter_no_data(as_frame):
    X, y = categorical(900)
    data = (
        pd.DataFrame({"x": X[:, 0], "shop": pd.Categorical(X[:, 1].astype(int))})
        if as_frame
        else X.copy()
    )
    columns = "auto" if as_frame else [1]
    params = {"objective": "focal", "max_categories": 40, "verbosity": -1}
    booster = train(params, lgb.Dataset(data, y, categorical_feature=columns), 10)
    assert np.array_equal(data, X)
    kept = list(booster.dump_model()["feature_infos"].values())[1]["values"]
    assert len(kept) == 41
    masked = np.where([False, True] & ~np.isin(X[:, 1:], kept), np.nan, X)
    np.testing.assert_array_equal(booster.predict(data), booster.predict(masked))
    assert booster.feature_importance()[1] > 0
    same = Classifier(**params, n_estimators=10).fit(data, y, categorical_feature=columns)
    np.testing.assert_allclose(same.predict_proba(data)[:, 1], booster.predict(data))
