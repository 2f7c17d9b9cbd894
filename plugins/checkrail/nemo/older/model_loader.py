"""Give a model the feed's batches, through NeMo's public `setup_training_data` alone.

NeMo has no hook for a batch sampler, but it has one for the sources of its Lhotse loader. So each
batch passes Lhotse's sampler as a single cut, and is unpacked behind it.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lhotse import AudioSource, CutSet, MonoCut, Recording, SupervisionSegment
from nemo.collections.asr.data.audio_to_text import AudioToBPEDataset, AudioToCharDataset
from nemo.collections.asr.data.audio_to_text_lhotse import LhotseSpeechToTextBpeDataset
from nemo.collections.common.data.lhotse import cutset
from nemo.core import ModelPT
from nemo.utils import logging
from numpy.typing import NDArray
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import DataLoader

from checkrail.core.errors import CheckrailError
from checkrail.core.io.outputs import atomic_write
from checkrail.nemo import codes
from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.model.building import explained
from checkrail.nemo.older.feed import Sample
from checkrail.nemo.older.settings import READ_BY_NEMO

_TYPE = "checkrail_2d_filter.batches"

_batches: ContextVar[Iterable[MonoCut]] = ContextVar(_TYPE)


class StockDataset:
    """The model's own dataset, of one made-up row. It holds the featurizer and the text parser."""

    def __init__(self, model: ModelPT, loader: LoaderConfig, folder: Path) -> None:
        path = folder / "one_row.json"
        with atomic_write(path) as file:
            file.write(json.dumps({"audio_filepath": "/", "duration": 1, "text": ""}).encode())
        own = {key: value for key, value in loader.items() if key in READ_BY_NEMO}
        own |= {"manifest_filepath": str(path), "batch_size": 1, "shuffle": False}
        with explained("train_ds", problem="NeMo cannot make its dataset."):
            model.setup_training_data(OmegaConf.create(own))
        dataset = getattr(model.train_dataloader(), "dataset", None)
        if dataset is None or type(dataset) not in (AudioToBPEDataset, AudioToCharDataset):
            raise _unknown_dataset(model, dataset)
        self._processor = dataset.manifest_processor
        self.featurizer = dataset.featurizer
        self.audio_options = {"trim": dataset.trim, "channel_selector": dataset.channel_selector}
        self.pad_id: int = self._processor.pad_id

    def encode(self, row: Row) -> list[int] | None:
        parser, text = self._processor.parser, row.fields.get("text")
        tokens = row.fields.get("token_labels")
        if tokens is None:
            if not text:
                tokens = []
            elif getattr(parser, "is_aggregate", False) and isinstance(text, str):
                tokens = parser(text, row.fields["lang"])
            else:
                tokens = parser(text)
        if tokens is None:
            return None
        framed = self._processor.process_text_by_sample(SimpleNamespace(text_tokens=tokens))[0]
        return list(map(int, framed))


def set_up_loader(
    model: ModelPT,
    feed: Iterable[list[Sample]],
    stock: StockDataset,
    loader: LoaderConfig,
    seed: int,
) -> DataLoader:
    rate = stock.featurizer.sample_rate
    own = {key: loader[key] for key in ("num_workers", "pin_memory", "labels") if loader.get(key)}
    own |= {"use_lhotse": True, "input_cfg": [{"type": _TYPE}], "batch_size": 1, "shuffle": False}
    own |= {"sample_rate": rate, "pretokenize": False, "seed": seed, "shard_seed": seed}
    token = _batches.set(_BatchesAsCuts(feed, rate))
    try:
        with logging.temp_verbosity(logging.ERROR):
            model.setup_training_data(OmegaConf.create(own))
    finally:
        _batches.reset(token)
    made = model.train_dataloader()
    wrapper: Any = getattr(made, "dataset", None)
    if type(getattr(wrapper, "dataset", None)) is not LhotseSpeechToTextBpeDataset:
        raise _unknown_dataset(model, wrapper)
    wrapper.sampler.map(_unpacked)
    # On resuming, Lightning starts a pass and abandons it.
    wrapper.reset_on_iter = True
    made.collate_fn = partial(_as_in_stock, pad_id=stock.pad_id)
    return made


@cutset.data_type_parser(_TYPE)
def _parse(entry: DictConfig) -> tuple[CutSet, bool]:
    return CutSet(_batches.get()), True


@dataclass
class _BatchesAsCuts:
    feed: Iterable[list[Sample]]
    rate: int

    def __iter__(self) -> Iterator[MonoCut]:
        for samples in self.feed:
            cuts = [self._cut(str(number), sample) for number, sample in enumerate(samples)]
            carrier = self._cut("batch", samples[0])
            carrier.custom = {"cuts": cuts}
            yield carrier

    def _cut(self, name: str, sample: Sample) -> MonoCut:
        count, seconds = len(sample.audio), len(sample.audio) / self.rate
        source = _Samples("samples", [0], sample.audio)
        supervision = SupervisionSegment(name, name, 0, seconds)
        supervision.tokens = np.array(sample.tokens, np.int64)
        recording = Recording(name, [source], self.rate, count, seconds)
        return MonoCut(name, 0, seconds, 0, [supervision], recording=recording)


class _Samples(AudioSource):
    """Audio that is decoded already."""

    def load_audio(self, *_: object, **__: object) -> NDArray[np.float32]:
        return self.source[None]


def _unpacked(carriers: CutSet) -> CutSet:
    (carrier,) = carriers
    return CutSet.from_cuts(carrier.custom["cuts"])


def _as_in_stock(batch: tuple[torch.Tensor, ...], pad_id: int) -> tuple[torch.Tensor, ...]:
    """Lhotse's dataset pads tokens with 0, and counts samples in 32 bits."""
    audio, samples, tokens, counts = batch
    is_padding = torch.arange(tokens.shape[1]) >= counts[:, None]
    return audio, samples.long(), tokens.masked_fill(is_padding, pad_id), counts


def _unknown_dataset(model: ModelPT, dataset: object) -> CheckrailError:
    return codes.MODEL_UNKNOWN.refusal(
        place=type(model).__name__,
        problem=f"Its dataset, a {type(dataset).__name__}, is not that of NeMo's ASR models.",
        remedy="Remove the section checkrail from train_ds, to train as in stock.",
        value=type(dataset).__name__,
    )
