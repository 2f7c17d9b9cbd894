"""Integer arithmetic that refuses to wrap, truncate or lose items."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from checkrail.core import codes
from checkrail.core.errors import BadTypeError, BadValueError
from checkrail.core.findings import quoted


def is_integer(value: Any) -> bool:
    """Whether `value` is one Python, NumPy or torch integer. Booleans are not."""
    if isinstance(value, bool) or "bool" in str(getattr(value, "dtype", "")):
        return False
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def checked_index(
    index: SupportsIndex, length: int, *, what: str = "index", remedy: str = ""
) -> int:
    """Return `index` as a Python int from 0 to `length - 1`, or raise.

    Args:
        index: A Python, NumPy or torch integer. A negative one counts from the end.
        length: The length of what is indexed.
        what: What an error calls the index.
        remedy: Advice to add to an out-of-range error.

    Examples:
        >>> checked_index(-1, 5)
        4
    """
    if type(length) is not int or length < 0:
        length = _count(length, "length")
    if type(index) is not int:
        if not is_integer(index):
            raise codes.INDEX_TYPE.refusal(
                place=what,
                problem=f"{quoted(index)} is a {type(index).__name__}, "
                f"not an integer index for length {length}.",
                remedy="Pass one integer.",
                value=index,
            )
        index = operator.index(index)
    if not -length <= index < length:
        valid = f"Use {-length} to {length - 1}." if length else "There is nothing to index."
        raise codes.INDEX_RANGE.refusal(
            place=what,
            problem=f"{quoted(index)} is out of range for length {length}.",
            remedy=f"{valid} {remedy}".strip(),
            value=index,
        )
    return index + length if index < 0 else index


def checked_product(*factors: SupportsIndex, bits: int = 64, what: str = "product") -> int:
    """Multiply sizes exactly, and raise if the result would overflow.

    Args:
        *factors: Whole numbers of at least 0.
        bits: The width of the signed integer that has to hold the result.
        what: What an error calls the product.

    Examples:
        >>> checked_product(35_322_835, 4, bits=32)
        141291340
    """
    sizes = [_count(factor, what) for factor in factors]
    return _within(math.prod(sizes), bits, what, " x ".join(map(quoted, sizes)))


def checked_offset(
    start: SupportsIndex, size: SupportsIndex, *, bits: int = 64, what: str = "offset"
) -> int:
    """Return where `size` units end when they begin at `start`, within the same limit."""
    start, size = _count(start, what), _count(size, what)
    return _within(start + size, bits, what, f"{start} + {size}")


def partition(n: int, parts: int) -> list[range]:
    """Split `range(n)` into consecutive ranges whose lengths differ by one at most.

    Args:
        n: The number of items.
        parts: The number of ranges. With more parts than items, the last ones are empty.

    Examples:
        >>> partition(7, 3)
        [range(0, 3), range(3, 5), range(5, 7)]
    """
    n, parts = _count(n, "partition, n"), _count(parts, "partition, parts", minimum=1)
    size, longer = divmod(n, parts)
    edges = (part * size + min(part, longer) for part in range(parts + 1))
    return [range(start, stop) for start, stop in pairwise(edges)]


def checked_cast(array: ArrayLike, dtype: DTypeLike, *, what: str = "array") -> NDArray[Any]:
    """Convert an array, refusing any value that would wrap, truncate or overflow.

    A float may be rounded to a narrower float. Every other value must survive exactly.

    Args:
        array: Numbers, in an array or a list.
        dtype: The NumPy type to convert to.
        what: What an error calls the array.

    Examples:
        >>> checked_cast([3.0, 255], "uint8").tolist()
        [3, 255]
    """
    source, target = np.asarray(array), np.dtype(dtype)
    if source.dtype.kind == "f" and isinstance(array, Sequence):
        # NumPy rounds large integers when it makes floats of a mixed list, so each is judged alone.
        source = np.asarray(array, dtype=object)
    if source.dtype.kind not in "biufO" or target.kind not in "biuf":
        first_values = source.ravel()[:3]
        raise codes.CAST_TYPE.refusal(
            place=what,
            problem=f"{quoted(first_values)} cannot be cast from {source.dtype} to {target}.",
            remedy="Pass numbers.",
            value=first_values,
        )
    if source.dtype == target:
        return source
    lost = _lost_in_cast(source, target)
    if lost.any():
        first = np.unravel_index(int(np.argmax(lost)), source.shape)
        place = what
        if source.ndim > 0:
            place += str([int(i) for i in first])
        raise codes.CAST_LOSES_VALUE.refusal(
            place=place,
            problem=f"{quoted(source[first])} does not fit {target} "
            f"({int(lost.sum())} of {source.size} values do not).",
            remedy="Correct the value, or use a type that holds it.",
            value=source[first],
        )
    return source.astype(target)


def _lost_in_cast(source: NDArray[Any], target: np.dtype[Any]) -> NDArray[np.bool_]:
    with np.errstate(all="ignore"):
        if source.dtype.kind == "O":
            return _objects_lost(source, target)
        if source.dtype.kind == "b":
            return np.zeros(source.shape, dtype=bool)
        if target.kind == "b":
            return (source != 0) & (source != 1)
        if target.kind == "f":
            cast = source.astype(target)
            if source.dtype.kind == "f":
                return np.isinf(cast) & np.isfinite(source)
            # An integer survives if it comes back from the float unchanged.
            return _lost_in_cast(cast, source.dtype) | (cast.astype(source.dtype) != source)
        low, high = np.iinfo(target).min, np.iinfo(target).max
        if source.dtype.kind == "f":
            # high + 1 is a power of two, so a float holds it exactly; high itself may round up.
            wide = source.astype(np.promote_types(source.dtype, np.float64), copy=False)
            return ~((wide >= float(low)) & (wide < float(high + 1)) & (np.trunc(wide) == wide))
        # The bounds are compared in the source's type, in which nothing is rounded.
        own, scalar = np.iinfo(source.dtype), source.dtype.type
        return (source < scalar(max(low, own.min))) | (source > scalar(min(high, own.max)))


def _objects_lost(source: NDArray[Any], target: np.dtype[Any]) -> NDArray[np.bool_]:
    floats = np.array([type(value) is float for value in source.flat], bool).reshape(source.shape)
    lost = np.empty(source.shape, dtype=bool)
    lost[floats] = _lost_in_cast(source[floats].astype(np.float64), target)
    lost[~floats] = [_object_is_lost(value, target) for value in source[~floats]]
    return lost


def _object_is_lost(value: object, target: np.dtype[Any]) -> bool:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        # No NumPy integer holds it, but a float may.
        if target.kind != "f" or value.bit_length() > 1023:
            return True
        return float(target.type(value)) != value
    plain = np.asarray(value)
    is_number = plain.ndim == 0 and plain.dtype.kind in "biuf"
    return not is_number or bool(_lost_in_cast(plain, target))


def _count(value: Any, what: str, minimum: int = 0) -> int:
    if is_integer(value) and value >= minimum:
        return operator.index(value)
    finding = codes.BAD_COUNT(
        place=what,
        problem=f"{quoted(value)} is not a valid count.",
        remedy=f"Give a whole number of at least {minimum}.",
        value=value,
    )
    if is_integer(value):
        raise BadValueError(finding)
    raise BadTypeError(finding)


def _within(result: int, bits: int, what: str, formula: str) -> int:
    bits = _count(bits, "bits", minimum=1)
    if result.bit_length() >= bits:
        raise codes.TOO_LARGE.refusal(
            place=what,
            problem=f"{formula} is {quoted(result)}, "
            f"which passes the signed {bits}-bit limit of {quoted(2 ** (bits - 1) - 1)}.",
            remedy="Split or shrink the data.",
            value=result,
        )
    return result
