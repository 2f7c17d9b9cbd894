"""The initial score, which LightGBM computes for its built-in objectives only."""

from __future__ import annotations

import lightgbm
import numpy as np
from numpy.typing import NDArray

from checkrail.lightgbm.chunked import ChunkedObjective, with_class_weights

Doubles = NDArray[np.float64]

_LEAST_SHARE = 1e-15


def initial_score(objective: ChunkedObjective, totals: Doubles, outputs: int) -> Doubles:
    """The logits of the classes' shares, as LightGBM's `boost_from_average` takes them."""
    alpha = getattr(
        with_class_weights(objective.function, len(totals), lambda: totals), "alpha", None
    )
    weighted = totals if alpha is None else totals * np.asarray(alpha)
    logs = np.log(np.maximum(weighted / max(weighted.sum(), _LEAST_SHARE), _LEAST_SHARE))
    return logs if outputs > 1 else logs[1:] - logs[0]


def set_initial_score(
    dataset: lightgbm.Dataset, score: Doubles, own: Doubles | None = None
) -> None:
    """Make a constructed Dataset start from `score`, on top of its `own` initial score."""
    scores = np.repeat(score, dataset.num_data())
    if own is not None:
        scores += np.ravel(own, order="F")
    dataset.set_field("init_score", scores)
