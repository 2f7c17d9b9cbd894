"""Learning-rate schedules for LightGBM."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from checkrail.core import discovery
from checkrail.core.options import Options
from checkrail.core.schedule import PiecewiseLinear
from checkrail.lightgbm.framework import FRAMEWORK

if TYPE_CHECKING:
    from lightgbm.callback import CallbackEnv

Schedule = Callable[[int], float]


def piecewise_linear(knots: Iterable[float], values: Iterable[float]) -> PiecewiseLinear:
    """The schedule that `learning_rate: {name: PiecewiseLinear, ...}` names.

    Args:
        knots: Boosting rounds, counted from the model's first.
        values: The rate at each knot, above 0.

    Examples:
        >>> piecewise_linear([0, 100], [0.5, 0.25])(50)
        0.375
    """
    schedule = PiecewiseLinear(knots, values)
    with Options("learning_rate") as options:
        options.numbers("values", schedule.values, above=0)
    return schedule


def read_schedule(given: object, options: Options) -> Schedule | None:
    """The schedule that a `learning_rate` describes, or None if it is one rate."""
    if isinstance(given, PiecewiseLinear):
        given = {"knots": given.knots, "values": given.values}
    if isinstance(given, Mapping):
        arguments = dict(given)
        with options.including():
            name = arguments.pop("name", "PiecewiseLinear")
            factory = discovery.load(FRAMEWORK.group("schedulers"), name, what="learning_rate")
            return options.construct(factory, arguments)
    elif callable(given):
        return given
    else:
        options.number("learning_rate", given, above=0)
    return None


class ApplySchedule:
    """Unlike `lightgbm.reset_parameter`, this does not start again when training is continued."""

    before_iteration = True

    def __init__(self, schedule: Schedule) -> None:
        self.order = 10
        self._schedule = schedule

    def __call__(self, env: CallbackEnv) -> None:
        with Options(f"round {env.iteration}") as options:
            rate = options.number("learning_rate", self._schedule(env.iteration), above=0)
        if rate != env.params.get("learning_rate"):
            env.model.reset_parameter({"learning_rate": rate})
            env.params["learning_rate"] = rate
