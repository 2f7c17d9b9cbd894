"""Check a batch of detection targets before anything is indexed with them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from checkrail.core.codes import ErrorCode
from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding
from checkrail.core.integers import checked_cast
from checkrail.super_gradients import codes
from checkrail.super_gradients.boxes.layouts import LARGEST_FRACTION, LAYOUTS, STOCK, Layout

# Clipped boxes pass the image's edge by rounding alone.
_EDGE_PIXELS = 1.0
# Rows are taken for corners once this many consecutive ones fit that reading,
_CLEAR_ROWS = 32
# and this share of them leaves the image when read as centres.
_CLEAR_SHARE = 0.25

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Targets:
    """Valid boxes in pixels, ordered by image and then as they were given."""

    image: NDArray[np.int64]
    label: NDArray[np.int64]
    corners: np.ndarray


@dataclass(frozen=True)
class TargetBatch:
    """Rows of `[image, class, cx, cy, w, h]`, with what the model says that they must fit."""

    rows: np.ndarray
    images: int
    classes: int
    size: tuple[float, float]

    def read(self, guess_layout: bool = True) -> Targets:
        """Return the boxes, or raise with the first bad row of each kind."""
        rows = self.rows
        not_finite = self._first(
            codes.TARGET_NOT_FINITE,
            ~np.isfinite(rows).all(1),
            fault="NaN or infinity",
            remedy="Correct the labels, or the transform that made this box.",
        )
        if not_finite:
            raise BadValueError(*not_finite)
        problems = self._problems()
        other = self._swapped(invalid=bool(problems)) if guess_layout else None
        if other is not None:
            row = int(np.argmax(self.implausible(STOCK)))
            values = self.values(row)
            finding = codes.SWAPPED_LAYOUT(
                place=f"targets, row {row}",
                problem=f"Every row, such as {values}, fits {other.name} "
                f"but is read as {STOCK.name}.",
                remedy=f"{_conversion(other)}.",
                value=values,
            )
            problems.insert(0, finding)
        if problems:
            raise BadValueError(*problems)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        return Targets(
            checked_cast(rows[:, 0], np.int64, what="image indices"),
            checked_cast(STOCK.classes(rows), np.int64, what="classes"),
            STOCK.corners(rows, self.size),
        )

    def _problems(self) -> list[Finding]:
        labels, extents = STOCK.classes(self.rows), STOCK.coordinates(self.rows)[:, 2:]
        columns = (
            f"If the columns are not {STOCK.name}, give the collate function their target_format."
        )
        return [
            *self._first(
                codes.TARGET_IMAGE_INDEX,
                ~_is_index(self.rows[:, 0], self.images),
                fault=f"an image index that is not one of 0 to {self.images - 1}",
                remedy="Put the index in column 0, as CheckedDetectionCollateFN does.",
            ),
            *self._first(
                codes.TARGET_CLASS_FRACTION,
                labels != np.floor(labels),
                fault="a class that is not a whole number",
                remedy=columns,
            ),
            *self._first(
                codes.TARGET_CLASS_RANGE,
                (labels < 0) | (labels >= self.classes),
                fault=f"a class outside 0 to {self.classes - 1}",
                remedy="Number the classes from 0, or raise num_classes in the model and the loss.",
            ),
            *self._first(
                codes.TARGET_NEGATIVE_SIZE,
                (extents < 0).any(1),
                fault="a negative width or height",
                remedy=f"Correct the label. {columns}",
            ),
            *self._first(
                codes.TARGET_NORMALIZED,
                (extents > 0).all(1) & self._are_fractions(STOCK),
                fault="fractions of the image, like every row, where pixels are expected",
                remedy=(
                    f"{_conversion(replace(STOCK, normalized=True))}, "
                    "or the NORMALIZED form of the format that they have now."
                ),
            ),
        ]

    def _swapped(self, invalid: bool) -> Layout | None:
        """A layout with the class at the other end that explains the rows better.

        With many classes and small images, swapped rows pass every range check. They give
        themselves away by boxes that are flat or leave the image.
        """
        if not invalid and not self.implausible(STOCK).any():
            return None
        for other in self.fitting():
            # Only corners are constrained enough to overrule rows that are valid as they stand.
            if not other.class_first and (invalid or other.box == "XYXY"):
                return other
        return None

    def fitting(self) -> list[Layout]:
        """The other layouts in which all rows make sense."""
        return [other for other in LAYOUTS.values() if other != STOCK and self._fits(other)]

    def _fits(self, layout: Layout) -> bool:
        if not _is_index(layout.classes(self.rows), self.classes).all():
            return False
        if layout.normalized != self._are_fractions(layout):
            return False
        if self.implausible(layout, flat_is_fine=True).any():
            return False
        # Some boxes may be flat, but not all.
        return not self.implausible(layout).all()

    def implausible(self, layout: Layout, flat_is_fine: bool = False) -> Mask:
        """The rows that, in this layout, leave the image, are flat or have no valid class."""
        corners = layout.corners(self.rows, self.size)
        extents = corners[:, 2:] - corners[:, :2]
        outside = (corners < -_EDGE_PIXELS) | (corners > np.array(self.size * 2) + _EDGE_PIXELS)
        flat = extents < 0 if flat_is_fine else extents <= 0
        padding = ~self.rows[:, 1:].any(1)
        bad_class = ~_is_index(layout.classes(self.rows), self.classes)
        return (outside.any(1) | flat.any(1) | bad_class) & ~padding

    def _are_fractions(self, layout: Layout) -> bool:
        return bool(np.abs(layout.coordinates(self.rows)).max(initial=0) <= LARGEST_FRACTION)

    def _first(self, code: ErrorCode, bad: Mask, *, fault: str, remedy: str) -> list[Finding]:
        """A finding for the first bad row, if there is one."""
        if not bad.any():
            return []
        row = int(np.argmax(bad))
        finding = code(
            place=f"targets, row {row}",
            problem=f"{self.values(row)} has {fault} ({bad.sum():,} of {len(bad):,} rows do).",
            remedy=remedy,
            value=self.values(row),
        )
        return [finding]

    def values(self, row: int) -> list[float]:
        return [float(f"{value:.7g}") for value in self.rows[row]]


class CornerEvidence:
    """Refuses valid rows that make better sense as corners, once enough in a row have done so.

    A few such rows prove nothing, as a large box in the middle of its image fits both readings.
    """

    def __init__(self) -> None:
        # For each layout that the latest batches all fit: their rows, and those outside the image.
        self._runs: dict[Layout, tuple[int, int]] = {}

    def add(self, batch: TargetBatch) -> None:
        batch = replace(batch, rows=batch.rows[batch.rows[:, 1:].any(1)])
        if len(batch.rows) == 0:
            return
        earlier, self._runs = self._runs, {}
        for layout in batch.fitting():
            if layout.box != "XYXY":
                continue
            rows, outside = earlier.get(layout, (0, 0))
            rows += len(batch.rows)
            outside += int(batch.implausible(STOCK).sum())
            self._runs[layout] = rows, outside
            # With the class last, each height would have to be a class number by chance.
            if rows >= _CLEAR_ROWS and (outside > _CLEAR_SHARE * rows or not layout.class_first):
                raise codes.DOUBTFUL_LAYOUT.refusal(
                    place="targets",
                    problem=(
                        f"Each of the last {rows:,} rows, such as {batch.values(0)}, also fits "
                        f"{layout.name}. Read as {STOCK.name}, {outside:,} of them leave the image."
                    ),
                    remedy=f"{_conversion(layout)}, or, if they are right, turn off check_layout.",
                    value=batch.values(0),
                )


def _conversion(layout: Layout) -> str:
    """The collate function converts targets for the metrics too, which the loss could not."""
    return f'Give both loaders CheckedDetectionCollateFN(target_format="{layout.name}")'


def _is_index(values: np.ndarray, length: int) -> Mask:
    return (values >= 0) & (values < length) & (values == np.floor(values))
