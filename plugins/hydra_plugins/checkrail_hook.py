"""Hydra imports this in every program, so it acts only where a framework is already loaded."""

from __future__ import annotations

import logging
import sys
from importlib import import_module

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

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
