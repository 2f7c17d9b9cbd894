"""What differs between NeMo's releases, known without importing NeMo."""

from __future__ import annotations

import re
from importlib.metadata import PackageNotFoundError, version


def nemo_is_at_least(major: int, minor: int) -> bool:
    """Where NeMo is not installed, the newest release is assumed."""
    try:
        numbers = re.findall(r"\d+", version("nemo-toolkit"))
    except PackageNotFoundError:
        return True
    return (int(numbers[0]), int(numbers[1])) >= (major, minor)
