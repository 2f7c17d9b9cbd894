"""Tell a whole model from anything else. LightGBM kills the process on one that was cut short."""

from __future__ import annotations

import json
import re
from itertools import accumulate
from pathlib import Path

from checkrail.core.io.files import reading
from checkrail.core.io.outputs import FileKind
from checkrail.lightgbm import codes
from checkrail.lightgbm.models.record import record_in

MODEL_FILE = FileKind.starting_with("a LightGBM model", b"tree\nversion=", b"tree\r\nversion=")

_START = "tree\nversion="
_CATEGORIES = "pandas_categorical:"


def read_model_text(path: Path) -> str:
    """The text of a model file, if it is whole."""
    with reading(path), path.open(encoding="utf-8", errors="surrogateescape") as file:
        text = file.read(len(_START))
        if text == _START:
            text += file.read()
        require_whole(text, path)
        # A cut can split a character, so bad UTF-8 is refused only in a file that is whole.
        return text.encode(errors="surrogateescape").decode()


def require_whole(text: str, place: object) -> None:
    if not _START.startswith(text[: len(_START)]):
        raise codes.BAD_MODEL.refusal(
            place=place,
            problem="It is not a LightGBM model.",
            remedy="Give a file that training or save_model wrote.",
        )
    if not _has_its_end(text):
        raise codes.BAD_MODEL.refusal(
            place=place,
            problem=f"The model is cut short after {len(text):,} characters.",
            remedy="Copy or save it again.",
            value=len(text),
        )
    if not _has_trees_in_place(text):
        raise codes.BAD_MODEL.refusal(
            place=place,
            problem="Its trees are not where its line `tree_sizes` says.",
            remedy="Copy or save it again. If you edited a tree, delete that line.",
        )


def _has_trees_in_place(text: str) -> bool:
    # LightGBM jumps to each tree by these sizes, without a check that the text is that long:
    # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/boosting/gbdt_model_text.cpp
    first = text.find("\nTree=") + 1
    line = re.search(r"^tree_sizes=([0-9 ]*)$", text[:first], re.MULTILINE)
    if line is None:
        return True
    sizes = [int(size[:19]) for size in line[1].split()]
    starts = list(accumulate(sizes, initial=first))[:-1]
    return all(text.startswith("Tree=", start) for start in starts)


def _has_its_end(text: str) -> bool:
    _, found, rest = text.rpartition("\nend of parameters")
    rest = rest.strip()
    if not found:
        return False
    if not rest:
        # LightGBM's command line ends a model here. Python, and so checkrail, adds one more line.
        return not record_in(text)
    try:
        json.loads(rest.removeprefix(_CATEGORIES))
    except ValueError:
        return False
    return True
