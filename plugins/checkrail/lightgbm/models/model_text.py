"""Edits of a model's text. LightGBM has no calls for these."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
from lightgbm import Booster
from numpy.typing import NDArray

from checkrail.core.errors import CheckrailError
from checkrail.lightgbm import codes
from checkrail.lightgbm.models.links import Link
from checkrail.lightgbm.models.record import ALIAS, KEY, Record, encode

CATEGORY_LISTS = "\npandas_categorical:"


def with_link(text: str, link: Link) -> str:
    """The header's objective sets the link. Other programs read it from the parameters."""
    if link.built_in is None:
        return text
    line = f"objective={link.built_in}"
    if link.outputs > 1:
        line += f" num_class:{link.outputs}"
    if link.name == "logit":
        line += " sigmoid:1"
    # The line goes before the features' names, in place of any that is there.
    text = edit(text, r"^(?:objective=.*\n)?(?=(?:average_output\n)?feature_names=)", f"{line}\n")
    return edit(text, r"^\[objective: .*\]$", f"[objective: {link.marker}]")


def with_record(text: str, record: Record) -> str:
    return edit(text, rf"^\[{KEY}: .*\]$", f"[{KEY}: {encode(record)}]")


def rescaled(text: str, scale: float, bias: Sequence[float]) -> str:
    """The model whose raw scores are `scale * score + bias`, with a bias for each output."""
    head, separator, rest = text.partition("\nTree=0\n")
    trees, end, tail = rest.partition("\nend of trees\n")
    # A forest's score is the mean of its rounds, so there each round takes the bias.
    is_forest = "\naverage_output\n" in head
    edited = []
    for number, tree in enumerate(trees.split("\nTree=")):
        shift = 0.0
        if is_forest or number < len(bias):
            shift = bias[number % len(bias)]
        edited.append(_rescaled_tree(tree, scale, shift))
    trees = "\nTree=".join(edited)
    # The sizes no longer hold, and LightGBM can do without them.
    return edit(head, r"^tree_sizes=.*$", "") + separator + trees + end + tail


def _rescaled_tree(tree: str, scale: float, shift: float) -> str:
    def rescaled_line(line: re.Match[str]) -> str:
        key, values = line.groups()
        # A linear leaf's coefficients are scaled, but not shifted.
        added = 0.0 if key == "leaf_coeff" else shift
        values = re.sub(r"\S+", lambda value: repr(float(value[0]) * scale + added), values)
        return f"{key}={values}"

    pattern = r"^(leaf_value|internal_value|leaf_const|leaf_coeff)=(.*)$"
    edited, matches = re.subn(pattern, rescaled_line, tree, flags=re.MULTILINE)
    if not matches:
        raise _unknown_layout(pattern)
    return edited


def replace_model(booster: Booster, text: str, record: Record) -> None:
    booster.model_from_string(with_record(text, record))
    booster.params[ALIAS] = encode(record)


def categories_in(bitset: NDArray[np.uint32]) -> NDArray[np.intp]:
    """Those that a categorical split sends left."""
    return np.flatnonzero(np.unpackbits(bitset.view(np.uint8), bitorder="little"))


def edit(text: str, pattern: str, new: str) -> str:
    """Replace the first match, which has to exist."""
    edited, matches = re.subn(pattern, lambda _: new, text, count=1, flags=re.MULTILINE)
    if not matches:
        raise _unknown_layout(pattern)
    return edited


def _unknown_layout(pattern: str) -> CheckrailError:
    return codes.BAD_MODEL.refusal(
        place="the model",
        problem=f"It has no line like {pattern}, so checkrail cannot complete it.",
        remedy="Use a version of LightGBM that checkrail supports.",
    )
