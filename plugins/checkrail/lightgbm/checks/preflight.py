"""Test data and parameters before LightGBM can crash on them."""

from __future__ import annotations

import math
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from lightgbm import Booster, Dataset

from checkrail.core.findings import Finding
from checkrail.core.report import Report
from checkrail.lightgbm import codes
from checkrail.lightgbm.checks import cuda_rules
from checkrail.lightgbm.checks.binned import describe
from checkrail.lightgbm.chunked import with_class_weights
from checkrail.lightgbm.derivatives.labels import class_totals
from checkrail.lightgbm.fitting.binning import binned_copy, construct, keeps_its_bins
from checkrail.lightgbm.fitting.parameters import device_of, is_on, listed, number
from checkrail.lightgbm.fitting.pitfalls import check_built_in_labels
from checkrail.lightgbm.fitting.rare_categories import limit_categories
from checkrail.lightgbm.fitting.record import ALIAS
from checkrail.lightgbm.fitting.setup import Setup, make_setup

_BUILD_PROBE = (
    "import lightgbm as l, numpy as n; "
    "l.Booster({'device': 'cuda'}, l.Dataset(n.eye(9), n.ones(9), params={'device': 'cuda'}))"
)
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

    Example:
        >>> import lightgbm, numpy as np
        >>> X, y = np.arange(300.0)[:, None], np.arange(300) // 100
        >>> params = {"objective": "focal", "num_class": 3, "verbosity": -1}
        >>> findings = preflight({**params, "sigmoid": 2}, lightgbm.Dataset(X, y))
        >>> [finding.code for finding in findings]
        ['option-unused']
    """
    setup = make_setup(params)
    return run_preflight(setup, limit_categories(train_set, setup), dry_run=True).findings


def run_preflight(
    setup: Setup, train_set: Dataset, *, dry_run: bool = False, on_copy: bool = False
) -> Report:
    """`train_set` is constructed for the training that follows, unless a copy is to be binned.

    No training follows a `dry_run`, which always bins a copy.
    """
    on_copy = on_copy or dry_run
    findings: list[Finding] = []
    params = {key: value for key, value in setup.params.items() if key != "num_iterations"}
    # With linear_tree, LightGBM says itself that it goes back to the CPU.
    device = "cpu" if is_on(params, "linear_tree") else device_of(params)
    for_cpu = device == "cuda" != device_of(train_set.params or {})
    for_cpu = for_cpu and keeps_its_bins(train_set, params)
    train_set = (binned_copy if on_copy else construct)(train_set, params)
    rows, custom = train_set.num_data(), callable(params.get("objective"))
    findings += cuda_rules.any_device(rows, setup.outputs, custom or bool(setup.fevals))
    if custom and all(train_set.feature_num_bin(n) < 2 for n in range(train_set.num_feature())):
        findings.append(no_usable_feature(rows))
    if (
        on_copy
        and setup.objective is not None
        and (classes := setup.objective.classes(setup.outputs))
    ):
        totals = class_totals(train_set.get_field("label"), None, classes)
        with_class_weights(setup.objective.function, classes, lambda: totals)
    if not custom:
        check_built_in_labels(params, train_set.get_field("label"))
    if dry_run and not custom and device == "cpu" and number(params, "num_machines", 1) == 1:
        # LightGBM checks the rest, such as ranking groups, when it makes a model.
        Booster({key: params[key] for key in params.keys() - {ALIAS}}, train_set)
    if device == "gpu":
        bundles = is_on(params, "enable_bundle", True) and is_on(params, "is_enable_sparse", True)
        findings += cuda_rules.on_opencl(describe(train_set), sparse_stay_on_cpu=bundles)
    if device == "cuda":
        findings += cuda_rules.on_cuda(replace(_describe(setup, train_set), binned_for_cpu=for_cpu))
        if not _has_cuda():
            # A check may well run on another machine than the training.
            code = codes.CUDA_NOT_HERE if dry_run else codes.CUDA_MISSING
            finding = code(
                place="device",
                problem="'cuda' is not in this LightGBM.",
                remedy="Train with a build made with USE_CUDA=ON, such as conda-forge's; "
                "pip's has none.",
                value="cuda",
            )
            findings.append(finding)
    return as_report(setup, findings)


def no_usable_feature(rows: int) -> Finding:
    return codes.NO_USABLE_FEATURE(
        place="the Dataset",
        problem=f"Its {rows:,} rows have no feature that can be split, "
        "as a custom objective needs.",
        remedy="Check the features, or lower min_data_in_leaf.",
        value=rows,
    )


def as_report(setup: Setup, more: Sequence[Finding] = ()) -> Report:
    """The findings of `setup` and `more`, with `preflight_ignore` applied."""
    report, ignored = Report(), listed(setup.own.get("preflight_ignore"))
    for finding in (*setup.findings, *setup.unknown_metrics(), *more):
        if finding.code == codes.METRIC_ON_RAW_SCORES.name and not setup.validates:
            continue
        if finding.code in ignored:
            remedy = f"Overridden by preflight_ignore. {finding.remedy}"
            finding = replace(finding, severity="info", remedy=remedy)
        elif finding.severity == "error":
            override = f"To try anyway, add {finding.code} to preflight_ignore."
            finding = replace(finding, remedy=f"{finding.remedy} {override}")
        report.add(finding)
    return report


def _describe(setup: Setup, dataset: Dataset) -> cuda_rules.Run:
    params = setup.params
    strategies = {str(params.get(key)).lower() for key in ("boosting", "data_sample_strategy")}
    bagging = number(params, "bagging_freq", 0) > 0
    return cuda_rules.Run(
        table=describe(dataset),
        objective=str(params.get("objective")).lower(),
        metrics=[name.lower() for name in listed(params.get("metric"))],
        ignored={
            name: params[name]
            for name, neutral in _IGNORED_ON_CUDA.items()
            if _has_effect(params.get(name), neutral)
        },
        weighted=dataset.get_field("weight") is not None,
        outputs=setup.outputs,
        validates=setup.validates,
        leaves=int(number(params, "num_leaves", 31)),
        max_depth=int(number(params, "max_depth", -1)),
        bagged_share=number(params, "bagging_fraction", 1) if bagging else 1,
        dart="dart" in strategies,
        goss="goss" in strategies,
        quantized=is_on(params, "use_quantized_grad"),
        double_precision=is_on(params, "gpu_use_dp"),
        card_bytes=_card_bytes(),
    )


def _has_effect(value: Any, neutral: float | None) -> bool:
    entries = listed(value.tolist() if hasattr(value, "tolist") else value)
    return any(number({"entry": entry}, "entry", math.nan) != neutral for entry in entries)


@cache
def _has_cuda() -> bool:
    """Asked in a child process, because a CUDA build with a bad driver can crash."""
    probe = subprocess.run([sys.executable, "-c", _BUILD_PROBE], capture_output=True)
    return b"was not enabled in this build" not in probe.stderr


@cache
def _card_bytes() -> int | None:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        printed = subprocess.run(query, capture_output=True, check=True, timeout=30).stdout
        return max(map(int, printed.split())) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
