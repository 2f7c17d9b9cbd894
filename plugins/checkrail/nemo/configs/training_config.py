"""The loaders of a NeMo config or a bucket plan, and the data that each of them reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from checkrail.core.discovery import declared, require_package
from checkrail.core.errors import BadValueError
from checkrail.core.findings import error
from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import MAX_BYTES, parse_yaml
from checkrail.core.options import Options
from checkrail.nemo import FRAMEWORK
from checkrail.nemo.buckets.config import FILTER, read_rules
from checkrail.nemo.buckets.rules import Rules
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.manifest import MANIFEST_TYPES

MISSING = "???"

_READING_KEYS = ("text_field", "lang_field")
# Under multi_config, NeMo gives every part the top level's value of these.
_SHARED_KEYS = ("seed", "shard_seed", "shuffle", "num_workers", "metadata_only", "force_finite")


@dataclass(frozen=True)
class DataSource:
    loader: Loader
    own: Mapping[str, Any] = field(default_factory=dict)
    """The entry of the filter that it is in, if any."""

    reading: Mapping[str, Any] = field(default_factory=dict)
    tags: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    manifests: tuple[str, ...] = ()
    """Empty where rows cannot be read without NeMo, as for text and conversations."""

    streamed: bool = False

    def rules(self) -> Rules:
        with Options(self.loader.place) as options:
            return read_rules(self.own, self.loader.settings, options)

    def corpus(self, tokenizer: dict[str, Path], needs_text: bool, **given: Any) -> Corpus:
        prompt = self.loader.settings.get("prompt_format") or self.own.get("prompt_format")
        reading = {"prompt_format": prompt if tokenizer else None, **self.reading, **given}
        return Corpus(self.manifests, tokenizer, tags=self.tags, needs_text=needs_text, **reading)


@dataclass(frozen=True)
class Loader:
    file: Path
    keys: tuple[str, ...]
    settings: dict[str, Any]
    uses_lhotse: bool

    @property
    def place(self) -> str:
        return ", ".join([str(self.file), *filter(None, [".".join(self.keys)])])

    def manifest_filepath(self) -> Any:
        """In Lhotse's form. The old loader also takes paths joined by commas."""
        given = self.settings.get("manifest_filepath")
        if isinstance(given, str) and "," in given and not self.uses_lhotse:
            return [path.strip() for path in given.split(",")]
        return None if given == MISSING else given

    def input_cfg(self) -> Any:
        """The loader's own, or one that says what its other keys do."""
        settings = self.settings
        if settings.get("input_cfg") is not None:
            return settings["input_cfg"]
        for key, kind in {"shar_path": "lhotse_shar", "cuts_path": "lhotse"}.items():
            if self.uses_lhotse and settings.get(key) not in (None, MISSING):
                return [{"type": kind, key: settings[key]}]
        if (manifests := self.manifest_filepath()) is None:
            return []
        tars = settings.get("tarred_audio_filepaths")
        if tars is None or not (self.uses_lhotse or settings.get("is_tarred")):
            return [{"type": "nemo", "manifest_filepath": manifests}]
        return [
            {"type": "nemo_tarred", "manifest_filepath": manifests, "tarred_audio_filepaths": tars}
        ]

    def any_source(self) -> DataSource:
        """The settings for a manifest that the config does not name."""
        entries = self.settings.get("input_cfg")
        listed = entries if isinstance(entries, list) else []
        own = next((e for e in listed if isinstance(e, dict) and e.get("type") == FILTER), {})
        return DataSource(self, own, _reading(self.settings) | _reading(own), own.get("tags") or {})

    def sources(self) -> list[DataSource]:
        with Options(self.place) as options:
            top = DataSource(self, reading=_reading(self.settings))
            return list(_sources(entries, top, options)) if (entries := self.input_cfg()) else []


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
        return None if value == MISSING else value

    def loader(self, name: str = "train_ds") -> Loader:
        """A bucket plan, or a loader's config by itself, stands for `train_ds`."""
        keys = self.model_keys
        with Options(str(self.path)) as options:
            in_model = name in options.mapping("model", self.content.get("model", self.content))
            keys += (name,) if in_model else ()
            settings = options.mapping(name, self.get(*keys))
        return Loader(self.path, keys, settings, bool(settings.get("use_lhotse", not in_model)))

    def loaders(self, name: str = "train_ds") -> list[Loader]:
        """One for each sampler: several under `multi_config`."""
        top = self.loader(name)
        if not top.settings.get("multi_config"):
            return [top]
        shared = {key: top.settings[key] for key in _SHARED_KEYS if key in top.settings}
        return [
            replace(top, keys=(*top.keys, key), settings=part | shared)
            for key, part in top.settings.items()
            if isinstance(part, dict) and key != "sampler_weights"
        ]

    def tokenizer(self) -> Any:
        """The folder of the model's SentencePiece tokenizer, one for each language, or None."""
        stated = self.get(*self.model_keys, "tokenizer")
        if not isinstance(stated, dict) or stated.get("update_tokenizer") is False:
            return None
        languages = stated.get("langs") or {}
        if any(part.get("type") == "wpe" for part in (stated, *languages.values())):
            return None
        folders = {language: part.get("dir") for language, part in languages.items()}
        return folders or (None if stated.get("dir") == MISSING else stated.get("dir"))

    def ranks(self) -> int | None:
        """None where the trainer takes whatever devices it finds."""
        devices, nodes = self.get("trainer", "devices"), self.get("trainer", "num_nodes") or 1
        count = len(devices) if isinstance(devices, list) else devices
        return count * nodes if isinstance(count, int) and count > 0 else None


def _reading(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: entry[key] for key in _READING_KEYS if entry.get(key)}


def _sources(
    entries: Any, above: DataSource, options: Options, converted: bool = False
) -> Iterator[DataSource]:
    if isinstance(entries, str):
        file = Path(entries)
        entries = _resolved(parse_yaml(read_text(file, MAX_BYTES), file), (), file)
    for number, given in enumerate(options.sequence("input_cfg", entries)):
        entry = options.mapping(f"input_cfg[{number}]", given)
        kind = entry.get("type")
        source = replace(
            above,
            own=entry if kind == FILTER else above.own,
            reading={**above.reading, **_reading(entry)},
            tags={**(entry.get("tags") or {}), **above.tags},
        )
        if entry.get("input_cfg"):
            is_converter = kind not in ("group", FILTER)
            yield from _sources(entry["input_cfg"], source, options, converted or is_converter)
        elif converted or kind not in (*MANIFEST_TYPES, "lhotse", "lhotse_shar"):
            yield replace(source, name=f"type {kind}", streamed=True)
        elif kind in MANIFEST_TYPES:
            streamed = entry.get("tarred_audio_filepaths") is not None
            for path in _paths(entry.get("manifest_filepath")):
                yield replace(source, name=path, manifests=(path,), streamed=streamed)
        elif (shar := entry.get("shar_path")) is None:
            for path in _paths(entry.get("cuts_path")):
                yield replace(source, name=path, manifests=(path,))
        else:
            listed = _paths(shar.get("cuts")) if isinstance(shar, dict) else []
            for folder in () if listed else _paths(shar):
                listed += map(str, sorted(Path(folder).glob("cuts.*")))
            yield replace(source, name=str(shar), manifests=tuple(listed), streamed=True)


def _paths(given: Any) -> list[str]:
    """From a path, or a list of paths, [path] or [path, weight]."""
    items = given if isinstance(given, list) else [given]
    paths = (item[0] if isinstance(item, list) and item else item for item in items)
    return [str(path) for path in paths if path not in (None, MISSING)]


def _resolved(content: Any, keys: tuple[str, ...], path: Path) -> Any:
    node = content
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else node if "${" in str(node) else None
    if "${" not in str(node):
        return node
    require_package("omegaconf", extra="nemo")
    from omegaconf import OmegaConf, errors

    register_resolvers()
    try:
        node = OmegaConf.select(OmegaConf.create(content), ".".join(keys))
        return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except errors.OmegaConfBaseException as cause:
        reason, remedy = str(cause).splitlines()[0], "Give it its value."
        raise BadValueError(
            error("bad-config", path, reason, "has a ${...} that cannot be resolved", remedy)
        ) from None


def register_resolvers() -> None:
    from omegaconf import OmegaConf

    for name, entry in declared(FRAMEWORK.group("resolvers")).items():
        OmegaConf.register_new_resolver(name, entry.load(), replace=True)
