"""The rows that a sampler is offered: each source's, and how often each is drawn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from checkrail.nemo.data.lengths import Lengths


class Part(NamedTuple):
    name: str
    lengths: Lengths
    """Those that pass the loader's limits, after its augmentation."""

    rows_read: int
    weight: float = 1.0
    """How often one of its rows is drawn, against those of the other parts."""


@dataclass(frozen=True)
class Mix:
    parts: Sequence[Part]
    in_tokens: bool = False
    """Under multimodal sampling, "seconds" are tokens of input."""

    is_2d: bool = True

    @cached_property
    def lengths(self) -> Lengths:
        if len(self.parts) == 1:
            return self.parts[0].lengths
        weights = [part.weight for part in self.parts]
        return Lengths.mixed([part.lengths for part in self.parts], weights)

    def share_of(self, part: Part) -> float:
        drawn = sum(each.weight * each.lengths.count for each in self.parts)
        return part.weight * part.lengths.count / drawn
