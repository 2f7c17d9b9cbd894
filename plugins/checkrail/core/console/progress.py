"""The one way in which long work shows progress."""

from __future__ import annotations

from typing import NoReturn

from tqdm import tqdm


def progress(label: str, total: int | None, unit: str) -> tqdm[NoReturn]:
    """A bar on stderr that appears after a second, and only in a terminal."""
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=1,
        leave=False,
        disable=None,
    )
