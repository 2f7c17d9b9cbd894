"""Read the YAML files that training reads too, so that both see the same values."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import MAX_BYTES, parse_yaml, read_yaml_mapping

LoaderConfig = dict[str, Any]
"""The keys of a `train_ds`, or of one part of a `multi_config`, as YAML gives them."""

InputEntry = dict[str, Any]
"""One entry of an `input_cfg`."""


class _AsOmegaConf(yaml.SafeLoader):
    """A date is text, and 1e-3 a number. As in any YAML, a bare `no` is False, even as a key."""


_AsOmegaConf.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_AsOmegaConf.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$"),
    list("-+0123456789"),
)


def read_config(path: Path) -> dict[str, Any]:
    """A training config, without its `defaults`. OmegaConf need not be installed."""
    read_yaml_mapping(path)  # For its limits and its clear refusals.
    return _AsOmegaConf(read_text(path, MAX_BYTES)).get_single_data()


def read_input_cfg(path: Path) -> Any:
    """NeMo reads such a file with plain PyYAML."""
    text = read_text(path, MAX_BYTES)
    parse_yaml(text, path)  # For its limits and its clear refusals.
    return yaml.safe_load(text)


def as_text(value: Any) -> Any:
    """Escape the interpolations in a resolved value, so that OmegaConf leaves it as it is."""
    if isinstance(value, dict):
        return {key: as_text(entry) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_text(entry) for entry in value]
    if isinstance(value, str):
        # Escape each "${", and double the backslashes before it.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def as_list(value: Any) -> list[Any]:
    """Many of NeMo's keys take one value or a list of them."""
    if isinstance(value, list):
        return value
    return [value]
