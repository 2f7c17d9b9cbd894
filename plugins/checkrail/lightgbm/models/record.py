"""What a model file says of its training, beyond what LightGBM writes. See docs/lightgbm.md.

The record is the value of LightGBM's parameter `data`, which only its own command line reads. So
stock LightGBM loads it without a word, and keeps it when it saves the model again.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from checkrail.lightgbm import codes

FORMAT = 1
KEY = "data"
ALIAS = "data_filename"
"""The name to pass it under: a Dataset warns of the main name among its parameters."""

Record = dict[str, Any]

_PREFIX = "checkrail"


def encode(record: Mapping[str, Any]) -> str:
    """LightGBM's parsers give a meaning to spaces, quotes, colons and equals signs."""
    text = json.dumps({"format": FORMAT, **record}, separators=(",", ":"), default=_for_json)
    return _PREFIX + quote(text, safe="{},")


def decode(value: object) -> Record:
    """The record in a value of the parameter, or an empty one."""
    if not isinstance(value, str) or not value.startswith(_PREFIX + "{"):
        return {}
    try:
        record = json.loads(unquote(value.removeprefix(_PREFIX)))
        version = int(record.pop("format"))
    except (ValueError, TypeError, KeyError, OverflowError):
        raise codes.BAD_MODEL.refusal(
            place="the model",
            problem="The record of its training is damaged.",
            remedy="Restore the file.",
        ) from None
    if version > FORMAT:
        raise codes.BAD_MODEL.refusal(
            place="the model",
            problem=f"Its record has format {version}, "
            f"but this checkrail reads only up to {FORMAT}.",
            remedy="Upgrade checkrail.",
            value=version,
        )
    return record


def record_in(model_text: str) -> Record:
    return decode(parameter_in(model_text, KEY))


def parameter_in(model_text: str, name: str) -> str:
    tail = model_text[model_text.rfind("\nparameters:") + 1 :]
    found = re.search(rf"^\[{name}: (.*)\]\r?$", tail, re.MULTILINE)
    return found[1] if found else ""


def _for_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
