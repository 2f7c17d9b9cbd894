"""`PiecewiseLinear` as a NeMo `optim.sched`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from checkrail.core.options import Options
from checkrail.core.schedule import PiecewiseLinear


class PiecewiseLinearScheduler(LambdaLR):
    """The scheduler that `sched: {name: PiecewiseLinear, ...}` names.

    Args:
        optimizer: The optimiser, which NeMo supplies.
        knots: Optimiser steps, in increasing order.
        values: The multiplier of `optim.lr` at each knot.
        last_epoch: The last step that was taken, as for torch's schedulers.
        **others: Keys of another scheduler, which must be null.

    Examples:
        >>> sched = {"name": "PiecewiseLinear", "knots": [0, 10, 100], "values": [0.1, 1.0, 0.1]}
    """

    @dataclass
    class Params:
        knots: list[float] | None = None
        values: list[float] | None = None
        last_epoch: int = -1

    def __init__(
        self,
        optimizer: Optimizer,
        knots: Iterable[float] = (),
        values: Iterable[float] = (),
        last_epoch: int = -1,
        **others: object,
    ) -> None:
        with Options("optim.sched") as options:
            # NeMo's configs list the keys of their stock scheduler, mostly unset.
            given = [key for key, value in others.items() if value is not None]
            options.only(given, ("knots", "values", "last_epoch"))
            with options.including():
                schedule = PiecewiseLinear(knots, values)
        super().__init__(optimizer, schedule, last_epoch)
