"""The focal objective beside whole-array versions, and a whole round beside `multiclass`."""

from __future__ import annotations

import argparse
import sys
import time
import timeit
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import measuring
import lightgbm as lgb
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from checkrail.lightgbm import ChunkedObjective, objective, train

CLASSES, FEATURES, GAMMA = 4, 48, 2.0
BARE, FLOOR = "whole-array float64 NumPy", "moving the bytes"
KINDS = "from_fobj", "focal in NumPy", "focal, compiled"


def turns(rows: int) -> int:
    """Short runs are noisier, so they are repeated more often."""
    return 31 if rows <= 10**6 else 9


def whole_array(scores: Any, dataset: lgb.Dataset) -> tuple[Any, Any]:
    """The same gradient and safe Hessian as one would first write them."""
    truth = np.eye(CLASSES)[dataset.get_label().astype(int)]
    terms = np.exp(scores - scores.max(1, keepdims=True))
    shares = terms / terms.sum(1, keepdims=True)
    p = (shares * truth).sum(1, keepdims=True)
    q, log_p = 1 - p, np.log(p)
    slope = q**GAMMA - GAMMA * p * q ** (GAMMA - 1) * log_p
    bend = GAMMA * p * q ** (GAMMA - 1) * (2 + log_p - (GAMMA - 1) * p * log_p / q)
    residual = shares - truth
    hessian = slope * shares * (1 - shares) + np.maximum(bend, 0) * residual**2
    return slope * residual, hessian * (CLASSES / (CLASSES - 1))


def as_lightgbm_takes(gradient: Any, hessian: Any) -> tuple[Any, Any]:
    return tuple(np.asarray(part.ravel(order="F"), np.float32) for part in (gradient, hessian))


def moving_bytes(scores: Any, labels: Any, results: Any) -> None:
    """The floor: read each score and label once, and write both results."""
    for start in range(0, len(labels), 2**14):
        rows = slice(start, start + 2**14)
        results[0, :, rows] = scores[rows].T
        np.add(results[0, :, rows], labels[rows], out=results[1, :, rows])


def contender(name: str, rows: int) -> dict[str, float]:
    """Runs in a process of its own: what a process freed before changes what allocating costs."""
    kind, _, threads = name.partition(", threads: ")
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(CLASSES, rows)).T
    labels = rng.integers(CLASSES, size=rows, dtype=np.int8).astype(np.float32)
    dataset = SimpleNamespace(
        get_label=lambda: labels, get_weight=lambda: None, get_group=lambda: None
    )
    if kind == FLOOR:
        work = partial(moving_bytes, scores, labels, np.empty((2, CLASSES, rows), np.float32))
    elif kind == BARE:
        work = lambda: as_lightgbm_takes(*whole_array(scores, dataset))  # noqa: E731
    elif kind == "imlightgbm":
        from imlightgbm.objective import multiclass_focal_lgb_objective as theirs

        work = lambda: as_lightgbm_takes(*theirs(scores, dataset, GAMMA, CLASSES))  # noqa: E731
    elif kind == "from_fobj":
        chunked = ChunkedObjective.from_fobj(whole_array, threads=int(threads))
        work = partial(chunked, scores, dataset)
    else:
        if kind == "focal in NumPy":
            # As where the extra `fast` is not installed.
            sys.modules["numba"] = None
        work = partial(objective("focal", threads=int(threads)), scores, dataset)
    work()
    times = timeit.repeat(work, number=1, repeat=turns(rows))
    figures = {"wall": float(np.median(times)), "peak": measuring.measure(work)["peak"]}
    if threads:
        found, expected = as_lightgbm_takes(*work()), whole_array(scores, dataset)
        gap = np.abs(np.subtract(found, as_lightgbm_takes(*expected))).max()
        figures["gap"] = float(gap)
    return figures


def objective_rows(sizes: list[int]) -> Iterator[list[str]]:
    names = [BARE, *["imlightgbm"] * bool(find_spec("imlightgbm")), FLOOR]
    names += [f"{kind}, threads: {n}" for kind in KINDS for n in (1, 2)]
    for rows in sizes:
        works = {name: (name, rows) for name in names}
        got = measuring.alternate(works, 3, lambda w: measuring.in_new_process(contender, *w))
        for name, figures in got.items():
            yield [
                f"{rows:,}",
                name,
                f"{figures['wall']:.3f} s",
                f"{figures['peak']:,.0f} MB",
                f"{got[BARE]['wall'] / figures['wall']:.1f}x",
                f"{figures['gap']:.1g}" if "gap" in figures else "",
            ]


def synthetic(rows: int) -> lgb.Dataset:
    rng = np.random.default_rng(0)
    features = rng.random((rows, FEATURES), np.float32)
    signal = features[:, :CLASSES] + features[:, CLASSES : 2 * CLASSES] * features[:, -CLASSES:]
    labels = (signal + rng.random(signal.shape, np.float32)).argmax(1).astype(np.float32)
    return lgb.Dataset(features, labels, params={"verbosity": -1})


def round_rows(sizes: list[int]) -> Iterator[list[str]]:
    for rows in sizes:
        dataset = synthetic(rows).construct()
        params = {"num_class": CLASSES, "verbosity": -1, "force_row_wise": True}
        built_in = lgb.Booster({**params, "objective": "multiclass"}, dataset)
        custom, focal = lgb.Booster({**params, "objective": "none"}, dataset), objective("focal")
        works = {"built-in": built_in.update, "focal": partial(custom.update, fobj=focal)}
        measuring.alternate(works, 1)
        stock, ours = (got["wall"] for got in measuring.alternate(works, turns(rows)).values())
        yield [f"{rows:,}", f"{stock:.2f} s", f"{ours:.2f} s", f"{ours / stock:.2f}x"]


def calibration_error(probabilities: Any, labels: Any) -> float:
    """The gap between confidence and accuracy in 15 bins, weighted by their rows."""
    bins = (probabilities.max(1) * 15).astype(int)
    gaps = probabilities.max(1) - (probabilities.argmax(1) == labels)
    return np.abs(np.bincount(bins, gaps)).sum() / len(labels)


def calibration_rows(paths: list[str]) -> Iterator[list[str]]:
    """Each table has no header, and its label last. Figures are means over five splits."""
    balanced = {"objective": "focal", "objective_params": {"alpha": "balanced"}}
    runs = {"built-in": {"objective": "binary"}, "focal": {"objective": "focal"}}
    runs |= {"focal, calibrated": {"objective": "focal", "calibrate": True}}
    runs |= {"balanced": balanced, "balanced, calibrated": balanced | {"calibrate": True}}
    for path in paths:
        table = pd.read_csv(path, header=None)
        y = pd.factorize(table.pop(table.columns[-1]))[0]
        X = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
        for name, params in runs.items():
            figures = []
            for seed in range(5):
                part = np.random.default_rng(seed).choice(3, len(y), p=[0.5, 0.2, 0.3])
                fit, valid = (lgb.Dataset(X[part == n], y[part == n]) for n in (0, 1))
                stopping = {"early_stopping_round": 20, "verbosity": -1}
                p = train(params | stopping, fit, 500, [valid]).predict(X[part == 2])
                p, truth = np.c_[1 - p, p], y[part == 2]
                figures.append([calibration_error(p, truth), log_loss(truth, p)])
            yield [Path(path).stem, name, *(f"{value:.4f}" for value in np.mean(figures, 0))]


def full_size() -> None:
    dataset, marks = synthetic(35_322_835), [time.perf_counter()]

    def mark(_: object) -> None:
        marks.append(time.perf_counter())

    params = {"objective": "focal", "num_class": CLASSES, "verbosity": -1, "force_col_wise": True}
    train(params, dataset, 3, callbacks=[mark])
    first, *later = np.diff(marks).round(1).tolist()
    print(f"binning and round 1: {first} s; rounds 2 and 3: {later} s")
    print(f"process peak, with 6,782 MB of raw features: {measuring.megabytes('VmHWM'):,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10**6, 10**7])
    parser.add_argument("--full", action="store_true", help="only train at 35,322,835 rows")
    parser.add_argument("--calibrate", nargs="+", metavar="CSV", help="only calibrate on these")
    arguments = parser.parse_args()
    if arguments.calibrate:
        header = ["Table", "Objective", "Calibration error", "Log loss"]
        return measuring.table(header, calibration_rows(arguments.calibrate))
    if arguments.full:
        return full_size()
    header = ["Rows", "Focal objective", "Time", "Scratch", "Against whole-array", "Largest gap"]
    measuring.table(header, objective_rows(arguments.rows))
    header = ["Rows", "A round of `multiclass`", "A round of `focal`", "Ratio"]
    measuring.table(header, round_rows(arguments.rows))


if __name__ == "__main__":
    main()
