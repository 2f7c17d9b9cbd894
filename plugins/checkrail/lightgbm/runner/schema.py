"""What a model's features and classes are called, and what their codes stand for."""

from __future__ import annotations

import logging
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightgbm import Booster

from checkrail.core.findings import quoted
from checkrail.lightgbm.inputs.cells import MISSING_TEXT, is_number, is_word
from checkrail.lightgbm.inputs.frames import CategoryLists
from checkrail.lightgbm.inputs.parameters import as_list
from checkrail.lightgbm.models.model_file import read_model_text
from checkrail.lightgbm.models.record import KEY, Record, parameter_in, record_in
from checkrail.lightgbm.models.stored_categories import placeholder
from checkrail.lightgbm.runner import codes
from checkrail.lightgbm.runner.categories import (
    Coding,
    are_own_codes,
    by_frequency,
    count_values,
    spellings,
    without_missing,
)
from checkrail.lightgbm.runner.columns import Columns
from checkrail.lightgbm.runner.tables import Table
from checkrail.lightgbm.runner.text_layout import feature_name

logger = logging.getLogger(__name__)


@dataclass
class Schema:
    width: int | None = None
    names: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    categories: dict[int, list[object]] = field(default_factory=dict)
    """By the feature's number."""

    categorical: list[int] = field(default_factory=list)
    unplaced: CategoryLists = field(default_factory=list)
    """The pandas categories of a model from Python, until a table shows whose they are."""

    label_index: int | None = None
    """Where the label stood among features that have no names."""

    def order_in(self, table: Table, columns: Columns) -> list[int]:
        """The table's feature columns, in the order of the model or of the training data."""
        if self.names and table.names:
            index = {feature_name(table.names[column]): column for column in columns.index}
            present = dict(zip(columns.names, columns.features, strict=True))
            present |= {name: column for name, column in index.items() if name in self.names}
            differing = sorted(set(self.names) ^ set(present))
            if differing:
                raise codes.BAD_TABLE.refusal(
                    place=table.path,
                    problem=f"It and the training data differ in the columns {quoted(differing)}.",
                    remedy="Give both the same ones, and the same label_column.",
                    value=differing,
                )
            return [present[name] for name in self.names]
        found = len(columns.features)
        lacking = 0 if self.width is None else self.width - found
        if not 0 <= lacking <= table.blank_columns:
            raise codes.BAD_TABLE.refusal(
                place=table.path,
                problem=f"It has {found:,} features, but the training data has {self.width:,}.",
                remedy="Give both the same ones.",
                value=found,
            )
        return [*columns.features, *range(table.columns, table.columns + lacking)]

    def learn(self, table: Table, columns: Columns, order: list[int], num_class: object) -> None:
        """Give codes to the label's text, and to the columns that are declared categorical."""
        is_new = self.width is None
        self.width, self.names = len(order), self.names or columns.names
        if not (self.names or table.blank_columns):
            self.label_index = sum(column < columns.label for column in order)
        self.place_categories(table, order)
        wanted = {order[n] for n in self.categories if n in self.categorical}
        if is_new:
            self.categorical = [order.index(c) for c in table.unordered if c in order]
            wanted |= {*columns.categorical, *table.unordered} & set(order)
        wanted -= {*columns.ignored, *columns.weight, *columns.group}
        # One block tells, so that a table of numbers is not read twice.
        if is_new and _are_classes(count_values(table, [columns.label], 1)[columns.label]):
            wanted.add(columns.label)
        for column, counts in count_values(table, sorted(wanted)).items():
            place = f"{table.path}, {table.describe(column)}"
            if column == columns.label:
                self._learn_classes(place, without_missing(table, counts), num_class)
                continue
            present = without_missing(table, counts)
            if is_new and column not in table.pandas_categorical and are_own_codes(table, present):
                continue
            has_missing_words = len(counts) - len(present) > 1
            if has_missing_words and None in counts:
                # Where empty cells mark the gaps, a word such as NA is a category. Empty rows do
                # not count as gaps, and are told by their empty label.
                empty_rows = count_values(table, [columns.label])[columns.label][None]
                present = without_missing(table, counts, has_gaps=counts[None] > empty_rows)
            self._learn_categories(place, order.index(column), by_frequency(table, present))

    def _learn_classes(self, place: str, counts: Counter[str], num_class: object) -> None:
        self.classes = sorted(counts)
        alike = spellings(self.classes)
        if alike and str(num_class) != str(len(counts)):
            raise codes.UNCLEAR_TABLE.refusal(
                place=place,
                problem=f"{quoted(alike)} may be spellings of one class.",
                remedy=f"Spell them alike. If they are classes, set num_class={len(counts)}.",
                value=alike,
            )

    def _learn_categories(self, place: str, feature: int, values: list[object]) -> None:
        """New values first take the codes that a saved model left vacant."""
        known = self.categories.setdefault(feature, [])
        coding = Coding(known)
        free = [code for code, value in enumerate(known) if value == placeholder(code)]
        new = [value for value in values if math.isnan(coding.code(value))]
        for code, value in zip(free, new, strict=False):
            known[code] = value
        known += new[len(free) :]
        alike = spellings(values)
        if alike:
            finding = codes.SIMILAR_CATEGORIES(
                place=place,
                problem=f"It keeps {quoted(alike)} apart.",
                remedy="If they are one value, spell them alike.",
                value=alike,
            )
            logger.warning("%s", finding)

    def place_categories(self, table: Table, order: Sequence[int]) -> None:
        """Give `unplaced` to the table's category columns, or else to the categorical features."""
        if not self.unplaced:
            return
        typed = [n for n, column in enumerate(order) if column in table.pandas_categorical]
        for features in (typed, self.categorical):
            if len(features) == len(self.unplaced):
                self.categories = dict(zip(features, self.unplaced, strict=True))
                self.unplaced = []
                return
        raise codes.BAD_TABLE.refusal(
            place=table.path,
            problem=f"It does not show which features are the model's {len(self.unplaced):,} "
            "pandas categories.",
            remedy="Save the frame as Parquet with its category types, or predict in Python.",
            value=len(self.unplaced),
        )

    @property
    def pandas_categorical(self) -> CategoryLists:
        """Stock LightGBM codes a frame's category columns by it, and refuses any further ones."""
        return [self.categories[feature] for feature in sorted(self.categories)]

    @property
    def notes(self) -> Record:
        notes = {
            "classes": self.classes or None,
            "coded_features": sorted(self.categories) or None,
            "label_index": self.label_index,
        }
        return {key: value for key, value in notes.items() if value is not None}


def read_model(path: Path) -> tuple[Booster, Schema]:
    text = read_model_text(path)
    booster, record = Booster(model_str=text), record_in(text)
    names, lists = booster.feature_name(), booster.pandas_categorical or []
    declared = as_list(parameter_in(text, "categorical_feature"))
    schema = Schema(width=len(names), classes=record.get("classes", []))
    if names[0] != "Column_0":
        schema.names = names
    schema.categorical = sorted(int(entry) for entry in declared if entry.isdecimal())
    schema.label_index = record.get("label_index")
    stated = re.search(r"^label_index=([0-9]{1,9})$", text, re.MULTILINE)
    if stated and parameter_in(text, KEY) and not record:
        # LightGBM's own command line trained it. In Python, this line is always 0.
        schema.label_index = int(stated[1])
    coded = record.get("coded_features", [])
    if len(coded) == len(lists):
        schema.categories = dict(zip(coded, lists, strict=True))
    else:
        schema.unplaced = lists
    return booster, schema


def _are_classes(values: Collection[object]) -> bool:
    """Whether most labels are words. A word among numbers is refused later, with its line."""
    texts = [value for value in values if isinstance(value, str) and value not in MISSING_TEXT]
    return any(map(is_word, texts)) and 2 * sum(map(is_number, texts)) < len(texts)
