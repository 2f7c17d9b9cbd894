"""The file that `predict` writes: a row of tab-separated values for each row of data."""

from __future__ import annotations

import csv
import io
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from lightgbm import Booster

from checkrail.core.findings import quoted
from checkrail.core.io.outputs import FileKind
from checkrail.lightgbm.runner import codes

logger = logging.getLogger(__name__)

_DIGITS = "%.17g"
_OWN_NAME = re.compile(r"prediction|(class|tree)_[0-9]+|(.*:)?expected_value")
# Signs also start negative numbers and random ids, so they count only before a call or a reference.
_FORMULA = re.compile(r"\s*(=|[-+@].*[(|!])", re.DOTALL)


def prediction_kind(booster: Booster, classes: Collection[str], is_raw: bool) -> FileKind:
    """Tells this model's earlier predictions, which may be replaced, from a user's other files.

    Tables of numbers are common, but few have our header, or print 17 digits of each number.
    """
    outputs = booster.num_model_per_iteration()

    def matches(path: Path) -> bool:
        with path.open(encoding="utf-8") as file:
            lines = file.read(2**22).splitlines()[:200]
        last = lines[0].split("\t")[-1]
        if _OWN_NAME.fullmatch(last):
            return True
        if last in map(_as_text, classes):
            # A table whose last column is the label has a class there on its second line too.
            return len(lines) > 1 and lines[1].split("\t")[-1] not in classes
        if len(lines) > 1:
            # The last line may be cut short.
            lines.pop()
        cells = [line.split("\t") for line in lines]
        try:
            numbers = np.array(cells, float)
        except ValueError:
            return False
        if (np.char.mod(_DIGITS, numbers) != cells).any():
            return False
        width = numbers.shape[1]
        if (numbers % 1 == 0).all():
            # Leaf numbers.
            return width == booster.num_trees()
        if max(len(cell) for row in cells for cell in row) <= 15:
            return False
        if width == outputs:
            return width == 1 or is_raw or bool(np.allclose(numbers.sum(1), 1))
        # Each feature's contribution.
        return width == outputs * (booster.num_feature() + 1)

    return FileKind("a file of this model's predictions", matches)


class PredictionWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._formulas = 0
        self._example = ""

    def write_header(self, names: Sequence[str]) -> None:
        self._write([[self._text(name) for name in names]])

    def write(self, predictions: np.ndarray, ids: Sequence[object] | None) -> None:
        if ids is None:
            np.savetxt(self._file, predictions, fmt=_DIGITS, delimiter="\t")
        else:
            pairs = zip(ids, predictions.tolist(), strict=True)
            self._write([[self._text(name), *values] for name, values in pairs])

    def report(self, place: Path) -> None:
        if self._formulas:
            finding = codes.FORMULA_QUOTED(
                place=place,
                problem=f"A spreadsheet would run {self._formulas:,} cells such as "
                f"{quoted(self._example)}.",
                remedy="Each has an apostrophe before it, which a program has to take off.",
                value=self._formulas,
            )
            logger.warning("%s", finding)

    def _text(self, value: object) -> object:
        if not (isinstance(value, str) and _FORMULA.match(value)):
            return value
        self._formulas += 1
        self._example = value
        return _as_text(value)

    def _write(self, rows: list[list[object]]) -> None:
        text = io.StringIO()
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
        self._file.write(text.getvalue().encode())


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell
