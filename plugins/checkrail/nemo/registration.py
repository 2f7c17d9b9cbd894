"""Hand plugins to NeMo's and OmegaConf's registries."""

from __future__ import annotations

from collections.abc import Callable

from omegaconf import OmegaConf

from checkrail.core import discovery
from checkrail.nemo.framework import FRAMEWORK


def on_compose() -> None:
    discovery.register(FRAMEWORK.module)


def add_input(name: str, parser: Callable[..., object]) -> None:
    from nemo.collections.common.data.lhotse import cutset

    # NeMo's registry is a plain dict, so this would silently replace a parser of NeMo's own.
    # https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/common/data/lhotse/cutset.py#L203
    if name in cutset.get_known_config_data_types() and cutset.get_parser_fn(name) is not parser:
        raise ValueError(f"NeMo already has an input type {name!r}")
    cutset.data_type_parser(name)(parser)


def add_resolver(name: str, resolver: Callable[..., object]) -> None:
    OmegaConf.register_new_resolver(name, resolver, replace=True)


def add_scheduler(name: str, scheduler: type) -> None:
    from nemo.core.config.schedulers import SchedulerParams
    from nemo.core.optim.lr_scheduler import register_scheduler

    register_scheduler(name, scheduler, getattr(scheduler, "Params", SchedulerParams))
