"""Apply Hydra's overrides to a config file, and write values as overrides."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from checkrail.core.codes import BAD_CONFIG, BAD_OPTION
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import MAX_BYTES, read_yaml_mapping
from checkrail.nemo.configs.training_config import TrainingConfig
from checkrail.nemo.data.config_files import as_text, read_config, read_input_cfg
from checkrail.nemo.data.nemo_archive import config_in, is_archive

_NAME = "checkrail_given_config"
_KEYWORDS = ("null", "true", "false", "inf", "nan")


def compose(path: Path, overrides: Sequence[str] = ()) -> TrainingConfig:
    """The config as a training script would get it, with its interpolations left as they are.

    Every command reads its config here. It may also be a bucket plan, a loader's keys, an
    `input_cfg` file or a `.nemo` file.
    """
    if is_archive(path):
        return _of_archive(path, overrides)
    if isinstance(read_input_cfg(path), list) and not overrides:
        return TrainingConfig(path, {"input_cfg": str(path)})
    read_yaml_mapping(path)  # For its clear refusals.
    try:
        # By way of the store, since Hydra finds only files that end in .yaml.
        ConfigStore.instance().store(_NAME, OmegaConf.create(read_text(path, MAX_BYTES)))
        with hydra.initialize_config_dir(str(path.parent.absolute()), version_base=None):
            content: Any = OmegaConf.to_container(hydra.compose(_NAME, list(overrides)))
    except (HydraException, OmegaConfBaseException) as cause:
        raise _not_composed(path, overrides, cause) from None
    return TrainingConfig(path, content)


def _of_archive(path: Path, overrides: Sequence[str]) -> TrainingConfig:
    try:
        changes = OmegaConf.from_dotlist([each.lstrip("+") for each in overrides])
        content: Any = OmegaConf.to_container(OmegaConf.merge({"model": config_in(path)}, changes))
    except (OmegaConfBaseException, YAMLError) as cause:
        raise _not_composed(path, overrides, cause) from None
    for key in content.keys() - {"model", "trainer", "exp_manager"}:
        raise BAD_OPTION.refusal(
            place=key,
            problem="It would be ignored.",
            remedy="Write it as for a training config, as in trainer.precision=bf16-mixed.",
        )
    return TrainingConfig(path, content)


def _not_composed(path: Path, overrides: Sequence[str], cause: Exception) -> CheckrailError:
    return BAD_CONFIG.refusal(
        place=path,
        problem=f"It cannot be composed ({' '.join(str(cause).split())}).",
        remedy="Give overrides as the training script takes them.",
        value=list(overrides),
    )


def to_yaml(config: TrainingConfig) -> str:
    # Hydra keeps its own section out of what it composes.
    own = {key: value for key, value in read_config(config.path).items() if key == "hydra"}
    return OmegaConf.to_yaml(config.content | own)


def changed(config: TrainingConfig, values: dict[tuple[str, ...], object]) -> TrainingConfig:
    content = copy.deepcopy(config.content)
    for keys, value in values.items():
        node = content
        for depth, key in enumerate(keys[:-1], 1):
            if not isinstance(node.get(key), dict):
                node[key] = as_text(config.get(*keys[:depth]) or {})
            node = node[key]
        node[keys[-1]] = value
    return TrainingConfig(config.path, content)


def override(keys: Sequence[str], value: object) -> str:
    """Hydra's grammar has no quotes for keys, so its own parser has to confirm the result."""
    path = ".".join(keys)
    text = f"++{path}={_literal(value)}"
    with suppress(HydraException):
        parsed = OverridesParser.create().parse_override(text)
        # Their text tells 1 from True.
        if parsed.key_or_group.split(".") == list(keys) and repr(parsed.value()) == repr(value):
            return text
    raise BAD_CONFIG.refusal(
        place=path,
        problem=f"A key there or in {quoted(value)} cannot be written as an override.",
        remedy="Write a config with --output.",
        value=value,
    )


def repeatable(given: str) -> str:
    """Hydra refuses to add a key twice, but not to set it twice."""
    return re.sub(r"^\+(?=[\w.]+\.\w+=)", "++", given)


def _literal(value: object) -> str:
    """`value` in the grammar of Hydra's overrides."""
    if value is None:
        return "null"
    if isinstance(value, dict):
        keys = (re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", str(key)) for key in value)
        pairs = zip(keys, map(_literal, value.values()), strict=True)
        return "{" + ",".join(f"{key}:{entry}" for key, entry in pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_literal, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if value.isascii() and value.isidentifier() and value.lower() not in _KEYWORDS:
        return value
    # Backslashes are doubled only where a quote follows, which includes the closing one.
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", value).replace('"', '\\"')
    return f'"{escaped}"'
