"""The Lightning callback that carries out an adopted config. Every `Trainer` gets it.

It does nothing, and imports nothing more, unless a NeMo model's `train_ds` names checkrail.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from lightning.pytorch import Callback, LightningModule, Trainer

from checkrail.nemo.framework import FRAMEWORK
from checkrail.nemo.run.hooks import Run
from checkrail.nemo.run.progress import Progress, reopen_epoch

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from checkrail.nemo.run.trainer_settings import TrainerSettings

# `fit` takes checkrail out of the model's config, so that a saved model restores without it.
# A second `fit` on the same data loader finds the adopted `train_ds` here.
_adopted: WeakKeyDictionary[LightningModule, tuple[ref[DataLoader], dict[str, Any]]]
_adopted = WeakKeyDictionary()


def callbacks() -> list[Callback]:
    """Lightning calls this, by its entry point, for each new `Trainer`."""
    return [CheckrailRun()] if FRAMEWORK.installed else []


class CheckrailRun(Callback):
    def __init__(self) -> None:
        self._run = Run()
        self._given: TrainerSettings | None = None
        self._loader: dict[str, Any] = {}
        self._progress = Progress()
        self._resumed = False

    def setup(self, trainer: Trainer, model: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        loader = _train_ds_of(model)
        if loader is None:
            return
        from checkrail.nemo.run.adopted import begin_run
        from checkrail.nemo.run.trainer_settings import TrainerSettings

        self._given = TrainerSettings(trainer)
        self._resumed = False
        run = begin_run(trainer, self._given, model, loader)
        if run is None:
            self._given = None
        else:
            self._run, self._loader = run, loader

    def on_load_checkpoint(
        self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._given is None:
            return
        accumulation = trainer.accumulate_grad_batches
        self._progress = Progress.of_checkpoint(checkpoint, self.state_key, accumulation)
        self._resumed = True
        has_our_state = self.state_key in checkpoint.get("callbacks", {})
        if has_our_state and self._run.resumes_within_epochs:
            reopen_epoch(checkpoint)

    def state_dict(self) -> dict[str, Any]:
        if self._progress == Progress():
            # Lightning writes nothing for an empty state, so other runs' checkpoints are unchanged.
            return {}
        return self._progress.to_state()

    def on_fit_start(self, trainer: Trainer, model: LightningModule) -> None:
        self._run.start(self._progress, resumed=self._resumed)
        if self._given is not None:
            _adopted[model] = ref(model.train_dataloader()), self._loader

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        self._run.before_training()

    def on_train_epoch_start(self, trainer: Trainer, model: LightningModule) -> None:
        self._run.before_epoch()

    def on_train_batch_start(
        self, trainer: Trainer, model: LightningModule, batch: object, batch_idx: int
    ) -> None:
        self._run.before_batch(batch_idx)

    def on_train_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        self._run.after_epoch()

    def on_train_end(self, trainer: Trainer, model: LightningModule) -> None:
        self._run.after_training()

    def on_exception(self, trainer: Trainer, model: LightningModule, error: BaseException) -> None:
        self.teardown(trainer, model, "fit")

    def teardown(self, trainer: Trainer, model: LightningModule, stage: str) -> None:
        if self._given is not None:
            self._given.restore()
        self._run, self._given = Run(), None


def _train_ds_of(model: LightningModule) -> dict[str, Any] | None:
    """None unless this is a NeMo model whose `train_ds` may name checkrail."""
    nemo = sys.modules.get("nemo.core.classes.modelPT")
    if nemo is None or not isinstance(model, nemo.ModelPT):
        return None
    train_ds = model.cfg.get("train_ds")
    if "checkrail" in str(train_ds):
        from checkrail.nemo.loader.context import plain

        return plain(train_ds)
    if model in _adopted:
        data_loader, adopted_train_ds = _adopted[model]
        if data_loader() is model.train_dataloader():
            return adopted_train_ds
    return None
