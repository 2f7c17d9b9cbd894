"""What the text of a cell stands for."""

from __future__ import annotations

import re
import unicodedata
from decimal import Decimal

# How pandas, R, SQL exports, spreadsheets and the UCI tables write a missing value.
MISSING_TEXT = frozenset(
    ["", *r"na NA N/A n/a #N/A #NA <NA> nan NaN NAN -nan -NaN null Null NULL \N ?".split()]
)
# Among numbers, these words are missing values too. In a column of text they may be a category.
MISSING = MISSING_TEXT | {"None", "none", "NONE"}

_BOOLEANS = {"true": "1", "false": "0"}
_PLAIN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,3})?", re.IGNORECASE)


def number_pattern(decimal_point: str) -> str:
    """A number with this decimal mark. The other of point and comma may group its thousands."""
    mark = re.escape(decimal_point)
    group = "," if decimal_point == "." else r"\."
    whole = f"([0-9]+|[1-9][0-9]{{0,2}}({group}[0-9]{{3}})+)"
    return f"(?i)^[-+]?(({whole}({mark}[0-9]*)?|{mark}[0-9]+)(e[-+]?[0-9]+)?|inf|infinity)$"


_NUMBERS = [re.compile(number_pattern(mark)) for mark in ".,"]


def is_number(cell: str) -> bool:
    """With either decimal mark. Booleans count as numbers."""
    return cell.lower() in _BOOLEANS or any(pattern.match(cell) for pattern in _NUMBERS)


def is_word(cell: str) -> bool:
    return cell not in MISSING and not is_number(cell)


def exact_number(value: object) -> Decimal | None:
    """The number in a value, with no rounding, or None."""
    text = str(value)
    text = _BOOLEANS.get(text.lower(), text)
    if not _PLAIN.fullmatch(text):
        return None
    return Decimal(text)


def spelling_key(value: object) -> object:
    """What two spellings of one value share, such as `Lima` and `LIMA`, or `7` and `7.0`."""
    text = str(value).strip()
    number = exact_number(text.replace(",", "."))
    if number is not None:
        return number
    # The UCI census table ends its test labels with a full stop.
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")
