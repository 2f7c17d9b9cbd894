"""Give codes to the distinct values of categories, classes and query ids."""

from __future__ import annotations

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from checkrail.core.codes import LABEL_CLASS
from checkrail.core.findings import quoted
from checkrail.lightgbm.inputs.cells import (
    MISSING,
    MISSING_TEXT,
    exact_number,
    is_word,
    spelling_key,
)
from checkrail.lightgbm.runner import codes
from checkrail.lightgbm.runner.tables import Block, Table

logger = logging.getLogger(__name__)

# A tree stores a bit for every code up to the largest that it tests.
_LARGEST_OWN_CODE = 2**24
_LEADING_ZERO = re.compile(r"[-+]?0[0-9]")


class Coding:
    """A known value's code is its position. Another spelling of it gets the same code."""

    def __init__(self, known: Sequence[object]) -> None:
        self.known = known
        self._exact = {str(value): code for code, value in enumerate(known)}

    @cached_property
    def _alike(self) -> dict[object, int]:
        """The codes by spelling key. A key that several known values share has none."""
        groups = _by_spelling_key(self.known).items()
        return {key: self._exact[str(group[0])] for key, group in groups if len(group) == 1}

    def code(self, value: object) -> float:
        """NaN for a value that is not known."""
        if str(value) in self._exact:
            return self._exact[str(value)]
        if not self.known:
            return np.nan
        return self._alike.get(spelling_key(value), np.nan)


class QueryCoding(Coding):
    """Each new id gets the next code. As floats, long ids would run together."""

    def __init__(self) -> None:
        super().__init__([])

    def code(self, value: object) -> float:
        if value in MISSING_TEXT:
            return np.nan
        return self._exact.setdefault(str(value), len(self._exact))


def count_values(
    table: Table, columns: Sequence[int], blocks: int | None = None
) -> dict[int, Counter[Any]]:
    """How often each value comes, in so many blocks or in all. An empty cell is None."""
    counts: dict[int, Counter[Any]] = {column: Counter() for column in columns}
    if not columns:
        return counts
    for block in islice(table.blocks((), columns), blocks):
        for column, values in block.values.items():
            rows = np.bincount(values.positions).tolist()
            for value, count in zip(values.distinct, rows, strict=True):
                counts[column][table.meaning(value)] += count
    return counts


def without_missing(table: Table, counts: Counter[Any], *, has_gaps: bool = False) -> Counter[Any]:
    """Where empty cells mark the gaps, a word such as `NA` is a value: Namibia, say."""
    present = Counter({value: count for value, count in counts.items() if value is not None})
    if not (table.is_typed or has_gaps):
        for word in MISSING_TEXT:
            del present[word]
    return present


def are_own_codes(table: Table, values: Collection[object]) -> bool:
    """Whether LightGBM can take them as they are, so that stock predicts from the same numbers."""
    if table.is_typed and any(isinstance(value, str) for value in values):
        return False
    present = [value for value in values if value not in MISSING]
    if not all(exact_number(value) is not None for value in present):
        return False
    numbers = set(map(exact_number, present))
    # To LightGBM, as to pandas, the code -1 is a missing value.
    if not all(n is not None and -1 <= n < _LARGEST_OWN_CODE and n % 1 == 0 for n in numbers):
        return False
    # 1 and 1.0 may be one code, but 7 and 007 are two categories.
    has_repeats = len(numbers) < len(present)
    return not (has_repeats and any(_LEADING_ZERO.match(str(value)) for value in present))


def by_frequency(table: Table, counts: Counter[Any]) -> list[Any]:
    """The commonest first. Text becomes numbers where that loses nothing, as pandas reads it."""
    values = sorted(sorted(counts, key=str), key=counts.__getitem__, reverse=True)
    if table.is_typed or any(is_word(value) or _LEADING_ZERO.match(value) for value in values):
        return values
    exact = [exact_number(value) for value in values]
    if None in exact or len(set(exact)) < len(exact):
        return values
    numbers = [int(n) if n == int(n) else float(n) for n in exact if n is not None]
    if list(map(exact_number, numbers)) != exact:
        # A float has rounded one of them.
        return values
    return numbers


def spellings(values: Iterable[object]) -> list[list[object]]:
    """The groups of values that may be one."""
    return [group for group in _by_spelling_key(values).values() if len(group) > 1]


def coded_blocks(
    table: Table,
    columns: Sequence[int],
    codings: Mapping[int, Coding],
    *,
    label: int | None = None,
    ids: Sequence[int] = (),
) -> Iterator[Block]:
    """Blocks whose numbers have all of the table's columns, with NaN in any but `columns`.

    A value with no code is counted and becomes missing, or in the `label` is refused.
    """
    numeric = [column for column in columns if column not in codings]
    coded = [column for column in columns if column in codings]
    unknown: Counter[int] = Counter()
    for block in table.blocks(numeric, [*coded, *ids]):
        # Codes and query ids may pass 2^24, which float32 does not hold.
        kind = np.float64 if coded else block.numbers.dtype
        numbers = np.full((len(block.numbers), table.columns + table.blank_columns), np.nan, kind)
        numbers[:, numeric] = block.numbers
        for column in coded:
            numbers[:, column], is_unknown = _codes(table, block, column, codings[column])
            if column == label and is_unknown.any():
                raise _unknown_class(table, block, column, is_unknown, codings[column])
            unknown[column] += int(is_unknown.sum())
        yield Block(block.start, numbers, block.values)
    for column, count in unknown.items():
        if count == 0:
            continue
        finding = codes.NEW_CATEGORIES(
            place=f"{table.path}, {table.describe(column)}",
            problem=f"It has {count:,} rows of categories that no tree tests for.",
            remedy="They count as missing.",
            value=count,
        )
        logger.info("%s", finding)


def _codes(
    table: Table, block: Block, column: int, coding: Coding
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code, and whether its value is present but has no code."""
    values = block.values[column]
    found = np.full(len(values.distinct), np.nan)
    is_unknown = np.zeros(len(values.distinct), bool)
    for position, value in enumerate(map(table.meaning, values.distinct)):
        if value is not None:
            found[position] = coding.code(value)
            is_unknown[position] = np.isnan(found[position]) and value not in MISSING_TEXT
    return found[values.positions], is_unknown[values.positions]


def _unknown_class(
    table: Table, block: Block, column: int, is_unknown: np.ndarray, coding: Coding
) -> Exception:
    row, values = int(np.argmax(is_unknown)), block.values[column]
    value = values.distinct[values.positions[row]]
    return LABEL_CLASS.refusal(
        place=table.place(block.start + row, column),
        problem=f"The model has no class {quoted(value)}.",
        remedy=f"Its classes are {quoted(coding.known)}.",
        value=value,
    )


def _by_spelling_key(values: Iterable[object]) -> dict[object, list[object]]:
    groups = defaultdict(list)
    for value in values:
        groups[spelling_key(value)].append(value)
    return groups
