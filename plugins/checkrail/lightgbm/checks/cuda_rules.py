"""Where LightGBM overruns a buffer or an integer, read from its 4.3.0 and 4.7.0 sources.

None of this has been run on a GPU; docs/lightgbm.md gives the evidence.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from checkrail.core.findings import VALUE, Finding, error, info, warning

MAX_BINS = 256

_INT32 = 2**31
_THREADS_PER_BLOCK = 504
_ROWS_PER_THREAD = 400
_MAX_GRID = 65535
_BINS_PER_PARTITION = 6144


@dataclass(frozen=True)
class Run:
    """What the rules need to know of a training run."""

    rows: int
    bins: Mapping[str, int]
    """For each feature that LightGBM uses, in order."""

    categories: Mapping[str, Sequence[int]] = field(default_factory=dict)
    outputs: int = 1
    rounds: int = 100
    learning_rate: float = 0.1
    leaves: int = 31
    max_depth: int = -1
    bagged_share: float = 1.0
    goss: bool = False
    quantized: bool = False
    bundled: bool = True
    double_precision: bool = False
    binned_for_cpu: bool = False
    card_bytes: int | None = None


def any_device(rows: int, outputs: int, custom: bool) -> Iterator[Finding]:
    if rows * outputs > _INT32:
        # Only handing scores to Python uses the 32-bit index.
        level = error if custom else warning
        problem = f"is {VALUE}, past the 2^31 scores that a custom objective or metric can be given"
        remedy = f"Train on at most {_INT32 // outputs:,} rows for each machine."
        yield level("scores-overflow", "rows x classes", rows * outputs, problem, remedy)


def on_cuda(run: Run) -> Iterator[Finding]:
    yield from _features(run)
    yield from _sizes(run)
    if run.goss:
        # GOSS begins after 1 / learning_rate rounds.
        level = error if run.rounds > int(1 / run.learning_rate) else warning
        problem = "copies its sample into a CUDA buffer that is never allocated"
        yield level("cuda-goss", "data_sample_strategy", "goss", problem, "Use bagging.")
    if run.binned_for_cpu:
        problem = "has no CUDA copy of its columns, as it was constructed for another device"
        remedy = "Make the Dataset again, with device=cuda in its params."
        yield error("cuda-dataset-device", "the Dataset", "cpu", problem, remedy)
    if 0 < run.max_depth < run.leaves - 1:
        problem, remedy = "is ignored on CUDA", "Limit trees with num_leaves."
        yield warning("cuda-max-depth", "max_depth", run.max_depth, problem, remedy)


def _features(run: Run) -> Iterator[Finding]:
    for name, bins in run.bins.items():
        if bins > MAX_BINS:
            problem = (
                f"has {VALUE} bins, and CUDA's split finder overruns its buffers past {MAX_BINS}"
            )
            remedy = "Set max_bin to 255 or less."
            if name in run.categories:
                remedy = "max_bin does not cap categories: set max_categories to 255 or less."
            yield error("cuda-too-many-bins", f"feature {name}", bins, problem, remedy)
    largest = {name: max(values) for name, values in run.categories.items()}
    top = max(largest, key=largest.__getitem__, default=None)
    if top is not None and largest[top] > 0 and largest[top] % 32 == 0:
        problem = f"has {VALUE} as its top category: at a multiple of 32, CUDA's bitset is short"
        remedy = "Give that category the next free number."
        yield warning("cuda-category-bitset", f"feature {top}", largest[top], problem, remedy)


def _sizes(run: Run) -> Iterator[Finding]:
    columns = _widest_partition(run)
    # Bundling sparse features leaves fewer columns than are counted here.
    likely = warning if run.bundled else error
    if columns > _THREADS_PER_BLOCK:
        problem = f"fill a partition with {VALUE} columns; CUDA crashes past {_THREADS_PER_BLOCK}"
        remedy = "Use fewer low-cardinality features, or device=cpu."
        yield likely("cuda-too-many-columns", "features with few bins", columns, problem, remedy)
    elif columns:
        limit = _MAX_GRID * _ROWS_PER_THREAD * (_THREADS_PER_BLOCK // columns)
        if (rows := int(run.rows * run.bagged_share)) > limit:
            problem = (
                f"number {VALUE}, but CUDA's grid can cover only {limit:,} with these features"
            )
            remedy = f"Set bagging_freq to 1 and bagging_fraction below {limit / run.rows:.3f}."
            yield likely("cuda-too-many-rows", "the rows of one tree", rows, problem, remedy)
    if run.quantized and (cells := run.rows * len(run.bins)) >= _INT32:
        problem, remedy = (
            f"is {VALUE}, which overflows the quantized kernels' index",
            "Turn off use_quantized_grad.",
        )
        yield likely("cuda-quantized-overflow", "rows x columns", cells, problem, remedy)
    histogram = 2 * sum(run.bins.values()) * run.leaves
    if histogram >= _INT32:
        problem, remedy = (
            f"is {VALUE}, which overflows the histogram's size",
            "Lower num_leaves or max_bin.",
        )
        yield error("cuda-histogram-overflow", "2 x bins x leaves", histogram, problem, remedy)

    # Bins by row and by column; scores and both derivatives; row indices; histograms.
    width = 1 if max(run.bins.values(), default=0) <= MAX_BINS else 2
    needed = run.rows * (2 * width * len(run.bins) + 16 * run.outputs + 18) + 8 * histogram
    estimate = round(needed / 2**30, 2)
    if run.card_bytes is not None and needed > run.card_bytes:
        problem = f"has {run.card_bytes / 2**30:.1f} GiB, but needs at least {VALUE} GiB"
        yield warning("cuda-memory", "the GPU", estimate, problem, "Use fewer rows or features.")
    else:
        yield info(
            "cuda-memory",
            "the GPU",
            estimate,
            f"needs at least {VALUE} GiB",
            "This is an estimate.",
        )


def _widest_partition(run: Run) -> int:
    room = _BINS_PER_PARTITION // (2 if run.double_precision else 1)
    widest = columns = used = 0
    for bins in run.bins.values():
        columns, used = (columns + 1, used + bins) if used + bins <= room else (1, bins)
        widest = max(widest, columns)
    return widest
