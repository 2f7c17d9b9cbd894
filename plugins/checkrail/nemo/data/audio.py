"""Compare a manifest row with its audio file's header."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

import soundfile

from checkrail.core.findings import Finding, quoted
from checkrail.nemo import codes
from checkrail.nemo.data.manifest import Row

# NeMo allows codecs the same leeway.
TOLERANCE_SECONDS = 0.2

RATE_KEYS = ("sampling_rate", "sample_rate")
"""With one of these in a row, NeMo takes the row on trust and does not read the file's header."""

TO_SKIP = "To leave bad rows out, set skip_bad: true on the filter, or in train_ds.checkrail."

_NEEDS_NO_FFMPEG = (".wav", ".flac", ".ogg", ".aiff")


class Audio(NamedTuple):
    """What a row really has, and what is wrong with it, if anything."""

    seconds: float
    channels: int = 1
    finding: Finding | None = None


def stated_rate(row: Row) -> object:
    return row.fields.get(RATE_KEYS[0]) or row.fields.get(RATE_KEYS[1])


def audio_path(row: Row) -> str:
    """As NeMo does, look for a relative path beside the manifest first, and then as written."""
    name = row.fields["audio_filepath"]
    if "://" in name or os.path.isabs(name):
        return name
    beside = os.path.join(os.path.dirname(row.manifest), name)
    if "://" in beside:
        return beside
    if os.path.isfile(beside):
        return os.path.abspath(beside)
    return os.path.expanduser(name)


def state_of(path: str) -> tuple[int, ...] | None:
    """What tells that a file has changed, or None if it is missing. The ctime shows a chmod."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def inspect_audio(row: Row, open_other: Callable[[str], object] | None = None) -> Audio:
    """`open_other` tries a format that soundfile lacks. Without it, such a file passes."""
    claimed = row.fields["duration"]
    if "audio_filepath" not in row.fields:
        return Audio(claimed, finding=offset_with_rate(row))
    path = audio_path(row)
    if "://" in path:
        return Audio(claimed, finding=offset_with_rate(row))
    if not os.path.isfile(path):
        return Audio(claimed, finding=missing(row.place, row.fields["audio_filepath"]))
    try:
        try:
            # Quicker than soundfile.info, which also looks up the names of the formats.
            with soundfile.SoundFile(path) as file:
                rate, channels = file.samplerate, file.channels
                whole = file.frames / rate
                if _is_cut_short(file, row.fields.get("offset", 0) + claimed):
                    raise EOFError("the file is cut short")
        except (RuntimeError, TypeError):
            if path.lower().endswith(_NEEDS_NO_FFMPEG):
                raise
            if open_other is not None:
                open_other(path)
            return Audio(claimed, finding=offset_with_rate(row))
    except Exception as cause:
        return Audio(claimed, finding=unreadable(row.place, row.fields["audio_filepath"], cause))

    seconds, is_part = whole, False
    if "offset" in row.fields:
        seconds = min(seconds - row.fields["offset"], claimed)
        is_part = whole - claimed > TOLERANCE_SECONDS
    if seconds <= 0:
        finding = unreadable(row.place, row.fields["audio_filepath"], "it holds no samples there")
        return Audio(claimed, finding=finding)
    found = offset_with_rate(row, is_part) or _wrong_rate(row, rate)
    return Audio(seconds, channels, found or contradiction(row.place, claimed, seconds))


def rest_of_file(row: Row) -> tuple[float, Finding | None]:
    """The seconds from a row's offset on, for a row whose duration is 0."""
    try:
        seconds = soundfile.info(audio_path(row)).duration - row.fields.get("offset", 0)
    except RuntimeError:
        seconds = 0
    if seconds > 0:
        return seconds, None
    return 0, codes.MANIFEST_DURATION(
        place=row.place,
        problem="The row's duration is 0, and its audio gives no other.",
        remedy="Give the audio's length in seconds, or set min_duration to leave such rows out.",
        value=0,
    )


def _is_cut_short(file: soundfile.SoundFile, end: float) -> bool:
    """Whether the file ends before its header says. The row needs audio up to second `end`."""
    if file.format == "FLAC" and file.frames:
        # Its header gives the full length whatever follows.
        try:
            file.seek(-1, soundfile.SEEK_END)
            return not len(file.read(1))
        except RuntimeError:
            return True
    # libsndfile corrects a WAV header that claims too much, and notes that it did.
    is_short = end - file.frames / file.samplerate > TOLERANCE_SECONDS
    return is_short and "(should be" in file.extra_info


def offset_with_rate(row: Row, is_part: bool = False) -> Finding | None:
    """Warn of a row that has both a sampling rate and an offset.

    Given a rate, NeMo's `_create_recording` takes the row's `duration` for that of the whole file.
    It then cuts the offset from that, so the row loses its end or all of its audio.
    https://github.com/NVIDIA-NeMo/NeMo/blob/v3.0.0/nemo/collections/common/data/lhotse/nemo_adapters.py#L161-L216
    """
    if stated_rate(row) is None or not (is_part or row.fields.get("offset")):
        return None
    return codes.OFFSET_WITH_RATE(
        place=row.place,
        problem="The row has offset and sampling_rate, so stock NeMo would cut it or lose it.",
        remedy="The filter leaves out its sampling_rate. Remove that key from such rows.",
    )


def _wrong_rate(row: Row, rate: int) -> Finding | None:
    stated = stated_rate(row)
    if stated in (None, rate):
        return None
    return codes.SAMPLING_RATE(
        place=row.place,
        problem=f"The row claims a sampling_rate of {quoted(stated)}, but its audio has {rate}.",
        remedy="Stock NeMo would lose the row; the filter uses the audio's rate. Correct the row.",
        value=stated,
    )


def contradiction(place: str, claimed: float, seconds: float) -> Finding | None:
    if abs(seconds - claimed) <= TOLERANCE_SECONDS:
        return None
    return codes.DURATION_MISMATCH(
        place=place,
        problem=f"The row claims {claimed:g} s, but its audio lasts {round(seconds, 3)} s.",
        remedy="Check that the audio matches the transcript, and correct the duration.",
        value=round(seconds, 3),
    )


def several_channels(place: str, channels: int) -> Finding:
    return codes.MULTI_CHANNEL(
        place=place,
        problem=f"The audio has {channels:,} channels, and no channel_selector is set.",
        remedy=(
            "Set channel_selector: 0 on the loader, or convert the file to mono. "
            "For a model that takes several, set verify_audio: false on the filter."
        ),
        value=channels,
    )


def missing(place: str, name: str) -> Finding:
    return codes.MISSING_AUDIO(
        place=place,
        problem=f"The audio file {quoted(name)} does not exist.",
        remedy="Restore it, or give a path that is absolute or relative to the manifest.",
        value=name,
    )


def unreadable(place: str, name: object, cause: object) -> Finding:
    return codes.UNREADABLE_AUDIO(
        place=place,
        problem=f"The audio {quoted(name)} cannot be read ({cause}).",
        remedy="Check the file's permissions, or replace it.",
        value=str(cause),
    )
