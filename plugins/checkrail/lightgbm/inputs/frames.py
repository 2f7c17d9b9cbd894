"""Columns by name, for pandas, Polars and Arrow alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import narwhals.stable.v1 as narwhals

from checkrail.core.findings import Finding, quoted
from checkrail.lightgbm import codes


def column_names(data: Any) -> list[str]:
    """As LightGBM writes them. Empty unless it is a frame whose columns have names."""
    columns = _columns(data)
    if columns == list(range(len(columns))):
        return []
    return [str(name).replace(" ", "_") for name in columns]


def check_column_order(
    place: str, names: Sequence[str], wanted: Sequence[str]
) -> Iterator[Finding]:
    """LightGBM goes by position, whatever the columns are called."""
    if moved := [n for at, n in enumerate(names) if n in wanted and [*wanted][at:][:1] != [n]]:
        yield codes.COLUMN_ORDER(
            place=place,
            problem=f"It has the columns {quoted(moved)} in other places than the model.",
            remedy="Select its columns in the model's order, as in frame[names].",
            value=moved,
        )


def reorder_columns(place: str, data: Any, wanted: Sequence[str]) -> Any:
    """The frame with the `wanted` columns. Where either side has no names, it goes by position."""
    names = column_names(data)
    if not names or not wanted or names == list(wanted) or wanted[0] in ("Column_0", "0"):
        return data
    if missing := [name for name in wanted if name not in names]:
        raise codes.COLUMN_ORDER.refusal(
            place=place,
            problem=f"It lacks the model's columns {quoted(missing)}.",
            remedy="Give them these names, or pass an array to go by position.",
            value=missing,
        )
    positions = [names.index(name) for name in wanted]
    return narwhals.from_native(data, eager_only=True)[:, positions].to_native()


def _columns(data: Any) -> list[Any]:
    if not narwhals.dependencies.is_into_dataframe(data):
        return []
    return list(narwhals.from_native(data, eager_only=True).columns)


def with_categories_of(data: Any, earlier: list[list[Any]] | None) -> Any:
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
            recoded = data.copy(deep=False) if recoded is data else recoded
            recoded.isetitem(column, series.cat.set_categories(wanted))
    return recoded
