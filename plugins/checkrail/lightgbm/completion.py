"""Give a custom classification objective what the built-in ones have: a start, and a link."""

from __future__ import annotations

import re
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray

from checkrail.lightgbm.chunked import ChunkedObjective, fitted

Doubles = NDArray[np.float64]

_LEAST_SHARE = 1e-15


def initial_score(objective: ChunkedObjective, totals: Doubles, outputs: int) -> Doubles:
    """The logits of the classes' shares, as LightGBM's `boost_from_average` takes them."""
    alpha = getattr(fitted(objective.function, len(totals), lambda: totals), "alpha", None)
    weighted = totals if alpha is None else totals * np.asarray(alpha)
    logs = np.log(np.maximum(weighted / max(weighted.sum(), _LEAST_SHARE), _LEAST_SHARE))
    return logs if outputs > 1 else logs[1:] - logs[0]


def complete(booster: lightgbm.Booster, start: Doubles | None, *, in_place: bool = False) -> None:
    """Fold `start` into the first trees, and name the built-in objective with the same link.

    The model then predicts probabilities by itself. `in_place` keeps the booster's datasets.
    """
    outputs = booster.num_model_per_iteration()
    if start is not None:
        first_trees = booster.model_to_string(num_iteration=1)
        leaves = re.findall(r"^num_leaves=(\d+)$", first_trees, re.MULTILINE)
        for tree, count in enumerate(leaves):
            for leaf in range(int(count)):
                booster.set_leaf_output(
                    tree, leaf, booster.get_leaf_output(tree, leaf) + start[tree]
                )
    name = "multiclass" if outputs > 1 else "binary"
    if in_place:
        booster.reset_parameter({"objective": name, "num_class": outputs, "sigmoid": 1})
        return
    line = f"objective={name} " + (f"num_class:{outputs}" if outputs > 1 else "sigmoid:1")
    text = re.sub(r"(?m)^objective=.*\n", "", booster.model_to_string(num_iteration=-1), count=1)
    text = text.replace("\nfeature_names=", f"\n{line}\nfeature_names=", 1)
    booster.model_from_string(text.replace("[objective: custom]", f"[objective: {name}]", 1))
    booster.params["objective"] = name


def set_start(dataset: lightgbm.Dataset, start: Doubles, own: Any = None) -> None:
    """Make a constructed Dataset start from `start`, on top of its `own` initial score."""
    scores = np.repeat(start, dataset.num_data())
    if own is not None:
        scores += np.ravel(own, order="F")
    dataset.set_field("init_score", scores)
