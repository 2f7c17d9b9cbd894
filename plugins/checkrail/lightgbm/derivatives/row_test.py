"""Find out, on a sample, whether an objective gives the same for a row in any chunk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checkrail.core.errors import CheckrailError
from checkrail.lightgbm import codes
from checkrail.lightgbm.derivatives.evaluation import Chunk, Evaluation

_SAMPLE_ROWS = 300
_SAMPLE_GROUPS = 9


def require_row_wise(
    whole: Evaluation,
    groups: NDArray[Any] | None,
    run: Callable[[Evaluation, Sequence[Chunk]], None],
) -> None:
    """Evaluate a sample at once and in two unlike parts. `groups` are never cut."""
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
    remedy = (
        f"Compute what depends on all rows beforehand, or set chunk_rows to {len(whole.labels)} "
        "to keep them together. If it is random on purpose, set assume_row_wise."
    )

    def results(scores: NDArray[Any], chunks: Sequence[Chunk]) -> NDArray[Any]:
        both = np.empty((2, *scores.shape), np.float32)
        sample = {"scores": scores, "labels": whole.labels[rows], "weights": weights}
        run(replace(whole, **sample, gradient=both[0], hessian=both[1], dataset=None), chunks)
        return both

    # All scores are equal in the first round, which would hide a statistic of them.
    noise = np.random.default_rng(0).random(whole.scores[rows].shape)
    for scores in (whole.scores[rows] + noise, whole.scores[rows]):
        try:
            at_once, apart = results(scores, [(slice(0, len(rows)), sizes)]), results(scores, parts)
        except CheckrailError:
            # The real evaluation will meet this too if it matters, and name the real row.
            continue
        except Exception as cause:
            reason = f"{type(cause).__name__}: {cause}"
            raise codes.NOT_ROW_WISE.refusal(
                place="the objective",
                problem=f"It fails on a part of the rows ({reason}).",
                remedy=remedy,
                value=reason,
            ) from cause
        if not np.allclose(at_once, apart, rtol=1e-4, atol=1e-6 * np.abs(at_once).max()):
            gap = float(f"{np.abs(at_once - apart).max():.2g}")
            raise codes.NOT_ROW_WISE.refusal(
                place="the objective",
                problem=f"A row's result changes by {gap} with the rows beside it, "
                "so chunks would alter the model.",
                remedy=remedy,
                value=gap,
            )
        return


def _sample(whole: Evaluation) -> NDArray[Any]:
    """Sorted by label, and with the extremes, so that a rare class makes the parts differ."""
    spread = np.linspace(0, len(whole.labels) - 1, _SAMPLE_ROWS).astype(np.intp)
    columns = [whole.labels] if whole.weights is None else [whole.labels, whole.weights]
    extremes = [find(column) for column in columns for find in (np.argmin, np.argmax)]
    rows = np.unique([*spread, *extremes])
    return rows[np.argsort(whole.labels[rows], kind="stable")]
