"""Compare a run with the model that it continues."""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightgbm import Booster

from checkrail.core.findings import Finding, quoted
from checkrail.core.options import Options
from checkrail.lightgbm import codes
from checkrail.lightgbm.fitting.calibration import uncalibrated
from checkrail.lightgbm.inputs.parameters import is_bagging, is_on, number
from checkrail.lightgbm.models.model_file import read_model_text
from checkrail.lightgbm.models.record import Record, parameter_in, record_in

_SEEDS = ("feature_fraction_seed", "bagging_seed", "extra_seed", "drop_seed")
# These options of an objective say how it is computed, and not what.
_NOT_OF_THE_LOSS = ("chunk_rows", "threads", "device", "assume_row_wise", "link")
# These define a built-in loss. A model lists them all, and gives its booleans as 0 and 1.
_OF_THE_LOSS = (
    "objective num_class sigmoid alpha fair_c poisson_max_delta_step tweedie_variance_power "
    "scale_pos_weight lambdarank_truncation_level label_gain"
).split()
_LINKS = {
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "log"),
    **dict.fromkeys(["binary", "multiclassova", "cross_entropy"], "logit"),
    "multiclass": "softmax",
}
_SWITCHES_OF_THE_LOSS = ("is_unbalance", "reg_sqrt", "lambdarank_norm")
# These belong to a run or its machine, or have their own place in the record.
_NOT_RESUMED = re.compile(
    "num_(iterations|threads|machines)|objective(_params)?|output_model|snapshot_freq|verbosity|"
    "device_type|gpu_.*|num_gpu|machine.*|local_listen_port|time_out|tree_learner|pre_partition|"
    "data|metric.*|first_metric_only|early_stopping.*|feval|calibrate|preflight_ignore|.*_column|"
    "categorical_feature"
)


def for_resuming(params: Mapping[str, Any]) -> Record:
    """What a snapshot keeps of the given parameters. None marks one that JSON cannot hold."""
    kept = {}
    for key, value in params.items():
        if value is not None and not _NOT_RESUMED.fullmatch(key):
            try:
                kept[key] = json.loads(json.dumps(value, default=lambda array: array.tolist()))
            except (AttributeError, TypeError, ValueError):
                kept[key] = None
    return kept


@dataclass(frozen=True)
class EarlierModel:
    model: Booster
    """What LightGBM is to continue: the trees as they were trained, before any calibration."""

    record: Record
    features: list[str]
    rounds: int
    path: Path | None
    built_in_loss: dict[str, Any]
    """The model's objective, with its options. Empty for a custom objective."""

    link: str | None

    @classmethod
    def read(cls, given: object) -> EarlierModel:
        model, path = getattr(given, "booster_", given), None
        if isinstance(model, Booster):
            text = model.model_to_string(-1)
        elif isinstance(model, (str, os.PathLike)):
            path = Path(model)
            text = read_model_text(path)
            model = Booster(model_str=text)
        else:
            raise codes.BAD_MODEL.refusal(
                place="init_model",
                problem=f"{quoted(given)} is not a LightGBM model.",
                remedy="Give a Booster, a fitted estimator or a model file.",
                value=given,
            )
        record = record_in(text)
        if record.get("calibration"):
            model = uncalibrated(text, record["calibration"])
        header = dict(re.findall(r"^(\w+)=(.*)$", text.partition("\n\n")[0], re.MULTILINE))
        trees_per_round = int(number(header, "num_tree_per_iteration", 1) or 1)
        rounds = text.count("\nTree=") // trees_per_round
        features = header.get("feature_names", "").split(" ")
        link = record.get("link") or _LINKS.get(header.get("objective", "").split(" ")[0])
        return cls(model, record, features, rounds, path, _built_in_loss(text), link)

    def fill_in(self, params: dict[str, Any], options: Options) -> None:
        """Give what `params` leave out the earlier run's values, and not LightGBM's defaults."""
        for key, value in self.record.get("params", {}).items():
            if params.get(key) is not None:
                continue
            if value is None:
                problem = "The snapshot's run had it, in a form that no file can keep."
                options.refuse(key, None, problem=problem, remedy="Give it again.")
            else:
                params[key] = value
        if params.get("objective") is None and "objective" not in self.record:
            if not self.built_in_loss:
                problem = "It is not given, and the model was trained with a function."
                options.refuse("objective", None, problem=problem, remedy="Give that again.")
            params |= {k: v for k, v in self.built_in_loss.items() if params.get(k) is None}

    def fresh_seeds(self, params: Mapping[str, Any]) -> dict[str, int]:
        """LightGBM starts its draws again, so each short run would pick the same features."""
        if not _random_options(params):
            return {}
        seeds = {}
        for name in _SEEDS:
            source = f"{name} {params.get(name)} {params.get('seed')} {self.rounds}"
            seeds[name] = zlib.crc32(source.encode()) % 2**30
        return seeds

    def findings(
        self, params: Mapping[str, Any], record: Record, stated: Collection[str]
    ) -> Iterator[Finding]:
        """`stated` has "objective" and the names of its options, as far as the user gave them."""
        before, now = _objective_in(self.record), _objective_in(record)
        is_snapshot = self.record.get("snapshot")
        if before and before != now:
            other = "a bare function" if callable(params["objective"]) else params["objective"]
            is_meant = self._changes(record) <= set(stated) and not is_snapshot
            objective_code = codes.OBJECTIVE_REPLACED if is_meant else codes.OBJECTIVE_CHANGED
            yield objective_code(
                place="init_model",
                problem=f"It was trained with {before}, and the new rounds have {now or other}.",
                remedy="To go on with the same loss, give the same objective and options.",
                value=before,
            )
        loss = self.built_in_loss.get("objective", params.get("objective"))
        if not (before or "objective" in stated or loss == params.get("objective")):
            yield codes.OBJECTIVE_CHANGED(
                place="init_model",
                problem=f"It was trained with {loss}, and the default is {params['objective']}.",
                remedy="Give the objective that the new rounds are to have.",
                value=loss,
            )
        random = _random_options(params)
        if random:
            code = codes.RESUME_DIFFERS if is_snapshot else codes.FRESH_DRAWS
            yield code(
                place="init_model",
                problem="It cannot go on as an unbroken run would, "
                f"as no model keeps the state of {quoted(random)}.",
                remedy="New random draws give a sound model, but not the same one.",
                value=random,
            )

    def _changes(self, record: Record) -> set[str]:
        """What differs in the new run's `record`: the objective, or else some of its options."""
        if self.record["objective"] != record.get("objective"):
            return {"objective"}
        old, new = _options_in(self.record), _options_in(record)
        return {key for key in old | new if old.get(key) != new.get(key)}


def _built_in_loss(text: str) -> dict[str, Any]:
    if parameter_in(text, "objective") in ("", "custom"):
        return {}
    loss: dict[str, Any] = {key: parameter_in(text, key) for key in _OF_THE_LOSS}
    loss |= {key: parameter_in(text, key) == "1" for key in _SWITCHES_OF_THE_LOSS}
    return {key: value for key, value in loss.items() if value != ""}


def _options_in(record: Record) -> dict[str, Any]:
    options = sorted(record.get("options", {}).items())
    return {
        key: value for key, value in options if value is not None and key not in _NOT_OF_THE_LOSS
    }


def _objective_in(record: Record) -> str:
    """The objective as a message shows it, such as `focal(gamma=2)`. Empty for a built-in one."""
    if "objective" not in record:
        return ""
    stated = ", ".join(f"{key}={value}" for key, value in _options_in(record).items())
    return f"{record['objective']}({stated})"


def _random_options(params: Mapping[str, Any]) -> list[str]:
    shares = ["feature_fraction", "feature_fraction_bynode"]
    if is_bagging(params):
        shares += ["bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction"]
    kinds = {str(params.get(key)).lower() for key in ("boosting", "data_sample_strategy")}
    return [
        *(name for name in shares if number(params, name, 1) < 1),
        *sorted(kinds & {"dart", "goss"}),
        *(name for name in ("extra_trees", "use_quantized_grad") if is_on(params, name)),
    ]
