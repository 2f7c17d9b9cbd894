"""`PiecewiseLinear` as a LazyConfig `lr_multiplier`."""

from __future__ import annotations

from collections.abc import Iterable

from fvcore.common.param_scheduler import ParamScheduler

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.core.schedule import PiecewiseLinear


class PiecewiseLinearParamScheduler(ParamScheduler):
    """A piecewise linear `lr_multiplier` for a LazyConfig.

    Args:
        knots: Fractions of the run from 0 to 1, or iterations if `num_updates` is given.
        values: The multiplier of the optimiser's rate at each knot.
        num_updates: The run's number of iterations.

    Examples:
        >>> PiecewiseLinearParamScheduler([0, 100], [0.0, 1.0], num_updates=1000)(0.05)
        0.5
    """

    def __init__(
        self, knots: Iterable[float], values: Iterable[float], num_updates: int | None = None
    ) -> None:
        with Options("PiecewiseLinearParamScheduler") as options:
            self._length = 1
            if num_updates is not None:
                self._length = options.integer("num_updates", num_updates, minimum=1)
            with options.including():
                self.schedule = PiecewiseLinear(knots, values)
                if num_updates is None and self.schedule.knots[-1] > 1:
                    options.refuse(
                        "knots",
                        self.schedule.knots,
                        problem=f"The knots {quoted(self.schedule.knots)} go past 1.",
                        remedy="Give fractions of the run, or set num_updates to train.max_iter.",
                    )

    def __call__(self, where: float) -> float:
        return self.schedule(where * self._length)
