"""Where LightGBM 4.3 to 4.7 crashes or goes wrong on a GPU. docs/lightgbm.md has the evidence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from checkrail.core.findings import Finding, quoted
from checkrail.lightgbm import codes

MAX_BINS = 256

_INT32 = 2**31
_THREADS_PER_BLOCK = 504
_ROWS_PER_THREAD = 400
_MAX_GRID = 65535
_BINS_PER_PARTITION = 6144
_SPARSE_FROM = 0.25
_OR_CURED = (
    "checkrail cures this by itself for arrays and frames that are still at hand, but not with "
    "keep_training_booster, several machines, forced bins or splits, or a continued forest."
)
_L1 = ("regression_l1", "l1", "mean_absolute_error", "mae")


@dataclass(frozen=True)
class Feature:
    name: str
    bins: int
    largest_category: int | None = None
    omits_first_bin: bool = False
    """LightGBM stores nothing for one bin, usually the one for zero. Is that the first bin?"""

    density: float = 1.0
    """The share of rows in any other bin."""

    negative_with_nan: bool = False


@dataclass(frozen=True)
class BinnedTable:
    rows: int
    features: Sequence[Feature]
    columns: int
    """After bundling."""

    fullest_row: int
    """The most values that a row stores."""


@dataclass(frozen=True)
class CudaRun:
    """What the rules need to know of a training run."""

    table: BinnedTable
    objective: str = "regression"
    metrics: Sequence[str] = ()
    ignored: Mapping[str, object] = field(default_factory=dict)
    """Parameters that are set, and that the CUDA learner never reads."""

    weighted: bool = False
    outputs: int = 1
    validates: bool = True
    leaves: int = 31
    max_depth: int = -1
    bagged_share: float = 1.0
    dart: bool = False
    goss: bool = False
    quantized: bool = False
    double_precision: bool = False
    binned_for_cpu: bool = False
    card_bytes: int | None = None
    gpus: int = 1
    visible_gpus: int = 0
    custom: bool = False
    forest: bool = False


def any_device(rows: int, outputs: int, custom: bool) -> Iterator[Finding]:
    """Only handing scores to a `custom` objective or metric uses a 32-bit index."""
    # See GetPredictAt in https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/boosting/gbdt.cpp
    scores = rows * outputs
    if custom and scores > _INT32:
        yield codes.SCORES_OVERFLOW(
            place="rows x classes",
            problem=f"{scores:,} is past the 2^31 scores "
            "that a custom objective or metric can be given.",
            remedy=f"Train on at most {_INT32 // outputs:,} rows for each machine.",
            value=scores,
        )


def on_opencl(table: BinnedTable, sparse_stay_on_cpu: bool) -> Iterator[Finding]:
    # https://github.com/lightgbm-org/LightGBM/issues/3339
    for feature in table.features:
        bins = feature.bins
        if not feature.omits_first_bin:
            bins += 1
        # LightGBM draws the line at 0.4, in another sample than ours.
        if bins > MAX_BINS and not (sparse_stay_on_cpu and feature.density < 0.45):
            yield codes.GPU_TOO_MANY_BINS(
                place=f"feature {feature.name}",
                problem=f"It takes {bins:,} bins, past the GPU's {MAX_BINS}.",
                remedy=_fewer_bins(feature),
                value=bins,
            )


def on_cuda(run: CudaRun) -> Iterator[Finding]:
    yield from _features(run)
    yield from _ignored_options(run)
    yield from _broken_options(run)
    yield from _several_gpus(run)
    yield from _grid(run)
    yield from _sizes(run)
    if run.binned_for_cpu:
        # See CreateCUDAColumnData in https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/io/dataset.cpp
        yield codes.CUDA_DATASET_DEVICE(
            place="the Dataset",
            problem="It has no CUDA copy of its columns, as it was constructed for the CPU.",
            remedy="Make it again, with device=cuda in its params or free_raw_data=False.",
            value="cpu",
        )


def _fewer_bins(feature: Feature) -> str:
    if feature.largest_category is None:
        return "Set max_bin to 255 or less."
    return (
        f"max_bin does not cap categories: set max_categories to 254. {_OR_CURED} "
        "It takes up to 8,000 categories."
    )


def _features(run: CudaRun) -> Iterator[Finding]:
    features = run.table.features
    # https://github.com/lightgbm-org/LightGBM/issues/7417
    too_wide = [feature for feature in features if feature.bins > MAX_BINS]
    for feature in too_wide:
        yield codes.CUDA_TOO_MANY_BINS(
            place=f"feature {feature.name}",
            problem=f"It has {feature.bins:,} bins, "
            f"and CUDA's split finder overruns its buffers past {MAX_BINS}.",
            remedy=_fewer_bins(feature),
            value=feature.bins,
        )
    # The bitset of a split's categories is one word short at a multiple of 32:
    # https://github.com/lightgbm-org/LightGBM/issues/6784
    top, name = max(((f.largest_category or 0, f.name) for f in features), default=(0, ""))
    if top > 0 and top % 32 == 0:
        yield codes.CUDA_CATEGORY_BITSET(
            place=f"feature {name}",
            problem=f"Its largest category is {top}. "
            "At a multiple of 32, CUDA fails as soon as a split uses it.",
            remedy=f"Give that category the next free number. {_OR_CURED}",
            value=top,
        )
    # Scoring by bins tells NaN by comparing with `max_bin`, which goes wrong for such a feature:
    # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/io/cuda/cuda_tree.cu
    misread = [feature.name for feature in features if feature.negative_with_nan]
    names = ", ".join(misread)
    # Rows that are out of the bag, and trees that dart drops, are scored as validation rows are.
    harms_model = run.bagged_share < 1 or run.dart
    if names and (harms_model or run.validates):
        harmed = "the model" if harms_model else "metrics"
        yield codes.CUDA_MISSING_VALUES(
            place=f"{len(misread):,} of the features",
            problem=f"There are both NaN and negative values in {quoted(names)}. "
            f"CUDA scores NaN wrongly, which harms {harmed}.",
            remedy=f"Fill in their NaN, or add a constant so that none is negative. {_OR_CURED}",
            value=names,
        )


def _ignored_options(run: CudaRun) -> Iterator[Finding]:
    # The CUDA learner reads neither `max_depth` nor those in `ignored`:
    # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/treelearner/cuda/cuda_single_gpu_tree_learner.cpp
    if 0 < run.max_depth < run.leaves - 1:
        yield codes.CUDA_MAX_DEPTH(
            place="max_depth",
            problem=f"{run.max_depth} would be ignored on CUDA.",
            remedy="Remove it, and limit trees with num_leaves.",
            value=run.max_depth,
        )
    for name, value in run.ignored.items():
        yield codes.CUDA_OPTION_IGNORED(
            place=name,
            problem=f"{quoted(value)} would be ignored on CUDA.",
            remedy="Remove it, or use device=cpu.",
            value=value,
        )


def _broken_options(run: CudaRun) -> Iterator[Finding]:
    if run.goss:
        # https://github.com/lightgbm-org/LightGBM/issues/6811
        yield codes.CUDA_GOSS(
            place="data_sample_strategy",
            problem="'goss' copies its sample into a CUDA buffer that is never allocated.",
            remedy="Use bagging.",
            value="goss",
        )
    if run.quantized:
        # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/treelearner/cuda/cuda_gradient_discretizer.hpp
        yield codes.CUDA_QUANTIZED(
            place="use_quantized_grad",
            problem="True overruns a buffer on CUDA, and gives a poor or constant model.",
            remedy="Turn it off.",
            value=True,
        )
    if run.weighted and run.objective in (*_L1, "quantile"):
        # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/objective/cuda/cuda_regression_objective.cu
        yield codes.CUDA_WEIGHTED_PERCENTILE(
            place="objective",
            problem=f"{quoted(run.objective)} overruns CUDA's shared memory "
            "when rows have weights, and gives a worse model.",
            remedy="Leave out the weights, or use huber or device=cpu.",
            value=run.objective,
        )
    if run.validates and "tweedie" in (run.metrics or [run.objective]):
        # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/metric/cuda/cuda_regression_metric.hpp
        yield codes.CUDA_TWEEDIE_METRIC(
            place="metric",
            problem="'tweedie' is computed wrongly on CUDA, which also misleads early stopping.",
            remedy="Set another metric, or compute this one in a feval.",
            value="tweedie",
        )


def _several_gpus(run: CudaRun) -> Iterator[Finding]:
    """Only LightGBM 4.7 trains on several cards. It splits the rows among all that it sees."""
    # https://github.com/lightgbm-org/LightGBM/blob/bae0b7ba9/src/boosting/cuda/nccl_gbdt_component.hpp
    if run.gpus == 1:
        return
    problem, remedy = None, "Remove it."
    if run.custom:
        problem = "Several cards crash on a custom objective."
    elif run.dart or run.forest:
        problem = f"{run.gpus:,} would be ignored, as dart and rf train on one card."
    elif run.visible_gpus > run.gpus:
        problem = (
            f"The rows would be split among all {run.visible_gpus:,} visible cards, "
            f"and only {run.gpus:,} of those parts trained on."
        )
        remedy = f"List {run.gpus:,} cards in CUDA_VISIBLE_DEVICES."
    if problem is not None:
        yield codes.CUDA_SEVERAL_GPUS(
            place="num_gpu", problem=problem, remedy=remedy, value=run.gpus
        )


def _grid(run: CudaRun) -> Iterator[Finding]:
    # A block has a thread for each column of a partition, and the grid a limited number of blocks:
    # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/treelearner/cuda/cuda_histogram_constructor.cpp
    width = _partition_width(run)
    rows = int(run.table.rows * run.bagged_share)
    limit = _most_rows(width)
    if width > _THREADS_PER_BLOCK:
        yield codes.CUDA_TOO_MANY_COLUMNS(
            place="features with few bins",
            problem=f"They fill a partition with up to {width:,} columns, "
            f"and CUDA crashes past {_THREADS_PER_BLOCK}.",
            remedy="Use fewer low-cardinality features, or device=cpu.",
            value=width,
        )
    elif rows > limit:
        yield codes.CUDA_TOO_MANY_ROWS(
            place="the rows of one tree",
            problem=f"There are {rows:,}. "
            f"Past {limit:,} with these features, CUDA's trees have one leaf.",
            remedy="Set bagging_freq to 1 "
            f"and bagging_fraction below {limit / run.table.rows:.3f}.",
            value=rows,
        )


def _most_rows(width: int) -> int:
    return _MAX_GRID * _ROWS_PER_THREAD * (_THREADS_PER_BLOCK // max(width, 1))


def _partition_width(run: CudaRun) -> int:
    """The most values of a row that one block of threads may have to take.

    A partition is as many columns, in a random order, as have room for their bins in a block.
    """
    table, room = run.table, _BINS_PER_PARTITION
    if run.double_precision:
        room //= 2

    def per_partition(width: int, bins: int) -> int:
        if bins <= room:
            return width
        return int(width * room / bins)

    bins = sum(feature.bins - feature.omits_first_bin for feature in table.features)
    zeros = 1 - sum(feature.density for feature in table.features) / max(table.columns, 1)
    # Near the line, our sample cannot tell if LightGBM will store the rows sparse or dense.
    widths = []
    if zeros > _SPARSE_FROM - 0.01:
        widths.append(per_partition(table.fullest_row, bins))
    if zeros < _SPARSE_FROM + 0.01:
        widths.append(per_partition(table.columns, bins + table.columns))
    return max(widths)


def _sizes(run: CudaRun) -> Iterator[Finding]:
    table, bins = run.table, [feature.bins for feature in run.table.features]
    cells = table.rows * table.columns
    if run.quantized and cells >= _INT32:
        yield codes.CUDA_QUANTIZED_OVERFLOW(
            place="rows x columns",
            problem=f"{cells:,} overflows the quantized kernels' index.",
            remedy="Turn off use_quantized_grad.",
            value=cells,
        )
    # This product is a 32-bit integer:
    # https://github.com/lightgbm-org/LightGBM/blob/v4.6.0/src/treelearner/cuda/cuda_histogram_constructor.cpp
    histogram = 2 * sum(bins) * run.leaves
    if histogram >= _INT32:
        yield codes.CUDA_HISTOGRAM_OVERFLOW(
            place="2 x bins x leaves",
            problem=f"{histogram:,} overflows the histogram's size.",
            remedy="Lower num_leaves or max_bin.",
            value=histogram,
        )

    # Bins by row and by column; scores and both derivatives; row indices; histograms.
    width = 1 if max(bins, default=0) <= MAX_BINS else 2
    needed = table.rows * (2 * width * table.columns + 16 * run.outputs + 18) + 8 * histogram
    gib = float(f"{needed / 2**30:.3g}")
    if run.card_bytes is not None and needed > run.card_bytes:
        yield codes.CUDA_MEMORY(
            place="the GPU",
            problem=f"It has {run.card_bytes / 2**30:.1f} GiB, but needs at least {gib} GiB.",
            remedy="Use fewer rows or features.",
            value=gib,
        )
    else:
        yield codes.CUDA_MEMORY_NEEDED(
            place="the GPU",
            problem=f"It needs at least {gib} GiB.",
            remedy="This is an estimate.",
            value=gib,
        )
