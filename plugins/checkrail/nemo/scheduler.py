"""`PiecewiseLinear` as a NeMo `optim.sched`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from checkrail.core.options import Options
from checkrail.core.schedule import PiecewiseLinear


class PiecewiseLinearScheduler(LambdaLR):
    """Knots are optimiser steps; values multiply `optim.lr`."""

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
        **others: Any,
    ) -> None:
        with Options("optim.sched") as options:
            # NeMo's configs list the keys of their stock scheduler, mostly unset.
            given = [key for key, value in others.items() if value is not None]
            options.only(given, ("knots", "values", "last_epoch"))
            with options.including():
                schedule = PiecewiseLinear(knots, values)
        super().__init__(optimizer, schedule, last_epoch)
