"""Records to MessagePack and back, with their exact types. See docs/store-format.md."""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import msgpack
import msgspec
import numpy as np
from msgpack import ExtType

from checkrail.core.errors import BadTypeError
from checkrail.core.findings import quoted
from checkrail.detectron2 import codes

# MessagePack's extension codes. They are part of the stored format.
_BOX_MODE = 1
_TUPLE = 2
_BIG_INT = 3
_ARRAY = 4
_SCALAR = 5
_SET = 6
_FROZEN_SET = 7
_BYTE_ARRAY = 8
_COMPLEX = 9
_ORDERED_DICT = 10
_PICKLE = 11

MAX_DEPTH = 64

XYWH_ABS = msgspec.msgpack.Ext(_BOX_MODE, b"\x01")

# An encoder of our own has no state between calls, and is quicker than the function.
_encode = msgspec.msgpack.Encoder().encode
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_COLLECTIONS: dict[type, int] = {tuple: _TUPLE, set: _SET, frozenset: _FROZEN_SET}
_ARRAY_KINDS = "biufcmMSU"


def pack_plain(value: object) -> bytes:
    """Encode what holds only dicts, lists, plain values and this module's `ExtType`s."""
    return msgpack.packb(value, default=_extension, unicode_errors="surrogatepass")


def pack_json(value: object) -> bytes:
    """`pack_plain`, three times faster, for nothing but JSON's values, `XYWH_ABS` and `Raw`s."""
    try:
        return _encode(value)
    except (OverflowError, UnicodeError):
        # msgspec takes neither integers past 64 bits nor lone surrogates.
        return pack_plain(value)


def pack_each(values: Sequence[object]) -> list[bytes]:
    """`pack_json` of each value, without a Python call for each."""
    try:
        return list(map(_encode, values))
    except (OverflowError, UnicodeError):
        return list(map(pack_json, values))


def _extension(value: int | msgspec.msgpack.Ext | msgspec.Raw) -> object:
    if isinstance(value, msgspec.Raw):
        return msgpack.unpackb(bytes(value), unicode_errors="surrogatepass")
    if not isinstance(value, int):
        return ExtType(value.code, value.data)
    return ExtType(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))


class Encoder:
    def __init__(self, allow_pickle: bool = False) -> None:
        self._allow_pickle = allow_pickle
        self._place = ""
        self.pickled = False

    def __call__(self, record: object, place: str) -> bytes:
        self._place = place
        try:
            return pack_plain(self._lower(record, 0))
        except RecursionError:
            return pack_plain(self._pickle(record, too_deep=True))

    def _lower(self, value: Any, depth: int) -> object:
        """MessagePack alone would turn tuples into lists, and subclasses into their bases."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        depth += 1
        if depth > MAX_DEPTH:
            raise RecursionError
        if kind is list:
            if _PLAIN.issuperset(map(type, value)):
                return value
            return [self._lower(entry, depth) for entry in value]
        if kind is dict:
            return {self._lower(k, depth): self._lower(v, depth) for k, v in value.items()}
        if kind in _COLLECTIONS:
            return ExtType(_COLLECTIONS[kind], pack_plain(self._lower(list(value), depth - 1)))
        if kind is OrderedDict:
            return ExtType(_ORDERED_DICT, pack_plain(self._lower(dict(value), depth - 1)))
        if kind is bytearray:
            return ExtType(_BYTE_ARRAY, bytes(value))
        if kind is complex:
            return ExtType(_COMPLEX, struct.pack("<2d", value.real, value.imag))
        if kind.__name__ == "BoxMode" and kind.__module__.startswith("detectron2.structures"):
            return ExtType(_BOX_MODE, bytes([value]))
        is_numpy = kind is np.ndarray or isinstance(value, np.generic)
        if is_numpy and value.dtype.kind in _ARRAY_KINDS:
            array = np.asarray(value)
            order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"
            fields = [array.dtype.str, list(array.shape), order, array.tobytes(order)]
            return ExtType(_ARRAY if kind is np.ndarray else _SCALAR, pack_plain(fields))
        return self._pickle(value)

    def _pickle(self, value: object, *, too_deep: bool = False) -> ExtType:
        what = f"a {type(value).__module__}.{type(value).__qualname__}"
        if too_deep:
            what = f"a value that is circular or over {MAX_DEPTH} levels deep"
        if not self._allow_pickle:
            raise BadTypeError(
                codes.NEEDS_PICKLE(
                    place=self._place,
                    problem=f"It holds {what}, {quoted(value)}, which only pickle can store.",
                    remedy="Use plain values and NumPy arrays, "
                    "or pass allow_pickle=True to write and to open the store.",
                    value=value,
                )
            )
        try:
            data = pickle.dumps(value, protocol=5)
        except Exception as cause:
            raise codes.CANNOT_PICKLE.refusal(
                place=self._place,
                problem=f"It holds {what}, which cannot be pickled ({cause}).",
                remedy="Use plain values and NumPy arrays.",
                value=str(cause),
            ) from cause
        self.pickled = True
        return ExtType(_PICKLE, data)


class Decoder:
    """Raises ValueError, TypeError or a msgpack error on bytes that `Encoder` did not write.

    An `inert` one only tries the structure: it imports nothing and leaves pickles as bytes.
    """

    def __init__(self, allow_pickle: bool = False, *, inert: bool = False) -> None:
        self.allow_pickle = allow_pickle
        self._inert = inert
        self._box_modes: dict[int, int] = {}
        self._decode = msgspec.msgpack.Decoder(ext_hook=partial(self._restore, 0)).decode

    def __call__(self, data: bytes) -> Any:
        try:
            return self._decode(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            # msgpack takes lone surrogates, and has its own limit on depth.
            return self._unpack(data, 0)

    def _unpack(self, data: bytes, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"over {MAX_DEPTH} levels deep")
        restore = partial(self._restore, depth)
        return msgpack.unpackb(
            data, ext_hook=restore, strict_map_key=False, unicode_errors="surrogatepass"
        )

    def _restore(self, depth: int, code: int, given: bytes | memoryview) -> object:
        if code == _BOX_MODE:
            # Every annotation has one, so the usual case is spared a call.
            mode = self._box_modes.get(given[0])
            return self._box_mode(given[0]) if mode is None else mode
        body = bytes(given)
        if code in _FROM_BYTES:
            return _FROM_BYTES[code](body)
        if code in _FROM_VALUE:
            return _FROM_VALUE[code](self._unpack(body, depth + 1))
        if code == _PICKLE and self._inert:
            return body
        if code == _PICKLE and self.allow_pickle:
            return pickle.loads(body)
        if code == _PICKLE:
            raise ValueError("pickled data")
        raise ValueError(f"unknown type code {code}")

    def _box_mode(self, number: int) -> int:
        if self._inert:
            return number
        from detectron2.structures import BoxMode

        self._box_modes[number] = BoxMode(number)
        return self._box_modes[number]


def _array(fields: list[Any]) -> Any:
    name, shape, order, data = fields
    dtype = np.dtype(str(name))
    if dtype.kind not in _ARRAY_KINDS:
        raise ValueError(f"an array of {dtype}")
    return np.frombuffer(bytearray(data), dtype).reshape(shape, order=order)


_FROM_BYTES: dict[int, Callable[[bytes], object]] = {
    _BIG_INT: lambda body: int.from_bytes(body, "little", signed=True),
    _BYTE_ARRAY: bytearray,
    _COMPLEX: lambda body: complex(*struct.unpack("<2d", body)),
}
_FROM_VALUE: dict[int, Callable[[Any], object]] = {
    **{code: kind for kind, code in _COLLECTIONS.items()},
    _ORDERED_DICT: OrderedDict,
    _ARRAY: _array,
    _SCALAR: lambda fields: _array(fields)[()],
}
