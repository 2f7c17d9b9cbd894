"""Read NeMo manifests as people save them."""

from __future__ import annotations

import gzip
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple

from braceexpand import braceexpand

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, Finding, error
from checkrail.core.io.files import reading
from checkrail.core.io.json_stream import JsonStream

Opener = Callable[[str], BinaryIO]

MAX_SECONDS = 10**6
MANIFEST_TYPES = ("nemo", "nemo_tarred")

# A cut that was made from a manifest may still carry these, and NeMo no longer reads them.
_NOT_OF_CUTS = ("audio_filepath", "offset", "_skipme")
_SHARD = re.compile(r"manifest[^/]*_(\d+)[^/]*\.json")

_Fault = tuple[str, object, str, str]
"""A finding's code, value, problem and remedy."""


class Row(NamedTuple):
    """`fields` is in the form that NeMo expects, unless there is a `problem`."""

    manifest: str
    line: int
    fields: dict[str, Any]
    problem: Finding | None = None
    translation: str | None = None
    """For a row that NeMo makes from another's `alt_text`, its key there."""

    tags: Mapping[str, Any] = MappingProxyType({})
    """What the config attaches to the row's cut."""

    @property
    def place(self) -> str:
        part = "" if self.translation is None else f", alt_text {self.translation}"
        return f"{self.manifest}, line {self.line}{part}"

    @property
    def usable(self) -> bool:
        return self.problem is None and not self.fields.get("_skipme")


def shard_number(path: str) -> int | None:
    """The number that NeMo reads from the name of a tarred source's manifest."""
    found = _SHARD.search(path)
    return None if found is None else int(found[1])


def in_braces(pattern: str) -> str:
    """NeMo takes any kind of bracket, and `_OP_` and `_CL_`, for a brace."""
    return re.sub(r"[)\]>]|_CL_", "}", re.sub(r"[(\[<]|_OP_", "{", pattern))


def expand_shards(pattern: str) -> list[str]:
    """The paths of `name_{0..7}.json`, unless a file has that very name."""
    if os.path.isfile(pattern):
        return [pattern]
    try:
        return list(braceexpand(in_braces(pattern), escape=False))
    except ValueError:  # A lone brace is just part of a name.
        return [pattern]


def read_manifest(
    path: str,
    text_field: str = "text",
    opener: Opener | None = None,
    needs_text: bool = True,
    *,
    cuts_too: bool = False,
) -> Iterator[Row]:
    """Every entry, good or bad. With `cuts_too`, Lhotse cuts are read as rows with no audio.

    Unless `needs_text`, a row may lack the key of its text, as untranscribed audio does.
    """
    with ExitStack() as stack:
        with reading(path):
            file: Any = stack.enter_context((opener or _open_local)(path))
            if opener is None and file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
        stream = JsonStream(file, path)
        try:
            for line, entry in _entries(stream):
                if type(entry) is dict:
                    fault = _normalize(entry, text_field, needs_text, cuts_too)
                    row = Row(path, line, entry)
                    yield row if fault is None else _refused(row, *fault)
                elif isinstance(entry, Finding):
                    yield Row(path, line, {}, entry)
                else:
                    fault = "manifest-row", entry, "is not a JSON object", "Write one a line."
                    yield _refused(Row(path, line, {}), *fault)
        except (EOFError, zlib.error) as cause:
            problem, remedy = "is a damaged archive", "Copy or compress it again."
            raise BadValueError(error("read-failed", path, str(cause), problem, remedy)) from None


def _open_local(path: str) -> BinaryIO:
    return open(path, "rb")


def _entries(stream: JsonStream) -> Iterator[tuple[int, Any]]:
    while True:
        yield from stream.object_lines()
        if not (start := stream.peek()):
            return
        if start == ",":
            stream.take(",")
            continue
        if start == "[":
            # Inside an array there is no telling where the next entry begins, so errors are final.
            for _ in stream.entries():
                stream.peek()
                yield stream.line, stream.value()
            continue
        line = stream.line
        try:
            entry = stream.value()
        except BadValueError as refusal:
            entry = refusal.findings[0]
        if type(entry) is not dict:
            stream.skip_line()
        yield line, entry


def _normalize(
    fields: dict[str, Any], text_field: str, needs_text: bool, cuts_too: bool
) -> _Fault | None:
    """Put `fields` in NeMo's form, or say what prevents that."""
    if fields.get("_skipme"):
        return None
    is_cut = False
    if "audio_filepath" not in fields:
        if is_cut := type(fields.get("supervisions")) is list:
            if not cuts_too:
                return "manifest-row", NO_VALUE, "is a Lhotse cut", "Use type: lhotse, cuts_path."
            parts = [part for part in fields["supervisions"] if type(part) is dict]
            fields[text_field] = " ".join(str(part.get("text") or "") for part in parts)
            fields["lang"] = parts[0].get("language") if parts else None
            if type(custom := fields.get("custom")) is dict:
                fields.update(
                    {k: v for k, v in custom.items() if k not in (*fields, *_NOT_OF_CUTS)}
                )
        else:
            key = "audio_filename" if "audio_filename" in fields else "audio_file"
            fields["audio_filepath"] = fields.pop(key, None)
    if not is_cut and (type(audio := fields["audio_filepath"]) is not str or not audio):
        return "manifest-audio", audio, "has no audio_filepath", "Give the file's path."
    if not (duration := _seconds(fields.get("duration"))) > 0:
        remedy = "Give the audio's length in seconds, above 0, as in 3.25."
        return "manifest-duration", fields.get("duration"), "has no valid duration", remedy
    fields["duration"] = duration
    if (offset := fields.pop("offset", None)) is not None:
        if not (start := _seconds(offset)) >= 0:
            return "manifest-offset", offset, "has no valid offset", "Give it in seconds."
        fields["offset"] = start
    if type(text := fields.get(text_field, None if needs_text else "")) is not str:
        remedy = 'Give the transcript, or "" for no speech; text_field names another key.'
        return "manifest-text", text, f"has no text under {text_field!r}", remedy
    if not text.isascii() and not _is_unicode(text):
        return "manifest-text", text, "has half of a surrogate pair", "Correct the text."
    if (others := fields.get("alt_text")) is not None and not _are_translations(others):
        remedy = 'Give it as in {"de": {"text": "Norden", "lang": "de"}}.'
        return "manifest-text", others, "has no valid alt_text", remedy
    return None


def _are_translations(given: Any) -> bool:
    return type(given) is dict and all(
        type(entry) is dict
        and type(entry.get("text")) is type(entry.get("lang")) is str
        and _is_unicode(entry["text"])
        for entry in given.values()
    )


def _refused(row: Row, code: str, value: object, problem: str, remedy: str) -> Row:
    return row._replace(problem=error(code, row.place, value, problem, remedy))


def _seconds(value: Any) -> float:
    """NaN for anything but a number below `MAX_SECONDS`."""
    try:
        seconds = float(value) if type(value) is not bool else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return seconds if seconds < MAX_SECONDS else math.nan


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
