"""Hydra imports this in every program, so it acts only where a framework is already loaded."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf


def _register_super_gradients() -> None:
    from checkrail.super_gradients.registration import on_compose

    on_compose()


def _register_nemo() -> None:
    from checkrail.nemo.registration import on_compose

    on_compose()


# By the module that holds the framework's registry.
_REGISTRATIONS = {
    "super_gradients.common.registry.registry": _register_super_gradients,
    "nemo.core.optim.lr_scheduler": _register_nemo,
}


class CheckrailSearchPathPlugin(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="checkrail", path="pkg://checkrail_configs")
        for registry, register in _REGISTRATIONS.items():
            if registry in sys.modules:
                try:
                    register()
                except Exception:
                    # A program that names no checkrail plugin must still run.
                    logger, framework = logging.getLogger("checkrail"), registry.split(".")[0]
                    logger.warning("No plugins were registered with %s", framework, exc_info=True)


def _on_first_use(name: str) -> Callable[..., Any]:
    def resolve(*arguments: Any) -> Any:
        from checkrail.nemo import resolvers

        return getattr(resolvers, name)(*arguments)

    return resolve


with warnings.catch_warnings():
    # OmegaConf 2.4 deprecates the only name that 2.3 does not.
    warnings.simplefilter("ignore")
    _register = getattr(OmegaConf, "register_new_resolver", None) or OmegaConf.register_resolver
    for _name in ("bins", "batch_sizes"):
        if not OmegaConf.has_resolver(f"checkrail.{_name}"):
            _register(f"checkrail.{_name}", _on_first_use(_name))
