"""Patterns such as `manifest_{0..7}.json`, which stand for many files."""

from __future__ import annotations

import math
import os
import re

from braceexpand import braceexpand

from checkrail.core.codes import TOO_LARGE
from checkrail.core.findings import quoted

MAX_PATHS = 100_000

_SHARD = re.compile(r"manifest[^/]*_(\d+)[^/]*\.json")
_PART_OF_FILE = re.compile(r"(?<=.)-sub\d+(?=(\.\w+)?$)")
_RANGE_OR_MARK = re.compile(
    r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\n?\}|(?P<mark>[{},])"
)


def shard_number(path: str) -> int | None:
    """The number that NeMo reads from the name of a tarred source's manifest."""
    found = _SHARD.search(path)
    return None if found is None else int(found[1])


def whole_file(name: str) -> str:
    """Rows that share a file in a tar are called name-sub1.wav, name-sub2.wav and so on."""
    return _PART_OF_FILE.sub("", name)


def in_braces(pattern: str) -> str:
    """NeMo takes any kind of bracket, and `_OP_` and `_CL_`, for a brace."""
    return re.sub(r"[)\]>]|_CL_", "}", re.sub(r"[(\[<]|_OP_", "{", pattern))


def expand_shards(pattern: str) -> list[str]:
    """The paths of `name_{0..7}.json`, unless a file has that very name."""
    if os.path.isfile(pattern):
        return [pattern]
    braced = in_braces(pattern)
    # A range of absurd numbers counts as NaN.
    if not _count(braced) <= MAX_PATHS:
        raise TOO_LARGE.refusal(
            place="a pattern of paths",
            problem=f"{quoted(pattern)} stands for more than {MAX_PATHS:,} files.",
            remedy="Correct its range, or split it among several sources.",
            value=pattern,
        )
    try:
        return list(braceexpand(braced, escape=False))
    except (ValueError, RecursionError):  # A lone brace is just part of a name.
        return [pattern]


def paths_in(given: object) -> list[str]:
    """Every path of a source's key, which may hold patterns, lists and weights."""
    if isinstance(given, dict):
        given = list(given.values())
    if isinstance(given, list):
        return [path for item in given for path in paths_in(item)]
    if isinstance(given, str):
        return expand_shards(given)
    return []


def _count(pattern: str) -> float:
    """Count a pattern's paths without expanding it, which for a vast range would fill memory."""
    # For each open brace: the paths of its finished choices, and those of the present one.
    finished, present = [0.0], [1.0]
    for token in _RANGE_OR_MARK.finditer(pattern):
        if token["mark"] is None:
            first, last = (ord(end) if end.isalpha() else float(end) for end in token.group(1, 2))
            step = max(float(token[3] or 1), 1)
            present[-1] *= abs(last - first) // step + 1
        elif token["mark"] == "{":
            finished.append(0)
            present.append(1)
        elif len(present) > 1 and token["mark"] == ",":
            finished[-1] += present[-1]
            present[-1] = 1
        elif len(present) > 1:
            choices = finished.pop() + present.pop()
            present[-1] *= choices
    return math.prod(map(sum, zip(finished, present, strict=True)))
