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
METHODS = ("least-padding", "equal-occupancy")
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
        return [length if cap == math.inf else [length, int(cap)] for length, cap in self.bins]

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
        rates = {"max_tpt" if self.in_tokens else "max_tps": self.max_tps} if self.max_tps else {}
        return {"bucket_duration_bins": self.for_nemo, "bucket_batch_size": batch_sizes, **rates}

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
    method: str = METHODS[0]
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
            if options.choice("method", self.method, METHODS) == METHODS[1] and buckets % splits:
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
        if self.method == METHODS[0]:
            start = lengths, self.buckets, self.audio_weight
            plan = Plan(least_padding(*start, deviations, longest, sources, smoothed))
        else:
            groups = max(1, self.buckets // self.sub_buckets)
            last = math.inf if is_far else longest
            plan = Plan(*equal_occupancy(lengths, groups, self.sub_buckets, deviations, last))
        return plan if longest == math.inf else plan.reaching(longest, stretch=not is_far)

    def weight_for(self, mix: Mix) -> float:
        return self.audio_weight if mix.is_2d else 1

    def plans(self, mix: Mix, sizes_of: Callable[[Sequence[Bin]], list[int]]) -> dict[str, Plan]:
        """NeMo's method's plan, and this one's, which by `audio_weight` never pads more.

        On a few rows, NeMo's many bins fit more closely than smoothed ones. Ours then give up the
        smoothing, and if that is not enough, are NeMo's.
        """

        def made(planner: Planner, smoothed: bool = True) -> Plan:
            plan = planner.plan(mix.lengths, [part.lengths for part in mix.parts], smoothed)
            bins = [(math.floor(n) if mix.in_tokens else n, cap) for n, cap in plan.bins]
            if mix.is_2d:
                return Plan(bins, plan.max_tps, mix.in_tokens)
            return Plan([(length, math.inf) for length in sorted(dict(bins))], [], mix.in_tokens)

        def padding(plan: Plan) -> float:
            return forecast(mix.lengths, plan.buckets, sizes_of(plan.bins)).weighted(weight)

        weight = self.weight_for(mix)
        splits = min(self.sub_buckets, self.buckets) if mix.is_2d else 1
        even = self.buckets - self.buckets % splits
        nemos = made(replace(self, method=METHODS[1], buckets=even, sub_buckets=splits))
        if self.method == METHODS[1]:
            return {self.method: nemos}
        own = replace(self, audio_weight=weight)
        tries, most = (made(own, smoothed) for smoothed in (True, False)), padding(nemos) + 1e-12
        return {
            METHODS[1]: nemos,
            self.method: next((p for p in tries if padding(p) <= most), nemos),
        }
