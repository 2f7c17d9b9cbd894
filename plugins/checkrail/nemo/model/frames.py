"""How many frames an encoder makes of a number of samples."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from nemo.collections.asr.models import ASRModel
from omegaconf import OmegaConf

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.data.ctc import CtcFrames
from checkrail.nemo.model.building import explained

# In samples: where the search for a step begins, and how far it looks.
_START = 8000
_LONGEST_FRAME = 2**13
# The stride is confirmed this many frames further on.
_FRAMES_LATER = 37


def frames_or_note(
    preprocessor: Mapping[str, Any], encoder: Mapping[str, Any], report: Report
) -> CtcFrames | None:
    try:
        return _frames(preprocessor, encoder)
    except CheckrailError as refusal:
        report.add(not_checked(refusal.findings[0].problem))
        return None


def not_checked(reason: str) -> Finding:
    return codes.CTC_ZERO_LOSS_UNCHECKED(
        place="the encoder",
        problem=f"{reason} So rows were not checked for CTC.",
        remedy="A row with too few frames counts as kept.",
    )


def _smaller(encoder: Mapping[str, Any]) -> Mapping[str, Any]:
    """An encoder with the same frames, which is quick to build and to run."""
    if "n_layers" in encoder and not encoder.get("reduction"):
        rest = {key: value for key, value in encoder.items() if "stochastic" not in key}
        return {**rest, "n_layers": 1}
    if "jasper" in encoder:
        narrow = {"filters": 16, "groups": 1, "heads": -1, "se": False}
        return {**encoder, "jasper": [block | narrow for block in encoder["jasper"]]}
    return encoder


def _frames(preprocessor: Mapping[str, Any], encoder: Mapping[str, Any]) -> CtcFrames:
    """Run the real modules to find two lengths at which the number of frames goes up by one.

    Their distance is the stride. This works for any architecture and version, unlike a formula.
    """
    with explained("the encoder", problem="It cannot be built and run."), torch.no_grad():
        features = ASRModel.from_config_dict(OmegaConf.create(dict(preprocessor))).eval()
        encode = ASRModel.from_config_dict(OmegaConf.create(dict(_smaller(encoder)))).eval()

        @cache
        def measured(samples: int) -> int:
            signal, length = features(
                input_signal=torch.rand(1, samples), length=torch.tensor([samples])
            )
            return int(encode(audio_signal=signal, length=length)[1])

        def next_step(samples: int) -> int:
            later = range(samples, samples + _LONGEST_FRAME)
            return samples + bisect_left(later, measured(samples) + 1, key=measured)

        first = next_step(_START)
        stride, frames = next_step(first) - first, measured(first)
        far = first + _FRAMES_LATER * stride
        expected = frames + _FRAMES_LATER
        if measured(far - 1) != expected - 1 or measured(far) != expected:
            raise ValueError("its frames do not come at even steps")
    return CtcFrames(first, frames, stride, preprocessor.get("sample_rate", 16000))
