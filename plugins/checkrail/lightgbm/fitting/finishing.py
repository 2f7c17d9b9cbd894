"""Make a model that was trained with a custom objective complete, by editing its text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import count
from typing import Any

from lightgbm import Booster

from checkrail.lightgbm import codes
from checkrail.lightgbm.fitting.record import ALIAS, KEY, Record, encode


class LinkedName(str):
    """An objective's name that also equals the built-in one with the same link function.

    SHAP looks the objective up in a table to learn the link. Whatever trains with the name reads
    its text, and so does not take it for log loss. It is copied and pickled as that plain text.
    """

    link: str

    def __new__(cls, name: str, link: str) -> LinkedName:
        named = super().__new__(cls, name)
        named.link = link
        return named

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.link)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.link)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self.__reduce__()


def link_name(outputs: int) -> str:
    """The built-in objective whose link function turns so many logits into probabilities."""
    return "multiclass" if outputs > 1 else "binary"


def with_link(text: str, outputs: int) -> str:
    """The header's objective sets the link. That of the parameters, which `refit` uses, stays."""
    option = f"num_class:{outputs}" if outputs > 1 else "sigmoid:1"
    line = f"objective={link_name(outputs)} {option}"
    return _edit(text, r"^(?:objective=.*\n)?(?=feature_names=)", f"{line}\n")


def with_record(text: str, record: Record) -> str:
    return _edit(text, rf"^\[{KEY}: .*\]$", f"[{KEY}: {encode(record)}]")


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
    return _edit(head, r"^tree_sizes=.*$", "") + separator + trees + end + tail


def replace_model(booster: Booster, text: str, record: Record) -> None:
    booster.model_from_string(with_record(text, record))
    booster.params[ALIAS] = encode(record)


def finish_model(booster: Booster, record: Record, *, in_place: bool = False) -> None:
    """Set the link function. `in_place` keeps the booster's datasets."""
    outputs = booster.num_model_per_iteration()
    if in_place:
        link = {"objective": link_name(outputs), "num_class": outputs, "sigmoid": 1}
        booster.reset_parameter(link)
    else:
        replace_model(booster, with_link(booster.model_to_string(-1), outputs), record)
    booster.params["objective"] = LinkedName("custom", link_name(outputs))


def _edit(text: str, pattern: str, new: str) -> str:
    edited, matches = re.subn(pattern, lambda _: new, text, count=1, flags=re.MULTILINE)
    return edited if matches else _unknown_layout(pattern)


def _unknown_layout(pattern: str) -> str:
    raise codes.BAD_MODEL.refusal(
        place="the model",
        problem=f"It has no line like {pattern}, so checkrail cannot complete it.",
        remedy="Use a version of LightGBM that checkrail supports.",
    )
