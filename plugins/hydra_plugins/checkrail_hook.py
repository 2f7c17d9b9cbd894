"""Hydra imports this in every program, so it acts only where a framework is already loaded."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

_REGISTRY_MODULES = {
    "super_gradients": "super_gradients.common.registry.registry",
    "nemo": "nemo.core.optim.lr_scheduler",
}


class CheckrailSearchPathPlugin(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="checkrail", path="pkg://checkrail_configs")
        for framework, registry in _REGISTRY_MODULES.items():
            if registry in sys.modules:
                try:
                    import_module(f"checkrail.{framework}.registration").on_compose()
                except Exception:
                    # A program that names no checkrail plugin must still run.
                    logger = logging.getLogger("checkrail")
                    logger.warning("No plugins were registered with %s", framework, exc_info=True)


def _on_first_use(name: str) -> Callable[..., Any]:
    def resolve(*arguments: Any) -> Any:
        return getattr(import_module("checkrail.nemo.resolvers"), name)(*arguments)

    return resolve


with warnings.catch_warnings():
    # OmegaConf 2.4 deprecates the only name that 2.3 does not.
    warnings.simplefilter("ignore")
    _register = getattr(OmegaConf, "register_new_resolver", None) or OmegaConf.register_resolver
    for _name in ("bins", "batch_sizes"):
        if not OmegaConf.has_resolver(f"checkrail.{_name}"):
            _register(f"checkrail.{_name}", _on_first_use(_name))
