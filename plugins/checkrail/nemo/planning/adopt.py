"""What `checkrail nemo adopt` does: check a config's data, size its batches, and name checkrail.

Nothing that it writes depends on the data, the devices or the epochs. The callback works those out
when training starts.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.errors import BadValueError
from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.costs import DEFAULT_BUDGET, CostModel
from checkrail.nemo.buckets.mix import Mix
from checkrail.nemo.buckets.plans import Plan, Planner
from checkrail.nemo.buckets.section import ROW_KEYS, SECTION, Section
from checkrail.nemo.configs import overrides, step_counts
from checkrail.nemo.configs.lhotse_loaders import (
    behind_filter,
    filters_in,
    with_plans,
    without_bins,
)
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.plan_files import read_plan
from checkrail.nemo.configs.training_config import MISSING, Loader, TrainingConfig
from checkrail.nemo.data.config_files import LoaderConfig, as_text
from checkrail.nemo.older.settings import Settings
from checkrail.nemo.planning import sizing
from checkrail.nemo.planning.check import check_evaluation
from checkrail.nemo.planning.comparison import Comparison, compare_lhotse, compare_older
from checkrail.nemo.planning.survey import Survey, Surveyor, filtered

# NeMo's defaults.
_BUCKETS = 30
_BUFFER = 10_000


@dataclass
class Adoption:
    """The `given` overrides and then the new `values` turn the config file into `config`."""

    given: Sequence[str]
    values: dict[tuple[str, ...], object]
    config: TrainingConfig
    lines: list[str]
    """What it means for training, as people read it."""

    @classmethod
    def of(
        cls, path: Path, given: Sequence[str], report: Report, bins: Path | None, memory: int | None
    ) -> Adoption:
        changes = _Changes(overrides.compose(path, given), report, bins, memory)
        comparison = changes.make()
        after = overrides.changed(changes.config, changes.values)
        return cls(given, changes.values, after, [*comparison.table(), *changes.notes])

    @property
    def overrides(self) -> list[str]:
        new = [overrides.override(keys, value) for keys, value in self.values.items()]
        return [*map(overrides.repeatable, self.given), *new]


@dataclass
class _Changes:
    config: TrainingConfig
    report: Report
    plan_file: Path | None
    memory: int | None
    values: dict[tuple[str, ...], object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def make(self) -> Comparison:
        top = self.config.loader()
        if not top.uses_lhotse or self.plan_file or self.memory:
            self._refuse_other_runs()
        for name, tally in check_evaluation(Surveyor(self.config, self.report)).items():
            self.notes.append(f"{name} is unchanged: {tally}")
        self.report.raise_errors()
        if top.uses_lhotse:
            return self._lhotse(top)
        return self._older(top)

    def _set(self, keys: Sequence[str], **values: object) -> None:
        for key, value in values.items():
            if self.config.raw(*keys, key) != value:
                self.values[(*keys, key)] = value

    def _refuse_other_runs(self) -> None:
        config = self.config
        if not config.has_loader("train_ds") or config.kind() is None:
            raise codes.MODEL_UNKNOWN.refusal(
                place=config.path,
                problem="It does not train a CTC, transducer or attention model on transcripts.",
                remedy="Train it as it is. Classification, speaker, adapter and self-supervised "
                "models have datasets of their own.",
            )
        model = {key: config.model_key(key) for key in ("freeze_updates", "variational_noise")}
        counts = step_counts.of_model(model)
        for key in ("trainer.overfit_batches", step_counts.CHECKPOINTS):
            counts[key] = config.get(*key.split("."))
        step_counts.refuse_any(counts)

    def _older(self, loader: Loader) -> Comparison:
        settings = Settings.of(loader.settings, ".".join(loader.keys))
        self._refuse_endless(has_epochs=True)
        survey = Surveyor(self.config, self.report).of_older(loader, settings)
        self._raise_errors(loader)
        section = self._section(loader, survey, {"skip_bad": False})
        self._set(loader.keys, defer_setup=True)
        settings = replace(settings, section=Section.of({SECTION: section}, loader.place))
        return compare_older(self.config, settings, survey)

    def _lhotse(self, top: Loader) -> Comparison:
        if "trainer" in self.config.content:
            # Lhotse's sampler shares the rows out itself, and Lightning cannot wrap it.
            self._set(["trainer"], use_distributed_sampler=False)
        parts, surveys = [], []
        for given in self.config.loaders():
            loader = self._behind_filter(given)
            survey = Surveyor(self.config, self.report).of_lhotse(self._as_trained(loader))
            surveys.append(survey)
            self._raise_errors(loader)
            if not survey.streamed and loader.settings.get("shard_seed", "trng") == "trng":
                # With "trng", each rank would take its share of a different order.
                seed = loader.settings.get("seed")
                self._set(top.keys, shard_seed=seed if isinstance(seed, int) else 0)
            elif survey.streamed and isinstance(loader.settings.get("shard_seed"), int):
                # With a number, every worker and rank would stream the very same batches.
                self._set(top.keys, shard_seed="randomized")
            section = self._section(loader, survey, {})
            part = filtered(loader)
            if section:
                part[SECTION] = section
            parts.append(part)
        is_finite = top.settings.get("force_finite") or top.settings.get("metadata_only")
        endless = not is_finite and any(each.streamed or each.mixed for each in surveys)
        is_limited = isinstance(self.config.get("trainer", "limit_train_batches"), int)
        if any(each.streamed for each in surveys) and not is_limited:
            self._refuse_a_stream_without_epochs(top)
        self._refuse_endless(has_epochs=is_limited or not endless)
        comparison = compare_lhotse(self.config, parts, surveys, endless=endless)
        if endless and is_limited and len(parts) == 1 and not surveys[0].streamed:
            self._refuse_unreached_rows(parts[0], surveys[0].mix, comparison)
        return comparison

    def _as_trained(self, loader: Loader) -> Loader:
        """Under a plan, the rows that fit none of the config's own bins are trained on too."""
        if self.plan_file is not None or self.memory is not None:
            return replace(loader, settings=without_bins(loader.settings))
        planned = with_plans(loader.settings, self.config.most_tokens())
        if planned is None:
            return loader
        return replace(loader, settings=planned)

    def _refuse_unreached_rows(self, loader: LoaderConfig, mix: Mix, table: Comparison) -> None:
        """Each epoch reads a mix of plain manifests from the top, and no further than its limit."""
        buffered = sum(
            loader.get(key, _BUFFER) or 0 for key in ("bucket_buffer_size", "shuffle_buffer_size")
        )
        trained = (table.before.batches or 0) * table.before.rows_per_batch * table.ranks
        for part in mix.parts:
            read = round((trained + buffered) * mix.share_of(part))
            if read < part.lengths.count:
                raise codes.ROWS_UNREACHED.refusal(
                    place=part.name,
                    problem=f"Each epoch starts at its top, and reads only about {read:,} of its "
                    f"{part.lengths.count:,} rows, with trainer.devices counted as {table.ranks}.",
                    remedy="Add '~trainer.limit_train_batches', and give trainer.max_steps and a "
                    "whole number as val_check_interval.",
                    value=read,
                )

    def _behind_filter(self, loader: Loader) -> Loader:
        """Put the loader's data behind the filter, which takes over the section's keys on rows."""
        keys, section = loader.keys, loader.settings.get(SECTION) or {}
        entries = self.config.raw(*keys, "input_cfg")
        # A relative reference would lead elsewhere from inside the filter.
        if entries is None or "${." in str(entries):
            entries = as_text(loader.settings.get("input_cfg"))
        changes = {"input_cfg": copy.deepcopy(entries)}
        if not any(filters_in(loader.settings.get("input_cfg"))):
            changes = behind_filter(loader.settings, entries)
        moved = {key: section[key] for key in ROW_KEYS if section.get(key) is not None}
        for entry in filters_in(changes["input_cfg"]):
            entry |= as_text(moved)
        self._set(keys, concurrent_bucketing=False, **changes)
        self._set([*keys, SECTION], **dict.fromkeys(moved))
        prompt = self.config.model_key("prompt_format")
        if prompt is None and self.config.raw(*self.config.model_keys, "prompt_format") == MISSING:
            raise codes.NO_PROMPT_FORMAT.refusal(
                place="model.prompt_format",
                problem="It is not set, and the model cannot be built without it.",
                remedy="Add it to the command, as in model.prompt_format=canary.",
            )
        if prompt and not loader.settings.get("prompt_format"):
            self._set(keys, prompt_format=prompt)
        after = overrides.changed(self.config, self.values)
        return next(each for each in after.loaders() if each.keys == keys)

    def _raise_errors(self, loader: Loader) -> None:
        errors = self.report.digest("error")
        if not errors:
            return
        section = ".".join([*loader.keys, SECTION])
        if self.report.counts["error", codes.TOO_MANY_DROPS.name] < self.report.total("error"):
            hint = f"To train without bad rows, add ++{section}.skip_bad=true."
        else:
            hint = f"To let a source lose more, add ++{section}.max_drop_share=1."
        raise BadValueError(*errors, hint)

    def _section(
        self, loader: Loader, survey: Survey, usual: dict[str, object]
    ) -> dict[str, object]:
        """Set the loader's `checkrail` section, and return it. A new one starts from `usual`."""
        present = loader.settings.get(SECTION) or {}
        plan, sizes = self._given_plan(loader)
        new: dict[str, object] = {} if present else dict(usual)
        if self.memory is not None:
            plan = plan or self._estimated(loader, survey.mix)
            measured = sizing.measure(self.config, plan, self.memory, self.report)
            plan, sizes = measured.plan, measured.batch_sizes
            self.notes.append(measured.comment())
        if plan is not None and sizes is not None:
            new |= Plan(plan.bins).settings(sizes)
            if self.memory is not None or present.get("measured_for_bytes") is not None:
                new["measured_for_bytes"] = self.memory
        self._set([*loader.keys, SECTION], **new)
        return present | new

    def _given_plan(self, loader: Loader) -> tuple[Plan | None, list[int] | None]:
        if self.plan_file is None:
            return None, None
        # Under multi_config, the last key is the name of the part.
        part = loader.keys[len(self.config.loader().keys) :]
        plan, sizes = read_plan(self.plan_file, *part)
        if sizes is None and self.memory is None:
            raise BAD_CONFIG.refusal(
                place=self.plan_file,
                problem="It has no batch sizes.",
                remedy="Add --memory, to have them measured.",
            )
        if plan.buckets.is_2d and loader.uses_lhotse and not self._sampler_has_tokens(loader):
            raise codes.BINS_NEED_TOKENS.refusal(
                place=self.plan_file,
                problem="It has 2D bins, and this loader gives its sampler no tokens.",
                remedy="Make 1D bins with `checkrail nemo estimate --config`.",
            )
        return plan, sizes

    def _sampler_has_tokens(self, loader: Loader) -> bool:
        """NeMo's character models give it none."""
        with tokenizer_files(self.config) as files:
            has_pieces = bool(files) or self.config.tokenizer() is None
        return has_pieces and loader.settings.get("pretokenize", True)

    def _estimated(self, loader: Loader, mix: Mix) -> Plan:
        if loader.uses_lhotse and not self._sampler_has_tokens(loader):
            mix = replace(mix, is_2d=False)
        buckets = loader.settings.get("num_buckets") or _BUCKETS
        planner = Planner(buckets, audio_weight=self.config.audio_weight())
        plans = planner.plans(mix, lambda bins: CostModel().rows_within(bins, DEFAULT_BUDGET))
        return Plan(plans[planner.method].bins, in_tokens=mix.in_tokens)

    def _refuse_endless(self, has_epochs: bool) -> None:
        config, keys = self.config, (*self.config.model_keys, "optim", "sched")
        name, steps = config.get(*keys, "name"), config.get("trainer", "max_steps")
        has_steps = (steps is not None and steps >= 0) or config.get(*keys, "max_steps") is not None
        has_end = has_epochs and (config.get("trainer", "max_epochs") or math.inf) > 0
        if name and not has_steps and not has_end and name not in step_counts.SCHEDULES_WITHOUT_END:
            raise BadValueError(step_counts.endless_schedule(name))

    def _refuse_a_stream_without_epochs(self, loader: Loader) -> None:
        """These models would ask the stream for its length, and fail."""
        is_tarred = loader.settings.get("is_tarred")
        asks = is_tarred or self.config.kind() in ("ctc", "transducer", "hybrid")
        if asks and "trainer" in self.config.content:
            limit = self.config.get("trainer", "limit_train_batches")
            raise codes.NO_END.refusal(
                place="trainer.limit_train_batches",
                problem=f"It is {quoted(limit)}, and Lhotse streams this data without an end.",
                remedy="Give the batches of an epoch, as in ++trainer.limit_train_batches=1000.",
                value=limit,
            )
