"""Make a bucket plan for a corpus, and compare it with NeMo's own method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from tabulate import tabulate

from checkrail.core.console.plots import plot
from checkrail.core.errors import CheckrailError
from checkrail.core.io.outputs import Output
from checkrail.nemo.buckets.costs import Forecast, bucket_numbers, forecast
from checkrail.nemo.buckets.mix import Mix
from checkrail.nemo.buckets.plans import EQUAL_OCCUPANCY, LEAST_PADDING, Plan, Planner
from checkrail.nemo.buckets.rules import Bin

BEST_SPLIT = "equal-occupancy-best-split"

_MOST_SUB_BUCKETS = 10

_MOST_POINTS = 20_000
_KEPT: dict[str, Any] = {"s": 3, "c": "tab:blue", "alpha": 0.35}
_DROPPED: dict[str, Any] = {"s": 24, "c": "tab:red", "marker": "x"}


class Outcome(NamedTuple):
    """What a plan is expected to pad and drop."""

    bins: int
    forecast: Forecast
    split: tuple[int, int] | None
    """For NeMo's method, the duration groups and the token buckets in each."""


@dataclass(frozen=True)
class Estimate:
    mix: Mix
    plan: Plan
    batch_sizes: list[int]
    outcomes: dict[str, Outcome]
    """By method. The last is that of `plan`."""

    falls_back: bool
    audio_weight: float

    @classmethod
    def of(
        cls, mix: Mix, planner: Planner, sizes_of: Callable[[Sequence[Bin]], list[int]]
    ) -> Estimate:
        def outcome(plan: Plan, split: tuple[int, int] | None = None) -> Outcome:
            expected = forecast(mix.lengths, plan.buckets, sizes_of(plan.bins))
            return Outcome(len(plan.bins), expected, split)

        plans = planner.plans(mix, sizes_of)
        plan = plans[planner.method]
        weight = planner.weight_for(mix)
        outcomes = {EQUAL_OCCUPANCY: outcome(plans[EQUAL_OCCUPANCY], planner.split_for(mix))}
        if planner.method == EQUAL_OCCUPANCY:
            return cls(mix, plan, sizes_of(plan.bins), outcomes, False, weight)
        if mix.is_2d:
            # NeMo's user chooses the split, so the fair baseline is the best one.
            splits = [outcomes[EQUAL_OCCUPANCY]]
            for sub_buckets in range(1, min(planner.buckets, _MOST_SUB_BUCKETS) + 1):
                other = replace(planner, sub_buckets=sub_buckets)
                # The budget may be too small for the bins of another split.
                with suppress(CheckrailError):
                    splits.append(outcome(other.nemo_plan(mix), other.split_for(mix)))
            outcomes[BEST_SPLIT] = min(splits, key=lambda each: each.forecast.weighted(weight))
        outcomes[LEAST_PADDING] = outcome(plan)
        falls_back = plan is plans[EQUAL_OCCUPANCY]
        return cls(mix, plan, sizes_of(plan.bins), outcomes, falls_back, weight)

    def summary(self) -> dict[str, object]:
        summary: dict[str, object] = {}
        for method, (bins, expected, split) in self.outcomes.items():
            fields = {"bins": bins, **asdict(expected)}
            if split is not None:
                fields["groups"], fields["sub_buckets"] = split
            summary[method] = fields
        summary |= self.plan.settings(self.batch_sizes)
        return summary | {"audio_weight": self.audio_weight, "sources": self._sources()}

    def table(self) -> list[str]:
        read = sum(part.rows_read for part in self.mix.parts)
        lines = [f"{read:,} rows; {self.mix.lengths.count:,} at the given speeds and durations."]
        length = "input" if self.mix.in_tokens else "audio"
        headers = ["expected on these rows", "bins", "padding", length, "tokens", "dropped"]
        rows = [
            [
                self._label(method),
                bins,
                expected.weighted(self.audio_weight),
                expected.audio_padding,
                expected.token_padding,
                expected.dropped,
            ]
            for method, (bins, expected, _) in self.outcomes.items()
        ]
        lines += tabulate(rows, headers, tablefmt="plain", floatfmt=".2%").splitlines()
        if self.mix.is_2d and self.audio_weight != 0.5:
            lines.append(f"Padding gives audio a weight of {self.audio_weight:g} (--audio-weight).")
        if self.falls_back:
            lines.append("NeMo's method pads least on these rows, so these are its bins.")
        lines += self._better_split()
        if len(self.mix.parts) > 1:
            line = "{name}: {share:.1%} of the draws; {dropped:.2%} of its rows fit no bin."
            lines += [line.format(**source) for source in self._sources()]
        return lines

    def _label(self, method: str) -> str:
        split = self.outcomes[method].split
        if split is None or not self.mix.is_2d:
            return method
        label = f"{EQUAL_OCCUPANCY} {split[0]} x {split[1]}"
        if method == BEST_SPLIT:
            label += ", its best"
        return label

    def _better_split(self) -> list[str]:
        """How to get NeMo's best split, if that pads less than the plan."""
        best = self.outcomes.get(BEST_SPLIT)
        if best is None or best.split is None:
            return []
        padding = self.outcomes[LEAST_PADDING].forecast.weighted(self.audio_weight)
        if padding <= best.forecast.weighted(self.audio_weight):
            return []
        groups, sub_buckets = best.split
        return [
            "NeMo's best split pads less on these rows. To get it, give "
            f"--method {EQUAL_OCCUPANCY} --buckets {groups * sub_buckets} "
            f"--sub-buckets {sub_buckets}."
        ]

    def _sources(self) -> list[dict[str, object]]:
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
