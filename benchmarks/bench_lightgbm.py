"""The focal objective beside whole-array versions, and a whole round beside `multiclass`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import measuring
import lightgbm as lgb
import numpy as np
import torch

from checkrail.lightgbm import objective, train

CLASSES, FEATURES, GAMMA = 4, 48, 2.0


def turns(rows: int) -> int:
    """Short runs are noisier, so they are repeated more often."""
    return 31 if rows <= 10**6 else 7


def whole_array(scores: Any, dataset: lgb.Dataset) -> tuple[Any, Any]:
    """The same gradient and safe Hessian as one would first write them, with LightGBM's cast."""
    truth = np.eye(CLASSES)[dataset.get_label().astype(int)]
    terms = np.exp(scores - scores.max(1, keepdims=True))
    shares = terms / terms.sum(1, keepdims=True)
    p = (shares * truth).sum(1, keepdims=True)
    q, log_p = 1 - p, np.log(p)
    slope = q**GAMMA - GAMMA * p * q ** (GAMMA - 1) * log_p
    bend = GAMMA * p * q ** (GAMMA - 1) * (2 + log_p - (GAMMA - 1) * p * log_p / q)
    residual = shares - truth
    hessian = slope * shares * (1 - shares) + np.maximum(bend, 0) * residual**2
    return as_lightgbm_takes(slope * residual, hessian * (CLASSES / (CLASSES - 1)))


def as_lightgbm_takes(gradient: Any, hessian: Any) -> tuple[Any, Any]:
    return tuple(np.asarray(part.ravel(order="F"), np.float32) for part in (gradient, hessian))


def objective_rows(sizes: list[int]) -> Iterator[list[str]]:
    for rows in sizes:
        rng = np.random.default_rng(0)
        scores = np.asfortranarray(rng.normal(size=(rows, CLASSES)))
        dataset = lgb.Dataset(None, rng.integers(CLASSES, size=rows).astype(np.float32))
        dataset.weight = dataset.group = None
        labels = dataset.get_label()
        ours = {f"checkrail, {n} thread(s)": objective("focal", threads=n) for n in (1, 2)}
        if torch.cuda.is_available():
            ours["checkrail, CUDA"] = objective("focal", device="cuda")
        works = {"whole-array float64 NumPy": partial(whole_array, scores, dataset)}
        works |= {name: partial(loss.derivatives, scores, labels) for name, loss in ours.items()}
        for name in ours:
            expected = works["whole-array float64 NumPy"]()
            np.testing.assert_allclose(as_lightgbm_takes(*works[name]()), expected, atol=1e-5)
        if find_spec("imlightgbm"):
            from imlightgbm.objective import multiclass_focal_lgb_objective as theirs

            works["imlightgbm"] = lambda s=scores, d=dataset: as_lightgbm_takes(
                *theirs(s, d, GAMMA, CLASSES)
            )
        got = measuring.alternate(works, turns(rows))
        for name, figures in got.items():
            faster = [got[other]["wall"] / figures["wall"] for other in got if other not in ours]
            ratios = ", ".join(f"{ratio:.1f}x" for ratio in faster) if name in ours else ""
            yield [
                f"{rows:,}",
                name,
                f"{figures['wall']:.3f} s",
                f"{figures['user']:.3f} s",
                f"{figures['peak']:,.0f} MB",
                ratios,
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
    arguments = parser.parse_args()
    if arguments.full:
        return full_size()
    header = ["Rows", "Focal objective", "Time", "User CPU", "Scratch", "Faster than each"]
    measuring.table(header, objective_rows(arguments.rows))
    header = ["Rows", "A round of `multiclass`", "A round of `focal`", "Ratio"]
    measuring.table(header, round_rows(arguments.rows))


if __name__ == "__main__":
    main()
