"""Make a bucket plan for a corpus, and compare it with NeMo's own method."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from checkrail.core.console.plots import plot
from checkrail.nemo.buckets.costs import CostModel, Forecast, bucket_numbers, forecast
from checkrail.nemo.buckets.plans import METHODS, Plan, Planner
from checkrail.nemo.data.lengths import Lengths

_MOST_POINTS = 20_000
_KEPT: dict[str, Any] = {"s": 3, "c": "tab:blue", "alpha": 0.35}
_DROPPED: dict[str, Any] = {"s": 24, "c": "tab:red", "marker": "x"}


@dataclass(frozen=True)
class Estimate:
    rows_read: int
    lengths: Lengths
    """Those that reach the sampler, at the planner's speeds and durations."""

    plan: Plan
    batch_sizes: list[int]
    by_method: dict[str, tuple[int, Forecast]]
    """Each method's number of bins, and what it is expected to pad and drop."""

    @classmethod
    def of(cls, everything: Lengths, planner: Planner, model: CostModel, budget: float) -> Estimate:
        lengths = planner.select(everything)
        even = planner.buckets - planner.buckets % planner.sub_buckets or planner.sub_buckets
        baseline = replace(planner, method=METHODS[1], buckets=even)
        plans = {each.method: each.plan(lengths) for each in (baseline, planner)}
        sizes = {method: model.batch_sizes(plan.bins, budget) for method, plan in plans.items()}
        by_method = {
            method: (len(plan.bins), forecast(lengths, plan.buckets, sizes[method]))
            for method, plan in plans.items()
        }
        chosen = planner.method
        return cls(everything.count, lengths, plans[chosen], sizes[chosen], by_method)

    def summary(self) -> dict[str, Any]:
        methods = {name: {"bins": n, **asdict(each)} for name, (n, each) in self.by_method.items()}
        return methods | {
            "bucket_duration_bins": self.plan.bins,
            "bucket_batch_size": self.batch_sizes,
        }

    def table(self) -> list[str]:
        lines = [
            f"{self.rows_read:,} rows; {self.lengths.count:,} at the given speeds and durations.",
            f"{'expected on these rows':<24}{'bins':>5}"
            f"{'padding':>9}{'audio':>8}{'tokens':>8}{'dropped':>9}",
        ]
        for method, (bins, each) in self.by_method.items():
            lines.append(
                f"{method:<24}{bins:>5}{each.padding:>9.2%}"
                f"{each.audio_padding:>8.2%}{each.token_padding:>8.2%}{each.dropped:>9.2%}"
            )
        return lines

    def draw(self, path: Path) -> None:
        lengths, plan = self.lengths, self.plan
        dropped = bucket_numbers(lengths, plan.buckets) < 0
        with plot(path, (10, 6)) as axes:
            for label, cells, style in (("kept", ~dropped, _KEPT), ("dropped", dropped, _DROPPED)):
                rows = lengths[cells]
                shown = rows[:: len(rows.rows) // _MOST_POINTS + 1]
                axes.scatter(
                    shown.seconds, shown.tokens, label=f"{label}: {rows.count:,} rows", **style
                )
            edges = [0.0, *sorted({seconds for seconds, _ in plan.bins})]
            for seconds, tokens in plan.bins:
                left = edges[edges.index(seconds) - 1]
                axes.plot(
                    [left, left, seconds, seconds], [0, tokens, tokens, 0], "k", linewidth=0.5
                )
            axes.set(xlabel="seconds", ylabel="tokens", xlim=0, ylim=0)
            axes.legend(loc="upper left")
