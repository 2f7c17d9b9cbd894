"""Hand plugins to SuperGradients' registries."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf
from super_gradients.common.registry import registry

from checkrail.core import discovery
from checkrail.super_gradients.framework import FRAMEWORK


def on_compose() -> None:
    # SuperGradients 3.7.1 composes Hydra configs while it is being imported.
    if hasattr(sys.modules["super_gradients"], "Trainer"):
        discovery.register(FRAMEWORK.module)
    else:
        discovery.register_own(FRAMEWORK)


def add_loss(name: str, plugin: type) -> None:
    registry.register_loss(name)(plugin)


def add_sampler(name: str, plugin: type) -> None:
    registry.register_sampler(name)(plugin)


def add_dataset(name: str, plugin: type) -> None:
    registry.register_dataset(name)(plugin)


def add_collate_function(name: str, plugin: type) -> None:
    registry.register_collate_function(name)(plugin)


def add_scheduler(name: str, plugin: type) -> None:
    registry.register_lr_scheduler(name)(plugin)


def add_dataloader(name: str, plugin: Callable[..., Any]) -> None:
    registry.register_dataloader(name)(plugin)


def add_callback(name: str, plugin: type) -> None:
    registry.register_callback(name)(plugin)


def add_resolver(name: str, plugin: Callable[..., Any]) -> None:
    OmegaConf.register_new_resolver(name, plugin, replace=True)
