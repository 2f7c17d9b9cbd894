"""Optional plots."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from checkrail.core.discovery import optional_module
from checkrail.core.files import atomic_write
from checkrail.core.options import Options


@contextmanager
def plot(path: Path, size: tuple[float, float] = (8, 5)) -> Iterator[Any]:
    """Give matplotlib axes to draw on, and save them in the format of `path`'s suffix."""
    matplotlib = optional_module("matplotlib", extra="plot")
    with Options(str(path)) as options:
        kind = options.choice("suffix", path.suffix.lower(), (".png", ".svg", ".pdf"))
    # Names from a user's files are text, not TeX.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = optional_module("matplotlib.figure", extra="plot").Figure(size, layout="tight")
        yield figure.subplots()
        with atomic_write(path) as file:
            figure.savefig(file, format=kind[1:], dpi=120)
