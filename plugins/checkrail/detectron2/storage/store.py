"""The store file: checksummed, compressed records behind an index. See docs/store-format.md."""

from __future__ import annotations

import mmap
import os
import struct
import sys
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import zstandard
from msgpack import UnpackException
from xxhash import xxh3_64, xxh3_64_intdigest

from checkrail.core.codes import TOO_LARGE
from checkrail.core.errors import CheckrailError, TooLargeError
from checkrail.core.findings import quoted
from checkrail.core.integers import checked_offset, checked_product
from checkrail.core.io.cache import Entry, entry_at
from checkrail.core.io.files import reading
from checkrail.detectron2 import codes
from checkrail.detectron2.storage.codec import Decoder, Encoder

FORMAT = 1
MAGIC = b"CHKRAIL\0"
MAX_RECORD_BYTES = 2**30

_HEADER = struct.Struct("<8sI")
_FOOTER = struct.Struct("<4Q")
_TRAILER = struct.Struct("<Q8s")
_SPAN = struct.Struct("<2Q")
_WORD = 8

_DICTIONARY_BYTES = 2**14
_SAMPLE_BYTES = 2**22
# About four copies of a batch are held at a time.
_BATCH_BYTES = 2**21
# A fast level: stores are a fifth larger than at the default, and quicker to read.
_LEVEL = -1

_MALFORMED = (
    ValueError,
    TypeError,
    IndexError,
    struct.error,
    UnpackException,
    zstandard.ZstdError,
)


def write_store(
    file: BinaryIO, payloads: Iterable[bytes], metadata: Callable[[], dict[str, Any]] = dict
) -> None:
    """`metadata` is called after the last payload has been read."""
    payloads = _within_limit(payloads)
    sample = list(_first_bytes(payloads, _SAMPLE_BYTES))
    dictionary = _train(sample)
    compressor = zstandard.ZstdCompressor(_LEVEL, _as_zstd(dictionary), write_dict_id=False)
    header = _HEADER.pack(MAGIC, FORMAT)
    offsets, checksums = array("Q", [file.write(header)]), xxh3_64()
    for frames in _compressed(chain(sample, payloads), compressor):
        parts: list[bytes] = []
        size, start = 0, offsets[-1]
        for frame in frames:
            # Seeded with the record's number, so that a sound record in the wrong place fails.
            checksum = xxh3_64_intdigest(frame, len(offsets) - 1).to_bytes(_WORD, "little")
            checksums.update(checksum)
            parts += checksum, frame
            size += _WORD + len(frame)
            offsets.append(start + size)
        checked_offset(start, file.write(b"".join(parts)), what="the store's size")
    about = Encoder()(metadata(), "the store's metadata")
    footer = _FOOTER.pack(len(offsets) - 1, len(dictionary), len(about), checksums.intdigest())
    if sys.byteorder == "big":
        offsets.byteswap()
    identity = xxh3_64(header)
    for part in (dictionary, about, offsets.tobytes(), footer):
        file.write(part)
        identity.update(part)
    file.write(_TRAILER.pack(identity.intdigest(), MAGIC))


class Store:
    """An open store. `identity` differs between stores whose contents differ.

    One in the cache or in a temporary folder holds that `entry`, so nobody removes its file.
    """

    def __init__(
        self, path: Path, decoder: Decoder | None = None, entry: Entry | None = None
    ) -> None:
        self.path = Path(os.path.realpath(path))
        self.entry = entry or entry_at(self.path.parent)
        self.decoder = decoder or Decoder()
        self._per_thread = threading.local()
        with reading(path), self.path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            header = file.read(_HEADER.size)
            self._check_header(header)
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            self._read_tail(header)
        except (*_MALFORMED, TooLargeError) as cause:
            raise self._damaged("its index", cause) from None

    def __len__(self) -> int:
        return self._length

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """It has entries for each image, so it is released before workers are forked."""
        try:
            return dict(Decoder()(self._map[self._about_at : self._index]))
        except _MALFORMED as cause:
            raise self._damaged("its metadata", cause) from None

    def release_metadata(self) -> None:
        vars(self).pop("metadata", None)

    def read(self, number: int) -> Any:
        """Record `number`, which the caller has checked."""
        try:
            start, stop = _SPAN.unpack_from(self._map, self._index + _WORD * number)
            checksum, frame = self._map[start : start + _WORD], self._map[start + _WORD : stop]
            if xxh3_64_intdigest(frame, number) != int.from_bytes(checksum, "little"):
                raise ValueError("wrong checksum")
            if zstandard.frame_content_size(frame) > MAX_RECORD_BYTES:
                raise ValueError("larger than any record")
            return self.decoder(self._decompressor().decompress(frame))
        except _MALFORMED as cause:
            raise self._damaged(f"record {number}", cause) from None

    def _decompressor(self) -> zstandard.ZstdDecompressor:
        try:
            return self._per_thread.zstd
        except AttributeError:
            self._per_thread.zstd = zstandard.ZstdDecompressor(_as_zstd(self._dictionary))
            return self._per_thread.zstd

    def _check_header(self, header: bytes) -> None:
        if len(header) < _HEADER.size or not header.startswith(MAGIC):
            raise codes.NOT_A_STORE.refusal(
                place=self.path,
                problem=f"It starts with {quoted(header)}, so it is no store or is damaged.",
                remedy="Check the path, or rebuild it.",
                value=header,
            )
        self.format: int = _HEADER.unpack(header)[1]
        if self.format > FORMAT:
            raise codes.STORE_TOO_NEW.refusal(
                place=self.path,
                problem=f"It has format {self.format}, but this checkrail reads up to {FORMAT}.",
                remedy="Upgrade checkrail.",
                value=self.format,
            )

    def _read_tail(self, header: bytes) -> None:
        trailer_at = self.size - _TRAILER.size
        footer_at = trailer_at - _FOOTER.size
        if footer_at < _HEADER.size or self._map[-len(MAGIC) :] != MAGIC:
            raise ValueError("the file is cut short")
        self.identity: int = _TRAILER.unpack_from(self._map, trailer_at)[0]
        self._length: int
        self._length, dictionary_size, about_size, _ = _FOOTER.unpack_from(self._map, footer_at)
        self._index = footer_at - checked_product(self._length + 1, _WORD)
        about_at = self._index - about_size
        tail_at = about_at - dictionary_size
        if tail_at < _HEADER.size:
            raise ValueError("sizes that the file cannot hold")
        checksum = xxh3_64(header)
        with memoryview(self._map) as whole:
            checksum.update(whole[tail_at:trailer_at])
        if checksum.intdigest() != self.identity:
            raise ValueError("wrong checksum")
        self._dictionary = self._map[tail_at:about_at]
        self._about_at = about_at

    def _damaged(self, part: str, cause: Exception) -> CheckrailError:
        return codes.STORE_DAMAGED.refusal(
            place=f"{self.path}, {part}",
            problem=f"It is damaged ({cause}).",
            remedy="A cached store is rebuilt at the next start. Build any other again.",
            value=str(cause),
        )


def _within_limit(payloads: Iterable[bytes]) -> Iterator[bytes]:
    for number, payload in enumerate(payloads):
        if len(payload) > MAX_RECORD_BYTES:
            raise TOO_LARGE.refusal(
                place=f"record {number}",
                problem=f"It takes {len(payload):,} bytes, over the limit of {MAX_RECORD_BYTES:,}.",
                remedy="Store the path of large data, not the data.",
                value=len(payload),
            )
        yield payload


def _compressed(payloads: Iterator[bytes], compressor: zstandard.ZstdCompressor) -> Iterator[Any]:
    """Batches of frames. Each is compressed on another core while the next is being made."""

    def compress(batch: list[Any]) -> Any:
        # That call frees the interpreter for a whole batch, but not every build has it.
        if "multi_compress_to_buffer" in zstandard.backend_features:
            return compressor.multi_compress_to_buffer(batch)
        return list(map(compressor.compress, batch))

    with ThreadPoolExecutor(1) as thread:
        waiting: list[Future[Any]] = []
        while batch := list(_first_bytes(payloads, _BATCH_BYTES)):
            waiting.append(thread.submit(compress, batch))
            if len(waiting) > 1:
                yield waiting.pop(0).result()
        yield from (last.result() for last in waiting)


def _first_bytes(payloads: Iterator[bytes], limit: int) -> Iterator[bytes]:
    for payload in payloads:
        yield payload
        # Each counts as at least 64 bytes, so that millions of tiny records are not held either.
        limit -= max(len(payload), 64)
        if limit <= 0:
            return


def _train(sample: list[bytes]) -> bytes:
    """A dictionary lets each record be compressed well on its own. Too few records get none."""
    size = min(_DICTIONARY_BYTES, sum(map(len, sample)) // 32)
    if size < 1024:
        return b""
    try:
        samples: list[Any] = [payload[:_DICTIONARY_BYTES] for payload in sample]
        return zstandard.train_dictionary(size, samples, k=256, d=8, level=_LEVEL).as_bytes()
    except zstandard.ZstdError:
        return b""


def _as_zstd(dictionary: bytes) -> zstandard.ZstdCompressionDict | None:
    return zstandard.ZstdCompressionDict(dictionary) if dictionary else None
