"""A model's `cfg.train_ds`, which its checkpoints and its `.nemo` file will hold."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nemo.core import ModelPT
from omegaconf import open_dict

from checkrail.nemo.data.config_files import LoaderConfig, as_text
from checkrail.nemo.loader.context import plain


def set_train_ds(model: ModelPT, loader: LoaderConfig) -> None:
    config = model.cfg
    with open_dict(config):
        config.train_ds = as_text(loader)
    model.cfg = config


@contextmanager
def keeping_train_ds(model: ModelPT) -> Iterator[None]:
    """`setup_training_data` writes the config that it is given into the model's."""
    before = plain(model.cfg.train_ds)
    try:
        yield
    finally:
        set_train_ds(model, before)
