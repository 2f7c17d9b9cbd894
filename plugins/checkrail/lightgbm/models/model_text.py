"""Edits of a model's text. LightGBM has no calls for these."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import count

import numpy as np
from lightgbm import Booster
from numpy.typing import NDArray

from checkrail.lightgbm import codes
from checkrail.lightgbm.models.links import Link
from checkrail.lightgbm.models.record import ALIAS, KEY, Record, encode

CATEGORY_LISTS = "\npandas_categorical:"


def with_link(text: str, link: Link) -> str:
    """The header's objective sets the link. Other programs read it from the parameters."""
    if link.built_in is None:
        return text
    options = [f"num_class:{link.outputs}"] if link.outputs > 1 else []
    options += ["sigmoid:1"] if link.name == "logit" else []
    line = " ".join([f"objective={link.built_in}", *options])
    text = edit(text, r"^(?:objective=.*\n)?(?=(?:average_output\n)?feature_names=)", f"{line}\n")
    return edit(text, r"^\[objective: .*\]$", f"[objective: {link.marker}]")


def with_record(text: str, record: Record) -> str:
    return edit(text, rf"^\[{KEY}: .*\]$", f"[{KEY}: {encode(record)}]")


def rescaled(text: str, scale: float, bias: Sequence[float]) -> str:
    """The model whose raw scores are `scale * score + bias`, with a bias for each output."""
    head, separator, rest = text.partition("\nTree=0\n")
    trees, end, tail = rest.partition("\nend of trees\n")
    # A forest's score is the mean of its rounds, so there each round takes the bias.
    averaged, numbers = "\naverage_output\n" in head, count()

    def tree(lines: str) -> str:
        number = next(numbers)
        shift = bias[number % len(bias)] if averaged or number < len(bias) else 0.0

        def values(line: re.Match[str]) -> str:
            added = 0.0 if line[1] == "leaf_coeff" else shift
            return (
                line[1] + "=" + re.sub(r"\S+", lambda n: repr(float(n[0]) * scale + added), line[2])
            )

        pattern = r"^(leaf_value|internal_value|leaf_const|leaf_coeff)=(.*)$"
        edited, matches = re.subn(pattern, values, lines, flags=re.MULTILINE)
        return edited if matches else _unknown_layout(pattern)

    trees = "\nTree=".join(map(tree, trees.split("\nTree=")))
    # The sizes no longer hold, and LightGBM can do without them.
    return edit(head, r"^tree_sizes=.*$", "") + separator + trees + end + tail


def replace_model(booster: Booster, text: str, record: Record) -> None:
    booster.model_from_string(with_record(text, record))
    booster.params[ALIAS] = encode(record)


def categories_in(bitset: NDArray[np.uint32]) -> NDArray[np.intp]:
    """Those that a categorical split sends left."""
    return np.flatnonzero(np.unpackbits(bitset.view(np.uint8), bitorder="little"))


def edit(text: str, pattern: str, new: str) -> str:
    edited, matches = re.subn(pattern, lambda _: new, text, count=1, flags=re.MULTILINE)
    return edited if matches else _unknown_layout(pattern)


def _unknown_layout(pattern: str) -> str:
    raise codes.BAD_MODEL.refusal(
        place="the model",
        problem=f"It has no line like {pattern}, so checkrail cannot complete it.",
        remedy="Use a version of LightGBM that checkrail supports.",
    )
