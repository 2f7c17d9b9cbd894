"""The copy that a GPU trains on: its features, its Datasets and its parameters."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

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
    learning_device,
    number,
)
from checkrail.lightgbm.models.fold_back import FoldBack
from checkrail.lightgbm.models.recodings import Categories

_BY_FEATURE = (
    "max_bin_by_feature",
    "monotone_constraints",
    "feature_contri",
    "cegb_penalty_feature_lazy",
    "cegb_penalty_feature_coupled",
)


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
    if not rules or any(dataset.data is None for dataset in (train_set, *valid)):
        return as_given
    if any(dataset.used_indices is not None for dataset in (train_set, *valid)):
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
        own = unbinned_copy(train_set, train_set.data)
        others = [own if d is train_set else unbinned_copy(d, d.data, own) for d in valid]
        return Cured(setup, own, others, [finding])
    return as_given


def rules_to_cure(setup: Setup, use: Use) -> set[str]:
    params, device = setup.params, learning_device(setup.params)
    rules = [codes.GPU_TOO_MANY_BINS] if device == "gpu" else []
    if device == "cuda":
        rules = [codes.CUDA_TOO_MANY_BINS, codes.CUDA_CATEGORY_BITSET, codes.CUDA_DATASET_DEVICE]
        is_dart = str(params.get("boosting")).lower() == "dart"
        if use.validates or is_dart or number(params, "bagging_freq", 0) > 0:
            rules.append(codes.CUDA_MISSING_VALUES)
    return {rule.name for rule in rules} - set(as_list(setup.own.get("preflight_ignore")))


def _can_fold_back(setup: Setup, use: Use) -> bool:
    params = setup.params
    is_forest = str(params.get("boosting")).lower() in ("rf", "random_forest")
    return not (
        (use.keeps_booster and not use.has_folds)
        or number(params, "num_machines", 1) > 1
        or params.get("forcedbins_filename")
        or params.get("forcedsplits_filename")
        or (is_forest and setup.earlier is not None)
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
    lists = matrix.pandas_categorical
    matrices = [matrix if d is train_set else Matrix.of(d.data, lists) for d in valid]
    if any(other is None or other.width != matrix.width for other in matrices):
        return None
    own_params = {key: params.get(key) for key in (*_BY_FEATURE, "interaction_constraints")}
    own_params["categorical_feature"] = categorical or None
    fold_back = FoldBack(matrix.width, recodings, own_params, lists, setup.init_model)

    def recoded(dataset: Dataset, source: Any, reference: Dataset | None) -> Dataset:
        made = unbinned_copy(dataset, _features(fold_back, source), reference, own_params)
        if fold_back.earlier is not None:
            scores = [
                fold_back.earlier.predict(block, 0, -1, raw_score=True) for block in source.blocks
            ]
            made.init_score = np.concatenate(scores)
        return made

    own = recoded(train_set, matrix, None)
    names: Any = train_set.feature_name
    names = column_names(train_set.data) if names == "auto" else list(names)
    if names:
        own.feature_name = [names[n] + f"#{part + 1}" * (part > 0) for n, part in fold_back.sources]
    columns = [n for n, (column, _) in enumerate(fold_back.sources) if column in categorical]
    own.categorical_feature = columns or "auto"
    others = []
    for dataset, source in zip(valid, matrices, strict=True):
        others.append(own if dataset is train_set else recoded(dataset, source, own))
        others[-1].feature_name = own.feature_name
        others[-1].categorical_feature = own.categorical_feature
    kept = {key: value for key, value in setup.params.items() if key not in own_params}
    setup = replace(setup, params=kept | _widened(fold_back, params), fold_back=fold_back)
    return Cured(setup, own, others, list(_findings(fold_back, names)))


def _features(fold_back: FoldBack, matrix: Matrix) -> np.ndarray:
    features = np.empty((matrix.rows, len(fold_back.sources)), np.result_type(*matrix.blocks))
    np.concatenate(matrix.blocks, out=features[:, : matrix.width])

    def recode(column: int) -> None:
        for part, values in enumerate(fold_back.recodings[column].encode(matrix.column(column))):
            features[:, fold_back.sources.index((column, part))] = values

    with ThreadPoolExecutor(min(usable_cores(), 4)) as pool:
        list(pool.map(recode, fold_back.recodings))
    return features


def _widened(fold_back: FoldBack, params: Mapping[str, Any]) -> dict[str, Any]:
    """A further part takes the options of its column."""
    given = {key: params[key] for key in _BY_FEATURE if params.get(key) is not None}
    values = {key: as_list(np.asarray(value).tolist()) for key, value in given.items()}
    if not values.get("max_bin_by_feature"):
        values["max_bin_by_feature"] = [str(int(number(params, "max_bin", 255)))] * fold_back.width
    widened: dict[str, Any] = dict(given)
    # LightGBM refuses a list of another length itself.
    for key in (key for key in values if len(values[key]) == fold_back.width):
        entries = [values[key][column] for column, _ in fold_back.sources]
        for place, (column, _) in enumerate(fold_back.sources):
            if key == "max_bin_by_feature" and isinstance(
                fold_back.recodings.get(column), Categories
            ):
                # Otherwise LightGBM would leave out the rarest 1% of each part.
                entries[place] = "255"
        widened[key] = ",".join(entries)
    groups = params.get("interaction_constraints")
    if groups:
        groups = json.loads(f"[{groups}]") if isinstance(groups, str) else groups
        widened["interaction_constraints"] = [
            [n for n, (column, _) in enumerate(fold_back.sources) if column in group]
            for group in groups
        ]
    return widened


def _findings(fold_back: FoldBack, names: Sequence[str]) -> Iterator[Finding]:
    remedy = "The model is folded back, and predicts from your own columns."
    ranked = []
    for column, recoding in fold_back.recodings.items():
        name = names[column] if names else f"Column_{column}"
        if not isinstance(recoding, Categories):
            ranked.append(name)
            continue
        count, parts = sum(map(len, recoding.parts)), len(recoding.parts)
        how = f"as {parts} columns" if parts > 1 else "under other numbers"
        problem = f"The GPU would fail on its {count:,} categories, so they train {how}."
        yield codes.GPU_CURED(place=f"feature {name}", problem=problem, remedy=remedy, value=count)
    if ranked:
        yield codes.GPU_CURED(
            place=f"{len(ranked):,} of the features",
            problem=f"CUDA would misread NaN beside the negative values of {quoted(ranked)}, "
            "so they train as ranks.",
            remedy=remedy,
            value=ranked,
        )
