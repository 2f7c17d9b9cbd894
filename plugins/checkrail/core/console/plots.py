"""Optional plots."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from checkrail.core.discovery import require_package
from checkrail.core.io.files import atomic_write
from checkrail.core.options import Options

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@contextmanager
def plot(path: Path, size: tuple[float, float] = (8, 5)) -> Iterator[Axes]:
    """Give matplotlib axes to draw on, and save them in the format of `path`'s suffix."""
    require_package("matplotlib.figure", extra="plot")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with Options(str(path)) as options:
        kind = options.choice("suffix", path.suffix.lower(), (".png", ".svg", ".pdf"))
    # Names from a user's files are text, not TeX.
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(size, layout="tight")
        yield figure.subplots()
        with atomic_write(path) as file:
            figure.savefig(file, format=kind[1:], dpi=120)
