"""A learning-rate schedule that is checked before training starts."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

from checkrail.core import codes
from checkrail.core.findings import quoted
from checkrail.core.options import Options


class PiecewiseLinear:
    """Straight lines through `(knots[i], values[i])`, flat before the first and after the last.

    The caller decides the units. Under torch's `LambdaLR`, knots count calls of
    `scheduler.step()` and values multiply the optimiser's rate.

    Args:
        knots: Positions, in increasing order.
        values: The value at each knot, of at least 0.

    Examples:
        >>> schedule = PiecewiseLinear([0, 10], [0.0, 1.0])
        >>> schedule(5), schedule(99)
        (0.5, 1.0)
    """

    def __init__(self, knots: Iterable[float], values: Iterable[float]) -> None:
        with Options("PiecewiseLinear") as options:
            self.knots = options.numbers("knots", knots)
            self.values = options.numbers("values", values, minimum=0)
            if self.knots and self.values and len(self.knots) != len(self.values):
                options.refuse(
                    "values",
                    self.values,
                    problem=f"There are {len(self.values)} entries for {len(self.knots)} knots.",
                    remedy="Give one value for each knot.",
                )
            for i, (before, knot) in enumerate(pairwise(self.knots), start=1):
                if knot <= before:
                    options.refuse(
                        f"knots[{i}]",
                        knot,
                        problem=f"{knot:g} is not above knots[{i - 1}] = {before:g}.",
                        remedy="List knots in increasing order.",
                    )

    def __call__(self, position: float) -> float:
        # NaN is the one value that differs from itself.
        if position is None or position != position:
            raise codes.BAD_POSITION.refusal(
                place="PiecewiseLinear",
                problem=f"{quoted(position)} is no position.",
                remedy="Pass the current step or epoch.",
                value=position,
            )
        after = bisect_right(self.knots, position)
        if after == 0:
            return self.values[0]
        if after == len(self.knots):
            return self.values[-1]
        start, stop = self.knots[after - 1 : after + 1]
        first, last = self.values[after - 1 : after + 1]
        return first + (last - first) * (float(position) - start) / (stop - start)

    def __repr__(self) -> str:
        return f"PiecewiseLinear(knots={list(self.knots)}, values={list(self.values)})"
