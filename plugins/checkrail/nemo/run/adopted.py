"""Tell whether a model's `train_ds` is checkrail's, and start its run."""

from __future__ import annotations

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from nemo.core import ModelPT
from torch.utils.data import DataLoader

import checkrail
from checkrail.nemo.buckets.section import SECTION
from checkrail.nemo.configs.lhotse_loaders import has_filter, parts_of, without_checkrail
from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.run.hooks import Run
from checkrail.nemo.run.lhotse_run import LhotseRun
from checkrail.nemo.run.model_config import set_train_ds
from checkrail.nemo.run.older_run import OlderRun
from checkrail.nemo.run.trainer_settings import TrainerSettings, refuse_other_step_counts


def begin_run(
    trainer: Trainer, given: TrainerSettings, model: ModelPT, loader: LoaderConfig
) -> Run | None:
    """None if this `fit` does not use `loader`, or checkrail has no part in it."""
    is_lhotse = bool(loader.get("use_lhotse"))
    has_section = any(_is_in_force(part) for part in parts_of(loader).values())
    if not has_section and not (is_lhotse and has_filter(loader)):
        return None
    # Lightning does not tell in public whether `fit` was given a loader of the user's.
    is_used = trainer.fit_loop._data_source.instance is model
    if not is_used or given.limit == 0:
        return None
    if not isinstance(model.train_dataloader(), DataLoader) and not loader.get("defer_setup"):
        return None
    checkrail.register("nemo")
    if has_section:
        refuse_other_step_counts(trainer, model)
    try:
        run_class = LhotseRun if is_lhotse else OlderRun
        # Building a Lhotse loader seeds every generator, and finding the frames draws from one.
        with isolate_rng():
            run: Run = run_class(trainer, given, model, loader)
    except Exception:
        set_train_ds(model, loader | {"defer_setup": True})
        raise
    set_train_ds(model, without_checkrail(loader))
    return run


def _is_in_force(part: LoaderConfig) -> bool:
    section = part.get(SECTION)
    if part.get("use_lhotse") and isinstance(section, dict):
        return any(value is not None for value in section.values())
    return section is not None and section is not False
