"""Optional plots."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from checkrail.core.discovery import require_package
from checkrail.core.io.outputs import FileKind, Output
from checkrail.core.options import Options

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIGNATURE = "Drawn by checkrail"
# The field of each format that names its maker.
_MAKER_FIELDS = {".png": "Software", ".svg": "Creator", ".pdf": "Creator"}


def plot_output(path: Path, inputs: Iterable[str | Path] = ()) -> Output:
    """Check, before the work, that a plot can be drawn and saved at `path`."""
    require_package("matplotlib.figure", extra="plot")
    with Options(str(path)) as options:
        options.choice("suffix", path.suffix.lower(), _MAKER_FIELDS)
    return Output(path, FileKind("a plot that checkrail drew", _is_signed), inputs)


@contextmanager
def plot(output: Output, size: tuple[float, float] = (8, 5)) -> Iterator[Axes]:
    """Give matplotlib axes to draw on, and save them in the format of the output's suffix."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    suffix = output.path.suffix.lower()
    # Names from a user's files are text, not TeX.
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(size, layout="tight")
        yield figure.subplots()
        with output.open() as file:
            maker = {_MAKER_FIELDS[suffix]: _SIGNATURE}
            figure.savefig(file, format=suffix[1:], dpi=120, metadata=maker)


def _is_signed(path: Path) -> bool:
    """A PNG may well be one of the user's own images, so the format alone does not tell."""
    return _SIGNATURE.encode() in path.read_bytes()
