"""The validation sets among the arguments of `fit`.

They come as `eval_set` or, from LightGBM 4.7, as `eval_X` and `eval_y`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from checkrail.lightgbm.inputs.frames import Features

FitArguments = dict[str, Any]
EvalSet = tuple[Features, Any]


def get_eval_sets(arguments: FitArguments) -> list[EvalSet]:
    """The features and labels of each validation set, however they were passed."""
    pairs = arguments.get("eval_set")
    if isinstance(pairs, tuple):
        return [pairs]
    if pairs is not None:
        return list(pairs)
    features, labels = arguments.get("eval_X"), arguments.get("eval_y")
    if features is None or labels is None:
        return []
    if not (isinstance(features, tuple) or isinstance(labels, tuple)):
        return [(features, labels)]
    if type(features) is not type(labels) or len(features) != len(labels):
        # LightGBM refuses these itself.
        return []
    return list(zip(features, labels, strict=True))


def set_eval_sets(arguments: FitArguments, pairs: Sequence[EvalSet]) -> None:
    """Replace the validation sets, in the form in which they were passed."""
    if arguments.get("eval_set") is not None:
        arguments["eval_set"] = list(pairs)
    elif pairs:
        arguments["eval_X"] = tuple(features for features, _ in pairs)
        arguments["eval_y"] = tuple(labels for _, labels in pairs)


def entry_for_set(arguments: FitArguments, key: str, number: int) -> Any:
    """One set's entry in `eval_names` and the like: a dict, or a list that may be short."""
    entries = arguments.get(key)
    if isinstance(entries, dict):
        return entries.get(number)
    if entries and number < len(entries):
        return entries[number]
    return None


def detach_training_set(
    X: Features, y: ArrayLike, weights: ArrayLike | None, arguments: FitArguments
) -> None:
    """Have LightGBM evaluate the training rows as a validation set, still named "training".

    It knows the training set by the identity of X and y, so a copy of the labels is enough.
    """
    pairs = get_eval_sets(arguments)
    is_training = [features is X and labels is y for features, labels in pairs]
    if not any(is_training):
        return
    if weights is None:
        weights = arguments.get("sample_weight")

    names, eval_weights, init_scores = [], [], []
    for number in range(len(pairs)):
        if is_training[number]:
            pairs[number] = (X, np.array(y))
            default_name = "training"
            eval_weights.append(weights)
            init_scores.append(arguments.get("init_score"))
        else:
            default_name = f"valid_{number}"
            eval_weights.append(entry_for_set(arguments, "eval_sample_weight", number))
            init_scores.append(entry_for_set(arguments, "eval_init_score", number))
        name = entry_for_set(arguments, "eval_names", number)
        names.append(default_name if name is None else name)
    set_eval_sets(arguments, pairs)
    arguments.update(eval_names=names, eval_sample_weight=eval_weights, eval_init_score=init_scores)
