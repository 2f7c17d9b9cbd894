"""Train a config with a model that only records. Each row's transcript is its number."""

import copy
import json
import tarfile
from pathlib import Path

import numpy as np
import soundfile
from lightning.pytorch import Callback, Trainer
from nemo.collections.asr.models import EncDecCTCModel
from omegaconf import OmegaConf

from speech_files import manifest
from speech_models import ASR, QUIET

DIGITS = list("0123456789")


def numbered(numbers, seconds=lambda number: 0.4 + number * 7 % 23 / 20):
    """Noise between two silences. Rows of one length share a file."""
    rows = []
    for number in numbers:
        length = round(seconds(number), 2)
        if not (path := Path(f"{length}.wav").absolute()).exists():
            noise = np.random.default_rng(0).normal(0, 0.05, round(length * 16000))
            noise[:600] = noise[-1700:] = 0
            soundfile.write(path, noise, 16000)
        rows.append({"audio_filepath": str(path), "duration": length, "text": str(number)})
    return rows


def in_tars(rows, name, shards=2):
    """The keys of the older loader for these rows in tar files."""
    entries = []
    for shard in range(shards):
        with tarfile.open(f"{name}_audio_{shard}.tar", "w", dereference=True) as tar:
            for row in rows[shard::shards]:
                tar.add(row["audio_filepath"], member := f"row{row['text']}.wav")
                entries.append(row | {"audio_filepath": member, "shard_id": shard})
    return {
        "manifest_filepath": manifest(entries, f"{name}.json"),
        "tarred_audio_filepaths": f"{name}_audio__OP_0..{shards - 1}_CL_.tar",
        "is_tarred": True,
    }


def stock_config(train_ds, trainer=(), sched=()):
    loader = {"sample_rate": 16000, "labels": DIGITS, "batch_size": 4, "shuffle": True}
    modules = f"{ASR}.modules"
    model = {
        "sample_rate": 16000,
        "labels": DIGITS,
        "train_ds": loader | train_ds,
        "validation_ds": loader | {"manifest_filepath": manifest(numbered([1, 2]), "dev.json")},
        "preprocessor": {"_target_": f"{modules}.AudioToMelSpectrogramPreprocessor", "features": 8},
        "encoder": {"_target_": f"{modules}.ConformerEncoder", "feat_in": 8, "n_layers": 1}
        | {"d_model": 8, "n_heads": 1},
        "decoder": {"_target_": f"{modules}.ConvASRDecoder", "feat_in": 8, "num_classes": 10}
        | {"vocabulary": DIGITS},
        "optim": {"name": "sgd", "lr": 1.0, "sched": dict(sched) or {"name": "CosineAnnealing"}},
    }
    usual = QUIET | {"max_epochs": 1, "max_steps": -1, "num_sanity_val_steps": 0}
    return json.loads(json.dumps({"model": model, "trainer": usual | dict(trainer)}))


class Recorder(EncDecCTCModel):
    def training_step(self, batch, number):
        audio, samples, tokens, counts = batch
        rows = [
            ["".join(DIGITS[n] for n in text[:count]), int(length), float(signal.abs().sum())]
            for signal, length, text, count in zip(audio, samples, tokens, counts, strict=True)
        ]
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.log_book["batches"].append({"epoch": self.current_epoch, "rows": rows, "rate": rate})
        return sum(weight.sum() for weight in self.parameters()) * 0

    def validation_step(self, batch, number):
        pass

    def on_validation_epoch_end(self):
        self.log_book["validations"].append(len(self.log_book["batches"]))


class Stop(Callback):
    """Saves a checkpoint and ends the run, at the first such moment after `batches`."""

    def __init__(self, moment, batches):
        self.moment, self.batches, self.log_book = moment, batches, None

    def _at(self, moment, trainer, model):
        is_due = moment == self.moment and len(model.log_book["batches"]) >= self.batches
        if is_due and self.log_book is None:
            trainer.save_checkpoint("stopped.ckpt")
            self.log_book, trainer.should_stop = copy.deepcopy(model.log_book), True

    def on_validation_end(self, trainer, model):
        self._at("validation", trainer, model)

    def on_train_epoch_end(self, trainer, model):
        self._at("epoch", trainer, model)


def fitted(config, log_book=None, callbacks=(), checkpoint=None):
    config = OmegaConf.create(config)
    trainer = Trainer(**config.trainer, callbacks=list(callbacks))
    model = Recorder(config.model, trainer)
    model.log_book = log_book or {"batches": [], "validations": []}
    trainer.fit(model, ckpt_path=checkpoint)
    return model


def recorded(config, stop=None):
    """With `stop`, the run is stopped there and resumed by a new trainer and model."""
    stop = Stop(*stop or (None, 0))
    whole = fitted(config, callbacks=[stop]).log_book
    return fitted(config, stop.log_book, (), "stopped.ckpt").log_book if stop.log_book else whole


def numbers_in(log_book, epoch=None):
    batches = (batch for batch in log_book["batches"] if epoch in (None, batch["epoch"]))
    return [int(text) for batch in batches for text, *_ in batch["rows"]]
