"""Which bucket an utterance falls in, or why in none."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from checkrail.nemo import codes

Bin = tuple[float, float]
"""The caps on input length and on tokens. In 1D bucketing the second is infinite."""

SPEEDS = (1.0, 0.9, 1.1)
"""The copies that NeMo's `perturb_speed` makes of each row."""

ENDLESS: Bin = math.inf, math.inf

_LONGEST_USUAL_SECONDS = 40

FORESEEN = {
    codes.TOO_LONG: "Add a longer bin.",
    codes.TOO_MANY_TOKENS: "Estimate the bins on this data, with the model's tokenizer.",
    codes.TOKEN_RATE: "Check the transcript and the duration, or widen min_tps and max_tps.",
    codes.MIN_DURATION: "Lower min_duration.",
    codes.MAX_DURATION: "Raise max_duration.",
    codes.VALIDATION_STATUS: "Set the loader's keep to the status that is wanted.",
    codes.MAX_CER: "Raise max_cer.",
    codes.SPEAKER_SIMILARITY: "Lower min_context_speaker_similarity.",
    codes.TOKEN_COUNT: "Widen min_tokens and max_tokens.",
    codes.MAX_UTTS: "Raise max_utts.",
    codes.NOT_PARSED: "Correct the text, or turn off normalize_transcripts.",
    codes.MISSING_FROM_TAR: "Check that the manifests belong to these tar files.",
    codes.CTC_ZERO_LOSS: "Check the transcript, or use larger tokens or less subsampling.",
}
"""The reasons for dropping a row that `check` foresees, each with its remedy."""

REMEDIES = {code.name: remedy for code, remedy in FORESEEN.items()}


def is_catch_all(bins: Sequence[Bin]) -> bool:
    """Whether the last bin is only there to reach a `max_duration` that no row comes near."""
    return len(bins) > 1 and bins[-1][0] > max(2 * bins[-2][0], _LONGEST_USUAL_SECONDS)


class Buckets:
    def __init__(
        self, bins: Sequence[Bin], strict: bool = True, max_ratio: Sequence[float] = ()
    ) -> None:
        self.bins, self.strict, self.max_ratio = list(bins), strict, list(max_ratio)
        self._lengths, self._tokens = (list(caps) for caps in zip(*bins, strict=True))
        self.is_2d = self._tokens[0] < math.inf
        self.has_limits = self.bins[-1] != ENDLESS or bool(self.max_ratio)

    @property
    def limits(self) -> object:
        """Equal for two sets of buckets that drop the same rows."""
        if not self.has_limits:
            return None
        return self.bins, self.strict and self.is_2d, self.max_ratio

    def select_bucket(self, length: float, tokens: float) -> int | str:
        """The number of the bucket, or the reason why there is none."""
        first = bisect_left(self._lengths, length)
        if first == len(self.bins):
            return "too-long"
        end = len(self.bins)
        if self.strict:
            end = bisect_right(self._lengths, self._lengths[first])
        for number in range(first, end):
            if tokens > self._tokens[number]:
                continue
            if self.max_ratio and length and tokens / length > self.max_ratio[number]:
                return "token-rate"
            return number
        return "too-many-tokens"


class Copy(NamedTuple):
    """One of the examples that NeMo makes of a row, and why it is dropped, if it is."""

    part: str
    """What to add to the row's place to name this one, as in ", alt_text de"."""

    speed: float
    seconds: float
    tokens: int | None
    reason: str | None

    @property
    def text_part(self) -> str:
        """`part` without the window: the same for all copies that have one text."""
        return self.part.partition(", window")[0]


@dataclass(frozen=True)
class Rules:
    """The buckets, and the augmentation and limits that NeMo applies before them."""

    buckets: Buckets
    durations: tuple[float, float]
    token_rates: tuple[float, float]
    tokens_per_token: tuple[float, float]
    truncated_to: float
    padded_to: float
    window: tuple[float, float] | None
    """The duration and the hop of the windows that rows are cut into."""

    speeds: tuple[float, ...]
    sample_rate: int
    max_drop_share: float | None
    measures_tokens: bool
    """Whether lengths or limits are in tokens, as under multimodal sampling."""

    stock: Rules | None = None
    """The part of these rules that NeMo would apply without the filter."""

    @property
    def needs_tokens(self) -> bool:
        by_rate = self.token_rates[0] > 0 or self.token_rates[1] < math.inf
        return by_rate or self.measures_tokens or self.buckets.is_2d or bool(self.buckets.max_ratio)

    @property
    def limits_tpt(self) -> bool:
        return self.tokens_per_token[0] > 0 or self.tokens_per_token[1] < math.inf

    @property
    def adds_limits(self) -> bool:
        """Whether the filter may drop a row that NeMo would keep."""
        if self.stock is None:
            return False
        return (
            self.buckets.limits != self.stock.buckets.limits
            or self.token_rates != self.stock.token_rates
            or self.tokens_per_token != self.stock.tokens_per_token
        )

    def seconds(self, duration: float, speed: float) -> list[float]:
        """The lengths that the sampler will see after NeMo's augmentation: one for each window."""
        if speed != 1:
            samples = self._samples(duration) / speed
            # Lhotse rounds a half up when it speeds audio up, and down when it slows it down.
            if speed > 1:
                duration = math.floor(samples + 0.5) / self.sample_rate
            else:
                duration = math.ceil(samples - 0.5) / self.sample_rate
        duration = min(duration, self.truncated_to)
        if self.window is None:
            return [max(duration, self.padded_to)]
        width, hop = self.window
        last = math.ceil(max(duration - width, 0) / hop)
        starts = [hop * number for number in range(last + (duration > last * hop))]
        rests = ((self._samples(duration) - self._samples(s)) / self.sample_rate for s in starts)
        return [max(min(rest, width), self.padded_to) for rest in rests]

    def _samples(self, seconds: float) -> int:
        return math.floor(round(seconds * self.sample_rate, 8) + 0.5)

    def duration_reason(self, seconds: float) -> str | None:
        shortest, longest = self.durations
        if shortest <= seconds <= longest:
            return None
        return "min-duration" if seconds < shortest else "max-duration"

    def drop_reason(self, seconds: float, tokens: float, lengths: Bin | None = None) -> str | None:
        """Why speech is dropped, or None. `lengths` are for bins that are not in seconds."""
        reason = self.duration_reason(seconds)
        if reason is not None:
            return reason
        if not self.token_rates[0] <= tokens / seconds <= self.token_rates[1]:
            return "token-rate"
        bucket = self.buckets.select_bucket(*(lengths or (seconds, tokens)))
        return bucket if isinstance(bucket, str) else None

    def copies(
        self,
        part: str,
        duration: float,
        tokens: int | None,
        reason: str | None = None,
        measure: Callable[[float, int], Bin] | None = None,
    ) -> list[Copy]:
        """One text of a row, at each speed and in each window. `reason` drops them all."""
        copies = []
        for speed in self.speeds:
            for number, seconds in enumerate(self.seconds(duration, speed), 1):
                lengths = None
                if measure is not None:
                    lengths = measure(seconds, tokens or 0)
                own = reason or self.drop_reason(seconds, tokens or 0, lengths)
                name = part
                if self.window is not None:
                    name += f", window {number}"
                copies.append(Copy(name, speed, seconds, tokens, own))
        return copies

    def decide_drops(self, copies_under: Callable[[Rules], list[Copy]]) -> tuple[list[Copy], bool]:
        """What becomes of a row's copies, and whether the filter has to remove the row for that.

        The copies are made behind the filter, so only NeMo can drop one and keep another. If it
        would keep one that the filter drops, the whole row has to go.
        """
        copies = copies_under(self)
        if not any(each.reason for each in copies):
            return copies, False
        for own, nemos in zip(copies, copies_under(self.stock or self), strict=True):
            if own.reason and not nemos.reason:
                return [each._replace(reason=each.reason or own.reason) for each in copies], True
        return copies, False
