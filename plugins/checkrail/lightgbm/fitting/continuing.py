"""Compare a run with the model that it continues."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightgbm import Booster

from checkrail.core.findings import VALUE, Finding, error, warning
from checkrail.core.io.files import reading
from checkrail.lightgbm.fitting.calibration import uncalibrated
from checkrail.lightgbm.fitting.parameters import is_on, number
from checkrail.lightgbm.fitting.record import Record, record_in


@dataclass(frozen=True)
class EarlierModel:
    model: Any
    """What LightGBM is to continue: the trees as they were trained, before any calibration."""

    record: Record
    features: list[str]

    @classmethod
    def read(cls, given: Any) -> EarlierModel:
        model = getattr(given, "booster_", given)
        if isinstance(model, Booster):
            text = model.model_to_string()
        elif isinstance(model, (str, Path)):
            with reading(model):
                text = Path(model).read_text(encoding="utf-8")
        else:
            return cls(given, {}, [])
        record, names = record_in(text), re.search(r"^feature_names=(.*)$", text, re.MULTILINE)
        if calibration := record.get("calibration"):
            model = uncalibrated(text, calibration)
        return cls(model, record, names[1].split(" ") if names else [])

    def findings(self, params: Mapping[str, Any], record: Record) -> Iterator[Finding]:
        before, now = (_objective_in(each) for each in (self.record, record))
        if before and before != now:
            problem = f"was trained with {before}, and goes on with {now or params['objective']}"
            remedy = "Give the same objective and options, unless you mean to change them."
            yield warning("objective-changed", "init_model", before, problem, remedy)
        if self.record and (random := _random_options(params)):
            level = error if self.record.get("snapshot") else warning
            problem = (
                f"cannot go on as an unbroken run would, as no model keeps the state of {VALUE}"
            )
            remedy = "The result would be a sound model, but not the same one."
            yield level("resume-differs", "init_model", random, problem, remedy)


def column_order(place: str, data: Any, wanted: Sequence[Any]) -> Iterator[Finding]:
    """LightGBM matches a frame's columns by position, whatever their names."""
    names, wanted = (
        [str(name).replace(" ", "_") for name in columns]
        for columns in (data.columns if hasattr(data, "iloc") else (), wanted)
    )
    if moved := [n for place, n in enumerate(names) if n in wanted and wanted[place:][:1] != [n]]:
        problem = f"has the columns {VALUE} in other places than the model"
        remedy = "Select its columns in the model's order, as in frame[names]."
        yield error("column-order", place, moved, problem, remedy)


def _objective_in(record: Record) -> str:
    options = ", ".join(f"{k}={v}" for k, v in record.get("options", {}).items() if v is not None)
    return f"{record['objective']}({options})" if "objective" in record else ""


def _random_options(params: Mapping[str, Any]) -> list[str]:
    shares = ["feature_fraction", "feature_fraction_bynode"]
    if number(params, "bagging_freq", 0) > 0:
        shares += ["bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction"]
    kinds = {str(params.get(key)).lower() for key in ("boosting", "data_sample_strategy")}
    return [
        *(name for name in shares if number(params, name, 1) < 1),
        *sorted(kinds & {"dart", "goss"}),
        *(name for name in ("extra_trees", "use_quantized_grad") if is_on(params, name)),
    ]
