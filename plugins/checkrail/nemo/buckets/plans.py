"""From lengths to a bucket plan: bins, batch sizes and their YAML."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from checkrail.core.errors import BadValueError
from checkrail.core.findings import error
from checkrail.core.options import Options
from checkrail.nemo.buckets.equal_occupancy import equal_occupancy
from checkrail.nemo.buckets.least_padding import Bins, least_padding
from checkrail.nemo.buckets.rules import SPEEDS, Buckets
from checkrail.nemo.data.lengths import Lengths

FORMAT = 1
MAX_BUCKETS = 1000
METHODS = ("least-padding", "equal-occupancy")


@dataclass(frozen=True)
class Plan:
    bins: Bins
    max_tps: list[float] = field(default_factory=list)

    @property
    def buckets(self) -> Buckets:
        return Buckets(self.bins, max_ratio=self.max_tps)

    def to_yaml(self, batch_sizes: Sequence[int]) -> str:
        lines = [
            f"# checkrail bucket plan, format {FORMAT}. These keys go in NeMo's train_ds.",
            f"bucket_duration_bins: {json.dumps(self.bins)}",
            f"bucket_batch_size: {json.dumps(batch_sizes)}",
        ]
        if self.max_tps:
            lines.append(f"max_tps: {json.dumps(self.max_tps)}")
        return "\n".join(lines) + "\n"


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
                remedy = "For N groups of M, give N x M buckets and M sub_buckets."
                options.refuse(
                    "buckets", buckets, f"is no multiple of {splits} sub_buckets", remedy
                )
            options.number("audio_weight", self.audio_weight, minimum=0, maximum=1)
            options.number("outlier_deviations", self.outlier_deviations, above=0)
            shortest = options.number("min_duration", self.min_duration, minimum=0)
            if self.max_duration is not None:
                options.number("max_duration", self.max_duration, above=max(0, shortest))
            options.flag("perturb_speed", self.perturb_speed)

    def select(self, lengths: Lengths) -> Lengths:
        """The lengths that will reach the sampler."""
        if self.perturb_speed:
            lengths = lengths.at_speeds(SPEEDS)
        chosen = lengths.between(
            math.nextafter(self.min_duration, -1), self.max_duration or math.inf
        )
        if chosen.count == 0:
            limits, remedy = [self.min_duration, self.max_duration], "Widen them."
            raise BadValueError(
                error("no-rows", "the duration limits", limits, "leave no row", remedy)
            )
        return chosen

    def plan(self, lengths: Lengths) -> Plan:
        tail = self.outlier_deviations, self.max_duration or math.inf
        if self.method == METHODS[0]:
            return Plan(least_padding(lengths, self.buckets, self.audio_weight, *tail))
        groups = max(1, self.buckets // self.sub_buckets)
        return Plan(*equal_occupancy(lengths, groups, self.sub_buckets, *tail))
