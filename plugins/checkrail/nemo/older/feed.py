"""Load an epoch's batches inside the data loader's workers."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from nemo.collections.asr.parts.preprocessing import segment
from nemo.collections.asr.parts.preprocessing.features import WaveformFeaturizer
from nemo.utils import logging
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding
from checkrail.core.io.files import reading
from checkrail.core.io.outputs import atomic_write
from checkrail.nemo.data import audio
from checkrail.nemo.loader.report_writer import writer_for
from checkrail.nemo.older.epochs import Epoch, Indices
from checkrail.nemo.older.row_store import Utterance
from checkrail.nemo.older.rows import Rows
from checkrail.nemo.older.settings import Settings

# Where soundfile fails, NeMo 2 falls back to pydub and ffmpeg. That skips a FLAC file's damaged
# frames, and the whole transcript is trained on the rest. NeMo 3.0 has no such fallback:
# https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/asr/parts/preprocessing/segment.py
_FALLS_BACK_TO_FFMPEG = getattr(segment, "HAVE_PYDUB", False)


class Sample(NamedTuple):
    audio: NDArray[np.float32]
    tokens: list[int]


@dataclass
class Feed:
    """Each pass gives the batches that were last announced.

    Workers outlive an epoch, so they learn of the next one from a file.
    """

    rows: Rows
    settings: Settings
    featurizer: WaveformFeaturizer
    audio_options: dict[str, object]
    plan_file: Path
    report_dir: Path

    def announce(self, epoch: Epoch, first_step: int) -> None:
        with atomic_write(self.plan_file) as file:
            np.savez(file, rows=epoch.rows, draws=epoch.draws, bounds=epoch.bounds[first_step:])

    def __iter__(self) -> Iterator[list[Sample]]:
        spare = None
        for batch in self._own_batches():
            loaded = [self._load(utterance, data) for utterance, data in batch]
            samples = [each for each in loaded if isinstance(each, Sample)]
            if samples:
                spare = samples[0]
            elif spare is None:
                findings = [each for each in loaded if isinstance(each, Finding)]
                raise BadValueError(findings[0], "No row of the first batch can be loaded.")
            # Every rank has to take the step.
            yield samples or [spare]

    def _own_batches(self) -> Iterator[list[tuple[Utterance, bytes | None]]]:
        worker = get_worker_info()
        first, stride = 0, 1
        if worker is not None:
            first, stride = worker.id, worker.num_workers
        with np.load(self.plan_file) as plan:
            rows, draws, bounds = plan["rows"], plan["draws"], plan["bounds"]
        spans = [slice(*bounds[n : n + 2]) for n in range(first, len(bounds) - 1, stride)]
        if not self.settings.streamed:
            for span in spans:
                yield [(utterance, None) for utterance in self.rows.store.read(rows[span])]
        elif spans:
            own = np.concatenate([np.arange(span.start, span.stop) for span in spans])
            own = own[np.argsort(draws[own])]
            stream = zip(own, self._from_tars(rows[own]), strict=True)
            waiting = {}
            for span in spans:
                # A batch's rows are in the order of drawing, so its last one comes last.
                while span.stop - 1 not in waiting:
                    position, member = next(stream)
                    waiting[position] = member
                yield [waiting.pop(position) for position in range(span.start, span.stop)]

    def _from_tars(self, rows: Indices) -> Iterator[tuple[Utterance, bytes | None]]:
        """Each source has one tar open at a time, which is read from front to back."""
        opened: dict[int, io.BufferedReader] = {}
        try:
            for utterance in self.rows.store.read(rows):
                tar, start, size = utterance.member or (0, 0, 0)
                path, file = self.rows.tars[tar], opened.get(utterance.source)
                with reading(path):
                    if file is None or file.name != path:
                        if file is not None:
                            file.close()
                        file = opened[utterance.source] = open(path, "rb")  # noqa: SIM115
                    file.seek(start)
                    data = file.read(size)
                yield utterance, data
        finally:
            for file in opened.values():
                file.close()

    def _load(self, utterance: Utterance, data: bytes | None) -> Sample | Finding:
        row = utterance.as_row(self.rows.manifests)

        def source() -> str | io.BytesIO:
            if data is None:
                return audio.audio_path(row)
            return io.BytesIO(data)

        try:
            if _FALLS_BACK_TO_FFMPEG and utterance.audio.lower().endswith(".flac"):
                _decode(source(), utterance)
            samples = self.featurizer.process(
                source(),
                offset=utterance.offset or 0,
                duration=utterance.duration,
                orig_sr=utterance.original_rate,
                **self.audio_options,
            ).numpy()
        except Exception as cause:
            finding = audio.unreadable(row.place, utterance.audio, cause)
        else:
            if samples.ndim == 1 and len(samples):
                return Sample(samples, utterance.text_tokens)
            finding = audio.unreadable(row.place, utterance.audio, "it holds no samples there")
            if samples.ndim > 1:
                finding = audio.several_channels(row.place, samples.shape[1])
        self._discard(utterance, finding)
        return finding

    def _discard(self, utterance: Utterance, finding: Finding) -> None:
        if not self.settings.section.skip_bad:
            raise BadValueError(finding, audio.TO_SKIP)
        source = self.settings.sources[utterance.source].name
        writer_for(self.report_dir, logging).take_back(
            source, finding, utterance.audio, utterance.duration
        )


def _decode(source: str | io.BytesIO, utterance: Utterance) -> None:
    """Raises if the row's part of the audio is damaged."""
    with soundfile.SoundFile(source) as file:
        file.seek(int((utterance.offset or 0) * file.samplerate))
        file.read(int(utterance.duration * file.samplerate), "int16")
