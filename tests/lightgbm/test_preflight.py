import pickle
from dataclasses import replace

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

from checkrail.lightgbm import Classifier, Regressor, cv, preflight, train
from checkrail.lightgbm.checks.cuda_rules import BinnedTable, CudaRun, Feature, any_device, on_cuda
from checkrail.lightgbm.checks.failures import explaining_gpu_errors
from cuda_cases import BAGGING, CASES, run
from helpers import refused

CUDA = {"objective": "binary", "device": "cuda", "verbosity": -1}


def table(rows=35_322_835, features=48, bins=50):
    return BinnedTable(rows, [Feature(str(n), bins) for n in range(features)], features, features)


REPORTED = CudaRun(table(), outputs=4, leaves=255)


def found(findings):
    return {
        f.code: f.severity for f in findings if f.code != "cuda-not-here" and f.severity != "info"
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
    assert found([*on_cuda(REPORTED), *any_device(REPORTED.table.rows, 4, custom=True)]) == {}


@pytest.mark.parametrize(
    ("safe", "unsafe", "code", "severity"),
    [
        (
            {"table": table(262_140_000)},
            {"table": table(262_140_001)},
            "cuda-too-many-rows",
            "error",
        ),
        (
            {"table": table(5 * 10**8), "bagged_share": 0.5},
            {"table": table(5 * 10**8)},
            "cuda-too-many-rows",
            "error",
        ),
        (
            {"table": table(9, 600, 12)},
            {"table": table(9, 600, 11)},
            "cuda-too-many-columns",
            "error",
        ),
        ({"leaves": 447_392}, {"leaves": 447_393}, "cuda-histogram-overflow", "error"),
        ({"max_depth": 254}, {"max_depth": 15}, "cuda-max-depth", "error"),
        ({"card_bytes": 12 * 2**30}, {"card_bytes": 4 * 2**30}, "cuda-memory", "warning"),
    ],
)
def test_each_rule_at_its_limit(safe, unsafe, code, severity):
    assert found(on_cuda(replace(REPORTED, **safe))) == {}
    assert found(on_cuda(replace(REPORTED, **unsafe))) == {code: severity}


def test_quantized_indices_overflow():
    for rows, overflows in [(2**31 // 48, False), (2**31 // 48 + 1, True)]:
        codes = found(on_cuda(CudaRun(table(rows), quantized=True)))
        assert ("cuda-quantized-overflow" in codes) == overflows


@pytest.mark.parametrize("name", CASES)
def test_each_known_fault_is_found_and_its_controls_pass(name):
    code, trigger, controls, is_cured = CASES[name]
    expected = {"gpu-cured": "warning"} if is_cured else {code: "error"}
    assert found(preflight(*trigger()[:2])) == expected
    for control in controls:
        assert found(preflight(*control()[:2])) == {}
    params, data, *_ = trigger()
    # A kept booster cannot be folded back, and a Dataset that is binned anew needs no folding.
    with refused("cuda-missing" if code == "cuda-dataset-device" else code):
        train(params, data, valid_sets=[data], keep_training_booster=True)


def test_several_cards():
    several = replace(REPORTED, gpus=2, visible_gpus=2)
    assert found(on_cuda(several)) == {}
    for change in ({"custom": True}, {"dart": True}, {"visible_gpus": 4}):
        assert found(on_cuda(replace(several, **change))) == {"cuda-several-gpus": "error"}
    params = CUDA | {"objective": "focal", "num_gpu": 2}
    assert found(preflight(params, dataset())) == {"cuda-several-gpus": "error"}


def test_initial_scores_of_several_classes_and_a_backslash_in_a_name():
    X = np.random.default_rng(0).normal(size=(300, 3))
    data = lgb.Dataset(X, X.argmax(1), init_score=X, feature_name=["a\\x", "b", "c"])
    assert found(preflight(CUDA | {"objective": "multiclass", "num_class": 3}, data)) == {}


def test_linear_trees_keep_only_opencl():
    params, data, *_ = run({"linear_tree": True, "max_bin": 300})()
    assert found(preflight(params, data)) == {"option-unused": "error"}
    code = "gpu-too-many-bins" if lgb.__version__ >= "4.6" else "option-unused"
    assert found(preflight(params | {"device_type": "gpu"}, data)) == {code: "error"}


@pytest.mark.parametrize(
    "params",
    [BAGGING | {"objective": "focal"}, {"boosting": "dart"}, BAGGING | {"boosting": "rf"}],
)
def test_what_works_on_cuda_passes(params):
    params, _, X, y = run(params)()
    assert found(preflight(params, lgb.Dataset(X, y > y.mean(), init_score=y))) == {}


def test_a_binary_file_and_a_dataset_without_its_raw_data_are_read_too():
    params, data, *_ = run(nan=np.positive)()
    data.params = {"device_type": "cuda", "verbosity": -1}
    data.construct().save_binary("rows.bin")
    for each in (data, lgb.Dataset("rows.bin")):
        assert found(preflight(params, each)) == {"cuda-missing-values": "error"}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_frame_with_spaces_in_its_names_and_a_constant_column():
    X, y = categorical(33)
    frame = pd.DataFrame({"one": 1, "the x": np.where(y, X[:, 0], np.nan)})
    frame["the shop"] = pd.Categorical(X[:, 1].astype(int).astype(str))
    data = lgb.Dataset(frame, y, categorical_feature=["the shop"])
    texts = str([str(f) for f in preflight(CUDA, data) if f.code == "gpu-cured"])
    assert "the_x" in texts
    assert "the_shop" in texts


def test_one_hot_columns_count_as_the_bundles_that_they_become():
    X = np.hstack([np.eye(60)[np.random.default_rng(n).integers(60, size=3000)] for n in range(20)])
    assert found(preflight(CUDA, lgb.Dataset(X, X[:, 0]))) == {}


def test_a_dry_run_does_not_bin_the_users_dataset_again():
    params, data, *_ = run({"max_bin": 63}, on_cpu=True, keep_raw=True)()
    preflight(params, data)
    assert data.feature_num_bin(0) == 255


def test_estimators_pass_on_their_weights():
    *_, X, y = run()()
    with refused("cuda-weighted-percentile"):
        Regressor(objective="mae", device="cuda").fit(X, y, sample_weight=y + 1)


@pytest.mark.parametrize(
    ("params", "categories", "refusal"),
    [
        ({"max_bin": 256}, None, True),
        ({"max_bin": 255}, None, False),
        ({}, range(400), True),
        ({"max_categories": 254}, range(400), False),
        # LightGBM keeps a sparse feature on the CPU.
        ({}, [0] * 1600 + [*range(400)], False),
        ({"is_enable_sparse": False}, [0] * 1600 + [*range(400)], True),
    ],
)
def test_opencl_has_the_same_limit(params, categories, refusal):
    params, data, *_ = run(params | {"device_type": "gpu"}, (20_000, 3), categories=categories)()
    if categories is not None:
        assert "gpu-too-many-bins" not in found(preflight(params, data))
    # With its raw data gone, nothing can be cured.
    data.params = {key: value for key, value in params.items() if key != "max_categories"}
    if "max_categories" not in params:
        expected = {"gpu-too-many-bins": "error"} if refusal else {}
        assert found(preflight(params, data.construct())) == expected


def test_the_bitset_fault_is_raised_with_its_cause():
    # The text of LightGBM's issue 7417.
    message = "[CUDA] invalid argument src/treelearner/cuda/cuda_single_gpu_tree_learner.cu 238"
    params = CUDA | {"preflight_ignore": "cuda-category-bitset"}
    short, sound = (explaining_gpu_errors(preflight(params, dataset(count))) for count in (33, 34))
    with refused("cuda-category-bitset", "feature shop", "32") as caught, short:
        raise lgb.basic.LightGBMError(message)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), lgb.basic.LightGBMError)
    with pytest.raises(lgb.basic.LightGBMError, match=r"^\[CUDA"), sound:
        raise lgb.basic.LightGBMError(message)


def test_every_way_to_train_explains_a_failure():
    def fail(env):
        raise lgb.basic.LightGBMError("bin size 257 cannot run on GPU")

    for function in (train, cv):
        with refused("gpu-too-many-bins", "257", "enable_bundle"):
            function({"objective": "binary", "verbosity": -1}, dataset(), callbacks=[fail])
    with refused("gpu-too-many-bins"):
        Classifier(verbosity=-1).fit(*categorical(9), callbacks=[fail])


@pytest.mark.parametrize("as_frame", [False, True])
def test_limiting_one_feature_does_not_expose_anothers_bitset_fault(as_frame):
    # Category 70 is kept, but is too rare for LightGBM to give it a bin.
    first = np.array([*range(65)] * 40 + [70, 70] + [*range(100, 400)])
    X = np.column_stack([first, np.resize(np.arange(65), len(first))])
    X = pd.DataFrame(X, columns=["a", "b"]) if as_frame else X
    data = lgb.Dataset(X, first % 2, categorical_feature=[0, 1])
    assert found(preflight(CUDA | {"max_categories": 66}, data)) == {"gpu-cured": "warning"}


def test_scores_overflow_on_any_device():
    assert found(any_device(2**29, 4, custom=True)) == {}
    assert found(any_device(2**29 + 1, 4, custom=True)) == {"scores-overflow": "error"}


@pytest.mark.parametrize(
    ("categories", "params", "expected"),
    [
        (10, {}, {}),
        (900, {"max_bin": 63}, {"gpu-cured": "warning"}),
        (900, {"max_categories": 200}, {}),
        (900, {"preflight_ignore": "cuda-too-many-bins"}, {}),
        (900, {"device": "cpu"}, {}),
        (33, {}, {"gpu-cured": "warning"}),
        (10, {"min_data_per_group": 50}, {"cuda-option-ignored": "error"}),
        (10, {"max_bins": 400}, {"cuda-too-many-bins": "error"}),
        (10, {"boosting_type": "goss"}, {"cuda-goss": "error"}),
        (10, {"data_sample_strategy": "goss", "num_trees": 10}, {"cuda-goss": "error"}),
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
        train(CUDA, dataset(900), keep_training_booster=True)
    with refused("cuda-too-many-bins"):
        Classifier(**CUDA, max_bin=300).fit(*categorical(900), categorical_feature=[1])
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


@pytest.mark.parametrize("name", ["NaN and negatives", "the metric tweedie"])
def test_a_fault_of_metrics_stops_no_run_that_computes_none(name):
    code, trigger, *_ = CASES[name]
    with refused("cuda-missing") as caught:
        train(*trigger()[:2])
    assert code not in str(caught.value)
