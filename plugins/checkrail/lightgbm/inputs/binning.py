"""Construct a Dataset ahead of `lightgbm.train`, to look at its labels and bins."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightgbm import Booster, Dataset
from lightgbm.basic import LightGBMError

from checkrail.core.io.files import reading
from checkrail.core.io.outputs import FileKind
from checkrail.lightgbm import codes
from checkrail.lightgbm.inputs import private
from checkrail.lightgbm.inputs.frames import Features
from checkrail.lightgbm.inputs.parameters import device_of, without_keys

BINARY_FILE = FileKind.starting_with(
    "a binary Dataset file", b"______LightGBM_Binary_File_Token______"
)
# The files beside a data file, by the Dataset's name for what they hold.
COMPANIONS = {
    "weight": ".weight",
    "init_score": ".init",
    "group": ".query",
    "position": ".position",
}


def is_binary_file(path: Path) -> bool:
    with reading(path):
        return BINARY_FILE.matches(path)


def refuse_stale_binary(dataset: Dataset) -> None:
    """LightGBM reads `FILE.bin`, however old, in place of the file that it is given."""
    # See CheckCanLoadFromBin in https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/io/dataset_loader.cpp
    if not isinstance(dataset.data, (str, Path)):
        return
    binary = Path(f"{dataset.data}.bin")
    if not (binary.is_file() and is_binary_file(binary)):
        return
    for suffix in ("", *COMPANIONS.values()):
        source = Path(f"{dataset.data}{suffix}")
        if source.exists() and source.stat().st_mtime_ns > binary.stat().st_mtime_ns:
            raise codes.STALE_BINARY.refusal(
                place=binary,
                problem=f"LightGBM would read it in place of {source}, which is newer.",
                remedy="Delete it, or give its own path if you mean it.",
            )


def is_constructed(dataset: Dataset) -> bool:
    try:
        dataset.num_data()
    except LightGBMError:
        return False
    return True


def construct(dataset: Dataset, params: Mapping[str, Any]) -> Dataset:
    """Bin it as `lightgbm.train` is about to, so that it is not binned again there."""
    plain = _without_functions(params)
    if loads_initial_scores(dataset):
        # LightGBM's threads share one buffer while they read a multiclass `.init`, and crash. See
        # LoadInitialScore in https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/io/metadata.cpp
        plain["num_threads"] = 1
        dataset.free_raw_data = False
    return private.give_params(dataset, plain).construct()


def keeps_its_bins(dataset: Dataset, params: Mapping[str, Any]) -> bool:
    """LightGBM bins a Dataset again if its raw data is kept and, say, `max_bin` has changed."""
    if not is_constructed(dataset):
        return False
    if dataset.data is None:
        return True
    # Without raw data, LightGBM raises an error where it would otherwise bin again.
    probe = copy.copy(dataset)
    probe.data = None
    try:
        private.give_params(probe, _without_functions(params))
    except LightGBMError:
        return False
    finally:
        private.forget_bins(probe)
    return True


def binned_copy(dataset: Dataset, params: Mapping[str, Any]) -> Dataset:
    """The bins that training would use, without changing `dataset` or touching a GPU."""
    if keeps_its_bins(dataset, params):
        return construct(dataset, params)
    binned = copy.copy(dataset)
    private.forget_bins(binned)
    if device_of(params) == "cuda":
        # These bundle features as CUDA does.
        params = {**params, "device_type": "gpu", "is_enable_sparse": False}
    params = {"device_type": "cpu", **params}
    binned.params = without_keys(dataset.params or {}, params)
    return construct(binned, params)


def unbinned_copy(
    dataset: Dataset,
    data: Features,
    reference: Dataset | None = None,
    without: Collection[str] = (),
) -> Dataset:
    """A copy on other features, with any attributes that the user put on it for an objective."""
    made = copy.copy(dataset)
    Dataset.__init__(
        made,
        data,
        reference=reference,
        feature_name=dataset.feature_name,
        categorical_feature=dataset.categorical_feature,
        params=without_keys(dataset.params or {}, [*without, "device_type"]),
        **{field: _field(dataset, field) for field in ("label", *COMPANIONS)},
    )
    if data is dataset.data:
        made.pandas_categorical = dataset.pandas_categorical
    return made


def _field(dataset: Dataset, name: str) -> Any:
    """`set_field` does not update the attributes, so a constructed Dataset has to be asked."""
    if not is_constructed(dataset):
        return getattr(dataset, name)
    values = dataset.get_field(name)
    if name == "group" and values is not None:
        # The field holds the groups' boundaries, but a Dataset takes their sizes.
        return np.diff(values)
    return values


def is_for_the_cpu(dataset: Dataset, params: Mapping[str, Any]) -> bool:
    """Whether training would keep bins that have no copy for CUDA."""
    return device_of(dataset.params or {}) != "cuda" and keeps_its_bins(dataset, params)


def has_usable_feature(dataset: Dataset) -> bool:
    return any(dataset.feature_num_bin(n) >= 2 for n in range(dataset.num_feature()))


def feature_infos(dataset: Dataset) -> list[str]:
    """For each feature, "none", "[least:most]" or its binned categories, joined by colons.

    Only a model lists them, so one is made. Its JSON would break on a backslash in a name.
    """
    if not has_usable_feature(dataset):
        return ["none"] * dataset.num_feature()
    quiet = {"device_type": "cpu", "objective": "none", "verbosity": -1, "force_col_wise": True}
    row = dataset.subset([0]).construct().set_field("init_score", None)
    text = Booster(quiet, row).model_to_string()
    return text.partition("\nfeature_infos=")[2].partition("\n")[0].split(" ")


def _without_functions(params: Mapping[str, Any]) -> dict[str, Any]:
    return {key: "none" if callable(value) else value for key, value in params.items()}


def loads_initial_scores(dataset: Dataset) -> bool:
    """Whether LightGBM is going to read a `.init` file beside the Dataset's own."""
    return isinstance(dataset.data, (str, Path)) and Path(f"{dataset.data}.init").exists()
