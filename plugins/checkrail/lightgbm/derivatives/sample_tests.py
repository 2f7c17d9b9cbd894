"""Find out, on a sample, whether an objective takes chunks, float32 and weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from checkrail.core.errors import CheckrailError
from checkrail.lightgbm.derivatives.captured import held_values, scratch_copy, state_of
from checkrail.lightgbm.derivatives.evaluation import Chunk, Evaluation, Precision, RowFunction
from checkrail.lightgbm.derivatives.fobj import Fobj, Rows

_SAMPLE_ROWS = 300
_SAMPLE_GROUPS = 9


def obstacle_to_chunks(
    whole: Evaluation,
    groups: np.ndarray | None,
    run: Callable[[Evaluation, Sequence[Chunk]], None],
) -> str | None:
    """Why the function cannot take chunks, or None if it can.

    A sample is evaluated at once and in two unlike parts. `groups` are never cut.
    """
    if groups is None:
        rows, sizes = _sample(whole), None
        cut = max(1, len(rows) // 3)
        parts: list[Chunk] = [(slice(0, cut), None), (slice(cut, len(rows)), None)]
    else:
        sizes = groups[:_SAMPLE_GROUPS]
        rows, first = np.arange(sizes.sum()), max(1, len(sizes) // 3)
        cut = int(sizes[:first].sum())
        parts = [(slice(0, cut), sizes[:first]), (slice(cut, len(rows)), sizes[first:])]
    weights = None if whole.weights is None else whole.weights[rows]
    function = scratch_copy(whole.function)
    state = state_of(function)

    def results(scores: np.ndarray, chunks: Sequence[Chunk]) -> np.ndarray:
        both = np.empty((2, *scores.shape), np.float32)
        sample = Evaluation(function, scores, whole.labels[rows], weights, whole.classes, *both)
        run(replace(sample, precision=whole.precision), chunks)
        return both

    # All scores are equal in the first round, which would hide a statistic of them.
    noise = np.random.default_rng(0).random(whole.scores[rows].shape)
    for scores in (whole.scores[rows] + noise, whole.scores[rows]):
        try:
            at_once = results(scores, [(slice(0, len(rows)), sizes)])
            apart = results(scores, parts)
        except CheckrailError:
            continue
        except Exception as cause:
            return f"it fails on a part of the rows ({type(cause).__name__}: {cause})"
        if not np.allclose(at_once, apart, rtol=1e-4, atol=1e-6 * np.abs(at_once).max()):
            gap = np.abs(at_once - apart).max()
            return f"a row's result changes by {gap:.2g} with the rows beside it"
        if state_of(function) != state:
            return "it counts its calls"
        return None
    # The real evaluation will meet that fault too if it matters, and name the real row.
    return None


def needed_precision(whole: Evaluation) -> Precision:
    """float32 is faster, but turns derivatives by finite differences into noise."""
    rows = _sample(whole)
    scores = whole.scores[rows] + np.random.default_rng(0).random(whole.scores[rows].shape)

    def results(precision: Precision) -> np.ndarray:
        function: RowFunction = scratch_copy(whole.function)
        with np.errstate(all="ignore"):
            return np.array(
                function(scores.astype(precision), whole.labels[rows].astype(precision))
            )

    # A function that fails here is left for the real evaluation to explain.
    with suppress(Exception):
        for single, double in zip(results(np.float32), results(np.float64), strict=True):
            if np.abs(single - double).sum() > 1e-3 * np.abs(double).sum():
                return np.float64
    return np.float32


def applies_weights(
    function: Fobj, weights: np.ndarray, whole: Evaluation, groups: np.ndarray | None
) -> bool:
    """Whether a function of a Dataset reads its weights, or holds the same ones itself."""
    attributes = getattr(whole.dataset, "__dict__", {})
    on_dataset = [value for name, value in attributes.items() if name != "weight"]
    for value in (*held_values(function), *on_dataset):
        with suppress(TypeError, ValueError):
            if np.shape(value) == weights.shape and np.allclose(value, weights):
                # The labels may happen to equal the weights, and then say nothing.
                return value is not whole.labels

    def follows_weights(rows: np.ndarray | slice, parent: object) -> bool:
        gradients = []
        for factors in (1, np.random.default_rng(0).uniform(2, 3, len(weights[rows]))):
            data = Rows(whole.labels[rows], weights[rows] * factors, groups, parent)
            with np.errstate(all="ignore"):
                gradient = scratch_copy(function).fobj(whole.scores[rows] + 0.1, data)[0]
            gradients.append(np.asarray(gradient))
        return not np.array_equal(gradients[0], gradients[1], equal_nan=True)

    if groups is None:
        with suppress(Exception):
            return follows_weights(_sample(whole), None)
    # It has groups, or fails on a sample.
    with suppress(Exception):
        return follows_weights(slice(None), whole.dataset)
    # The real evaluation will fail too, with the function's own error.
    return True


def _sample(whole: Evaluation) -> np.ndarray:
    """Sorted by label, and with the extremes, so that a rare class makes the parts differ."""
    spread = np.linspace(0, len(whole.labels) - 1, _SAMPLE_ROWS).astype(np.intp)
    extremes = [np.argmin(whole.labels), np.argmax(whole.labels)]
    if whole.weights is not None:
        extremes += [np.argmin(whole.weights), np.argmax(whole.weights)]
    rows = np.unique([*spread, *extremes])
    return rows[np.argsort(whole.labels[rows], kind="stable")]
