"""The codes of the NeMo plugin's findings."""

from checkrail.core.codes import CaveatCode, ErrorCode, InfoCode, WarningCode
from checkrail.core.errors import CheckrailError

NOT_A_MANIFEST = ErrorCode("not-a-manifest", "A file holds nothing like a manifest's rows")
MANIFEST_ROW = ErrorCode("manifest-row", "An entry is not a row of this kind of manifest")
MANIFEST_AUDIO = ErrorCode("manifest-audio", "A row names no audio")
MANIFEST_DURATION = ErrorCode("manifest-duration", "A row has no valid duration")
MANIFEST_OFFSET = ErrorCode("manifest-offset", "A row has an offset that is not valid")
MANIFEST_TEXT = ErrorCode("manifest-text", "A row has no valid transcript or translation")
MANIFEST_LANGUAGE = ErrorCode("manifest-language", "A row's language has no tokenizer")
MISSING_AUDIO = ErrorCode("missing-audio", "An audio or tar file does not exist")
UNREADABLE_AUDIO = ErrorCode("unreadable-audio", "Audio cannot be opened, or holds no samples")
MULTI_CHANNEL = ErrorCode("multi-channel", "Audio has several channels, and none is selected")
BAD_TOKENIZER = ErrorCode("bad-tokenizer", "A tokenizer cannot be used")
NOT_TOKENIZED = ErrorCode("not-tokenized", "A row cannot be tokenised")
NO_ROWS = ErrorCode("no-rows", "A source is empty, or has no row within the limits")
SOURCE_FAILED = ErrorCode("source-failed", "NeMo cannot read a source", CheckrailError)
TOO_MANY_DROPS = ErrorCode("too-many-drops", "A source loses more than `max_drop_share`")
FILTER_UNUSED = ErrorCode("filter-unused", "A config has a filter that would never run")
LOADER_UNKNOWN = ErrorCode("loader-unknown", "The filter cannot see all that follows it")
SHARD_SEED = ErrorCode("shard-seed", "The loader's seed would repeat rows on workers or ranks")
NO_PROMPT_FORMAT = ErrorCode("no-prompt-format", "Limits on tokens would leave out the prompt")
BINS_NEED_TOKENS = ErrorCode("bins-need-tokens", "A character model is given 2D bins")
STEPS_KEPT = ErrorCode("steps-kept", "An adopted config's steps would not fit new batch sizes")
OPTION_LOST = ErrorCode("option-lost", "An option of NeMo's old loader would be lost")
MODEL_FAILED = ErrorCode("model-failed", "The model cannot be built or run")
MODEL_MEMORY = ErrorCode("model-memory", "The model, or one row of a bin, does not fit")

OFFSET_WITH_RATE = WarningCode(
    "offset-with-rate",
    "A row has both `offset` and `sampling_rate`, so stock NeMo would lose it or cut it short",
    outcome="The filter gives NeMo the row without its rate, and it arrives whole.",
)
SAMPLING_RATE = WarningCode(
    "sampling-rate",
    "A row's `sampling_rate` is not its audio's, so stock NeMo would lose it",
    outcome="The filter has NeMo read the audio's own rate, and the row arrives whole.",
)
DURATION_MISMATCH = WarningCode(
    "duration-mismatch",
    "A row's duration is not its audio's",
    outcome="The audio's own length is used, for training and for the bins.",
)
BIN_PAST_DECODER = WarningCode(
    "bin-past-decoder",
    "A bin allows more tokens than the attention decoder has positions",
    outcome="The new plan has the decoder's limit as that bin's cap, so no row can crash it.",
)
SOURCES_UNCHECKED = WarningCode(
    "sources-unchecked",
    "The config's own sources cannot be read, and `check` was given other manifests",
    outcome="The given manifests are checked under the config's bins and limits.",
)
UNKNOWN_CHARACTER = WarningCode(
    "unknown-character",
    "The tokenizer has no token for a character",
    outcome="The rows are trained on as that tokenizer writes them, as in stock.",
)

_AS_CONFIGURED = "Training leaves it out, as the config asks, and the filter lists it."
TOO_LONG = WarningCode("too-long", "A row is longer than the last bin", _AS_CONFIGURED)
TOO_MANY_TOKENS = WarningCode("too-many-tokens", "A row passes its bins' caps", _AS_CONFIGURED)
TOKEN_RATE = WarningCode("token-rate", "A row breaks a limit on token rates", _AS_CONFIGURED)
MIN_DURATION = WarningCode("min-duration", "A row is below `min_duration`", _AS_CONFIGURED)
MAX_DURATION = WarningCode("max-duration", "A row is above `max_duration`", _AS_CONFIGURED)
VALIDATION_STATUS = WarningCode(
    "validation-status", "A row's status is not the one to `keep`", _AS_CONFIGURED
)

DEVICES_UNKNOWN = CaveatCode(
    "devices-unknown",
    "`adopt` counted an epoch's steps for one device, as the config gives no number",
    risk="On several devices, the run and its schedule have the wrong length.",
)
CTC_ZERO_LOSS = CaveatCode(
    "ctc-zero-loss",
    "A transcript needs more frames than its audio gives",
    risk="The row counts as kept, but its CTC loss is zero and teaches nothing.",
)
SIZES_FROM_CPU = CaveatCode(
    "sizes-from-cpu",
    "Batch sizes were not confirmed on a card",
    risk="A batch may run out of memory on the card, or leave some unused.",
)

SKIPME = InfoCode("skipme", "A row asks to be left out")
NO_TRANSCRIPT = InfoCode("no-transcript", "Rows have no text, and no tokenizer reads them")
NO_FILTER = InfoCode("no-filter", "A config's loader has no filter")
READING_THREAD = InfoCode("reading-thread", "The filter turned `concurrent_bucketing` off")
BINS_SET = InfoCode("bins-set", "The bins and batch sizes that `adopt` chose")
BINS_1D = InfoCode("bins-1d", "Bins are of durations alone")
BINS_KEPT = InfoCode("bins-kept", "`adopt` left a loader's batch settings as they were")
BINS_OF_LABELS = InfoCode("bins-of-labels", "Bins count the labels given, for a loader of your own")
ROWS_SAMPLED = InfoCode("rows-sampled", "Bins were estimated from a source's first rows")
CTC_ZERO_LOSS_UNCHECKED = InfoCode("ctc-zero-loss-unchecked", "Why rows were not checked for CTC")
