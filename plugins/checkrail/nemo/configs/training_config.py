"""A NeMo config or a bucket plan: its loaders, its model and its tokenizer."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.discovery import declared, require_package
from checkrail.core.options import Options
from checkrail.nemo.buckets.plans import audio_weight_of
from checkrail.nemo.configs.lhotse_loaders import parts_of
from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.data.nemo_archive import config_in, labels_file
from checkrail.nemo.data.tokens import TokenizerSource
from checkrail.nemo.framework import FRAMEWORK

MISSING = "???"

_OF_OTHER_MODELS = ("adapter", "graph_module_cfg", "loss_list", "quantizer")


@dataclass(frozen=True)
class Loader:
    file: Path
    keys: tuple[str, ...]
    settings: LoaderConfig
    uses_lhotse: bool

    @property
    def place(self) -> str:
        if not self.keys:
            return str(self.file)
        return f"{self.file}, {'.'.join(self.keys)}"


@dataclass(frozen=True)
class TrainingConfig:
    path: Path
    content: dict[str, Any]

    @property
    def model_keys(self) -> tuple[str, ...]:
        return ("model",) if "model" in self.content else ()

    def get(self, *keys: str) -> Any:
        """The value under these keys with its interpolations resolved, or None."""
        value = _resolved(self.content, keys, self.path)
        if value == MISSING:
            return None
        return copy.deepcopy(value)

    def raw(self, *keys: str) -> Any:
        """The value under these keys as it is written, or None."""
        node: Any = self.content
        for key in keys:
            if not isinstance(node, dict):
                return None
            node = node.get(key)
        return node

    def has_loader(self, name: str) -> bool:
        return self.raw(*self.model_keys, name) is not None

    def loader(self, name: str = "train_ds") -> Loader:
        """A bucket plan, or a loader's config by itself, stands for `train_ds`."""
        keys = self.model_keys
        with Options(str(self.path)) as options:
            in_model = name in options.mapping("model", self.content.get("model", self.content))
            if in_model:
                keys += (name,)
            settings = options.mapping(name, self.get(*keys))
        return Loader(self.path, keys, settings, bool(settings.get("use_lhotse", not in_model)))

    def loaders(self, name: str = "train_ds") -> list[Loader]:
        """One for each sampler: several under `multi_config`."""
        top = self.loader(name)
        if not top.settings.get("multi_config"):
            return [top]
        return [
            replace(top, keys=(*top.keys, part), settings=settings)
            for part, settings in parts_of(top.settings).items()
        ]

    def pretrained(self) -> Path | None:
        """The `.nemo` file that a fine-tuning config, which describes no model, starts from."""
        if "encoder" in self.content.get("model", self.content):
            return None
        path = self.get("init_from_nemo_model")
        return Path(path) if isinstance(path, str) else None

    def model_key(self, key: str) -> Any:
        """A key of the model that will be trained, which may be the pretrained one's."""
        value, path = self.get(*self.model_keys, key), self.pretrained()
        if value is None and path is not None:
            return config_in(path).get(key)
        return value

    def kind(self) -> str | None:
        """As `kind_of`, or "pretrained" for a model that is only named."""
        model = self.content.get("model", self.content)
        path = self.pretrained()
        if path is not None:
            return kind_of(config_in(path))
        starts = ("init_from_nemo_model", "init_from_pretrained_model")
        if "encoder" not in model and any(key in self.content for key in starts):
            return "pretrained"
        return kind_of(model)

    def audio_weight(self) -> float:
        return audio_weight_of(self.kind())

    def most_tokens(self) -> int | None:
        """The most tokens that an attention decoder takes. A row's last one needs no position."""
        if self.kind() != "attention":
            return None
        decoder = self.model_key("transf_decoder")
        positions = (decoder.get("config_dict") or {}).get("max_sequence_length")
        return positions + 1 if isinstance(positions, int) else None

    def tokenizer(self) -> TokenizerSource | None:
        """The model's tokenizer in a form that `model_files` takes, or None."""
        stated = self.get(*self.model_keys, "tokenizer")
        if isinstance(stated, dict) and stated.get("update_tokenizer") is not False:
            if stated.get("langs"):
                return {name: _path_of(part) for name, part in stated["langs"].items()}
            return _path_of(stated)
        changed = self.get(*self.model_keys, "char_labels") or {}
        if changed.get("update_labels") and changed["labels"]:
            labels = changed["labels"]
        else:
            labels = self.get(*self.model_keys, "labels")
        if labels:
            return labels_file(labels, self.loader().settings)
        return self.pretrained()

    def ranks(self) -> int | None:
        """None where the trainer takes whatever devices it finds."""
        devices, nodes = self.get("trainer", "devices"), self.get("trainer", "num_nodes") or 1
        if isinstance(devices, list):
            devices = len(devices)
        if isinstance(devices, int) and devices > 0:
            return devices * nodes
        return None


def kind_of(model: Mapping[str, Any]) -> str | None:
    """A config names a model's parts, but not its class. None for one that is not of ASR."""
    if "encoder" not in model or any(model.get(key) for key in _OF_OTHER_MODELS):
        return None
    if "transf_decoder" in model:
        return "attention"
    if "joint" in model:
        return "hybrid" if "aux_ctc" in model else "transducer"
    decoder = model.get("decoder") or {}
    name = decoder.get("_target_") or decoder.get("cls")
    if name is None:
        # The training script's schema supplies the class.
        return "ctc" if "vocabulary" in decoder else None
    return "ctc" if str(name).endswith(".ConvASRDecoder") else None


def _path_of(tokenizer: Mapping[str, Any]) -> str | Path | None:
    folder = tokenizer.get("dir")
    if folder is None or folder == MISSING:
        return None
    if tokenizer.get("type") == "wpe":
        return Path(folder, "vocab.txt")
    return folder


def _resolved(content: Any, keys: tuple[str, ...], path: Path) -> Any:
    node = content
    for key in keys:
        if isinstance(node, dict):
            node = node.get(key)
        elif "${" not in str(node):
            return None
    # OmegaConf is needed only for an interpolation, in the value or on the way to it.
    if "${" not in str(node):
        return node
    require_package("omegaconf", extra="nemo")
    from omegaconf import OmegaConf, errors

    register_resolvers()
    try:
        node = OmegaConf.select(OmegaConf.create(content), ".".join(keys))
        return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except errors.OmegaConfBaseException as cause:
        reason = str(cause).splitlines()[0].rstrip(".")
        raise BAD_CONFIG.refusal(
            place=path,
            problem=f"A ${{...}} in it cannot be resolved: {reason}.",
            remedy="Give it its value.",
            value=reason,
        ) from None


def register_resolvers() -> None:
    from omegaconf import OmegaConf

    for name, entry in declared(FRAMEWORK.group("resolvers")).items():
        OmegaConf.register_new_resolver(name, entry.load(), replace=True)
