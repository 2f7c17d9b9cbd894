"""A stock config of the older loader beside its adopted twin: its start, its loader, an epoch."""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import shutil
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import measuring
import numpy as np
import soundfile
import torch
from lightning.pytorch import Callback, Trainer
from nemo.collections.asr.models import EncDecCTCModelBPE
from nemo.utils import logging
from omegaconf import OmegaConf

import sample_data
import speech_models

FOLDER = measuring.SCRATCH / "nemo_adopt"
ENCODER = {"n_layers": 4, "d_model": 96, "subsampling": "dw_striding", "subsampling_factor": 8}
SIDES = ("stock", "adopted")


class Started(Exception):
    pass


class AtFirstBatch(Callback):
    def on_train_batch_start(self, *_: Any) -> None:
        ctypes.CDLL(None).malloc_trim(0)
        raise Started(measuring.megabytes("RssAnon"))


class LoadsOnly(EncDecCTCModelBPE):
    def training_step(self, *_: Any) -> None:
        return None


def with_audio(manifest: Path, count: int) -> str:
    """Real lengths and texts. Rows of one length, to a tenth of a second, share a FLAC of noise."""
    rows = [json.loads(line) for line in manifest.read_text(encoding="utf-8").splitlines()]
    with (path := FOLDER / f"{count}.json").open("w") as file:
        for row in islice(cycle(rows), count):
            seconds = round(row["duration"], 1)
            if not (audio := FOLDER / f"{seconds}.flac").exists():
                noise = np.random.default_rng(0).normal(0, 0.05, round(seconds * 16000))
                soundfile.write(audio, noise, 16000)
            print(json.dumps(row | {"audio_filepath": str(audio), "duration": seconds}), file=file)
    return str(path)


def run(side: str, manifest: str, work: str) -> dict[str, float]:
    logging.setLevel(logging.ERROR)
    torch.set_num_threads(1)
    config = speech_models.config("ctc", FOLDER / "tokenizer", **ENCODER)["model"]
    config["train_ds"] = {"manifest_filepath": manifest, "sample_rate": 16000, "shuffle": True}
    config["train_ds"] |= {"batch_size": 16, "max_duration": 16.7}
    if side != "stock":
        config["train_ds"] |= {"checkrail": {"report_dir": str(FOLDER)}, "defer_setup": True}
    callbacks = [AtFirstBatch()] if work == "start" else []
    trainer = Trainer(max_epochs=1, callbacks=callbacks, **speech_models.QUIET)
    before, start, held = measuring.megabytes("RssAnon"), time.process_time(), 0.0
    model = (LoadsOnly if work == "load" else EncDecCTCModelBPE)(OmegaConf.create(config), trainer)
    try:
        trainer.fit(model)
    except Started as started:
        held = started.args[0] - before
    return {"seconds": time.process_time() - start, "MB": held, "steps": trainer.global_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, nargs="?", help="one of real lengths and texts")
    if (manifest := parser.parse_args().manifest) is None:
        return print("Give a manifest: nox -s benchmarks -- nemo_adopt MANIFEST")
    FOLDER.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(FOLDER / "cache", ignore_errors=True)
    os.environ["CHECKRAIL_CACHE"] = str(FOLDER / "cache")
    texts = [json.loads(line)["text"] for line in manifest.read_text(encoding="utf-8").splitlines()]
    sample_data.tokenizer(FOLDER / "tokenizer", texts, 1024)

    def rows() -> Any:
        for work, count in (("start", 50_000), ("start", 500_000), ("load", 5000), ("train", 1300)):
            path = with_audio(manifest, count)
            # The second start finds the audio's verdicts in the cache.
            for side in (*SIDES, "again") if work == "start" else SIDES:
                found = measuring.in_new_process(run, side, path, work)
                yield [work, f"{count:,}", side, *(f"{value:,.1f}" for value in found.values())]

    measuring.table(["Work", "Rows", "Config", "CPU seconds", "MB held", "Steps"], rows())
    return None


if __name__ == "__main__":
    main()
