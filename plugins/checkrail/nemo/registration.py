"""Hand plugins to NeMo's and OmegaConf's registries."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from omegaconf import OmegaConf

from checkrail.core import discovery
from checkrail.nemo import FRAMEWORK


def on_compose() -> None:
    discovery.register(FRAMEWORK.module)


def add_input(name: str, parser: Callable[..., Any]) -> None:
    cutset = import_module("nemo.collections.common.data.lhotse.cutset")
    # NeMo would replace its own parser without a word.
    if name in cutset.get_known_config_data_types() and cutset.get_parser_fn(name) is not parser:
        raise ValueError(f"NeMo already has an input type {name!r}")
    cutset.data_type_parser(name)(parser)


def add_resolver(name: str, resolver: Callable[..., Any]) -> None:
    OmegaConf.register_new_resolver(name, resolver, replace=True)


def add_scheduler(name: str, scheduler: type) -> None:
    plain = import_module("nemo.core.config.schedulers").SchedulerParams
    register = import_module("nemo.core.optim.lr_scheduler").register_scheduler
    register(name, scheduler, getattr(scheduler, "Params", plain))
