"""`from_formula` beside `from_loss`, and a whole round beside CatBoost's compiled objective."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import measuring
import catboost
import lightgbm as lgb
import numpy as np
import torch

from checkrail.lightgbm import ChunkedObjective, objective
from checkrail.lightgbm.derivatives import fused
from formulas import FORMULAS, focal, pseudo_huber, rows_for

FEATURES, ROUNDS = 28, 10


def moving_bytes(scores: Any, labels: Any, results: Any) -> None:
    """The floor: read each score and label once, and write both results."""
    for start in range(0, len(labels), 2**14):
        rows = slice(start, start + 2**14)
        results[0, :, rows] = scores[rows].T
        np.add(results[0, :, rows], labels[rows], out=results[1, :, rows])


def without_numba(work: Any) -> None:
    least, fused.LEAST_SCORES = fused.LEAST_SCORES, 2**62
    work()
    fused.LEAST_SCORES = least


def derivative_rows(rows: int) -> Iterator[list[str]]:
    cases = {name: FORMULAS[name] for name in ("pseudo-Huber", "Tweedie", "focal")}
    cases["cross_entropy"] = cases["focal"]._replace(
        formula=partial(focal, gamma=0), in_torch=torch.nn.CrossEntropyLoss(reduction="none")
    )
    for name, case in cases.items():
        data = rows_for(case, rows, 3)
        made = {
            "loss": ChunkedObjective.from_loss(case.in_torch, threads=1),
            "formula": ChunkedObjective.from_formula(case.formula, threads=1),
        }
        if case.outputs > 1:
            made["own"] = objective(name, threads=1)
        works = {key: partial(each.derivatives, *data) for key, each in made.items()}
        works["numpy"] = partial(without_numba, works["formula"])
        works["floor"] = partial(moving_bytes, *data, np.empty((2, case.outputs, rows), np.float32))
        np.testing.assert_allclose(works["formula"](), works["loss"](), rtol=1e-3, atol=1e-4)
        got = {key: f["cpu"] / rows * 1e9 for key, f in measuring.alternate(works, 5).items()}
        cells = [f"{got[key]:.1f}" if key in got else "" for key in ("loss", "numpy", "formula")]
        own = f"{got['own']:.1f}" if "own" in got else ""
        yield [name, *cells, f"{got['loss'] / got['formula']:.0f}x", own, f"{got['floor']:.1f}"]


class PseudoHuber:
    """CatBoost compiles this method with numba. It wants both derivatives negated."""

    def calc_ders_range(self, approxes: Any, targets: Any, weights: Any) -> Any:
        results = []
        for row in range(len(targets)):
            error = targets[row] - approxes[row]
            root = math.sqrt(1 + error * error)
            results.append((error / root, -1 / root**3))
        return results


def catboost_round(pool: Any, loss: Any) -> float:
    """Without the first round, in which it compiles."""
    ends: list[float] = []

    class Clock:
        def after_iteration(self, info: Any) -> bool:
            ends.append(time.perf_counter())
            return True

    options = {"depth": 6, "thread_count": 1, "allow_writing_files": False, "verbose": False}
    model = catboost.CatBoostRegressor(ROUNDS + 1, loss_function=loss, eval_metric="MAE", **options)
    model.fit(pool, callbacks=[Clock()])
    return float(np.median(np.diff(ends)))


def round_rows(rows: int) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    X = rng.random((rows, FEATURES), np.float32)
    y = X[:, 0] + X[:, 1] * X[:, 2] + rng.standard_t(3, rows).astype(np.float32) / 4
    params = {"num_leaves": 64, "max_depth": 6, "num_threads": 1, "verbosity": -1}
    data = lgb.Dataset(X, y, params=params)
    formula = ChunkedObjective.from_formula(pseudo_huber, threads=1)
    works = {
        "built-in": lgb.Booster(params | {"objective": "l2"}, data).update,
        "own": partial(lgb.Booster(params | {"objective": "none"}, data).update, fobj=formula),
    }
    built_in, own = (got["wall"] for got in measuring.alternate(works, ROUNDS + 1).values())
    yield ["LightGBM, `from_formula`", f"{built_in:.2f} s", f"{own:.2f} s", f"{own / built_in:.2f}"]
    pool = catboost.Pool(X, y)
    built_in, own = (catboost_round(pool, loss) for loss in ("RMSE", PseudoHuber()))
    yield ["CatBoost, compiled", f"{built_in:.2f} s", f"{own:.2f} s", f"{own / built_in:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--round-rows", type=int, default=2_500_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    header = ["ns a row", "`from_loss`", "NumPy", "Compiled", "Faster by", "By hand", "The floor"]
    measuring.table(header, derivative_rows(arguments.rows))
    measuring.table(
        ["A round", "Built-in L2", "Pseudo-Huber", "Ratio"], round_rows(arguments.round_rows)
    )


if __name__ == "__main__":
    main()
