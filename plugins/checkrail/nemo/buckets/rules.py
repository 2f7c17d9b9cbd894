"""Which bucket an utterance falls in, or why in none."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Bin = tuple[float, float]
"""The caps on input length and on tokens. In 1D bucketing the second is infinite."""

SPEEDS = (1.0, 0.9, 1.1)
"""The copies that NeMo's `perturb_speed` makes of each row."""

REMEDIES = {
    "too-long": "Add a longer bin.",
    "too-many-tokens": "Estimate the bins on this data, with the model's tokenizer.",
    "token-rate": "Check the transcript and the duration, or widen min_tps and max_tps.",
    "min-duration": "Lower min_duration.",
    "max-duration": "Raise max_duration.",
    "missing-from-tar": "Check that the manifests belong to these tar files.",
}


class Buckets:
    def __init__(
        self, bins: Sequence[Bin], strict: bool = True, max_ratio: Sequence[float] = ()
    ) -> None:
        self.bins, self.strict, self.max_ratio = list(bins), strict, list(max_ratio)
        self._lengths, self._tokens = (list(caps) for caps in zip(*bins, strict=True))

    def place(self, length: float, tokens: float) -> int | str:
        """The number of the bucket, or the reason why there is none."""
        first = bisect_left(self._lengths, length)
        if first == len(self.bins):
            return "too-long"
        end = bisect_right(self._lengths, self._lengths[first]) if self.strict else len(self.bins)
        for number in range(first, end):
            if tokens <= self._tokens[number]:
                too_fast = self.max_ratio and length and tokens / length > self.max_ratio[number]
                return "token-rate" if too_fast else number
        return "too-many-tokens"


@dataclass(frozen=True)
class Rules:
    """The buckets, and the limits that NeMo applies before them."""

    buckets: Buckets
    durations: tuple[float, float]
    token_rates: tuple[float, float]
    max_tpt: float
    truncated_to: float
    padded_to: float
    speeds: tuple[float, ...]
    sample_rate: int
    max_drop_share: float
    stock: Rules | None = None
    """The part of these rules that NeMo would apply without the filter."""

    def seconds(self, duration: float, speed: float) -> float:
        """The length that the sampler will see, after NeMo's augmentation."""
        if speed != 1:
            samples = math.floor(round(duration * self.sample_rate, 8) + 0.5)
            rounding = math.ceil(samples / speed - 0.5), math.floor(samples / speed + 0.5)
            duration = rounding[speed > 1] / self.sample_rate
        return max(min(duration, self.truncated_to), self.padded_to)

    def drop_reason(self, seconds: float, tokens: float, lengths: Bin | None = None) -> str | None:
        """Why speech is dropped, or None. `lengths` are for bins that are not in seconds."""
        if not self.durations[0] <= seconds <= self.durations[1]:
            return "min-duration" if seconds < self.durations[0] else "max-duration"
        if not self.token_rates[0] <= tokens / seconds <= self.token_rates[1]:
            return "token-rate"
        bucket = self.buckets.place(*(lengths or (seconds, tokens)))
        return bucket if isinstance(bucket, str) else None

    def for_copies(self, drop_reasons: Callable[[Rules], list[str | None]]) -> list[str | None]:
        """The drop reasons of the copies that NeMo makes of one row, as they will take effect.

        The copies are made behind the filter, so only NeMo can drop one and keep another. If it
        would keep one that the filter would drop, the whole row has to go.
        """
        reasons = drop_reasons(self)
        if any(reasons) and None in reasons:
            for reason, nemos in zip(reasons, drop_reasons(self.stock or self), strict=True):
                if reason and not nemos:
                    return [own or reason for own in reasons]
        return reasons
