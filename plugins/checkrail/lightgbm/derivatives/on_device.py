"""Stream an objective's chunks through a torch device. LightGBM takes only host memory back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.lightgbm import codes
from checkrail.lightgbm.derivatives.evaluation import Chunk, Evaluation, GroupSizes
from checkrail.lightgbm.derivatives.on_threads import run_on_threads
from checkrail.lightgbm.inputs.labels import blocks


def check_device(name: str, options: Options) -> None:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError, ValueError):
        options.refuse(
            "device",
            name,
            problem=f"{quoted(name)} is no torch device.",
            remedy="Give cuda, cuda:1 or cpu.",
        )
        return
    if device.type == "cuda" and not 0 <= (device.index or 0) < torch.cuda.device_count():
        options.refuse(
            "device",
            name,
            problem=f"{quoted(name)} is not among the {torch.cuda.device_count()} CUDA devices "
            "that torch finds.",
            remedy="Install a CUDA build of torch and a driver, or leave out device to use NumPy.",
        )
    elif device.type != "cuda":
        # CUDA is not tried, as a process that has started it cannot fork.
        try:
            torch.ones(1, device=device).cpu()
        except (AssertionError, ImportError, RuntimeError):
            options.refuse(
                "device",
                name,
                problem=f"{quoted(name)} cannot compute in this torch.",
                remedy="Install a build of torch for it, or leave out device to use NumPy.",
            )


def run_on_device(
    evaluation: Evaluation,
    name: str,
    chunk_rows: int,
    chunks_of: Callable[[int], Sequence[Chunk]],
    threads: int,
) -> int:
    """Evaluate all chunks, halving their size until they fit. Returns that size."""
    device = torch.device(name)
    if device.type == "cuda" and device.index is None:
        # Streams are cached by device, and the current one may be another in the next round.
        device = torch.device("cuda", torch.cuda.current_device())
    while True:
        try:
            _stream(evaluation, device, chunks_of(chunk_rows), threads)
            return chunk_rows
        except torch.cuda.OutOfMemoryError as cause:
            reason = str(cause)
        # Outside the handler, whose traceback keeps the failed chunk's tensors alive.
        torch.cuda.empty_cache()
        chunk_rows = min(chunk_rows, len(evaluation.labels)) // 2
        if chunk_rows == 0:
            raise codes.DEVICE_MEMORY.refusal(
                place=name,
                problem=f"It has no room for the smallest chunk ({reason}).",
                remedy="Leave out device to use NumPy.",
                value=reason,
            )


def _stream(
    evaluation: Evaluation, device: torch.device, chunks: Sequence[Chunk], threads: int
) -> None:
    """While the device works on a chunk, the host stores the one before and loads the next."""
    longest = max(rows.stop - rows.start for rows, _ in chunks)
    sets = [_Buffers(evaluation, device, longest, threads) for _ in chunks[:2]]
    for number, (rows, groups) in enumerate(chunks):
        sets[number % 2].start(rows, groups)
        if number:
            sets[(number - 1) % 2].finish()
    sets[(len(chunks) - 1) % 2].finish()


class _Buffers:
    """One class-major block each way: scores and labels in, gradients and Hessians out."""

    def __init__(
        self, evaluation: Evaluation, device: torch.device, rows: int, threads: int
    ) -> None:
        self._evaluation, self._threads = evaluation, threads
        self._copier = _CudaCopier(device) if device.type == "cuda" else _Copier(device)
        self._outputs = evaluation.scores.size // len(evaluation.scores)
        precision = torch.float64 if evaluation.precision is np.float64 else torch.float32
        pinned = partial(torch.empty, pin_memory=device.type == "cuda")
        self._inbox = pinned((self._outputs + 1) * rows, dtype=precision)
        self._outbox = pinned(2 * self._outputs * rows, dtype=torch.float32)

    def start(self, rows: slice, groups: GroupSizes | None) -> None:
        evaluation, outputs, count = self._evaluation, self._outputs, rows.stop - rows.start
        self._rows = rows
        self._results = self._outbox[: 2 * outputs * count].view(2, outputs, count)
        sent = self._inbox[: (outputs + 1) * count].view(outputs + 1, count)

        def load(within: slice, part: slice) -> None:
            sent.numpy()[:-1, within] = evaluation.scores[part].T
            sent.numpy()[-1, within] = evaluation.labels_of(part)

        self._on_host(load)
        on_device = self._copier.send(sent)
        scores = on_device[0] if evaluation.scores.ndim == 1 else on_device[:-1].T
        results = evaluation.evaluate(rows, scores, on_device[-1], groups)
        for on_host, result in zip(self._results, results, strict=True):
            self._copier.fetch(result.detach().reshape(count, outputs).T, on_host)

    def finish(self) -> None:
        def store(within: slice, part: slice) -> None:
            shape = self._evaluation.gradient[part].shape
            results = self._results.numpy()[:, :, within]
            self._evaluation.store(part, *(result.T.reshape(shape) for result in results))

        self._copier.wait()
        self._on_host(store)

    def _on_host(self, work: Callable[[slice, slice], None]) -> None:
        """`work` gets each block's rows, counted within the chunk and within the Dataset."""
        first = self._rows.start
        run_on_threads(
            lambda rows, _: work(rows, slice(first + rows.start, first + rows.stop)),
            [(rows, None) for rows in blocks(self._rows.stop - first)],
            self._threads,
        )


class _Copier:
    """Blocking copies, which are right on any device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def send(self, values: Tensor) -> Tensor:
        return values.to(self.device)

    def fetch(self, values: Tensor, on_host: Tensor) -> None:
        on_host.copy_(values)

    def wait(self) -> None:
        """Return once everything that was fetched is on the host."""


class _CudaCopier(_Copier):
    """Copies on streams of their own, which overlap the arithmetic on the current one.

    `record_stream` keeps torch from reusing a tensor's memory while another stream reads it.
    """

    def send(self, values: Tensor) -> Tensor:
        upload, compute = _side_streams(self.device)[0], torch.cuda.current_stream(self.device)
        with torch.cuda.stream(upload):
            on_device = values.to(self.device, non_blocking=True)
        compute.wait_stream(upload)
        on_device.record_stream(compute)
        return on_device

    def fetch(self, values: Tensor, on_host: Tensor) -> None:
        download = _side_streams(self.device)[1]
        values = values.to(self.device, on_host.dtype).contiguous()
        download.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(download):
            on_host.copy_(values, non_blocking=True)
        values.record_stream(download)
        self._fetched = download.record_event()

    def wait(self) -> None:
        self._fetched.synchronize()


@cache
def _side_streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """For uploads and downloads. They are kept, as torch caches memory for each stream apart."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)
