"""Whether CTC can align a transcript with its audio. If not, NeMo makes the row's loss zero."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class CtcFrames:
    """An encoder gives `first_frames` from `first_sample` on, and one more after each `stride`."""

    first_sample: int
    first_frames: int
    stride: int
    sample_rate: int

    def of(self, seconds: float) -> int:
        samples = round(seconds * self.sample_rate)
        return self.first_frames + (samples - self.first_sample) // self.stride

    def fits(self, tokens: Sequence[int], seconds: float) -> bool:
        frames = self.of(seconds)
        if 2 * len(tokens) <= frames:
            return True
        # Two equal tokens need a blank between them.
        blanks = sum(first == second for first, second in pairwise(tokens))
        return len(tokens) + blanks <= frames


Encode = Callable[[str, str | None], Sequence[int]]
"""From a text and its language to tokens."""
