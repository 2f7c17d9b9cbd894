"""Columns by name, for pandas, Polars and Arrow alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import narwhals.stable.v1 as narwhals

from checkrail.core.findings import Finding, quoted
from checkrail.lightgbm import codes

Features: TypeAlias = Any
"""Whatever a Dataset takes as `data`: an array, a list of arrays, a frame or a path."""

CategoryLists = list[list[Any]]
"""LightGBM's `pandas_categorical`: for each category column, its values in order of their codes."""


def column_names(data: Features) -> list[str]:
    """As LightGBM writes them. Empty unless it is a frame whose columns have names."""
    columns = _columns(data)
    if columns == list(range(len(columns))):
        return []
    return [str(name).replace(" ", "_") for name in columns]


def check_column_order(
    place: str, names: Sequence[str], wanted: Sequence[str]
) -> Iterator[Finding]:
    """LightGBM goes by position, whatever the columns are called."""
    # A slice is empty past the model's last column, where an index would raise.
    moved = [
        name
        for position, name in enumerate(names)
        if name in wanted and name not in wanted[position : position + 1]
    ]
    if moved:
        yield codes.COLUMN_ORDER(
            place=place,
            problem=f"It has the columns {quoted(moved)} in other places than the model.",
            remedy="Select its columns in the model's order, as in frame[names].",
            value=moved,
        )


def reorder_columns(place: str, data: Features, wanted: Sequence[str]) -> Features:
    """The frame with the `wanted` columns. Where either side has no names, it goes by position."""
    names = column_names(data)
    model_has_names = bool(wanted) and wanted[0] not in ("Column_0", "0")
    if not names or not model_has_names or names == list(wanted):
        return data
    missing = [name for name in wanted if name not in names]
    if missing:
        raise codes.COLUMN_ORDER.refusal(
            place=place,
            problem=f"It lacks the model's columns {quoted(missing)}.",
            remedy="Give them these names, or pass an array to go by position.",
            value=missing,
        )
    positions = [names.index(name) for name in wanted]
    return narwhals.from_native(data, eager_only=True)[:, positions].to_native()


def _columns(data: Features) -> list[Any]:
    if not narwhals.dependencies.is_into_dataframe(data):
        return []
    return list(narwhals.from_native(data, eager_only=True).columns)


def with_categories_of(data: Features, earlier: CategoryLists | None) -> Features:
    """A pandas frame whose categories have the codes that an earlier model's trees test for.

    LightGBM would number them anew. Categories that the model does not know come last.
    """
    if not earlier or not narwhals.dependencies.is_pandas_dataframe(data):
        return data
    columns = [n for n, kind in enumerate(data.dtypes) if kind.name == "category"]
    if len(columns) != len(earlier):
        raise codes.COLUMN_ORDER.refusal(
            place="the training data",
            problem=f"It has {len(columns):,} category columns, and the model {len(earlier):,}.",
            remedy="Give the columns the types that they had in the earlier training.",
            value=len(columns),
        )
    recoded = data
    for column, known in zip(columns, earlier, strict=True):
        series = data.iloc[:, column]
        wanted = list(dict.fromkeys([*known, *series.cat.categories]))
        if wanted != list(series.cat.categories):
            if recoded is data:
                recoded = data.copy(deep=False)
            recoded.isetitem(column, series.cat.set_categories(wanted))
    return recoded
