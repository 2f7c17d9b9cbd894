"""The codes of findings about configs, tables and the files of a run."""

from checkrail.core.codes import ErrorCode, InfoCode, WarningCode
from checkrail.core.errors import CheckrailError

BAD_TABLE = ErrorCode("bad-table", "A table, or a cell of one, cannot be used")
UNCLEAR_TABLE = ErrorCode("unclear-table", "A table can be read in two ways, and a key settles it")
LIGHTGBM_REFUSED = ErrorCode(
    "lightgbm-refused", "LightGBM refused a parameter or the data", CheckrailError
)

SIMILAR_CATEGORIES = WarningCode(
    "similar-categories",
    "Categories differ only in their spelling",
    outcome="Each distinct value is a category, as in pandas and LightGBM.",
)
FORMULA_QUOTED = WarningCode(
    "formula-quoted",
    "A spreadsheet would run an id or a class as a formula",
    outcome="The predictions have an apostrophe before it, which marks it as text.",
)

TITLE_ROWS = InfoCode("title-rows", "Lines above the header are left out")
EMPTY_ROWS = InfoCode("empty-rows", "Rows with no values are left out")
QUERIES_GROUPED = InfoCode("queries-grouped", "The rows of each query were brought together")
COLUMN_DROPPED = InfoCode("column-dropped", "A column is no feature of the model")
NEW_CATEGORIES = InfoCode(
    "new-categories", "Categories that no tree tests for count as missing, as in training"
)
