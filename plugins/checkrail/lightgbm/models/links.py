"""How scores become predictions, and the built-in objectives that predict in the same way."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

Doubles = NDArray[np.float64]

# A finished model has one of these as its parameter `objective`. SHAP and the ONNX converter read
# the link from it, by the whole name or by its start. LightGBM knows none of them, so its `refit`
# fails, where it would otherwise minimise another loss.
MARKERS = ("binary_logloss", "multiclass_custom", "poisson_custom", "regression_custom")


@dataclass(frozen=True)
class Link:
    name: str
    outputs: int

    @property
    def classifies(self) -> bool:
        return self.name in ("logit", "softmax")

    @property
    def built_in(self) -> str | None:
        """LightGBM's objective with this link. Several raw outputs need none, and give None."""
        if self.outputs == 1:
            return {"identity": "regression", "logit": "binary", "log": "poisson"}[self.name]
        return {"softmax": "multiclass", "logit": "multiclassova"}.get(self.name)

    @property
    def marker(self) -> str:
        start = (self.built_in or "custom").removesuffix("ova")
        for marker in MARKERS:
            if marker.startswith(start):
                return marker
        return "custom"

    def __call__(self, scores: Doubles) -> Doubles:
        if self.name == "logit":
            return expit(scores)
        if self.name == "softmax":
            return softmax(scores, 1)
        if self.name == "log":
            return np.exp(scores)
        return scores
