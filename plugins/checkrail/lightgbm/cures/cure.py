"""The copy that a GPU trains on: its features, its Datasets and its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from lightgbm import Dataset

from checkrail.core.findings import Finding, quoted
from checkrail.lightgbm import codes
from checkrail.lightgbm.cures.matrix import Matrix
from checkrail.lightgbm.cures.planning import recodings_for
from checkrail.lightgbm.fitting.rare_categories import categorical_columns
from checkrail.lightgbm.fitting.run import Use
from checkrail.lightgbm.fitting.setup import Setup
from checkrail.lightgbm.inputs.binning import is_for_the_cpu, unbinned_copy
from checkrail.lightgbm.inputs.cores import usable_cores
from checkrail.lightgbm.inputs.frames import column_names
from checkrail.lightgbm.inputs.parameters import (
    as_list,
    by_main_name,
    is_bagging,
    is_dart,
    is_forest,
    learning_device,
    number,
)
from checkrail.lightgbm.models.fold_back import BY_FEATURE, FoldBack
from checkrail.lightgbm.models.recodings import Categories


@dataclass(frozen=True)
class Cured:
    """What to train on. `findings` tell what was done."""

    setup: Setup
    train_set: Dataset
    valid: list[Dataset]
    findings: Sequence[Finding] = ()


def apply_cures(setup: Setup, use: Use, train_set: Dataset, valid: Sequence[Dataset]) -> Cured:
    """Where no cure is possible, nothing changes, and the preflight refuses the run if it must."""
    as_given = Cured(setup, train_set, list(valid))
    rules = rules_to_cure(setup, use)
    if not rules:
        return as_given
    for dataset in (train_set, *valid):
        is_subset = dataset.used_indices is not None
        if dataset.data is None or is_subset:
            return as_given
    if _can_fold_back(setup, use):
        recoded = _recoded(setup, rules, train_set, valid)
        if recoded is not None:
            return recoded
    if codes.CUDA_DATASET_DEVICE.name in rules and is_for_the_cpu(train_set, setup.params):
        finding = codes.GPU_CURED(
            place="the Dataset",
            problem="It was constructed for the CPU, so a copy is binned for CUDA.",
            remedy="To spare that, give it device=cuda in its params.",
        )
        new_train = unbinned_copy(train_set, train_set.data)
        new_valid = []
        for dataset in valid:
            if dataset is train_set:
                new_valid.append(new_train)
            else:
                new_valid.append(unbinned_copy(dataset, dataset.data, new_train))
        return Cured(setup, new_train, new_valid, [finding])
    return as_given


def rules_to_cure(setup: Setup, use: Use) -> set[str]:
    params, device = setup.params, learning_device(setup.params)
    rules = []
    if device == "gpu":
        rules = [codes.GPU_TOO_MANY_BINS]
    elif device == "cuda":
        rules = [codes.CUDA_TOO_MANY_BINS, codes.CUDA_CATEGORY_BITSET, codes.CUDA_DATASET_DEVICE]
        if use.validates or is_dart(params) or is_bagging(params):
            rules.append(codes.CUDA_MISSING_VALUES)
    return {rule.name for rule in rules} - set(as_list(setup.own.get("preflight_ignore")))


def _can_fold_back(setup: Setup, use: Use) -> bool:
    params = setup.params
    return not (
        (use.keeps_booster and not use.has_folds)
        or number(params, "num_machines", 1) > 1
        or params.get("forcedbins_filename")
        or params.get("forcedsplits_filename")
        or (is_forest(params) and setup.earlier is not None)
    )


def _recoded(
    setup: Setup, rules: set[str], train_set: Dataset, valid: Sequence[Dataset]
) -> Cured | None:
    matrix = Matrix.of(train_set.data, train_set.pandas_categorical)
    if matrix is None:
        return None
    params = by_main_name(train_set.params or {}) | setup.params
    categorical = sorted(categorical_columns(train_set, setup))
    labels = np.ravel(train_set.label)
    if len(labels) != matrix.rows:
        return None
    recodings = recodings_for(matrix, labels.astype(np.float64), categorical, params, rules)
    if not recodings:
        return None
    valid_matrices = {}
    for dataset in valid:
        if dataset is not train_set:
            other = Matrix.of(dataset.data, matrix.pandas_categorical)
            if other is None or other.width != matrix.width:
                return None
            valid_matrices[dataset] = other

    own_params = {key: params.get(key) for key in (*BY_FEATURE, "interaction_constraints")}
    own_params["categorical_feature"] = categorical or None
    fold_back = FoldBack(
        matrix.width, recodings, own_params, matrix.pandas_categorical, setup.init_model
    )
    new_train = _recoded_copy(fold_back, train_set, matrix, reference=None)
    if train_set.feature_name == "auto":
        names = column_names(train_set.data)
    else:
        names = list(train_set.feature_name)
    if names:
        new_train.feature_name = [_part_name(names[n], part) for n, part in fold_back.sources]
    new_train.categorical_feature = fold_back.columns_from(categorical) or "auto"

    new_valid = []
    for dataset in valid:
        if dataset is train_set:
            new_valid.append(new_train)
            continue
        made = _recoded_copy(fold_back, dataset, valid_matrices[dataset], reference=new_train)
        made.feature_name = new_train.feature_name
        made.categorical_feature = new_train.categorical_feature
        new_valid.append(made)

    if not as_list(np.asarray(params.get("max_bin_by_feature")).tolist()):
        # The parts of a categorical column need their own limit, so every column gets one.
        params["max_bin_by_feature"] = [int(number(params, "max_bin", 255))] * matrix.width
    kept = {key: value for key, value in setup.params.items() if key not in own_params}
    setup = replace(setup, params=kept | fold_back.recoded_params(params), fold_back=fold_back)
    return Cured(setup, new_train, new_valid, list(_findings(fold_back, names)))


def _recoded_copy(
    fold_back: FoldBack, dataset: Dataset, matrix: Matrix, reference: Dataset | None
) -> Dataset:
    made = unbinned_copy(dataset, _features(fold_back, matrix), reference, fold_back.own_params)
    if fold_back.earlier is not None:
        scores = [
            fold_back.earlier.predict(block, num_iteration=-1, raw_score=True)
            for block in matrix.blocks
        ]
        made.init_score = np.concatenate(scores)
    return made


def _part_name(name: str, part: int) -> str:
    if part == 0:
        return name
    return f"{name}#{part + 1}"


def _features(fold_back: FoldBack, matrix: Matrix) -> np.ndarray:
    features = np.empty((matrix.rows, len(fold_back.sources)), np.result_type(*matrix.blocks))
    np.concatenate(matrix.blocks, out=features[:, : matrix.width])

    def recode(column: int) -> None:
        for part, values in enumerate(fold_back.recodings[column].encode(matrix.column(column))):
            features[:, fold_back.sources.index((column, part))] = values

    with ThreadPoolExecutor(min(usable_cores(), 4)) as pool:
        list(pool.map(recode, fold_back.recodings))
    return features


def _findings(fold_back: FoldBack, names: Sequence[str]) -> Iterator[Finding]:
    remedy = "The model is folded back, and predicts from your own columns."
    ranked = []
    for column, recoding in fold_back.recodings.items():
        name = names[column] if names else f"Column_{column}"
        if not isinstance(recoding, Categories):
            ranked.append(name)
            continue
        count, parts = sum(map(len, recoding.parts)), len(recoding.parts)
        if parts > 1:
            problem = (
                f"The GPU would fail on its {count:,} categories, so they train as {parts} columns."
            )
        else:
            problem = (
                f"The GPU would fail on its {count:,} categories, "
                "so they train under other numbers."
            )
        yield codes.GPU_CURED(place=f"feature {name}", problem=problem, remedy=remedy, value=count)
    if ranked:
        yield codes.GPU_CURED(
            place=f"{len(ranked):,} of the features",
            problem=f"CUDA would misread NaN beside the negative values of {quoted(ranked)}, "
            "so they train as ranks.",
            remedy=remedy,
            value=ranked,
        )
