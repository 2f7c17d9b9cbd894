"""What `checkrail nemo adopt` does: the changes that move a stock config to the filter."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error, info, warning
from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo.buckets.config import FILTER
from checkrail.nemo.buckets.costs import CostModel, bucket_numbers
from checkrail.nemo.buckets.plans import Planner
from checkrail.nemo.buckets.rules import Buckets
from checkrail.nemo.configs import overrides
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.training_config import MISSING, DataSource, Loader, TrainingConfig
from checkrail.nemo.data.lengths import Lengths
from checkrail.nemo.loader.pitfalls import SOURCE_KEYS

_BUCKETS = 30
_ONLY_IN_THE_OLD_LOADER = (
    *("augmentor", "trim_silence", "use_start_end_token", "max_utts", "int_values"),
    *("is_concat", "is_code_switched", "use_dali", "bucketing_weights"),
)


@dataclass
class Adoption:
    """`overrides` turn the config file into `config`."""

    overrides: list[str]
    config: TrainingConfig

    @classmethod
    def of(cls, path: Path, given: Sequence[str], report: Report) -> Adoption:
        before = overrides.compose(path, given)
        changes = _Changes(before, report)
        changes.move_loaders()
        wanted = [*map(overrides.repeatable, given), *changes.as_overrides()]
        wanted += _pins(before, overrides.compose(path, wanted), changes)
        return cls(wanted, overrides.compose(path, wanted))


@dataclass
class _Changes:
    config: TrainingConfig
    report: Report
    values: dict[tuple[str, ...], Any] = field(default_factory=dict)

    def set(self, keys: Sequence[str], **values: Any) -> None:
        for key, value in values.items():
            if self.config.get(*keys, key) != value:
                self.values[(*keys, key)] = value

    def as_overrides(self) -> list[str]:
        return [overrides.override(keys, value) for keys, value in self.values.items()]

    def move_loaders(self) -> None:
        top = self.config.loader()
        self.set(top.keys, use_lhotse=True)
        if "trainer" in self.config.content:
            # Lhotse's sampler shares the rows out itself, and Lightning cannot wrap it.
            self.set(["trainer"], use_distributed_sampler=False)
        if not top.uses_lhotse:
            self._note_lost_options(top)
        for loader in self.config.loaders():
            # Under multi_config, the seed is the top level's.
            self._move(loader, seed_keys=top.keys)

    def _move(self, loader: Loader, seed_keys: Sequence[str]) -> None:
        settings, keys = loader.settings, loader.keys
        prompt = settings.get("prompt_format") or self.config.get(
            *self.config.model_keys, "prompt_format"
        )
        if prompt:
            self.set(keys, prompt_format=prompt)
            loader = replace(loader, settings=settings | {"prompt_format": prompt})
        if not (sources := loader.sources()):
            example = ".".join([*keys, "manifest_filepath"])
            remedy = f"Add {example}=PATH to the command."
            raise BadValueError(
                error("bad-config", loader.place, NO_VALUE, "names no data", remedy)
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

        has_plan = settings.get("bucket_batch_size") is not None
        if has_plan:
            self.set(keys, use_bucketing=True)
        if has_plan and loader.uses_lhotse:
            return
        if settings.get("use_multimodal_sampling") or not all(s.manifests for s in sources):
            problem = "keeps its batch settings, as bins are estimated only for speech manifests"
            self.report.add(
                info(
                    "bins-kept",
                    loader.place,
                    NO_VALUE,
                    problem,
                    "The filter still counts its rows.",
                )
            )
            return
        batches = self._plan(loader, sources, has_plan)
        if not loader.uses_lhotse and "trainer" in self.config.content:
            self._set_steps(batches, endless=bool(streamed) or len(sources) > 1)

    def _plan(self, loader: Loader, sources: list[DataSource], has_plan: bool) -> int:
        """Set bins and batch sizes unless the loader has them, and return an epoch's batches."""
        settings = loader.settings
        needs_tokens = has_plan and sources[0].rules().needs_tokens
        with tokenizer_files(self.config, sources[0].own.get("tokenizer")) as files:
            if not settings.get("pretokenize", True) or (has_plan and not needs_tokens):
                files = {}
            elif not files:
                problem = "names no SentencePiece tokenizer, so its bins are of durations alone"
                remedy = "For 2D bins, run `checkrail nemo estimate` with the model's tokenizer."
                self.report.add(info("bins-1d", self.config.path, NO_VALUE, problem, remedy))
            lengths = Lengths.of(self._blocks(sources, files))
        self.report.raise_errors()
        low, high = sources[0].rules().durations
        lengths = Planner(
            1, min_duration=max(low, 0), max_duration=None if high == math.inf else high
        ).select(lengths)
        if has_plan:
            buckets, sizes = sources[0].rules().buckets, settings["bucket_batch_size"]
        else:
            buckets, sizes = self._estimate(loader, lengths, high, two_dimensions=bool(files))
        numbers = bucket_numbers(lengths, buckets)
        rows = [int(lengths.rows[numbers == number].sum()) for number in range(len(sizes))]
        problem = f"gets {VALUE} bins, with batches of {min(sizes):,} to {max(sizes):,} rows"
        remedy = (
            f"They hold {sum(rows):,} of the {lengths.count:,} rows within its duration limits."
        )
        self.report.add(info("bins-set", loader.place, len(sizes), problem, remedy))
        return sum(math.ceil(count / size) for count, size in zip(rows, sizes, strict=True))

    def _blocks(
        self, sources: list[DataSource], files: dict[str, Path]
    ) -> Iterator[tuple[list[float], list[int]]]:
        """The lengths of the rows as the sampler will see them, after augmentation."""
        for source in sources:
            rules, corpus = source.rules(), source.corpus(files, needs_text=bool(files))
            self.report.skip_bad = bool(source.own.get("skip_bad"))
            rows = corpus.with_translations(corpus.good_rows(self.report))
            for block, counts in corpus.counted(rows, self.report):
                copies = [
                    copy
                    for row, tokens in zip(block, counts, strict=True)
                    for copy in rules.copies("", row.fields["duration"], tokens)
                ]
                yield [copy.seconds for copy in copies], [copy.tokens or 0 for copy in copies]

    def _estimate(
        self, loader: Loader, lengths: Lengths, longest: float, two_dimensions: bool
    ) -> tuple[Buckets, list[int]]:
        settings = loader.settings
        planner = Planner(
            settings.get("num_buckets") or _BUCKETS,
            audio_weight=0.5 if two_dimensions else 1,
            max_duration=None if longest == math.inf else longest,
        )
        caps: list[Any] = planner.plan(lengths).bins
        if not two_dimensions:
            caps = [(seconds, math.inf) for seconds in sorted({seconds for seconds, _ in caps})]
        sizes = _batch_sizes(loader, caps, lengths)
        bins = [list(pair) if two_dimensions else pair[0] for pair in caps]
        self.set(
            loader.keys, use_bucketing=True, bucket_duration_bins=bins, bucket_batch_size=sizes
        )
        self.set(loader.keys, batch_duration=None, quadratic_duration=None)
        return Buckets(caps), sizes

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
            problem = f"is {VALUE}, so the steps of an epoch are counted for one device"
            remedy = "For more, add trainer.devices=N to this command."
            self.report.add(
                warning(
                    "devices-unknown", "trainer.devices", trainer.get("devices"), problem, remedy
                )
            )

    def _note_lost_options(self, loader: Loader) -> None:
        for key in _ONLY_IN_THE_OLD_LOADER:
            if loader.settings.get(key):
                problem, remedy = (
                    "is ignored by NeMo's Lhotse loader",
                    "Training will differ by that.",
                )
                self.report.add(
                    warning(
                        "option-ignored",
                        f"{loader.place}.{key}",
                        loader.settings[key],
                        problem,
                        remedy,
                    )
                )


def _batch_sizes(loader: Loader, bins: list[Any], lengths: Lengths) -> list[int]:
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
    sizes = [max(1, math.floor(budget / model.cost(*caps) * (1 + 1e-9))) for caps in bins]
    if seconds is None:
        return [max(size, rows or 1) for size in sizes]
    return [min(size, rows or size) for size in sizes]


def _pins(before: TrainingConfig, after: TrainingConfig, changes: _Changes) -> Iterator[str]:
    """Keep the values that referred to a key which is now null, such as `manifest_filepath`."""
    cleared = [keys[-1] for keys, value in changes.values.items() if value is None]
    for keys, text in overrides.interpolations(after.content):
        # A training script may bring resolvers of its own, which are unknown here.
        with suppress(BadValueError):
            if any(key in text for key in cleared) and (old := before.get(*keys)) != after.get(
                *keys
            ):
                yield overrides.override(keys, old)
