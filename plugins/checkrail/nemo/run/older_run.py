"""A run on the older loader's data, in bucketed batches.

The config still counts in the stock loader's batches. Each real step moves the run on by as many of
those as its rows make up, and the schedule, validation and the end of the run follow that count.
"""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np
from lightning.pytorch import Trainer
from nemo.core import ModelPT
from nemo.utils import logging
from numpy.typing import NDArray

from checkrail.core.codes import BAD_OPTION
from checkrail.core.errors import BadValueError
from checkrail.core.report import Report
from checkrail.nemo.buckets.plans import audio_weight_of
from checkrail.nemo.configs.training_config import kind_of
from checkrail.nemo.data.audio import TO_SKIP
from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.loader.report_folder import begin_report
from checkrail.nemo.loader.report_writer import writer_for
from checkrail.nemo.loader.tally import KEPT
from checkrail.nemo.older.bins import choose_bins
from checkrail.nemo.older.epochs import Batcher
from checkrail.nemo.older.feed import Feed
from checkrail.nemo.older.model_loader import StockDataset, set_up_loader
from checkrail.nemo.older.rows import Ranks, Reader, Rows, RowScan
from checkrail.nemo.older.settings import Settings
from checkrail.nemo.older.stock_epoch import StockEpoch, pool_of
from checkrail.nemo.run import model_facts
from checkrail.nemo.run.hooks import Run
from checkrail.nemo.run.progress import Progress
from checkrail.nemo.run.trainer_settings import NEVER, Schedules, TrainerSettings, gathered


class OlderRun(Run):
    resumes_within_epochs = True

    def __init__(
        self, trainer: Trainer, given: TrainerSettings, model: ModelPT, loader: LoaderConfig
    ) -> None:
        self._trainer, self._given = trainer, given
        self._settings = settings = Settings.of(loader, "model.train_ds")
        self._accumulation = trainer.accumulate_grad_batches
        model_facts.refuse_a_smaller_card(trainer, settings.section)
        scratch = tempfile.TemporaryDirectory(prefix="checkrail-")
        folder = Path(scratch.name)
        dataset = StockDataset(model, loader, folder)
        report_dir = self._begin_report()
        self._rows = rows = self._read_rows(model, dataset, folder)

        self._stock = StockEpoch.of(rows, settings, trainer.world_size)
        self._epoch_batches = self._stock.limited(given.limit)
        self._interval = self._validation_interval()
        given.span_schedule(model, self._epoch_batches)
        draws = self._stock.rows_in(self._epoch_batches)
        bins = choose_bins(rows, settings, audio_weight_of(kind_of(model.cfg)), draws)
        seed = settings.seed
        if seed is None:
            seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self._batcher = Batcher(
            pool_of(rows, settings),
            bins.numbers(rows.seconds, rows.tokens),
            bins.sizes,
            trainer.world_size,
            settings.workers,
            trainer.strategy.broadcast(seed),
        )
        self._feed = Feed(
            rows, settings, dataset.featurizer, dataset.audio_options, folder / "epoch", report_dir
        )
        # Unless this is a whole number, NeMo's setup_training_data asks the loader for its length.
        # https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/asr/models/ctc_models.py#L412-L417
        trainer.limit_train_batches = 1
        made = set_up_loader(model, self._feed, dataset, loader, self._batcher.seed)
        weakref.finalize(made, _remove, scratch, os.getpid())
        trainer.limit_train_batches = 1.0
        given.take_over_validation()
        logging.info(
            f"checkrail: {len(bins.sizes):,} bins, with batches of up to {max(bins.sizes):,} rows. "
            f"An epoch counts as {self._epoch_batches:,} batches of the config's size."
        )

    def start(self, progress: Progress, *, resumed: bool) -> None:
        self._progress = progress
        is_over = 0 <= self._given.max_steps <= self._steps_done()
        self._given.set_steps(0 if is_over else -1)
        self._schedules = Schedules(self._trainer, 0 if resumed else self._steps_done())
        self._plan()

    def before_training(self) -> None:
        self._given.validate_after_batch(False)
        # The progress bar needs the epoch's length. A resumed epoch gets none, because Lightning
        # would then warn that it starts anew.
        self._trainer.fit_loop.max_batches = math.inf if self._step else len(self._positions)

    def before_epoch(self) -> None:
        trainer = self._trainer
        if trainer.current_epoch != self._progress.epoch:
            self._progress.enter(trainer.current_epoch, self._accumulation)
            self._plan()
        self.before_training()
        if self._step == 0 and trainer.is_global_zero:
            for source, drops in zip(self._settings.sources, self._rows.drops, strict=True):
                self._writer.add(source.name, drops)

    def before_batch(self, number: int) -> None:
        if number % self._accumulation == 0:
            self._schedules.move_to(self._progress.steps(self._accumulation))
        step, epoch = self._step, self._epoch
        self._step += 1
        self._progress.batches = float(self._positions[step])
        self._given.validate_after_batch(step in self._validations)
        own = epoch.rows[epoch.bounds[step] : epoch.bounds[step + 1]]
        sources, seconds = self._rows.source[own], self._rows.seconds[own]
        for source in np.unique(sources).tolist():
            name, chosen = self._settings.sources[source].name, seconds[sources == source]
            self._writer.count(name, KEPT, float(chosen.sum()) / self._stretch, rows=len(chosen))
        most, least = -1, None
        if step >= self._last_step:
            # Lightning ends the run after its next update, as it would at its own max_steps.
            most = self._trainer.global_step + 1
        if self._given.min_steps and self._steps_done() < self._given.min_steps:
            least = NEVER
        self._given.set_steps(most, least)

    def after_epoch(self) -> None:
        self._schedules.move_to(self._steps_done())
        self._writer.write()

    def after_training(self) -> None:
        self._given.end_validation()

    def _steps_done(self) -> int:
        progress = self._progress
        return progress.steps_before + math.ceil(progress.batches / self._accumulation - 1e-6)

    def _plan(self) -> None:
        """Make this epoch's batches, and find the steps at which to resume, validate and stop."""
        progress, batches = self._progress, self._epoch_batches
        marks = self._validation_marks(batches)
        count, rank = self._stock.rows_in(batches), self._trainer.global_rank
        self._epoch = self._batcher.epoch(progress.epoch, count, rank, max(len(marks), 1))
        self._positions = self._epoch.share_done * batches
        self._step = int(np.searchsorted(self._positions, progress.batches + 1e-9))
        self._feed.announce(self._epoch, self._step)
        # Each validation gets a step of its own, as near to its mark as that allows.
        before = np.arange(len(marks))
        steps = np.maximum.accumulate(np.searchsorted(self._positions, marks - 1e-9) - before)
        steps = steps.clip(max=len(self._positions) - len(marks)) + before
        self._last_step = NEVER
        end = (self._given.max_steps - progress.steps_before) * self._accumulation
        if self._given.max_steps >= 0 and end < batches + self._accumulation:
            steps = steps[marks <= end]
            reached = np.searchsorted(self._positions, min(end, batches) - 1e-9)
            self._last_step = int(steps.max(initial=reached))
        self._validations = set(steps.tolist())

    def _validation_interval(self) -> int:
        interval, batches = self._given.interval, self._epoch_batches
        if isinstance(interval, float):
            return max(int(batches * interval), 1)
        if interval > batches and self._trainer.check_val_every_n_epoch is not None:
            raise BAD_OPTION.refusal(
                place="trainer.val_check_interval",
                problem=f"It is {interval:,}, and an epoch has only {batches:,} batches.",
                remedy="Lower it, or set check_val_every_n_epoch to null to count across epochs.",
                value=interval,
            )
        return max(interval, 1)

    def _validation_marks(self, batches: int) -> NDArray[np.int64]:
        """The batches of this epoch after which stock validates."""
        if not self._trainer.limit_val_batches:
            return np.empty(0, int)
        done = 0
        if self._trainer.check_val_every_n_epoch is None:
            # The interval then counts across epochs.
            done = self._progress.batches_before % self._interval
        return np.arange(self._interval - done, batches + 1, self._interval)

    def _begin_report(self) -> Path:
        manifests = [path for source in self._settings.sources for path in source.manifests]
        name = self._trainer.strategy.broadcast(uuid4().hex)
        folder = begin_report(self._settings.section.report_dir, manifests, name)
        self._writer = writer_for(folder, logging)
        return folder

    def _read_rows(self, model: ModelPT, dataset: StockDataset, folder: Path) -> Rows:
        trainer, section = self._trainer, self._settings.section
        report = Report(skip_bad=section.skip_bad)
        self._stretch = dataset.featurizer.max_augmentation_length(1.0)
        reader = Reader(
            dataset.encode,
            dataset.featurizer.max_augmentation_length,
            selects_channel=dataset.audio_options["channel_selector"] is not None,
            ctc=model_facts.ctc_frames(model, report),
            most_tokens=model_facts.most_tokens(model),
        )
        ranks = Ranks(trainer.global_rank, trainer.world_size, partial(gathered, trainer))

        def on_drop(source: str, reason: str, entry: dict[str, object]) -> None:
            # Every rank reads all rows, so one of them lists the drops.
            if trainer.is_global_zero:
                self._writer.list_drop(source, reason, entry)

        scan = RowScan(self._settings, reader, report, on_drop, ranks)
        rows = scan.run(folder, open_audio=section.verify_audio)
        errors = report.digest("error")
        if errors:
            self._writer.write()
            if section.skip_bad:
                raise BadValueError(*errors)
            raise BadValueError(*errors, TO_SKIP)
        report.log(logging)
        return rows


def _remove(scratch: tempfile.TemporaryDirectory[str], owner: int) -> None:
    # A forked worker has a copy of the loader.
    if os.getpid() == owner:
        scratch.cleanup()
