"""Notice audio that fails to decode.

NeMo's datasets load with `AudioSamples(fault_tolerant=True)`, which leaves such a row out of its
batch and does not count it.
https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/asr/data/audio_to_text_lhotse.py#L59-L69
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lhotse import Recording
from lhotse.audio.utils import AudioLoadingError
from nemo.utils import logging
from numpy.typing import NDArray

from checkrail.core.errors import BadValueError
from checkrail.nemo.data import audio
from checkrail.nemo.loader.report_writer import writer_for


class RowOrigin(NamedTuple):
    source: str
    place: str
    name: str | None
    report_dir: Path
    skip_bad: bool


@dataclass
class WatchedRecording(Recording):
    """Lhotse copies a recording with its class and fields, so this lasts through augmentation."""

    row: RowOrigin | None = field(default=None, repr=False)

    def load_audio(self, *arguments: Any, **options: Any) -> NDArray[np.float32]:
        try:
            return super().load_audio(*arguments, **options)
        except Exception as cause:
            if self.row is None:
                raise
            finding = audio.unreadable(self.row.place, self.row.name, str(cause).partition("\n")[0])
            if not self.row.skip_bad:
                raise BadValueError(finding, audio.TO_SKIP) from cause
            writer = writer_for(self.row.report_dir, logging)
            seconds = options.get("duration") or self.duration
            writer.take_back(self.row.source, finding, self.row.name, seconds)
            raise AudioLoadingError(str(finding)) from cause

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "row"}
