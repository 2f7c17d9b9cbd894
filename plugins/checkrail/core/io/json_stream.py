"""Read JSON one value at a time, in memory bounded by the largest value.

The standard library decides what is JSON, as it does for the frameworks. msgspec is tried first
for speed. It refuses NaN, so such an entry goes to the standard library, and a message can name it.
"""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import msgspec

from checkrail.core import codes
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.core.io.files import encoding_of, reading

MAX_VALUE_CHARS = 16 * 2**20

# Each parse error counts the lines of the whole buffer, so a large one makes bad files slow.
_CHUNK_BYTES = 2**14
_BATCH_BYTES = 2**16
# Longer than any literal or escape that the end of the buffer could cut in two.
_MARGIN = 32
_TOKEN = re.compile(r"[^ \t\r\n\ufeff]")
# Up to the last place where one object of a list seems to end and the next to begin.
_WHOLE_OBJECTS = re.compile(r".*\}(?=\s*,\s*\{)", re.DOTALL)
_decode = json.JSONDecoder().raw_decode


class JsonStream:
    def __init__(
        self, file: BinaryIO, name: object, on_read: Callable[[int], object] | None = None
    ) -> None:
        self._file, self._name, self._on_read = file, name, on_read
        self._decoder: codecs.IncrementalDecoder | None = None
        # The text that has been read, and the position of the parser in it.
        self._text, self._at = "", 0
        self._ended = False
        # The number of the line that the position `_counted` is on.
        self._line, self._counted = 1, 0
        self.has_bom = False

    @property
    def line(self) -> int:
        # Finding is much faster than counting, and most large files are one line.
        first = self._text.find("\n", self._counted, self._at)
        if first >= 0:
            self._line += self._text.count("\n", first, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        # Most calls find it at once. Every blank is below "!", and a BOM above "~".
        first = self._text[self._at : self._at + 1]
        if "!" <= first <= "~":
            return first
        while not (token := _TOKEN.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = token.start()
        return token.group()

    def take(self, expected: str) -> bool:
        """Step over the next character if it is `expected`."""
        if self.peek() != expected:
            return False
        self._at += 1
        return True

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as cause:
                open_ended = cause.pos == len(self._text) or cause.msg.startswith("Unterminated")
                may_go_on = open_ended or cause.pos > len(self._text) - _MARGIN
                if self._ended or not may_go_on:
                    reason = "the file ends early" if open_ended else cause.msg
                    raise self.refusal(reason.removesuffix(" at"), cause.pos) from None
            except (RecursionError, ValueError):
                raise self.refusal("nested too deeply, or a number too long") from None
            else:
                if end <= len(self._text) - _MARGIN or self._ended:
                    self._at = end
                    return value
            if len(self._text) - self._at > MAX_VALUE_CHARS:
                raise self.refusal(f"one entry is longer than {MAX_VALUE_CHARS:,} characters")
            self._read_more()

    def object_lines(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """A fast path for JSON Lines: each line's number and object, up to the end of the buffer.

        It stops at a line that holds anything else, which `value` then reads.
        """
        self.peek()
        text, line = self._text, self.line
        while text.startswith("{", self._at):
            try:
                value, end = _decode(text, self._at)
            except (RecursionError, ValueError):
                return
            stop = text.find("\n", self._at, end + 2)
            ends_its_line = stop == end or (stop == end + 1 and text[end] == "\r")
            if not ends_its_line:
                return
            self._at = stop + 1
            yield line, value
            line += 1

    def entries(self) -> Iterator[None]:
        """Stop before each entry of an array; the caller reads it."""
        return self._members("[", "]")

    def batches(self, shape: Any = None) -> Iterator[list[Any]]:
        """The entries of an array, parsed many at a time where they are objects.

        A batch whose objects all fit `shape`, a msgspec Struct, comes as instances of it.
        """
        decoders = [msgspec.json.Decoder(list)]
        if shape is not None:
            decoders.insert(0, msgspec.json.Decoder(list[shape]))
        # A buffer on which the fast parser failed is read one value at a time.
        tried = None
        for _ in self.entries():
            if self._text is not tried:
                if len(self._text) - self._at < _BATCH_BYTES:
                    self._read_more(_BATCH_BYTES)
                objects = self._objects(decoders)
                if objects:
                    yield objects
                    continue
                tried = self._text
            yield [self.value()]

    def keys(self) -> Iterator[str]:
        """Give each key of an object; the caller reads its value."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self.refusal("expected a key in double quotes")
            key = self.value()
            if not self.take(":"):
                raise self.refusal("expected ':'")
            yield key

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0:
            self._at = len(self._text)
            if not self._read_more():
                return
        self._at = end + 1

    def refusal(self, reason: str, position: int | None = None) -> CheckrailError:
        if position is None:
            position = self._at
        first = self.line
        last = first + self._text.count("\n", self._at, position)
        place = f"{self._name}, line {first}"
        if last > first:
            place += f" to {last}"
        excerpt = self._text[max(self._at, position - 80) : position + 80].strip()
        return codes.BAD_JSON.refusal(
            place=place,
            problem=f"The text {quoted(excerpt)} is not JSON ({reason}).",
            remedy="Correct the entry, or export the file again if it was cut short.",
            value=excerpt,
        )

    def _objects(self, decoders: list[msgspec.json.Decoder[Any]]) -> list[Any]:
        """The whole objects in the buffer, or none if the guess at where they end is wrong.

        A wrong guess is safe, because text that is cut at such a place does not parse.
        """
        whole = _WHOLE_OBJECTS.match(self._text, self._at)
        if whole is not None:
            for decoder in decoders:
                with suppress(msgspec.DecodeError, RecursionError):
                    objects = decoder.decode(f"[{whole.group()}]")
                    self._at = whole.end()
                    return objects
        return []

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        if not self.take(opening):
            raise self.refusal(f"expected {opening!r}")
        if self.take(closing):
            return
        yield
        while self.take(","):
            yield
        if not self.take(closing):
            reason = f"expected ',' or {closing!r}" if self.peek() else "the file ends early"
            raise self.refusal(reason)

    def _read_more(self, size: int = _CHUNK_BYTES) -> bool:
        if self._ended:
            return False
        line = self.line
        with reading(f"{self._name}, from line {line}"):
            # Doubling keeps the repeated parsing of one long value linear.
            data = self._file.read(max(size, len(self._text) - self._at))
            if self._decoder is None:
                self._decoder = codecs.getincrementaldecoder(encoding_of(data))()
                self.has_bom = data.startswith((codecs.BOM_UTF8, b"\xff\xfe", b"\xfe\xff"))
            self._ended = not data
            self._text = self._text[self._at :] + self._decoder.decode(data, self._ended)
        self._at = self._counted = 0
        if self._on_read is not None:
            self._on_read(len(data))
        return not self._ended
