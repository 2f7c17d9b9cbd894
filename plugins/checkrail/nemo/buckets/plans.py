"""From lengths to a bucket plan: bins, batch sizes and their YAML."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from checkrail.core.options import Options
from checkrail.nemo import codes
from checkrail.nemo.buckets.costs import forecast
from checkrail.nemo.buckets.equal_occupancy import equal_occupancy
from checkrail.nemo.buckets.least_padding import least_padding
from checkrail.nemo.buckets.mix import Mix
from checkrail.nemo.buckets.rules import SPEEDS, Bin, Buckets
from checkrail.nemo.data.lengths import Lengths
from checkrail.nemo.data.manifest import MAX_SECONDS

FORMAT = 1
MAX_BUCKETS = 1000
LEAST_PADDING = "least-padding"
EQUAL_OCCUPANCY = "equal-occupancy"
METHODS = (LEAST_PADDING, EQUAL_OCCUPANCY)
# CTC computes nothing for padded tokens, and the others little beside their encoder.
_AUDIO_WEIGHTS: dict[str | None, float] = {
    "ctc": 1,
    "attention": 0.9,
    "transducer": 0.8,
    "hybrid": 0.8,
}
KEYS = ("bucket_duration_bins", "bucket_batch_size", "max_tps", "max_tpt")
# The last group is stretched to a max_duration that is within this factor of the longest row.
_NEAR = 1.1

HEADER = f"# checkrail bucket plan, format {FORMAT}. These keys go in NeMo's train_ds.\n"


@dataclass(frozen=True)
class Plan:
    bins: Sequence[Bin]
    max_tps: list[float] = field(default_factory=list)
    in_tokens: bool = False

    @property
    def buckets(self) -> Buckets:
        return Buckets(self.bins, max_ratio=self.max_tps)

    @property
    def for_nemo(self) -> list[float | list[float]]:
        """The value of `bucket_duration_bins`."""
        if self.bins[0][1] == math.inf:
            return [length for length, _ in self.bins]
        return [[length, int(cap)] for length, cap in self.bins]

    def reaching(self, longest: float, *, stretch: bool) -> Plan:
        """With room for rows of up to `longest` seconds: in the last group, or in one more bin."""
        edge, cap = self.bins[-1]
        last = longest, math.ceil(cap * longest / edge)
        if edge >= longest:
            return self
        if stretch:
            bins = [(longest if length == edge else length, cap) for length, cap in self.bins[:-1]]
            return replace(self, bins=[*bins, last])
        return replace(self, bins=[*self.bins, last], max_tps=self.max_tps + self.max_tps[-1:])

    def settings(self, batch_sizes: Sequence[int]) -> dict[str, object]:
        settings: dict[str, object] = {
            "bucket_duration_bins": self.for_nemo,
            "bucket_batch_size": batch_sizes,
        }
        if self.max_tps:
            key = "max_tpt" if self.in_tokens else "max_tps"
            settings[key] = self.max_tps
        return settings

    def to_yaml(self, batch_sizes: Sequence[int]) -> str:
        return HEADER + as_lines(self.settings(batch_sizes))


def audio_weight_of(kind: str | None) -> float:
    """How much audio padding counts against tokens', for a kind of model."""
    return _AUDIO_WEIGHTS.get(kind, Planner.audio_weight)


def as_lines(settings: dict[str, object], indent: str = "") -> str:
    return "".join(f"{indent}{key}: {json.dumps(value)}\n" for key, value in settings.items())


@dataclass(frozen=True)
class Planner:
    """`buckets` is the number of bins in all; equal occupancy has `sub_buckets` in each group."""

    buckets: int
    method: str = LEAST_PADDING
    sub_buckets: int = 2
    audio_weight: float = 0.5
    outlier_deviations: float = 4.0
    min_duration: float = 0.0
    max_duration: float | None = None
    perturb_speed: bool = False

    def __post_init__(self) -> None:
        with Options("bin estimation") as options:
            buckets = options.integer("buckets", self.buckets, minimum=1, maximum=MAX_BUCKETS)
            splits = options.integer("sub_buckets", self.sub_buckets, minimum=1)
            method = options.choice("method", self.method, METHODS)
            if method == EQUAL_OCCUPANCY and buckets % splits:
                options.refuse(
                    "buckets",
                    buckets,
                    problem=f"{buckets:,} is no multiple of {splits:,} sub_buckets.",
                    remedy="For N groups of M, give N x M buckets and M sub_buckets.",
                )
            options.number("audio_weight", self.audio_weight, minimum=0, maximum=1)
            options.number("outlier_deviations", self.outlier_deviations, above=0, maximum=10**9)
            shortest = options.number("min_duration", self.min_duration, minimum=0)
            if self.max_duration is not None:
                options.number(
                    "max_duration", self.max_duration, above=max(0, shortest), maximum=MAX_SECONDS
                )
            options.flag("perturb_speed", self.perturb_speed)

    def select(self, lengths: Lengths) -> Lengths:
        """The lengths that will reach the sampler."""
        if self.perturb_speed:
            lengths = lengths.at_speeds(SPEEDS)
        chosen = lengths.between(
            math.nextafter(self.min_duration, -1), self.max_duration or math.inf
        )
        if chosen.count == 0:
            limits = [self.min_duration, self.max_duration]
            raise codes.NO_ROWS.refusal(
                place="the duration limits",
                problem=f"The limits {limits} leave no row.",
                remedy="Widen them.",
                value=limits,
            )
        return chosen

    def plan(
        self, lengths: Lengths, sources: Sequence[Lengths] = (), smoothed: bool = True
    ) -> Plan:
        longest = self.max_duration or math.inf
        is_far = longest > _NEAR * lengths.seconds[-1]
        deviations = self.outlier_deviations
        if self.method == LEAST_PADDING:
            bins = least_padding(
                lengths, self.buckets, self.audio_weight, deviations, longest, sources, smoothed
            )
            plan = Plan(bins)
        else:
            groups = max(1, self.buckets // self.sub_buckets)
            last = math.inf if is_far else longest
            plan = Plan(*equal_occupancy(lengths, groups, self.sub_buckets, deviations, last))
        if longest == math.inf:
            return plan
        return plan.reaching(longest, stretch=not is_far)

    def weight_for(self, mix: Mix) -> float:
        return self.audio_weight if mix.is_2d else 1

    def split_for(self, mix: Mix) -> tuple[int, int]:
        """The duration groups of NeMo's method, and the token buckets in each."""
        if not mix.is_2d:
            return self.buckets, 1
        sub_buckets = min(self.sub_buckets, self.buckets)
        return self.buckets // sub_buckets, sub_buckets

    def nemo_plan(self, mix: Mix) -> Plan:
        groups, sub_buckets = self.split_for(mix)
        nemos = replace(
            self, method=EQUAL_OCCUPANCY, buckets=groups * sub_buckets, sub_buckets=sub_buckets
        )
        return nemos._plan_of_mix(mix)

    def plans(self, mix: Mix, sizes_of: Callable[[Sequence[Bin]], list[int]]) -> dict[str, Plan]:
        """By method: NeMo's plan at `sub_buckets`, and this planner's, which never pads more.

        On a few rows, NeMo's many bins fit more closely than smoothed ones. Ours then give up the
        smoothing, and if that is not enough, are NeMo's.
        """
        nemos = self.nemo_plan(mix)
        if self.method == EQUAL_OCCUPANCY:
            return {EQUAL_OCCUPANCY: nemos}
        weight = self.weight_for(mix)

        def padding(plan: Plan) -> float:
            return forecast(mix.lengths, plan.buckets, sizes_of(plan.bins)).weighted(weight)

        most = padding(nemos) + 1e-12
        for smoothed in (True, False):
            ours = replace(self, audio_weight=weight)._plan_of_mix(mix, smoothed)
            if padding(ours) <= most:
                return {EQUAL_OCCUPANCY: nemos, LEAST_PADDING: ours}
        return {EQUAL_OCCUPANCY: nemos, LEAST_PADDING: nemos}

    def _plan_of_mix(self, mix: Mix, smoothed: bool = True) -> Plan:
        plan = self.plan(mix.lengths, [part.lengths for part in mix.parts], smoothed)
        bins = plan.bins
        if mix.in_tokens:
            bins = [(math.floor(length), cap) for length, cap in bins]
        if mix.is_2d:
            return Plan(bins, plan.max_tps, mix.in_tokens)
        lengths = sorted({length for length, _ in bins})
        return Plan([(length, math.inf) for length in lengths], [], mix.in_tokens)
