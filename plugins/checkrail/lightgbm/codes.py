"""The codes of the LightGBM plugin's findings."""

from checkrail.core import codes as core_codes
from checkrail.core.codes import ErrorCode, InfoCode, WarningCode
from checkrail.core.errors import CheckrailError

OBJECTIVE_NOT_FINITE = ErrorCode("objective-not-finite", "The objective gives NaN or infinity")
OBJECTIVE_SHAPE = ErrorCode("objective-shape", "The objective gets or returns a wrong shape")
OBJECTIVE_ORDER = ErrorCode(
    "objective-order", "The objective's result is flattened row by row, and not class by class"
)
OBJECTIVE_CLIMBS = ErrorCode(
    "objective-climbs", "The objective's arguments are swapped, or its gradient has the wrong sign"
)
NOT_A_FORMULA = ErrorCode(
    "not-a-formula", "A loss is not NumPy for one row, so it has no derivatives"
)
LINK_UNKNOWN = ErrorCode("link-unknown", "Probabilities are needed, and the link is not known")
HESSIAN_ZERO = ErrorCode("hessian-zero", "No Hessian is above zero")
NOT_ROW_WISE = ErrorCode(
    "not-row-wise", "Chunks are asked for, but the objective needs all rows at once"
)
GROUPS = ErrorCode("groups", "Ranking groups and `by_group` disagree")
DEVICE_MEMORY = ErrorCode("device-memory", "No chunk fits on the device", CheckrailError)
BAD_MODEL = ErrorCode("bad-model", "A model is cut short, damaged, too new or no model at all")
STALE_BINARY = ErrorCode("stale-binary", "An old `.bin` file would stand in for its source")

OPTION_UNUSED = ErrorCode("option-unused", "LightGBM would ignore an option in this run")
METRIC_ON_RAW_SCORES = ErrorCode("metric-on-raw-scores", "A metric needs a link that is not known")
DART_KEPT_BOOSTER = ErrorCode(
    "dart-kept-booster", "A custom metric in `eval_train` would change a kept dart booster"
)
OBJECTIVE_CHANGED = ErrorCode(
    "objective-changed", "A snapshot, or a default, would give a continued model another loss"
)
RESUME_DIFFERS = ErrorCode(
    "resume-differs", "A snapshot cannot be resumed as the unbroken run, which was random"
)
COLUMN_ORDER = ErrorCode("column-order", "Columns lack the model's names or order")
NO_USABLE_FEATURE = ErrorCode("no-usable-feature", "No feature can be split")
SCORES_OVERFLOW = ErrorCode(
    "scores-overflow", "There are more scores than a custom objective or metric can be given"
)
GPU_TOO_MANY_BINS = ErrorCode("gpu-too-many-bins", "A feature has too many bins for `device=gpu`")
CUDA_TOO_MANY_BINS = ErrorCode("cuda-too-many-bins", "A feature has too many bins for CUDA")
CUDA_CATEGORY_BITSET = ErrorCode(
    "cuda-category-bitset", "The largest category is a multiple of 32, on which CUDA fails"
)
CUDA_GOSS = ErrorCode("cuda-goss", "GOSS fails on CUDA")
CUDA_DATASET_DEVICE = ErrorCode("cuda-dataset-device", "A Dataset was binned for another device")
CUDA_TOO_MANY_COLUMNS = ErrorCode("cuda-too-many-columns", "Too many features have few bins")
CUDA_TOO_MANY_ROWS = ErrorCode("cuda-too-many-rows", "A tree has too many rows for CUDA")
CUDA_QUANTIZED = ErrorCode("cuda-quantized", "Quantized gradients give a poor model on CUDA")
CUDA_MISSING_VALUES = ErrorCode(
    "cuda-missing-values", "CUDA scores NaN wrongly in a feature that has negative values"
)
CUDA_WEIGHTED_PERCENTILE = ErrorCode(
    "cuda-weighted-percentile", "`l1` or `quantile` with weights gives a worse model on CUDA"
)
CUDA_OPTION_IGNORED = ErrorCode("cuda-option-ignored", "CUDA would ignore an option")
CUDA_MAX_DEPTH = ErrorCode("cuda-max-depth", "CUDA would ignore `max_depth`")
CUDA_TWEEDIE_METRIC = ErrorCode("cuda-tweedie-metric", "CUDA computes the metric `tweedie` wrongly")
CUDA_QUANTIZED_OVERFLOW = ErrorCode(
    "cuda-quantized-overflow", "The table overflows an index of CUDA's quantized kernels"
)
CUDA_HISTOGRAM_OVERFLOW = ErrorCode(
    "cuda-histogram-overflow", "Bins and leaves overflow the size of CUDA's histogram"
)
CUDA_SEVERAL_GPUS = ErrorCode("cuda-several-gpus", "`num_gpu` would crash, lose rows or be ignored")
CUDA_MISSING = ErrorCode("cuda-missing", "This build of LightGBM cannot train on CUDA")

CUDA_NOT_HERE = WarningCode(
    "cuda-not-here",
    "A check for CUDA runs on a build of LightGBM that has none",
    outcome="Every other rule is checked all the same. Training with this build is refused.",
)
CUDA_MEMORY = WarningCode(
    "cuda-memory",
    "An estimate of the memory passes that of the largest card here",
    outcome="Training is tried. If the memory does run out, LightGBM stops with its own error.",
)
OBJECTIVE_REPLACED = WarningCode(
    "objective-replaced",
    "A finished model is continued with another objective, or other options",
    outcome="The new rounds minimise the loss that you named.",
)
FRESH_DRAWS = WarningCode(
    "fresh-draws",
    "A model is continued with bagging or another random option",
    outcome="The new rounds get new seeds. The model is sound, but not an unbroken run's.",
)
INTERRUPTED = WarningCode(
    "interrupted",
    "A signal stopped the training",
    outcome="The rounds so far are saved as a snapshot, and the signal then takes its course.",
)
RARE_CATEGORIES = WarningCode(
    "rare-categories",
    "A feature has more categories than `max_categories`",
    outcome="No more are kept than you asked for. The others are trained as missing values.",
)
GPU_CURED = WarningCode(
    "gpu-cured",
    "A GPU would fail on a column, or on a Dataset that was binned for the CPU",
    outcome="It trains on a recoded copy. The model takes your own columns, as any other does.",
)
NO_CHUNKS = WarningCode(
    "no-chunks",
    "An objective's result for a row depends on more than that row",
    outcome="It gets all rows at once, as in stock. The model is right, but no memory is saved.",
)
FAST_UNAVAILABLE = WarningCode(
    "fast-unavailable",
    "numba or Triton is installed, but does not work",
    outcome="NumPy or torch computes the same objective, more slowly.",
)

FEVAL_PROBABILITIES = InfoCode(
    "feval-probabilities", "A classifier's `feval` gets probabilities, as under a built-in one"
)
LINK_PROVED = InfoCode("link-proved", "The test of an objective showed that its scores are logits")
CALIBRATED = InfoCode("calibrated", "What `calibrate` did")
CUDA_MEMORY_NEEDED = InfoCode("cuda-memory-needed", "A lower estimate of the memory on the card")

# What preflight_ignore may name. The other errors come when there is no way to go on.
IGNORABLE = {
    code.name
    for code in (
        core_codes.OPTION_IGNORED,
        OPTION_UNUSED,
        CUDA_MISSING,
        CUDA_NOT_HERE,
        CUDA_MEMORY,
        OBJECTIVE_CHANGED,
        OBJECTIVE_REPLACED,
        RESUME_DIFFERS,
        FRESH_DRAWS,
        FEVAL_PROBABILITIES,
        METRIC_ON_RAW_SCORES,
        DART_KEPT_BOOSTER,
        COLUMN_ORDER,
        NO_USABLE_FEATURE,
        SCORES_OVERFLOW,
        GPU_TOO_MANY_BINS,
        CUDA_TOO_MANY_BINS,
        CUDA_CATEGORY_BITSET,
        CUDA_GOSS,
        CUDA_DATASET_DEVICE,
        CUDA_TOO_MANY_COLUMNS,
        CUDA_TOO_MANY_ROWS,
        CUDA_QUANTIZED,
        CUDA_MISSING_VALUES,
        CUDA_WEIGHTED_PERCENTILE,
        CUDA_OPTION_IGNORED,
        CUDA_MAX_DEPTH,
        CUDA_TWEEDIE_METRIC,
        CUDA_QUANTIZED_OVERFLOW,
        CUDA_HISTOGRAM_OVERFLOW,
        CUDA_SEVERAL_GPUS,
    )
}
