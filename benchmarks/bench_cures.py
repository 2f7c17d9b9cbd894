"""Held-out loss with a column of many categories: split for a GPU, capped, and as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import measuring
import lightgbm as lgb
import numpy as np
from sklearn.metrics import log_loss, mean_squared_error

from checkrail.lightgbm import train
from cuda_cases import cures_on_any_device, reported_run

ROWS, SEEDS = 60_000, 3


def row(
    name: str, params: dict[str, Any], X: Any, y: Any, rounds: int, loss: Callable[..., float]
) -> list[str]:
    def held_out(**more: Any) -> str:
        losses = []
        for seed in range(SEEDS):
            data = lgb.Dataset(X[:ROWS], y[:ROWS], categorical_feature=[0])
            model = train(params | more | {"seed": seed, "verbosity": -1}, data, rounds)
            losses.append(loss(y[ROWS:], model.predict(X[ROWS:])))
        return f"{np.mean(losses):.3f}"

    with cures_on_any_device():
        split = held_out()
    return [name, held_out(), split, held_out(max_categories=254)]


def main() -> None:
    params, X, y = reported_run(ROWS + 20_000)
    params |= {"objective": "focal", "device": "cpu"}
    rows = [row("Issue 6300's parameters, 400 categories, 60 rounds", params, X, y, 60, log_loss)]
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(1000, size=len(y)), rng.normal(size=(len(y), 4))])
    y = rng.normal(size=1000)[X[:, 0].astype(int)] + X[:, 1] + rng.normal(0, 0.3, len(y))
    for name, labels in {"Additive": y, "With a product": y + X[:, 2] * X[:, 3]}.items():
        for rounds in (100, 400):
            title = f"{name}, 1,000 categories, {rounds} rounds"
            rows.append(
                row(title, {"feature_fraction": 0.6}, X, labels, rounds, mean_squared_error)
            )
    measuring.table(["Held-out loss", "As it is", "Split", "`max_categories: 254`"], rows)


if __name__ == "__main__":
    main()
