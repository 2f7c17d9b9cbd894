"""What the plugins share. Nothing here imports a framework."""

from checkrail.core.errors import CheckrailError
from checkrail.core.integers import checked_cast, checked_index, checked_product, partition
from checkrail.core.schedule import PiecewiseLinear

__all__ = [
    "CheckrailError",
    "PiecewiseLinear",
    "checked_cast",
    "checked_index",
    "checked_product",
    "partition",
]
