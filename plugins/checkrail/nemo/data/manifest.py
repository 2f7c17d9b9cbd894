"""Read NeMo manifests as people save them."""

from __future__ import annotations

import gzip
import math
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from checkrail.core.codes import READ_FAILED
from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import Finding, quoted
from checkrail.core.io.files import read_text, reading
from checkrail.core.io.json_stream import MAX_VALUE_CHARS, JsonStream
from checkrail.nemo import codes

Opener = Callable[[str], BinaryIO]
_Entries = Iterator[tuple[int, object]]

MAX_SECONDS = 10**6
MANIFEST_TYPES = ("nemo", "nemo_tarred")

# A cut that was made from a manifest may still carry these, and NeMo no longer reads them.
_NOT_OF_CUTS = ("audio_filepath", "offset", "_skipme")
_SIGNS_OF_A_ROW = re.compile("audio_file|duration|supervisions|_skipme")
# A file whose first entries all lack those signs is no manifest.
_MOST_NON_ROWS = 1000


class Row(NamedTuple):
    """`fields` is in the form that NeMo expects, unless there is a `problem`."""

    manifest: str
    line: int
    fields: dict[str, Any]
    problem: Finding | None = None
    translation: str | None = None
    """For a row that NeMo makes from another's `alt_text`, its key there."""

    @property
    def place(self) -> str:
        place = f"{self.manifest}, line {self.line}"
        if self.translation is not None:
            place += f", alt_text {self.translation}"
        return place

    @property
    def name(self) -> str | None:
        """The audio's path for a report, even if the row is bad."""
        name = self.fields.get("audio_filepath")
        if not name:
            return name
        return str(name)

    @property
    def stated_seconds(self) -> float:
        """The duration for a report: 0 if the row has no valid one."""
        seconds = self.fields.get("duration")
        if isinstance(seconds, (int, float)) and 0 < seconds < MAX_SECONDS:
            return seconds
        return 0.0

    @property
    def usable(self) -> bool:
        return self.problem is None and not self.fields.get("_skipme")


def read_manifest(
    path: str,
    text_field: str = "text",
    opener: Opener | None = None,
    needs_text: bool = True,
    *,
    cuts_too: bool = False,
    text_elsewhere: bool = False,
    older_fields: bool = False,
) -> Generator[Row, None, None]:
    """Every entry, good or bad. With `cuts_too`, Lhotse cuts are read as rows with no audio.

    Unless `needs_text`, a row may lack the key of its text, as untranscribed audio does. With
    `text_elsewhere`, it may be under `text_filepath` or `normalized_text`, as for the older loader.
    With `older_fields`, it may also be a list of spans, or be replaced by `token_labels`, and
    a duration may be 0, which that loader takes for the whole file.
    """

    def problem_of(row: Row) -> Finding | None:
        problem = _normalize(row, cuts_too, text_field, may_be_zero=older_fields)
        if problem is not None or row.fields.get("_skipme"):
            return problem
        if (text_elsewhere or older_fields) and text_field == "text":
            problem = _fetch_text(row)
        if problem is not None or (older_fields and _has_other_text(row.fields)):
            return problem
        return _text_problem(row, text_field, needs_text)

    with ExitStack() as stack:
        with reading(path):
            file: Any = stack.enter_context((opener or _open_local)(path))
            if opener is None and file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.open(file))
        try:
            for line, entry in _if_manifest(_entries(JsonStream(file, path)), path):
                if type(entry) is not dict:
                    yield Row(path, line, {}, _as_problem(path, line, entry))
                    continue
                row = Row(path, line, entry)
                problem = problem_of(row)
                if problem is not None:
                    row = row._replace(problem=problem)
                yield row
        except (EOFError, zlib.error) as cause:
            raise READ_FAILED.refusal(
                place=path,
                problem=f"It is a damaged archive ({cause}).",
                remedy="Copy or compress it again.",
                value=str(cause),
            ) from None


def _open_local(path: str) -> BinaryIO:
    return open(path, "rb")


def _entries(stream: JsonStream) -> _Entries:
    """Each JSON value with its line, or the finding that takes its place."""
    while True:
        yield from stream.object_lines()
        start = stream.peek()
        if not start:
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


def _if_manifest(entries: _Entries, path: str) -> _Entries:
    """Hold entries back until one shows that this is a manifest. Refuse the file if none does."""
    non_rows: list[tuple[int, Finding]] = []
    for line, entry in islice(entries, _MOST_NON_ROWS):
        if _is_like_a_row(entry):
            return chain(non_rows, [(line, entry)], entries)
        non_rows.append((line, _as_problem(path, line, entry)))
    if not non_rows:
        return entries
    line, first = non_rows[0]
    raise codes.NOT_A_MANIFEST.refusal(
        place=path,
        problem=(
            f"It is not a manifest, as none of its first {len(non_rows):,} entries is a row. "
            f"On line {line:,}: {first.problem}"
        ),
        remedy="Give a file with a JSON object on each line, with audio_filepath and duration.",
    )


def _is_like_a_row(entry: object) -> bool:
    """A row counts even if it is bad, or if its JSON is broken. A CSV file's header does not."""
    if isinstance(entry, Finding):
        return "{" in entry.value and _SIGNS_OF_A_ROW.search(entry.value) is not None
    return type(entry) is dict and any(map(_SIGNS_OF_A_ROW.match, entry))


def _as_problem(path: str, line: int, entry: object) -> Finding:
    if isinstance(entry, Finding):
        return entry
    return codes.MANIFEST_ROW(
        place=Row(path, line, {}).place,
        problem=f"The entry {quoted(entry)} is not a JSON object with a row's keys.",
        remedy="Write one on each line, with audio_filepath and duration.",
        value=entry,
    )


def _normalize(row: Row, cuts_too: bool, text_field: str, may_be_zero: bool) -> Finding | None:
    """Put the row's fields in NeMo's form, or say what prevents that."""
    fields = row.fields
    if fields.get("_skipme"):
        return None
    is_cut = "audio_filepath" not in fields and type(fields.get("supervisions")) is list
    if is_cut and not cuts_too:
        return codes.MANIFEST_ROW(
            place=row.place,
            problem="The entry is a Lhotse cut.",
            remedy="Use type: lhotse, with cuts_path.",
        )
    if is_cut:
        _flatten_cut(fields, text_field)
    else:
        if "audio_filepath" not in fields:
            key = "audio_filename" if "audio_filename" in fields else "audio_file"
            fields["audio_filepath"] = fields.pop(key, None)
        audio = fields["audio_filepath"]
        if type(audio) is not str or not audio:
            return codes.MANIFEST_AUDIO(
                place=row.place,
                problem=_invalid("audio_filepath", audio),
                remedy="Give the file's path.",
                value=audio,
            )
    duration = _seconds(fields.get("duration"))
    if not (duration > 0 or (duration == 0 and may_be_zero)):
        return codes.MANIFEST_DURATION(
            place=row.place,
            problem=_invalid("duration", fields.get("duration")),
            remedy="Give the audio's length in seconds, above 0, as in 3.25.",
            value=fields.get("duration"),
        )
    fields["duration"] = duration
    offset = fields.pop("offset", None)
    if offset is not None:
        start = _seconds(offset)
        if math.isnan(start) or start < 0:
            return codes.MANIFEST_OFFSET(
                place=row.place,
                problem=_invalid("offset", offset),
                remedy="Give it in seconds.",
                value=offset,
            )
        fields["offset"] = start
    return None


def _fetch_text(row: Row) -> Finding | None:
    fields = row.fields
    if "text" in fields:
        return None
    path = fields.get("text_filepath")
    if isinstance(path, str):
        try:
            fields["text"] = " ".join(read_text(Path(path), MAX_VALUE_CHARS).splitlines())
        except CheckrailError as refusal:
            return codes.MANIFEST_TEXT(
                place=row.place,
                problem=f"Its text_filepath is {quoted(path)}. {refusal.findings[0].problem}",
                remedy="Give a path that is absolute, or relative to where training runs.",
                value=path,
            )
    elif "normalized_text" in fields:
        fields["text"] = fields["normalized_text"]
    return None


def _has_other_text(fields: dict[str, Any]) -> bool:
    return type(fields.get("token_labels")) is list or type(fields.get("text")) is list


def _flatten_cut(fields: dict[str, Any], text_field: str) -> None:
    parts = [part for part in fields["supervisions"] if type(part) is dict]
    fields[text_field] = " ".join(str(part.get("text") or "") for part in parts)
    fields["lang"] = parts[0].get("language") if parts else None
    custom = fields.get("custom")
    if type(custom) is dict:
        for key, value in custom.items():
            if key not in _NOT_OF_CUTS:
                fields.setdefault(key, value)


def _text_problem(row: Row, text_field: str, needs_text: bool) -> Finding | None:
    value = row.fields.get(text_field, None if needs_text else "")
    translations = row.fields.get("alt_text")
    if type(value) is not str:
        problem = _invalid(f"text under {quoted(text_field)}", value)
        remedy = 'Give the transcript, or "" for no speech; text_field names another key.'
    elif not value.isascii() and not _is_unicode(value):
        problem = f"The text {quoted(value)} has half of a surrogate pair."
        remedy = "Correct the text."
    elif translations is not None and not _are_translations(translations):
        value = translations
        problem = _invalid("alt_text", value)
        remedy = 'Give it as in {"de": {"text": "Norden", "lang": "de"}}.'
    else:
        return None
    return codes.MANIFEST_TEXT(place=row.place, problem=problem, remedy=remedy, value=value)


def _invalid(key: str, value: object) -> str:
    if value is None:
        return f"The row has no {key}."
    return f"The row has no valid {key}, but {quoted(value)}."


def _are_translations(given: object) -> bool:
    if type(given) is not dict:
        return False
    for entry in given.values():
        if type(entry) is not dict:
            return False
        if type(entry.get("text")) is not str or type(entry.get("lang")) is not str:
            return False
        if not _is_unicode(entry["text"]):
            return False
    return True


def _seconds(value: Any) -> float:
    """NaN for anything but a number below `MAX_SECONDS`."""
    if type(value) is bool:
        return math.nan
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return seconds if seconds < MAX_SECONDS else math.nan


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
