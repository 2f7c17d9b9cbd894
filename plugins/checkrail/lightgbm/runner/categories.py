"""Turn a table's columns into numbers, with codes for categories and classes."""

from __future__ import annotations

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, error, warning
from checkrail.lightgbm.runner.tables import TEXT_REMEDY, Table, TextTable
from checkrail.lightgbm.runner.text_tables import MISSING, MISSING_TEXT, is_number

logger = logging.getLogger(__name__)

Codes = Mapping[int, Sequence[Any]]
"""For some columns, the value that each code stands for."""

_NARROW = ("float", "bool", "int8", "uint8", "int16", "uint16")


def texts_in(
    table: Table, columns: Sequence[int], batches: int | None = None
) -> dict[int, list[str]]:
    """The sorted values of those of `columns` that hold text, in so many batches or in all."""
    found: dict[int, set[str]] = {column: set() for column in columns}
    for batch in islice(table.batches(columns, text=columns), batches) if columns else ():
        for column, values in batch.items():
            if _holds_text(table, values):
                found[column].update(_as_text(table, values).unique().drop_null().to_pylist())
    return {
        column: sorted(values)
        for column, values in found.items()
        if values and not (isinstance(table, TextTable) and all(map(_is_numeric, values)))
    }


def warn_of_spellings(place: str, values: Sequence[str]) -> None:
    """Values are never merged, as "a" and "A" may well be two categories."""
    spellings = defaultdict(list)
    for value in values:
        spellings[unicodedata.normalize("NFKC", value).casefold().rstrip(".")].append(value)
    if alike := [group for group in spellings.values() if len(group) > 1]:
        problem, remedy = f"keeps {VALUE} apart", "If they are one value, spell them alike."
        logger.warning("%s", warning("doubtful-text", place, alike, problem, remedy))


def number_blocks(
    table: Table, skipped: Collection[int], codes: Codes, strict: int | None = None
) -> Iterator[NDArray[Any]]:
    """Floats shaped [rows, columns], with NaN for what is missing or `skipped`.

    A value that has no code is counted and becomes missing, or in the column `strict` is refused.
    """
    for block, _ in with_ids(table, skipped, codes, None, strict):
        yield block


def with_ids(
    table: Table, skipped: Collection[int], codes: Codes, ids: int | None, strict: int | None = None
) -> Iterator[tuple[NDArray[Any], list[Any]]]:
    """`number_blocks`, each with the column `ids` as it is written."""
    numeric = [column for column in range(table.columns) if column not in skipped]
    text = [c for c in numeric if c in codes and any(isinstance(v, str) for v in codes[c])]
    unknown: Counter[int] = Counter()
    # The ids may be a feature too, so they are read on their own.
    named = iter(()) if ids is None else table.batches([ids], text=[ids])
    for batch in table.batches(numeric, text):
        narrow = all(str(values.type) in _NARROW for c, values in batch.items() if c not in codes)
        shape = len(batch[numeric[0]]), table.columns
        block = np.full(shape, np.nan, np.float32 if narrow else np.float64)
        for column, values in batch.items():
            if column in text:
                values = _as_text(table, values)
            else:
                values = _as_numbers(table, column, values)
            if column in codes:
                values, lost = _coded(table, values, codes[column])
                if len(lost) and column == strict:
                    place = f"{table.path}, {table.describe(column)}"
                    problem = f"has the class {VALUE}, which the model does not"
                    remedy = f"Its classes are {list(codes[column])!s:.200}."
                    raise BadValueError(
                        error("label-class", place, lost[0].as_py(), problem, remedy)
                    )
                unknown[column] += len(lost)
            block[:, column] = values.to_numpy(zero_copy_only=False)
        yield block, [] if ids is None else next(named)[ids].to_pylist()
    for column, count in (+unknown).items():
        place = f"{table.path}, {table.describe(column)}"
        problem = f"has {VALUE} rows of categories that training did not see"
        logger.warning(
            "%s", warning("new-categories", place, count, problem, "They count as missing.")
        )


def _is_numeric(cell: str) -> bool:
    return cell in MISSING or cell.lower() in ("true", "false") or is_number(cell)


def _holds_text(table: Table, values: Any) -> bool:
    return "string" in str(getattr(values.type, "value_type", values.type))


def _as_text(table: Table, values: Any) -> Any:
    compute, values = table.arrow.compute, values.cast("string")
    if not isinstance(table, TextTable):
        return values
    values = compute.utf8_trim_whitespace(values)
    return compute.if_else(compute.is_in(values, table.arrow.array(MISSING_TEXT)), None, values)


def _as_numbers(table: Table, column: int, values: Any) -> Any:
    try:
        if table.arrow.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        return values.cast("float64")
    except table.arrow.ArrowException as cause:
        place, problem = f"{table.path}, {table.describe(column)}", "does not hold numbers"
        raise BadValueError(error("bad-table", place, str(cause), problem, TEXT_REMEDY)) from None


def _coded(table: Table, values: Any, known: Sequence[Any]) -> tuple[Any, Any]:
    """The codes, and the values that have none."""
    compute, convert = table.arrow.compute, str if values.type == "string" else float
    codes = compute.index_in(values, table.arrow.array(map(convert, known), values.type))
    lost = values.filter(compute.and_not(codes.is_null(), values.is_null(nan_is_null=True)))
    return codes.cast("float64"), lost
