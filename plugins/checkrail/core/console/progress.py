"""The one way in which long work shows progress."""

from __future__ import annotations

from typing import NoReturn

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm would start a thread, which a process that goes on to fork workers is better without.
    monitor_interval = 0


def progress(label: str, total: int | None, unit: str) -> tqdm[NoReturn]:
    """A bar on stderr that appears after a second, and only in a terminal."""
    return _Bar(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=1,
        leave=False,
        disable=None,
    )
