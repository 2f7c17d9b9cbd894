"""Where LightGBM 4.3 to 4.7 crashes or goes wrong on a GPU. docs/lightgbm.md has the evidence."""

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
_SPARSE_FROM = 0.25
_L1 = ("regression_l1", "l1", "mean_absolute_error", "mae")


@dataclass(frozen=True)
class Feature:
    name: str
    bins: int
    largest_category: int | None = None
    omits_first_bin: bool = False
    """LightGBM stores nothing for one bin, as a rule that of zero. Whether that is bin 0."""

    density: float = 1.0
    """The share of rows in any other bin."""

    negative_with_nan: bool = False


@dataclass(frozen=True)
class Table:
    rows: int
    features: Sequence[Feature]
    columns: int
    """After bundling."""

    fullest_row: int
    """The most values that a row stores."""


@dataclass(frozen=True)
class Run:
    """What the rules need to know of a training run."""

    table: Table
    objective: str = "regression"
    metrics: Sequence[str] = ()
    ignored: Mapping[str, object] = field(default_factory=dict)
    """Parameters that are set, and that the CUDA learner never reads."""

    weighted: bool = False
    outputs: int = 1
    rounds: int = 100
    learning_rate: float = 0.1
    leaves: int = 31
    max_depth: int = -1
    bagged_share: float = 1.0
    goss: bool = False
    quantized: bool = False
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


def on_opencl(table: Table, sparse_stay_on_cpu: bool) -> Iterator[Finding]:
    for feature in table.features:
        bins = feature.bins + (not feature.omits_first_bin)
        # LightGBM draws the line at 0.4, in another sample than ours.
        if bins > MAX_BINS and not (sparse_stay_on_cpu and feature.density < 0.45):
            place, problem = f"feature {feature.name}", f"takes {VALUE} bins, past the GPU's 256"
            yield error("gpu-too-many-bins", place, bins, problem, _fewer_bins(feature))


def on_cuda(run: Run) -> Iterator[Finding]:
    yield from _features(run)
    yield from _options(run)
    yield from _grid(run)
    yield from _sizes(run)
    if run.binned_for_cpu:
        problem = "has no CUDA copy of its columns, as it was constructed for another device"
        remedy = "Make the Dataset again, with device=cuda in its params."
        yield error("cuda-dataset-device", "the Dataset", "cpu", problem, remedy)


def _fewer_bins(feature: Feature) -> str:
    if feature.largest_category is None:
        return "Set max_bin to 255 or less."
    return "max_bin does not cap categories: set max_categories to 254 or less."


def _features(run: Run) -> Iterator[Finding]:
    features = run.table.features
    for feature in (feature for feature in features if feature.bins > MAX_BINS):
        problem = f"has {VALUE} bins, and CUDA's split finder overruns its buffers past {MAX_BINS}"
        place = f"feature {feature.name}"
        yield error("cuda-too-many-bins", place, feature.bins, problem, _fewer_bins(feature))
    top, name = max(((f.largest_category or 0, f.name) for f in features), default=(0, ""))
    if top > 0 and top % 32 == 0:
        problem = (
            f"has {VALUE} as its largest category; "
            "at a multiple of 32, CUDA fails as soon as a split uses it"
        )
        remedy = "Give that category the next free number."
        yield warning("cuda-category-bitset", f"feature {name}", top, problem, remedy)
    if names := [feature.name for feature in features if feature.negative_with_nan]:
        # Rows that are out of the bag are scored as validation rows are.
        level, harmed = (error, "the model") if run.bagged_share < 1 else (warning, "metrics")
        problem = (
            f"have both NaN and negative values; CUDA scores NaN wrongly, which harms {harmed}"
        )
        remedy = "Fill in their NaN, or add a constant so that no value is negative."
        place = f"{len(names)} of the features"
        yield level("cuda-missing-values", place, ", ".join(names), problem, remedy)


def _options(run: Run) -> Iterator[Finding]:
    if run.goss:
        # GOSS begins after 1 / learning_rate rounds.
        level = error if run.rounds > int(1 / run.learning_rate) else warning
        problem = "copies its sample into a CUDA buffer that is never allocated"
        yield level("cuda-goss", "data_sample_strategy", "goss", problem, "Use bagging.")
    if 0 < run.max_depth < run.leaves - 1:
        problem, remedy = "is ignored on CUDA", "Limit trees with num_leaves."
        yield warning("cuda-max-depth", "max_depth", run.max_depth, problem, remedy)
    for name, value in run.ignored.items():
        # The others only regularise. This one is a promise about the model.
        level = error if name == "monotone_constraints" else warning
        remedy = "Remove it, or use device=cpu."
        yield level("cuda-option-ignored", name, value, "is ignored on CUDA", remedy)
    if run.quantized:
        problem = "overruns a buffer on CUDA, and gives a poor or constant model"
        yield error("cuda-quantized", "use_quantized_grad", True, problem, "Turn it off.")
    if run.weighted and run.objective in (*_L1, "quantile"):
        # The two share a kernel, but only l1 has been seen to fail.
        level = warning if run.objective == "quantile" else error
        problem = "overruns CUDA's shared memory when rows have weights, and gives a worse model"
        remedy = "Leave out the weights, or use huber or device=cpu."
        yield level("cuda-weighted-percentile", "objective", run.objective, problem, remedy)
    if "tweedie" in (run.metrics or [run.objective]):
        problem = "is computed wrongly on CUDA, which also misleads early stopping"
        yield warning("cuda-tweedie-metric", "metric", "tweedie", problem, "Use a feval for it.")


def _grid(run: Run) -> Iterator[Finding]:
    """An error holds even for the narrowest that a partition can be."""
    least, most = _partition_width(run)
    if most > _THREADS_PER_BLOCK:
        level = error if least > _THREADS_PER_BLOCK else warning
        problem = f"fill a partition with {VALUE} columns; CUDA crashes past {_THREADS_PER_BLOCK}"
        remedy = "Use fewer low-cardinality features, or device=cpu."
        yield level("cuda-too-many-columns", "features with few bins", most, problem, remedy)
        return
    rows = int(run.table.rows * run.bagged_share)
    if rows > (limit := _most_rows(most)):
        level = error if rows > _most_rows(least) else warning
        problem = f"number {VALUE}; past {limit:,} with these features, CUDA's trees have one leaf"
        remedy = f"Set bagging_freq to 1 and bagging_fraction below {limit / run.table.rows:.3f}."
        yield level("cuda-too-many-rows", "the rows of one tree", rows, problem, remedy)


def _most_rows(width: int) -> int:
    return _MAX_GRID * _ROWS_PER_THREAD * (_THREADS_PER_BLOCK // max(width, 1))


def _partition_width(run: Run) -> tuple[int, int]:
    """The least and most values of a row that one block of threads may have to take.

    A partition is as many columns, in a random order, as have room for their bins in a block.
    """
    table, room = run.table, _BINS_PER_PARTITION // (2 if run.double_precision else 1)
    bins = sum(feature.bins - feature.omits_first_bin for feature in table.features)
    zeros = 1 - sum(feature.density for feature in table.features) / max(table.columns, 1)
    # So near the line, our sample cannot tell which storage LightGBM will choose.
    sparse = [(table.fullest_row, bins)] if zeros > _SPARSE_FROM - 0.01 else []
    dense = [(table.columns, bins + table.columns)] if zeros < _SPARSE_FROM + 0.01 else []
    widths = [
        int(width * (1 if total <= room else luck * room / total))
        for width, total in sparse + dense
        for luck in (0.9, 1)
    ]
    return min(widths), max(widths)


def _sizes(run: Run) -> Iterator[Finding]:
    table, bins = run.table, [feature.bins for feature in run.table.features]
    if run.quantized and (cells := table.rows * table.columns) >= _INT32:
        problem = f"is {VALUE}, which overflows the quantized kernels' index"
        remedy = "Turn off use_quantized_grad."
        yield error("cuda-quantized-overflow", "rows x columns", cells, problem, remedy)
    if (histogram := 2 * sum(bins) * run.leaves) >= _INT32:
        problem = f"is {VALUE}, which overflows the histogram's size"
        remedy = "Lower num_leaves or max_bin."
        yield error("cuda-histogram-overflow", "2 x bins x leaves", histogram, problem, remedy)

    # Bins by row and by column; scores and both derivatives; row indices; histograms.
    width = 1 if max(bins, default=0) <= MAX_BINS else 2
    needed = table.rows * (2 * width * table.columns + 16 * run.outputs + 18) + 8 * histogram
    found = "cuda-memory", "the GPU", float(f"{needed / 2**30:.3g}")
    if run.card_bytes is not None and needed > run.card_bytes:
        problem = f"has {run.card_bytes / 2**30:.1f} GiB, but needs at least {VALUE} GiB"
        yield warning(*found, problem, "Use fewer rows or features.")
    else:
        yield info(*found, f"needs at least {VALUE} GiB", "This is an estimate.")
