"""Apply Hydra's overrides to a config file, and write values as overrides."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from checkrail.core.errors import BadValueError
from checkrail.core.findings import error
from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import MAX_BYTES, read_yaml_mapping
from checkrail.nemo.configs.training_config import TrainingConfig

_NAME = "checkrail_given_config"
_KEYWORDS = ("null", "true", "false", "inf", "nan")


def compose(path: Path, overrides: Sequence[str]) -> TrainingConfig:
    """The config as a training script would get it, with its interpolations left as they are."""
    read_yaml_mapping(path)  # For its clear refusals.
    try:
        # By way of the store, since Hydra finds only files that end in .yaml.
        ConfigStore.instance().store(_NAME, OmegaConf.create(read_text(path, MAX_BYTES)))
        with hydra.initialize_config_dir(str(path.parent.absolute()), version_base=None):
            content: Any = OmegaConf.to_container(hydra.compose(_NAME, list(overrides)))
    except (HydraException, OmegaConfBaseException) as cause:
        problem = f"cannot be composed ({' '.join(str(cause).split())})"
        remedy = "Give overrides as the training script takes them."
        raise BadValueError(error("bad-config", path, list(overrides), problem, remedy)) from None
    return TrainingConfig(path, content)


def to_yaml(config: TrainingConfig) -> str:
    # Hydra keeps its own section out of what it composes.
    own = {key: value for key, value in read_yaml_mapping(config.path).items() if key == "hydra"}
    return OmegaConf.to_yaml(config.content | own)


def override(keys: Sequence[str], value: Any) -> str:
    return f"++{'.'.join(keys)}={_literal(value)}"


def repeatable(given: str) -> str:
    """Hydra refuses to add a key twice, but not to set it twice."""
    return re.sub(r"^\+(?=[\w.]+\.\w+=)", "++", given)


def interpolations(node: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """The keys and the text of each value that refers to others."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from interpolations(value, (*keys, str(key)))
    elif "${" in str(node):
        yield keys, str(node)


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_literal, value)) + "]"
    if isinstance(value, str):
        is_plain = value.isascii() and value.isidentifier() and value.lower() not in _KEYWORDS
        # Backslashes are doubled only where a quote follows.
        escaped = re.sub(r'(\\*)("|\Z)', lambda m: 2 * m[1] + (m[2] and '\\"'), value)
        return value if is_plain else f'"{escaped}"'
    return "null" if value is None else str(value).lower()
