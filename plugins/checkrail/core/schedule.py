"""A learning-rate schedule that is checked before training starts."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise

from checkrail.core.errors import BadValueError
from checkrail.core.findings import error
from checkrail.core.options import Options


class PiecewiseLinear:
    """Straight lines through `(knots[i], values[i])`, flat before the first and after the last.

    The caller decides the units. Under torch's `LambdaLR`, knots count calls of
    `scheduler.step()` and values multiply the optimiser's rate.

    Args:
        knots: Positions, in increasing order.
        values: The value at each knot, of at least 0.

    Example:
        >>> schedule = PiecewiseLinear([0, 10], [0.0, 1.0])
        >>> schedule(5), schedule(99)
        (0.5, 1.0)
    """

    def __init__(self, knots: Iterable[float], values: Iterable[float]) -> None:
        with Options("PiecewiseLinear") as options:
            self.knots = options.numbers("knots", knots)
            self.values = options.numbers("values", values, minimum=0)
            if self.knots and self.values and len(self.knots) != len(self.values):
                problem = f"has {len(self.values)} entries for {len(self.knots)} knots"
                options.refuse("values", self.values, problem, "Give one value for each knot.")
            for i, (before, knot) in enumerate(pairwise(self.knots), start=1):
                if knot <= before:
                    problem = f"is not above knots[{i - 1}] = {before:g}"
                    options.refuse(f"knots[{i}]", knot, problem, "List knots in increasing order.")

    def __call__(self, position: float) -> float:
        if position is None or math.isnan(position):
            remedy = "Pass the current step or epoch."
            raise BadValueError(
                error("bad-position", "PiecewiseLinear", position, "got no position", remedy)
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
