"""Make a bucket plan for a corpus, and compare it with NeMo's own method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from checkrail.core.console.plots import plot
from checkrail.core.io.outputs import Output
from checkrail.nemo.buckets.costs import Forecast, bucket_numbers, forecast
from checkrail.nemo.buckets.mix import Mix
from checkrail.nemo.buckets.plans import METHODS, Plan, Planner
from checkrail.nemo.buckets.rules import Bin

_MOST_POINTS = 20_000
_KEPT: dict[str, Any] = {"s": 3, "c": "tab:blue", "alpha": 0.35}
_DROPPED: dict[str, Any] = {"s": 24, "c": "tab:red", "marker": "x"}


@dataclass(frozen=True)
class Estimate:
    mix: Mix
    plan: Plan
    batch_sizes: list[int]
    by_method: dict[str, tuple[int, Forecast]]
    """Each method's number of bins, and what it is expected to pad and drop."""

    falls_back: bool
    audio_weight: float

    @classmethod
    def of(
        cls, mix: Mix, planner: Planner, sizes_of: Callable[[Sequence[Bin]], list[int]]
    ) -> Estimate:
        plans = planner.plans(mix, sizes_of)
        by_method = {
            method: (len(plan.bins), forecast(mix.lengths, plan.buckets, sizes_of(plan.bins)))
            for method, plan in plans.items()
        }
        plan = plans[planner.method]
        falls_back = len(plans) > 1 and plan is plans[METHODS[1]]
        return cls(mix, plan, sizes_of(plan.bins), by_method, falls_back, planner.weight_for(mix))

    def summary(self) -> dict[str, Any]:
        methods = {name: {"bins": n, **asdict(each)} for name, (n, each) in self.by_method.items()}
        more = {"audio_weight": self.audio_weight, "sources": self._sources()}
        return methods | self.plan.settings(self.batch_sizes) | more

    def table(self) -> list[str]:
        read, kept = sum(part.rows_read for part in self.mix.parts), self.mix.lengths.count
        lines = [
            f"{read:,} rows; {kept:,} at the given speeds and durations.",
            f"{'expected on these rows':<24}{'bins':>5}{'padding':>9}"
            f"{'input' if self.mix.in_tokens else 'audio':>8}{'tokens':>8}{'dropped':>9}",
        ]
        for method, (bins, each) in self.by_method.items():
            lines.append(
                f"{method:<24}{bins:>5}{each.weighted(self.audio_weight):>9.2%}"
                f"{each.audio_padding:>8.2%}{each.token_padding:>8.2%}{each.dropped:>9.2%}"
            )
        if self.mix.is_2d and self.audio_weight != 0.5:
            lines.append(f"Padding gives audio a weight of {self.audio_weight:g} (--audio-weight).")
        if self.falls_back:
            lines.append("NeMo's method pads least on these rows, so these are its bins.")
        if len(self.mix.parts) > 1:
            line = "{name}: {share:.1%} of the draws; {dropped:.2%} of its rows fit no bin."
            lines += [line.format(**source) for source in self._sources()]
        return lines

    def _sources(self) -> list[dict[str, Any]]:
        buckets = self.plan.buckets
        return [
            {
                "name": part.name,
                "share": self.mix.share_of(part),
                "dropped": forecast(part.lengths, buckets, ()).dropped,
            }
            for part in self.mix.parts
        ]

    def draw(self, output: Output) -> None:
        lengths, plan = self.mix.lengths, self.plan
        dropped = bucket_numbers(lengths, plan.buckets) < 0
        with plot(output, (10, 6)) as axes:
            for label, cells, style in (("kept", ~dropped, _KEPT), ("dropped", dropped, _DROPPED)):
                rows = lengths[cells]
                shown = rows[:: len(rows.rows) // _MOST_POINTS + 1]
                axes.scatter(
                    shown.seconds, shown.tokens, label=f"{label}: {rows.count:,} rows", **style
                )
            edges = [0.0, *sorted({seconds for seconds, _ in plan.bins})]
            for seconds, cap in plan.bins:
                tokens = cap if self.mix.is_2d else 1
                left = edges[edges.index(seconds) - 1]
                axes.plot(
                    [left, left, seconds, seconds], [0, tokens, tokens, 0], "k", linewidth=0.5
                )
            axes.set(
                xlabel="input tokens" if self.mix.in_tokens else "seconds",
                ylabel="tokens",
                xlim=0,
                ylim=0,
            )
            axes.legend(loc="upper left")
