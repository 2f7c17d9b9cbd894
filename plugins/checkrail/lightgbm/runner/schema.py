"""What a model's features and classes are called, and what their codes stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightgbm import Booster

from checkrail.core.errors import BadValueError
from checkrail.core.findings import VALUE, error
from checkrail.core.io.files import reading
from checkrail.lightgbm.fitting.parameters import listed
from checkrail.lightgbm.fitting.record import Record, parameter_in, record_in
from checkrail.lightgbm.runner.tables import Table


@dataclass
class Schema:
    width: int | None = None
    names: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    categories: dict[int, list[Any]] = field(default_factory=dict)
    """By the feature's number."""

    categorical: list[int] = field(default_factory=list)
    unplaced: list[list[Any]] = field(default_factory=list)
    """A model's pandas categories, which do not say whose they are."""

    def place_categories(self, table: Table, order: Sequence[int]) -> None:
        """They belong to the frame's category columns, or else to the categorical features."""
        if not self.unplaced:
            return
        typed = [n for n, column in enumerate(order) if column in table.pandas_categorical]
        for features in (typed, self.categorical):
            if len(features) == len(self.unplaced):
                self.categories = {n: v for n, v in zip(features, self.unplaced, strict=True) if v}
                self.unplaced = []
                return
        problem = f"does not show which features are the model's {VALUE} pandas categories"
        remedy = "Save the frame as Parquet with its category types, or predict in Python."
        raise BadValueError(error("bad-table", table.path, len(self.unplaced), problem, remedy))

    @property
    def pandas_categorical(self) -> list[list[Any]] | None:
        """With this, stock LightGBM codes a frame's category columns in the same way."""
        return [self.categories[feature] for feature in sorted(self.categories)] or None

    @property
    def notes(self) -> Record:
        notes = {"classes": self.classes, "coded_features": sorted(self.categories)}
        return {key: value for key, value in notes.items() if value}


def read_model(path: Path) -> tuple[Booster, Schema]:
    with reading(path):
        text = path.read_text(encoding="utf-8")
    booster, record = Booster(model_str=text), record_in(text)
    names, lists = booster.feature_name(), booster.pandas_categorical or []
    declared = listed(parameter_in(text, "categorical_feature"))
    schema = Schema(len(names), [] if names[0] == "Column_0" else names, record.get("classes", []))
    schema.categorical = sorted(int(entry) for entry in declared if entry.isdecimal())
    if len(coded := record.get("coded_features", [])) == len(lists):
        schema.categories = dict(zip(coded, lists, strict=True))
    else:
        schema.unplaced = lists
    return booster, schema
