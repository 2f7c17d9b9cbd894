"""Stream an objective's chunks through a torch device. LightGBM takes only host memory back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import error
from checkrail.core.options import Options
from checkrail.lightgbm.derivatives.evaluation import Chunk, Evaluation


def check_device(name: Any, options: Options) -> None:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        options.refuse("device", name, "is no torch device", "Give cuda, cuda:1 or cpu.")
        return
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        problem = f"is not among the {torch.cuda.device_count()} CUDA devices that torch finds"
        remedy = "Install a CUDA build of torch and a driver, or leave out device to use NumPy."
        options.refuse("device", name, problem, remedy)


def run_on_device(
    evaluation: Evaluation, name: str, chunk_rows: int, chunks_of: Callable[[int], Sequence[Chunk]]
) -> int:
    """Evaluate all chunks, halving their size until they fit. Returns that size."""
    while True:
        try:
            _stream(evaluation, torch.device(name), chunks_of(chunk_rows))
            return chunk_rows
        except torch.cuda.OutOfMemoryError as cause:
            reason = str(cause)
        # Outside the handler, whose traceback keeps the failed chunk's tensors alive.
        torch.cuda.empty_cache()
        if (chunk_rows := min(chunk_rows, len(evaluation.labels)) // 2) == 0:
            problem, remedy = "has no room for the smallest chunk", "Leave out device to use NumPy."
            raise CheckrailError(error("device-memory", name, reason, problem, remedy))


def _stream(evaluation: Evaluation, device: torch.device, chunks: Sequence[Chunk]) -> None:
    outputs, pinned = evaluation.scores.size // len(evaluation.scores), device.type == "cuda"
    longest = max(rows.stop - rows.start for rows, _ in chunks)
    # One class-major block each way: scores and labels in, gradients and Hessians out.
    inbox, outbox = (
        torch.empty(lines * longest, dtype=torch.float32, pin_memory=pinned)
        for lines in (outputs + 1, 2 * outputs)
    )
    for rows, groups in chunks:
        count = rows.stop - rows.start
        sent = inbox[: (outputs + 1) * count].view(outputs + 1, count)
        sent.numpy()[:-1] = evaluation.scores[rows].T
        sent.numpy()[-1] = evaluation.labels_of(rows)
        there = sent.to(device, non_blocking=True)
        scores = there[0] if evaluation.scores.ndim == 1 else there[:-1].T
        results = outbox[: 2 * outputs * count].view(2, outputs, count)
        for home, result in zip(
            results, evaluation.evaluate(rows, scores, there[-1], groups), strict=True
        ):
            home.copy_(result.detach().reshape(count, outputs).T, non_blocking=True)
        if pinned:
            torch.cuda.current_stream(device).synchronize()
        evaluation.store(
            rows, *(part.T.reshape(evaluation.gradient[rows].shape) for part in results.numpy())
        )
