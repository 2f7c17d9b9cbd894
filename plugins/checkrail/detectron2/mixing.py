"""Several datasets as one, so that a uniform sampler draws from each at a stated ratio."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from checkrail.core.codes import TOO_LARGE
from checkrail.core.integers import checked_index

# An image's number of places is whole, so more places bring it nearer to its repeat factor.
PLACES_PER_IMAGE = 16
# TrainingSampler holds a permutation of all places.
_AMPLE_PLACES = 2**22
_MOST_PLACES = 2**28

Counts = NDArray[np.int64]


def places(
    name: str, factors: Sequence[NDArray[Any]], ratios: Sequence[float], per_image: int
) -> list[Counts]:
    """How often each image is listed: at least once, and `per_image` times where that is cheap."""
    # Absurd ratios or repeat thresholds give infinity or NaN, which are refused below.
    with np.errstate(all="ignore"):
        shares = np.array(ratios) / max(ratios)
        shares /= shares.sum()
        least = np.max(np.array([part.sum() / part.min() for part in factors]) / shares)
    if not least <= _MOST_PLACES:
        needed = np.nan_to_num(np.ceil(least), nan=np.inf, posinf=np.inf)
        raise TOO_LARGE.refusal(
            place=name,
            problem=f"It needs {needed:,.15g} places to list every image at its ratios, "
            f"over the limit of {_MOST_PLACES:,}.",
            remedy="Bring the ratios nearer to the datasets' sizes, or lower repeat_threshold.",
            value=needed,
        )
    total = least * min(max(_AMPLE_PLACES // least, 1), per_image)
    counts = []
    for part, share in zip(factors, shares, strict=True):
        beyond_one = np.maximum(part * (total * share / part.sum()) - 1, 0)
        counts.append(1 + np.diff(np.rint(np.cumsum(beyond_one)), prepend=0).astype(np.int64))
    return counts


class MixedRecords(Dataset, Sequence[Any]):
    """A view in which record `r` of part `p` has `counts[p][r]` places."""

    def __init__(
        self, parts: Sequence[Sequence[Any]], counts: Sequence[Counts], source_field: str | None
    ) -> None:
        self._parts, self._source_field = parts, source_field
        self._ends = np.cumsum(np.concatenate(counts))
        self._first_records = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        place = checked_index(index, len(self), what="index of a mix") % len(self)
        number = np.searchsorted(self._ends, place, side="right")
        source = int(np.searchsorted(self._first_records, number, side="right")) - 1
        record = self._parts[source][int(number - self._first_records[source])]
        return record if self._source_field is None else {**record, self._source_field: source}

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
