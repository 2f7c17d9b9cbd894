"""A checked loss and a balanced sampler for SuperGradients' detectors."""

from importlib import import_module

from checkrail.super_gradients.framework import FRAMEWORK

_export, __all__ = FRAMEWORK.lazy_exports(__name__, __file__)


def __getattr__(name: str) -> object:
    value = _export(name)
    # A script that only predicts must be able to open its checkpoint too.
    import_module(f"{__name__}.run.checkpoints").allow_numpy_values()
    return value
