"""A user's own versions of LightGBM's losses, beside the built-in ones."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import measuring
import lightgbm
import numpy as np
from sklearn import datasets
from statsmodels import datasets as surveys

from checkrail.lightgbm import ChunkedObjective, cv, train

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from own_losses import LOSSES, METRICS, OPTIONS

QUIET = {"verbosity": -1, "num_threads": 2}
SETTINGS = {"plain": {}, "weights": {}, "bagging": {"bagging_fraction": 0.7, "bagging_freq": 1}}
TABLES = {
    **dict.fromkeys(["l2", "l1", "huber", "quantile"], ("diabetes", "doctor visits")),
    **dict.fromkeys(["poisson", "tweedie"], ("doctor visits", "affairs")),
    "binary": ("breast cancer", "any affair"),
    "multiclass": ("digits", "party"),
}


def survey(name: str, label: str) -> tuple[Any, Any]:
    frame = getattr(surveys, name).load_pandas().data
    return frame.drop(columns=label).to_numpy(float), frame[label].to_numpy(float)


def table(name: str) -> tuple[Any, Any]:
    if name == "any affair":
        features, hours = table("affairs")
        return features, (hours > 0) * 1.0
    surveyed = {"doctor visits": ("randhie", "mdvis"), "affairs": ("fair", "affairs")}
    surveyed["party"] = "anes96", "PID"
    if name in surveyed:
        return survey(*surveyed[name])
    return getattr(datasets, f"load_{name.replace(' ', '_')}")(return_X_y=True)


def best_loss(loss: str, name: str, setting: str, is_own: bool, seed: int) -> float:
    """The held-out loss of five folds, at the best of 200 rounds."""
    features, labels = table(name)
    weights = np.random.default_rng(seed).uniform(0.2, 3, len(labels))
    data = lightgbm.Dataset(features, labels, weight=weights if setting == "weights" else None)
    params = {**QUIET, **SETTINGS[setting], "metric": METRICS[loss], "objective": loss}
    params |= {"num_class": len(set(labels))} if loss == "multiclass" else {}
    if is_own:
        params["objective"] = ChunkedObjective(LOSSES[loss], **OPTIONS[loss])
    results = (cv if is_own else lightgbm.cv)(params, data, 200, stratified=False, seed=seed)
    return min(results[f"valid {METRICS[loss]}-mean"])


def least_loss(loss: str, name: str) -> float:
    """LightGBM's metrics for counts leave out a constant, without which a ratio means little."""
    labels = table(name)[1]
    if loss == "poisson":
        return float(np.mean(labels - labels * np.log(labels.clip(1e-10))))
    return float(np.mean(4 * np.sqrt(labels))) if loss == "tweedie" else 0.0


def loss_rows() -> Iterator[list[str]]:
    for loss, names in TABLES.items():
        for name in names:
            floor, cells = least_loss(loss, name), []
            # On a small table, rounding alone moves a loss by 2%.
            draws = 3 if len(table(name)[1]) < 5000 else 1
            for setting in SETTINGS:
                own, built_in = (
                    statistics.mean(best_loss(loss, name, setting, is_own, n) for n in range(draws))
                    for is_own in (True, False)
                )
                cells.append(f"{(own - floor) / (built_in - floor):.3f}")
            yield [f"`{loss}`", name, *cells]


def seconds_a_round(run: Any, objective: Any, data: lightgbm.Dataset) -> float:
    times = []
    run(
        {**QUIET, "objective": objective}, data, 30, callbacks=[lambda _: times.append(time.time())]
    )
    return float(np.median(np.diff(times)))


def speed_rows() -> Iterator[list[str]]:
    features, labels = datasets.make_friedman1(500_000, 28, noise=1, random_state=0)
    data = lightgbm.Dataset(features, labels, params=QUIET).construct()
    for loss in ("l1", "quantile", "huber"):
        ways = (train, ChunkedObjective(LOSSES[loss])), (lightgbm.train, loss)
        turns = [[seconds_a_round(*way, data) for way in ways] for _ in range(7)]
        own, built_in = map(statistics.median, zip(*turns, strict=True))
        yield [
            f"`{loss}`",
            f"{built_in * 1e3:.0f} ms",
            f"{own * 1e3:.0f} ms",
            f"{own / built_in:.2f}",
        ]


if __name__ == "__main__":
    measuring.table(["Loss", "Built-in round", "Refitted round", "Ratio"], speed_rows())
    measuring.table(["Loss", "Table", *SETTINGS], loss_rows())
