"""What `checkrail nemo adopt` does: the changes that move a stock config to the filter."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.errors import BadValueError
from checkrail.core.findings import quoted
from checkrail.core.io.outputs import FileKind
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.buckets.costs import CostModel, bucket_numbers
from checkrail.nemo.buckets.mix import Mix
from checkrail.nemo.buckets.plans import Plan, Planner
from checkrail.nemo.buckets.rules import Bin, Buckets
from checkrail.nemo.configs import overrides
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.plan_files import read_plan
from checkrail.nemo.configs.sampled_mix import read_mix
from checkrail.nemo.configs.training_config import MISSING, DataSource, Loader, TrainingConfig
from checkrail.nemo.data.lengths import Lengths
from checkrail.nemo.data.tokens import model_files
from checkrail.nemo.data.vocabularies import is_characters
from checkrail.nemo.loader.pitfalls import SOURCE_KEYS

HEADER = "# Written by checkrail nemo adopt.\n"
ADOPTED_CONFIG = FileKind.starting_with("a config that adopt wrote", HEADER.encode())

_BUCKETS = 30
_ONLY_IN_THE_OLD_LOADER = (
    *("augmentor", "trim_silence", "use_start_end_token", "max_utts", "int_values"),
    *("is_concat", "is_code_switched", "use_dali", "bucketing_weights"),
)


@dataclass
class Adoption:
    """The `given` overrides and then the new `values` turn the config file into `config`."""

    given: Sequence[str]
    values: dict[tuple[str, ...], Any]
    config: TrainingConfig

    @classmethod
    def of(
        cls, path: Path, given: Sequence[str], report: Report, bins: Path | None = None
    ) -> Adoption:
        before = overrides.compose(path, given)
        changes = _Changes(before, report, bins)
        changes.move_loaders()
        values = changes.values
        values |= dict(_pins(before, overrides.changed(before, values), changes))
        return cls(given, values, overrides.changed(before, values))

    @property
    def overrides(self) -> list[str]:
        new = [overrides.override(keys, value) for keys, value in self.values.items()]
        return [*map(overrides.repeatable, self.given), *new]


@dataclass
class _Changes:
    config: TrainingConfig
    report: Report
    plan_file: Path | None
    values: dict[tuple[str, ...], Any] = field(default_factory=dict)

    def set(self, keys: Sequence[str], **values: Any) -> None:
        for key, value in values.items():
            if self.config.get(*keys, key) != value:
                self.values[(*keys, key)] = value

    def move_loaders(self) -> None:
        top = self.config.loader()
        self.set(top.keys, use_lhotse=True)
        if "trainer" in self.config.content:
            # Lhotse's sampler shares the rows out itself, and Lightning cannot wrap it.
            self.set(["trainer"], use_distributed_sampler=False)
        if not top.uses_lhotse:
            self._refuse_lost_options(top)
        for loader in self.config.loaders():
            # Under multi_config, the seed is the top level's.
            self._move(loader, seed_keys=top.keys)

    def _move(self, loader: Loader, seed_keys: Sequence[str]) -> None:
        settings, keys = loader.settings, loader.keys
        prompt = settings.get("prompt_format") or self.config.model_key("prompt_format")
        if prompt:
            self.set(keys, prompt_format=prompt)
            loader = replace(loader, settings=settings | {"prompt_format": prompt})
        if not (sources := loader.sources()):
            example = ".".join([*keys, "manifest_filepath"])
            raise BAD_CONFIG.refusal(
                place=loader.place,
                problem="It names no data.",
                remedy=f"Add {example}=PATH to the command.",
            )
        if not any(source.own for source in sources):
            self.set(keys, input_cfg=[{"type": FILTER, "input_cfg": loader.input_cfg()}])
            # NeMo takes one temperature for each level of input_cfg, and the filter is a level.
            if isinstance(temperatures := settings.get("reweight_temperature"), list):
                self.set(keys, reweight_temperature=[1.0, *temperatures])
        self.values |= {(*keys, key): None for key in SOURCE_KEYS if settings.get(key) is not None}
        self.set(keys, concurrent_bucketing=False)
        streamed = any(s.streamed for s in sources) or settings.get("force_iterable_dataset")
        if not streamed and settings.get("shard_seed", "trng") == "trng":
            seed = settings.get("seed")
            self.set(seed_keys, shard_seed=seed if isinstance(seed, int) else 0)

        if self.plan_file is not None:
            loader = self._take_plan(loader, self.plan_file)
            sources = loader.sources()
        has_plan = loader.settings.get("bucket_batch_size") is not None
        if has_plan:
            self.set(keys, use_bucketing=True)
        if has_plan and loader.uses_lhotse:
            return
        if settings.get("use_multimodal_sampling") or not all(s.manifests for s in sources):
            finding = codes.BINS_KEPT(
                place=loader.place,
                problem="It keeps its batch settings, as bins are only for speech manifests.",
                remedy="The filter still counts its rows.",
            )
            self.report.add(finding)
            return
        batches = self._plan(loader, sources, has_plan)
        if not loader.uses_lhotse and "trainer" in self.config.content:
            self._set_steps(batches, endless=bool(streamed) or len(sources) > 1)

    def _take_plan(self, loader: Loader, path: Path) -> Loader:
        part = loader.keys[-1:] if loader.keys != self.config.loader().keys else ()
        plan, sizes = read_plan(path, *part)
        if sizes is None:
            raise BAD_CONFIG.refusal(
                place=path,
                problem="It has no batch sizes.",
                remedy="Measure them with `checkrail nemo batch-sizes`.",
            )
        stated = self.config.tokenizer() if plan.buckets.is_2d else None
        if stated and any(map(is_characters, model_files(stated).values())):
            raise codes.BINS_NEED_TOKENS.refusal(
                place=path,
                problem="It has 2D bins, and NeMo's character models give their sampler no tokens.",
                remedy="Make 1D bins with `checkrail nemo estimate --config`.",
            )
        # A list of rates belongs to the bins that it came with.
        rates = (
            key for key in ("max_tps", "max_tpt") if isinstance(loader.settings.get(key), list)
        )
        changes = dict.fromkeys([*rates, "batch_duration", "quadratic_duration"])
        changes |= plan.settings(sizes)
        if loader.uses_lhotse and sizes != loader.settings.get("bucket_batch_size"):
            self._refuse_counted_steps()
        self.set(loader.keys, **changes)
        return replace(loader, settings=loader.settings | changes)

    def _refuse_counted_steps(self) -> None:
        """An earlier `adopt` counted them for other batch sizes. A user's own count stands."""
        if not ADOPTED_CONFIG.matches(self.config.path):
            return
        for key in ("max_steps", "limit_train_batches", "val_check_interval"):
            steps = self.config.get("trainer", key)
            if isinstance(steps, int) and steps > 0:
                raise codes.STEPS_KEPT.refusal(
                    place=f"{self.config.path}, trainer.{key}",
                    problem=f"Its {steps:,} steps would hold other amounts of data from now on.",
                    remedy="Adopt the original config with these bins.",
                    value=steps,
                )

    def _plan(self, loader: Loader, sources: list[DataSource], has_plan: bool) -> int:
        """Set bins and batch sizes unless the loader has them, and return an epoch's batches."""
        settings, rules = loader.settings, sources[0].rules()
        with tokenizer_files(self.config, sources[0].own.get("tokenizer")) as files:
            if not settings.get("pretokenize", True) or (has_plan and not rules.needs_tokens):
                files = {}
            elif not files and not has_plan:
                finding = codes.BINS_1D(
                    place=self.config.path,
                    problem="Its sampler gets no tokenizer that is at hand, so its bins are 1D.",
                    remedy="For a model with tokens, use `checkrail nemo estimate --tokenizer`.",
                )
                self.report.add(finding)
            mix = read_mix(loader, sources, files, self.report)
        if has_plan:
            buckets, sizes = rules.buckets, settings["bucket_batch_size"]
        else:
            buckets, sizes = self._estimate(loader, mix, rules.durations[1])
        numbers = bucket_numbers(mix.lengths, buckets)
        rows = [round(mix.lengths.rows[numbers == number].sum()) for number in range(len(sizes))]
        finding = codes.BINS_SET(
            place=loader.place,
            problem=f"It gets {len(sizes):,} bins, "
            f"with batches of {min(sizes):,} to {max(sizes):,} rows.",
            remedy=f"They hold {sum(rows):,} of the {mix.lengths.count:,} rows within its limits.",
            value=len(sizes),
        )
        self.report.add(finding)
        return sum(math.ceil(count / size) for count, size in zip(rows, sizes, strict=True))

    def _estimate(self, loader: Loader, mix: Mix, longest: float) -> tuple[Buckets, list[int]]:
        planner = Planner(
            loader.settings.get("num_buckets") or _BUCKETS,
            audio_weight=self.config.audio_weight(),
            max_duration=None if longest == math.inf else longest,
        )
        sizes_of = _batch_sizes(loader, mix.lengths)
        # The loader's own max_tps stays.
        plan = Plan(planner.plans(mix, sizes_of)[planner.method].bins)
        sizes = sizes_of(plan.bins)
        self.set(loader.keys, use_bucketing=True, **plan.settings(sizes))
        self.set(loader.keys, batch_duration=None, quadratic_duration=None)
        return plan.buckets, sizes

    def _set_steps(self, batches: int, endless: bool) -> None:
        """A Lhotse loader has no length, from which Lightning and NeMo would work these out."""
        trainer, ranks = self.config.get("trainer"), self.config.ranks()
        before, steps = len(self.values), math.ceil(batches / (ranks or 1))
        limit = trainer.get("limit_train_batches")
        if isinstance(limit, int):
            steps = limit if endless else min(steps, limit)
        elif endless or limit not in (None, 1.0):
            steps = max(1, int(steps * (1 if limit is None else limit)))
            self.values["trainer", "limit_train_batches"] = steps
        if isinstance(interval := trainer.get("val_check_interval"), float) and interval != 1:
            self.set(["trainer"], val_check_interval=max(1, int(steps * interval)))
        epochs = trainer.get("max_epochs") or -1
        scheduled = self.config.get(*self.config.model_keys, "optim", "sched", "name")
        if scheduled and epochs > 0 and (trainer.get("max_steps") or -1) < 0:
            updates = math.ceil(steps / (trainer.get("accumulate_grad_batches") or 1))
            self.set(["trainer"], max_steps=epochs * updates)
        if ranks is None and len(self.values) > before:
            devices = trainer.get("devices")
            finding = codes.DEVICES_UNKNOWN(
                place="trainer.devices",
                problem=f"It is {quoted(devices)}, so steps are counted for one device.",
                remedy="For more, add trainer.devices=N to this command.",
                value=devices,
            )
            self.report.add(finding)

    def _refuse_lost_options(self, loader: Loader) -> None:
        lost = [
            codes.OPTION_LOST(
                place=f"{loader.place}.{key}",
                problem=f"NeMo's Lhotse loader would ignore {quoted(loader.settings[key])}.",
                remedy=f"To train without it, add '~{'.'.join([*loader.keys, key])}'.",
                value=loader.settings[key],
            )
            for key in _ONLY_IN_THE_OLD_LOADER
            if loader.settings.get(key)
        ]
        if lost:
            raise BadValueError(*lost)


def _batch_sizes(loader: Loader, lengths: Lengths) -> Callable[[Sequence[Bin]], list[int]]:
    """No batch costs more than the largest one that the config allowed so far."""
    settings = loader.settings
    rows = settings.get("batch_size")
    if not loader.uses_lhotse and (adaptive := settings.get("bucketing_batch_size")):
        rows = min(adaptive) if isinstance(adaptive, list) else adaptive
    seconds = settings.get("batch_duration") if loader.uses_lhotse else None
    with Options(loader.place) as options:
        if seconds is not None:
            model = CostModel(settings.get("quadratic_duration"), token_seconds=0)
            budget = options.number("batch_duration", seconds, above=0)
        else:
            model = CostModel()
            budget = options.integer("batch_size", None if rows == MISSING else rows, minimum=1)
            budget *= max(map(model.cost, lengths.seconds.tolist(), lengths.tokens.tolist()))
    if seconds is None:
        return lambda bins: [max(size, rows or 1) for size in model.rows_within(bins, budget)]
    return lambda bins: [min(size, rows or size) for size in model.rows_within(bins, budget)]


def _pins(
    before: TrainingConfig, after: TrainingConfig, changes: _Changes
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Keep the values that referred to a key which is now null, such as `manifest_filepath`."""
    cleared = [keys[-1] for keys, value in changes.values.items() if value is None]
    for keys, text in overrides.interpolations(after.content):
        # A training script may bring resolvers of its own, which are unknown here.
        with suppress(BadValueError):
            is_affected = keys not in changes.values and any(key in text for key in cleared)
            if is_affected and before.get(*keys) != after.get(*keys):
                yield keys, before.get(*keys)
