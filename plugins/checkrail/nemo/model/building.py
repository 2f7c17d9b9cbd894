"""Make the model that a config or a `.nemo` file describes, with no data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo.collections.asr import models
from nemo.utils import logging
from omegaconf import OmegaConf

from checkrail.core.errors import CheckrailError
from checkrail.nemo import codes


@contextmanager
def explained(place: object, *, problem: str) -> Iterator[None]:
    """Turn any error of NeMo's into a refusal, and hide its log, as no training is starting."""
    try:
        with logging.temp_verbosity(logging.ERROR):
            yield
    except CheckrailError:
        raise
    except Exception as cause:
        reason = " ".join(str(cause).split())[:300]
        raise codes.MODEL_FAILED.refusal(
            place=place,
            problem=f"{problem} NeMo says: {type(cause).__name__}: {reason.removesuffix('.')}.",
            remedy="Check that this config trains as it is.",
        ) from cause


def from_config(config: Mapping[str, Any]) -> models.ASRModel:
    """A config names no class, since its training script does. So the config's parts decide."""
    settings = OmegaConf.create(dict(config))
    has_pieces = bool(config.get("tokenizer"))
    if "target" in config:
        return models.ASRModel.from_config_dict(settings)
    if "transf_decoder" in config:
        is_prompted = "prompt_format" in config
        kind = models.EncDecMultiTaskModel if is_prompted else models.EncDecTransfModelBPE
    elif "aux_ctc" in config:
        kind = models.EncDecHybridRNNTCTCBPEModel if has_pieces else models.EncDecHybridRNNTCTCModel
    elif "joint" in config:
        kind = models.EncDecRNNTBPEModel if has_pieces else models.EncDecRNNTModel
    else:
        kind = models.EncDecCTCModelBPE if has_pieces else models.EncDecCTCModel
    return kind(cfg=settings)


def from_archive(path: Path, config: Mapping[str, Any] | None = None) -> models.ASRModel:
    """`config` takes the place of the one inside."""
    own = None if config is None else OmegaConf.create(dict(config))
    return models.ASRModel.restore_from(str(path), override_config_path=own, map_location="cpu")


def for_fine_tuning(path: Path, config: Mapping[str, Any]) -> models.ASRModel:
    model = from_archive(path)
    tokenizer, labels = config.get("tokenizer") or {}, config.get("char_labels") or {}
    if tokenizer.get("update_tokenizer"):
        model.change_vocabulary(tokenizer["dir"], tokenizer["type"])
    elif labels.get("update_labels"):
        model.change_vocabulary(labels["labels"])
    return model
