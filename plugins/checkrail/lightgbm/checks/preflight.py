"""Test data and parameters before LightGBM can crash on them."""

from __future__ import annotations

import logging
import math
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, Literal

from lightgbm import Booster, Dataset

from checkrail.core.findings import Finding, quoted
from checkrail.core.report import Report
from checkrail.lightgbm import codes
from checkrail.lightgbm.checks import cuda_rules
from checkrail.lightgbm.checks.binned import describe
from checkrail.lightgbm.cures.cure import apply_cures
from checkrail.lightgbm.derivatives.fobj import Rows
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.run import Run, Use
from checkrail.lightgbm.fitting.setup import Setup, make_setup
from checkrail.lightgbm.inputs.binning import (
    binned_copy,
    construct,
    has_usable_feature,
    is_for_the_cpu,
)
from checkrail.lightgbm.inputs.parameters import (
    as_list,
    device_of,
    is_bagging,
    is_dart,
    is_forest,
    is_on,
    learning_device,
    number,
)
from checkrail.lightgbm.models.record import ALIAS

_BUILD_PROBE = (
    "import lightgbm as l, numpy as n; "
    "l.Booster({'device': 'cuda'}, l.Dataset(n.eye(9), n.ones(9), params={'device': 'cuda'}))"
)
logger = logging.getLogger(__name__)

# The CUDA learner reads none of these. Each does nothing at this value.
_IGNORED_ON_CUDA = {
    "monotone_constraints": 0,
    "max_delta_step": 0,
    "feature_contri": 1,
    "cegb_penalty_split": 0,
    "cegb_penalty_feature_lazy": 0,
    "cegb_penalty_feature_coupled": 0,
    "forcedsplits_filename": None,
}


def preflight(params: Mapping[str, Any], train_set: Dataset) -> list[Finding]:
    """The findings that `train` would stop for or warn of. It needs no GPU.

    It assumes that there will be validation data.
    Parameters or labels that cannot be used at all are raised, as `train` raises them.

    Args:
        params: As for `train`.
        train_set: The training data, which is left as it is.

    Examples:
        >>> import lightgbm, numpy as np
        >>> X, y = np.arange(300.0)[:, None], np.arange(300) // 100
        >>> params = {"objective": "focal", "num_class": 3, "verbosity": -1}
        >>> findings = preflight({**params, "sigmoid": 2}, lightgbm.Dataset(X, y))
        >>> [finding.code for finding in findings]
        ['option-unused']
    """
    setup = make_setup(params)
    return dry_run(setup, Use(), train_set).findings


def dry_run(setup: Setup, use: Use, train_set: Dataset) -> Report:
    """All that `start_run` would find, on a copy's bins. No training follows."""
    cure = apply_cures(setup, use, limit_categories(train_set, setup), ())
    binned, findings = check_bins(cure.setup, use, cure.train_set, "dry run")
    findings += cure.findings
    run = Run.prepare(cure.setup, use, binned)
    is_local = device_of(run.params) == "cpu" and number(run.params, "num_machines", 1) == 1
    if run.objective is None and is_local:
        # LightGBM checks the rest, such as ranking groups, when it makes a model.
        unwanted = (ALIAS, "num_iterations", "forcedbins_filename")
        Booster({k: v for k, v in run.params.items() if k not in unwanted}, binned)
    return _as_report(run, findings)


def start_run(setup: Setup, use: Use, data: Dataset | Rows, findings: Sequence[Finding]) -> Run:
    """Prepare the run, and refuse it if it or `findings` has an error. Log the other findings."""
    _as_report(Run(setup, use, setup.params), findings).raise_errors()
    run = Run.prepare(setup, use, data)
    report = _as_report(run, findings)
    report.raise_errors()
    report.log(logger)
    # The bins are made by now. LightGBM takes any mention of this file as a request to change them.
    params = dict(run.params)
    if isinstance(data, Dataset):
        params.pop("forcedbins_filename", None)
    return replace(run, params=params, findings=tuple(report.findings))


def check_bins(
    setup: Setup, use: Use, train_set: Dataset, purpose: Literal["training", "copy", "dry run"]
) -> tuple[Dataset, list[Finding]]:
    """`train_set` itself is constructed only for training. Otherwise a copy is binned."""
    findings: list[Finding] = []
    params = {key: value for key, value in setup.params.items() if key != "num_iterations"}
    if setup.objective is not None:
        # Which metrics LightGBM gets is settled later, with the link.
        params["metric"] = "None"
    device = learning_device(params)
    if device != device_of(params):
        finding = codes.OPTION_UNUSED(
            place="device",
            problem=f"{quoted(device_of(params))} would be ignored, as it has no linear trees.",
            remedy="Remove it, or linear_tree.",
            value=device_of(params),
        )
        findings.append(finding)
    for_cpu = device == "cuda" and is_for_the_cpu(train_set, params)
    if purpose == "training":
        train_set = construct(train_set, params)
    else:
        train_set = binned_copy(train_set, params)
    rows, custom = train_set.num_data(), callable(params.get("objective"))
    findings += cuda_rules.any_device(rows, setup.outputs, custom or use.has_fevals)
    if custom and not has_usable_feature(train_set):
        findings.append(no_usable_feature(rows))
    if device == "gpu":
        bundles = is_on(params, "enable_bundle", True) and is_on(params, "is_enable_sparse", True)
        findings += cuda_rules.on_opencl(describe(train_set), sparse_stay_on_cpu=bundles)
    if device == "cuda":
        findings += cuda_rules.on_cuda(_cuda_run(setup, use, train_set, for_cpu))
        if not _has_cuda():
            # A check may well run on another machine than the training.
            code = codes.CUDA_NOT_HERE if purpose == "dry run" else codes.CUDA_MISSING
            finding = code(
                place="device",
                problem="'cuda' is not in this LightGBM.",
                remedy="Train with a build made with USE_CUDA=ON, such as conda-forge's; "
                "pip's has none.",
                value="cuda",
            )
            findings.append(finding)
    return train_set, findings


def no_usable_feature(rows: int) -> Finding:
    return codes.NO_USABLE_FEATURE(
        place="the Dataset",
        problem=f"Its {rows:,} rows have no feature that can be split, "
        "as a custom objective needs.",
        remedy="Check the features, or lower min_data_in_leaf.",
        value=rows,
    )


def _as_report(run: Run, more: Sequence[Finding]) -> Report:
    """All findings, with `preflight_ignore` applied."""
    report, ignored = Report(), as_list(run.setup.own.get("preflight_ignore"))
    for finding in (*run.setup.findings, *run.findings, *more):
        if finding.code in ignored:
            remedy = f"Overridden by preflight_ignore. {finding.remedy}"
            finding = replace(finding, severity="info", remedy=remedy)
        elif finding.severity == "error":
            override = f"To try anyway, add {finding.code} to preflight_ignore."
            finding = replace(finding, remedy=f"{finding.remedy} {override}")
        report.add(finding)
    return report


def _cuda_run(setup: Setup, use: Use, dataset: Dataset, binned_for_cpu: bool) -> cuda_rules.CudaRun:
    params = setup.params
    strategies = {str(params.get(key)).lower() for key in ("boosting", "data_sample_strategy")}
    bagged_share = number(params, "bagging_fraction", 1) if is_bagging(params) else 1
    table, ignored = describe(dataset), dict(_IGNORED_ON_CUDA)
    if any(feature.largest_category is not None for feature in table.features):
        # CUDA's split finder is handed it, and never reads it:
        # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/treelearner/cuda/cuda_best_split_finder.cu
        ignored["min_data_per_group"] = 1
    return cuda_rules.CudaRun(
        table=table,
        objective=str(params.get("objective")).lower(),
        metrics=[name.lower() for name in as_list(params.get("metric"))],
        ignored={
            name: params[name]
            for name, neutral in ignored.items()
            if _has_effect(params.get(name), neutral)
        },
        weighted=dataset.get_field("weight") is not None,
        outputs=setup.outputs,
        validates=use.validates,
        leaves=int(number(params, "num_leaves", 31)),
        max_depth=int(number(params, "max_depth", -1)),
        bagged_share=bagged_share,
        dart=is_dart(params),
        goss="goss" in strategies,
        quantized=is_on(params, "use_quantized_grad"),
        double_precision=is_on(params, "gpu_use_dp"),
        card_bytes=max(_card_sizes(), default=None),
        gpus=int(number(params, "num_gpu", 1)),
        visible_gpus=_visible_cards(),
        custom=callable(params.get("objective")),
        forest=is_forest(params),
        binned_for_cpu=binned_for_cpu,
    )


def _has_effect(value: object, neutral: float | None) -> bool:
    if hasattr(value, "tolist"):
        value = value.tolist()
    return any(number({"entry": entry}, "entry", math.nan) != neutral for entry in as_list(value))


@cache
def _has_cuda() -> bool:
    """Asked in a child process, because a CUDA build with a bad driver can crash."""
    probe = subprocess.run([sys.executable, "-c", _BUILD_PROBE], capture_output=True)
    return b"was not enabled in this build" not in probe.stderr


def _visible_cards() -> int:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return len(_card_sizes())
    return len(as_list(chosen))


@cache
def _card_sizes() -> list[int]:
    """The memory of each card here, in bytes."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        printed = subprocess.run(query, capture_output=True, check=True, timeout=30).stdout
        return [int(size) * 2**20 for size in printed.split()]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
