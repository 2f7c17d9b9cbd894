"""Check a batch of detection targets before anything is indexed with them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding, error, warning
from checkrail.core.integers import checked_cast
from checkrail.super_gradients.layouts import LAYOUTS, STOCK, Layout

# Clipped boxes pass the image's edge by rounding alone; fractions pass 1 by little more.
_EDGE_PIXELS = 1.0
_LARGEST_FRACTION = 1.5
_ROWS_FOR_A_HINT = 8

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Targets:
    """Valid boxes in pixels, ordered by image and then as they were given."""

    image: NDArray[np.int64]
    label: NDArray[np.int64]
    corners: NDArray[Any]


@dataclass(frozen=True)
class TargetBatch:
    """Rows of `[image index, five columns]`, with what the model says that they must fit."""

    rows: NDArray[Any]
    layout: Layout
    images: int
    classes: int
    size: tuple[float, float]

    def read(self, guess_layout: bool = True) -> Targets:
        """Return the boxes, or raise with the first bad row of each kind."""
        rows = self.rows
        remedy = "Correct the labels, or the transform that made this box."
        if found := self._first("target-not-finite", ~np.isfinite(rows).all(1), "NaN or infinity"):
            raise BadValueError(error(*found, remedy))
        problems = self._problems()
        if guess_layout and (other := self._swapped(bool(problems))):
            problem = f"fits {other.name}, as every row does, but is read as {self.layout.name}"
            remedy = self._cure(other)
            row = int(np.argmax(self._implausible(self.layout)))
            problems.insert(0, error("swapped-layout", *self._row(row), problem, remedy))
        if problems:
            raise BadValueError(*problems)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        return Targets(
            checked_cast(rows[:, 0], np.int64, what="image indices"),
            checked_cast(self.layout.classes(rows), np.int64, what="classes"),
            self.layout.corners(rows, self.size),
        )

    def layout_warning(self) -> Finding | None:
        """A warning if valid rows would make better sense as corners."""
        if len(self.rows) < _ROWS_FOR_A_HINT or self.layout.box == "XYXY":
            return None
        outside = self._implausible(self.layout)
        for other in self._fitting():
            swapped = other.class_first != self.layout.class_first
            if other.box == "XYXY" and (swapped or outside.mean() > 0.25):
                problem = f"is read as {self.layout.name}, but every row also fits {other.name}"
                remedy = f"If the dataset yields it: {self._cure(other)}"
                return warning("doubtful-layout", *self._row(0), problem, remedy)
        return None

    def _cure(self, actual: Layout) -> str:
        """The collate function converts targets for the metrics too, which the loss cannot."""
        if actual == STOCK:
            return "Leave out the loss's target_format."
        cure = f'Give both loaders CheckedDetectionCollateFN(target_format="{actual.name}")'
        return f"{cure}." if self.layout == STOCK else f"{cure}, and leave out the loss's."

    def _problems(self) -> list[Finding]:
        rows, layout = self.rows, self.layout
        labels, values = layout.classes(rows), layout.coordinates(rows)
        corners = layout.corners(rows, self.size)
        in_pixels = Layout(layout.class_first, False, layout.box)
        in_fractions = Layout(layout.class_first, True, layout.box)
        extents = values[:, 2:] if layout.box != "XYXY" else corners[:, 2:] - corners[:, :2]
        checks = [
            (
                "target-image-index",
                ~_is_index(rows[:, 0], self.images),
                f"an image index that is not one of 0 to {self.images - 1}",
                "Put the index in column 0, as CheckedDetectionCollateFN does.",
            ),
            (
                "target-class-fraction",
                labels != np.floor(labels),
                "a class that is not a whole number",
                f"Check that the columns are those of target_format {layout.name}.",
            ),
            (
                "target-class-range",
                (labels < 0) | (labels >= self.classes),
                f"a class outside 0 to {self.classes - 1}",
                "Number the classes from 0, or raise num_classes in the model and the loss.",
            ),
            (
                "target-negative-size",
                (extents < 0).any(1),
                "a negative width or height",
                f"Correct the label, or check that target_format is {layout.name}.",
            ),
            (
                "target-normalized",
                (extents > 0).all(1) & (not layout.normalized and self._are_fractions(layout)),
                "fractions of the image, like every row, where pixels are expected",
                self._cure(in_fractions),
            ),
            (
                "target-not-normalized",
                (np.abs(values) > 2 * _LARGEST_FRACTION).any(1) & layout.normalized,
                "pixels where fractions of the image are expected",
                self._cure(in_pixels),
            ),
        ]
        return [
            error(*found, remedy)
            for code, bad, what, remedy in checks
            if (found := self._first(code, bad, what))
        ]

    def _swapped(self, invalid: bool) -> Layout | None:
        """A layout with the class at the other end that explains the rows better.

        With many classes and small images, swapped rows pass every range check. They give
        themselves away by boxes that are flat or leave the image.
        """
        if not invalid and not self._implausible(self.layout).any():
            return None
        for other in self._fitting():
            # Only corners are constrained enough to overrule rows that are valid as they stand.
            if other.class_first != self.layout.class_first and (invalid or other.box == "XYXY"):
                return other
        return None

    def _fitting(self) -> list[Layout]:
        return [
            other
            for other in LAYOUTS.values()
            if other != self.layout
            and _is_index(other.classes(self.rows), self.classes).all()
            and other.normalized == self._are_fractions(other)
            and not self._implausible(other, flat_is_fine=True).any()
            and not self._implausible(other).all()
        ]

    def _implausible(self, layout: Layout, flat_is_fine: bool = False) -> Mask:
        corners = layout.corners(self.rows, self.size)
        extents = corners[:, 2:] - corners[:, :2]
        outside = (corners < -_EDGE_PIXELS) | (corners > np.array(self.size * 2) + _EDGE_PIXELS)
        flat = extents < 0 if flat_is_fine else extents <= 0
        padding = ~self.rows[:, 1:].any(1)
        bad_class = ~_is_index(layout.classes(self.rows), self.classes)
        return (outside.any(1) | flat.any(1) | bad_class) & ~padding

    def _are_fractions(self, layout: Layout) -> bool:
        return bool(np.abs(layout.coordinates(self.rows)).max(initial=0) <= _LARGEST_FRACTION)

    def _first(self, code: str, bad: Mask, what: str) -> tuple[str, str, list[float], str] | None:
        if not bad.any():
            return None
        problem = f"has {what} ({bad.sum()} of {len(bad)} rows do)"
        return code, *self._row(int(np.argmax(bad))), problem

    def _row(self, row: int) -> tuple[str, list[float]]:
        return f"targets, row {row}", [float(f"{value:.7g}") for value in self.rows[row]]


def _is_index(values: NDArray[Any], length: int) -> Mask:
    return (values >= 0) & (values < length) & (values == np.floor(values))
