"""Two ways to recode a column for a GPU. Any split on the result is one on the column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The codes of one part's categories. CUDA fails where the largest is a multiple of 32:
# https://github.com/lightgbm-org/LightGBM/issues/6784
# It also fails on a feature of over 256 bins, of which missing values take one:
# https://github.com/lightgbm-org/LightGBM/issues/7417
CODES = np.array([code for code in range(1, 259) if code % 32][:250])


def as_read(values: np.ndarray) -> np.ndarray:
    """LightGBM takes a value within its kZeroThreshold for zero."""
    return np.where(np.abs(values) <= np.float32(1e-35), 0, values)


@dataclass(frozen=True)
class Categories:
    """Each part is a column of its own, in which the other parts' categories are missing."""

    parts: list[NDArray[np.int64]]
    """Each is sorted."""

    def encode(self, values: np.ndarray) -> list[np.ndarray]:
        whole = np.trunc(values)
        columns = []
        for part in self.parts:
            place = np.searchsorted(part, whole).clip(max=len(part) - 1)
            columns.append(np.where(part[place] == whole, CODES[place], np.nan))
        return columns

    def decode(self, part: int, codes: np.ndarray) -> NDArray[np.int64]:
        return self.parts[part][np.searchsorted(CODES, codes)]

    @property
    def info(self) -> str:
        """The column's entry in a model's `feature_infos`."""
        return ":".join(map(str, [-1, *np.concatenate(self.parts)]))


@dataclass(frozen=True)
class Ranks:
    """Each value becomes the number of edges below it, so none is negative.

    Adding a constant would do that too, but would round small values together.
    """

    edges: NDArray[np.float64]
    info: str

    def encode(self, values: np.ndarray) -> list[np.ndarray]:
        return [np.where(np.isnan(values), np.nan, np.searchsorted(self.edges, as_read(values)))]

    def decode(self, threshold: float) -> float:
        if threshold < len(self.edges):
            return float(self.edges[int(threshold)])
        return np.inf
