"""The codes of the NeMo plugin's findings, and the findings that both loaders share."""

from checkrail.core.codes import ErrorCode, InfoCode, WarningCode
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding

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
TOO_MANY_DROPS = ErrorCode("too-many-drops", "A source loses too many of its rows")
FILTER_UNUSED = ErrorCode("filter-unused", "A config has a filter that would never run")
LOADER_UNKNOWN = ErrorCode("loader-unknown", "The filter cannot see all that follows it")
SHARD_SEED = ErrorCode("shard-seed", "The loader's seed would repeat rows on workers or ranks")
NO_PROMPT_FORMAT = ErrorCode("no-prompt-format", "Limits on tokens would leave out the prompt")
BINS_NEED_TOKENS = ErrorCode("bins-need-tokens", "A sampler without tokens is given 2D bins")
STEPS_KEPT = ErrorCode("steps-kept", "A setting in steps cannot follow new batch sizes")
NO_END = ErrorCode("no-end", "A schedule or an epoch needs a length, and the run has none")
ROWS_UNREACHED = ErrorCode("rows-unreached", "No epoch would ever read the end of a source")
MODEL_UNKNOWN = ErrorCode("model-unknown", "The model's batches cannot be bucketed")
PAST_DECODER = ErrorCode("past-decoder", "A row has more tokens than the decoder has positions")
OPTION_LOST = ErrorCode("option-lost", "A key of NeMo's older loader would have no effect")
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
    outcome="The row gets its audio as in stock: all of it under Lhotse, and at most `duration` "
    "under the older loader.",
)
BIN_PAST_DECODER = WarningCode(
    "bin-past-decoder",
    "A bin allows more tokens than the attention decoder has positions",
    outcome="The new plan has the decoder's limit as that bin's cap, so no row can crash it.",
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

MAX_CER = WarningCode("max-cer", "A row's error rate is above `max_cer`", _AS_CONFIGURED)
SPEAKER_SIMILARITY = WarningCode(
    "speaker-similarity", "A row is below `min_context_speaker_similarity`", _AS_CONFIGURED
)
TOKEN_COUNT = WarningCode("token-count", "A text breaks a limit on tokens", _AS_CONFIGURED)
MAX_UTTS = WarningCode("max-utts", "A row comes after the first `max_utts`", _AS_CONFIGURED)

_AS_IN_STOCK = "Stock does not train on it either. It is listed as dropped."
NOT_PARSED = WarningCode("not-parsed", "NeMo's character parser rejects a text", _AS_IN_STOCK)
MISSING_FROM_TAR = WarningCode("missing-from-tar", "A row's audio is in no tar", _AS_IN_STOCK)
CTC_ZERO_LOSS = WarningCode(
    "ctc-zero-loss",
    "A transcript needs more frames than its audio gives",
    outcome="Its loss is zero in stock too. It is listed as dropped, and counts towards "
    "`max_drop_share`.",
)

SKIPME = InfoCode("skipme", "A row asks to be left out")
NO_TRANSCRIPT = InfoCode("no-transcript", "Rows have no text, and no tokenizer reads them")
NO_FILTER = InfoCode("no-filter", "A config's loader does not name checkrail")
READING_THREAD = InfoCode("reading-thread", "The filter turned `concurrent_bucketing` off")
SIZES_FROM_CPU = InfoCode("sizes-from-cpu", "Batch sizes were measured on a CPU")
SIZES_EXTRAPOLATED = InfoCode("sizes-extrapolated", "Batch sizes are for a larger card than this")
CTC_HEAD_IDLE = InfoCode("ctc-head-idle", "A hybrid model learns from a row by its transducer only")
BINS_1D = InfoCode("bins-1d", "Bins are of durations alone")
BINS_OF_LABELS = InfoCode("bins-of-labels", "Bins count the labels given, for a loader of your own")
ROWS_SAMPLED = InfoCode("rows-sampled", "A source was judged by its first rows")
CTC_ZERO_LOSS_UNCHECKED = InfoCode("ctc-zero-loss-unchecked", "Why rows were not checked for CTC")


def skipme(place: str) -> Finding:
    return SKIPME(place=place, problem="The row has _skipme.", remedy="It is left out.")


def empty_source(place: str) -> Finding:
    return NO_ROWS(place=place, problem="It is empty.", remedy="Check the path.")


def not_tokenized(place: str, cause: Exception) -> Finding:
    reason = f"{type(cause).__name__}: {cause}"
    return NOT_TOKENIZED(
        place=place,
        problem=f"The row cannot be tokenised ({reason[:300]}).",
        remedy="Give the row the text, language and fields that the model needs.",
        value=reason,
    )


def past_decoder(place: str, tokens: int, most: int) -> Finding:
    return PAST_DECODER(
        place=place,
        problem=f"The row has {tokens:,} tokens, and the decoder takes only {most:,}.",
        remedy="Shorten the row, or raise the decoder's max_sequence_length.",
        value=tokens,
    )
