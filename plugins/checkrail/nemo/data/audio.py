"""Compare a manifest row with its audio file's header."""

from __future__ import annotations

import os

import soundfile

from checkrail.core.findings import VALUE, Finding, error, warning
from checkrail.nemo.data.manifest import Row

# NeMo allows codecs the same leeway.
TOLERANCE_SECONDS = 0.2

_NEEDS_NO_FFMPEG = (".wav", ".flac", ".ogg", ".aiff")


def inspect_audio(row: Row, *, header: bool = True) -> tuple[float, Finding | None]:
    """The seconds of audio that the row really has, and what is wrong, if anything."""
    claimed, name = row.fields["duration"], row.fields.get("audio_filepath")
    if name is None or "://" in name or "://" in row.manifest:
        return claimed, None
    # Beside the manifest, or else as written, which is how NeMo looks.
    candidates = os.path.join(os.path.dirname(row.manifest), name), os.path.expanduser(name)
    if (path := next(filter(os.path.isfile, candidates), None)) is None:
        remedy = "Restore it, or give a path that is absolute or relative to the manifest."
        return claimed, error("missing-audio", row.place, name, "names no existing file", remedy)
    if not header:
        return claimed, None
    try:
        seconds = soundfile.info(path).duration
    except (RuntimeError, TypeError) as cause:
        return claimed, unreadable(row, cause) if path.lower().endswith(_NEEDS_NO_FFMPEG) else None
    if "offset" in row.fields:
        seconds = min(seconds - row.fields["offset"], claimed)
    if seconds <= 0:
        return claimed, unreadable(row, "no audio from its offset on")
    return seconds, contradiction(row, claimed, seconds)


def contradiction(row: Row, claimed: float, seconds: float) -> Finding | None:
    if abs(seconds - claimed) <= TOLERANCE_SECONDS:
        return None
    problem = f"claims {claimed:g} s, but its audio lasts {VALUE} s"
    remedy = "The audio's own length is used. Check that it matches the transcript."
    return warning("duration-mismatch", row.place, round(seconds, 3), problem, remedy)


def unreadable(row: Row, cause: object) -> Finding:
    problem = f"names unreadable audio, {row.fields.get('audio_filepath')}"
    return error("unreadable-audio", row.place, str(cause), problem, "Replace the file.")
