"""What a model and its device mean for the rows that it can be trained on."""

from __future__ import annotations

import torch
from lightning.pytorch import Trainer
from nemo.collections.asr.models import EncDecCTCModel
from nemo.core import ModelPT

from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.section import SECTION, Section
from checkrail.nemo.data.ctc import CtcFrames
from checkrail.nemo.loader.context import plain
from checkrail.nemo.model.frames import frames_or_note

# A card of "40 GB" reports about 39.4 GiB. The sizes leave a tenth free.
_LEAST_SHARE_OF_MEMORY = 0.93


def ctc_frames(model: ModelPT, report: Report) -> CtcFrames | None:
    """None unless CTC is the model's only loss."""
    if not isinstance(model, EncDecCTCModel):
        return None
    return frames_or_note(plain(model.cfg.preprocessor), plain(model.cfg.encoder), report)


def most_tokens(model: ModelPT) -> int | None:
    """A row's last token is only ever a target, so it needs no position in the decoder."""
    decoder = getattr(model, "transf_decoder", None)
    return None if decoder is None else decoder.max_sequence_length + 1


def refuse_a_smaller_card(trainer: Trainer, section: Section) -> None:
    device, needed = trainer.strategy.root_device, section.measured_for_bytes
    if needed is None or device.type != "cuda":
        return
    memory = torch.cuda.get_device_properties(device).total_memory
    if memory < _LEAST_SHARE_OF_MEMORY * needed:
        raise codes.MODEL_MEMORY.refusal(
            place=f"model.train_ds.{SECTION}",
            problem=f"Its batches are for {needed / 2**30:.3g} GiB, "
            f"and this card has {memory / 2**30:.3g} GiB.",
            remedy=f"Run `checkrail nemo adopt` with --memory {memory // 2**20}MiB.",
            value=needed,
        )
