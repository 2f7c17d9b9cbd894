"""The loaders of a NeMo config or a bucket plan, and the data that each of them reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.discovery import declared, require_package
from checkrail.core.options import Options
from checkrail.nemo import FRAMEWORK
from checkrail.nemo.buckets.config import FILTER, read_rules
from checkrail.nemo.buckets.plans import Planner
from checkrail.nemo.buckets.rules import Rules
from checkrail.nemo.data.config_files import read_input_cfg
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.manifest import MANIFEST_TYPES, Row
from checkrail.nemo.data.nemo_archive import config_in, labels_file
from checkrail.nemo.data.nemo_version import nemo_is_at_least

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
    position: tuple[tuple[int, Any], ...] = ()
    """Its number and stated weight in each `input_cfg` above it, then in its list of paths."""

    entry: Mapping[str, Any] = field(default_factory=dict)
    """An `input_cfg` entry that gives these rows alone, for those that NeMo has to read."""

    def rules(self) -> Rules:
        with Options(self.loader.place) as options:
            return read_rules(self.own, self.loader.settings, options)

    def field_reason(self, row: Row) -> str | None:
        """Why NeMo 2.7 and later drop a row for its own fields, if they do."""
        keep = self.loader.settings.get("keep", "pass")
        status = row.tags.get("validation_status", row.fields.get("validation_status", keep))
        is_kept = keep in (None, status) or not nemo_is_at_least(2, 7)
        return None if is_kept else "validation-status"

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

    def pretrained(self) -> Path | None:
        """The `.nemo` file that a fine-tuning config, which describes no model, starts from."""
        has_own = "encoder" in self.content.get("model", self.content)
        path = None if has_own else self.get("init_from_nemo_model")
        return Path(path) if isinstance(path, str) else None

    def model_key(self, key: str) -> Any:
        """A key of the model that will be trained, which may be the pretrained one's."""
        value, path = self.get(*self.model_keys, key), self.pretrained()
        return config_in(path).get(key) if value is None and path is not None else value

    def audio_weight(self) -> float:
        """How much audio padding counts against tokens'.

        CTC computes nothing for padded tokens, and an attention decoder little beside its encoder.
        """
        if self._module("transf_decoder"):
            return 0.9
        return 1 if is_ctc_head(self._module("decoder")) else Planner.audio_weight

    def _module(self, key: str) -> Any:
        # The module's other keys may refer to ones that are not set yet.
        return self.get(*self.model_keys, key, "_target_") or self.model_key(key)

    def tokenizer(self) -> Any:
        """The model's tokenizer in a form that `model_files` takes, or None."""
        stated = self.get(*self.model_keys, "tokenizer")
        if isinstance(stated, dict) and stated.get("update_tokenizer") is not False:
            languages = stated.get("langs") or {}
            return {name: _place(part) for name, part in languages.items()} or _place(stated)
        changed = self.get(*self.model_keys, "char_labels") or {}
        labels = changed["labels"] if changed.get("update_labels") else None
        if labels := labels or self.get(*self.model_keys, "labels"):
            return labels_file(labels, self.loader().settings)
        return self.pretrained()

    def ranks(self) -> int | None:
        """None where the trainer takes whatever devices it finds."""
        devices, nodes = self.get("trainer", "devices"), self.get("trainer", "num_nodes") or 1
        count = len(devices) if isinstance(devices, list) else devices
        return count * nodes if isinstance(count, int) and count > 0 else None


def is_ctc_head(decoder: Any) -> bool:
    return "ConvASRDecoder" in str(decoder)


def _place(tokenizer: Mapping[str, Any]) -> Any:
    if (folder := tokenizer.get("dir")) in (None, MISSING):
        return None
    return Path(folder, "vocab.txt") if tokenizer.get("type") == "wpe" else folder


def _reading(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: entry[key] for key in _READING_KEYS if entry.get(key)}


def _sources(
    entries: Any, above: DataSource, options: Options, holders: tuple[dict[str, Any], ...] = ()
) -> Iterator[DataSource]:
    if isinstance(entries, str):
        file = Path(entries)
        entries = _resolved(read_input_cfg(file), (), file)
    converted = any(holder["type"] != "group" for holder in holders)
    for number, given in enumerate(options.sequence("input_cfg", entries)):
        entry = options.mapping(f"input_cfg[{number}]", given)
        kind = entry.get("type")
        source = replace(
            above,
            own=entry if kind == FILTER else above.own,
            reading={**above.reading, **_reading(entry)},
            tags={**(entry.get("tags") or {}), **above.tags},
            position=(*above.position, (number, entry.get("weight"))),
        )
        if entry.get("input_cfg"):
            holder = entry | {"type": "group" if kind == FILTER else kind}
            yield from _sources(entry["input_cfg"], source, options, (*holders, holder))
        elif converted or kind not in (*MANIFEST_TYPES, "lhotse", "lhotse_shar"):
            for holder in reversed(holders):
                entry = holder | {"input_cfg": [entry]}
            position = *source.position, (0, None)
            yield replace(
                source, name=f"type {kind}", streamed=True, position=position, entry=entry
            )
        else:
            yield from _files(entry, source)


def _files(entry: Mapping[str, Any], source: DataSource) -> Iterator[DataSource]:
    """The key holds a path, or a list of paths, [path] or [path, weight]."""
    is_manifest, shar = entry["type"] in MANIFEST_TYPES, entry.get("shar_path")
    given = entry.get("manifest_filepath") if is_manifest else shar or entry.get("cuts_path")
    streamed = (entry.get("tarred_audio_filepaths") if is_manifest else shar) is not None
    for number, item in enumerate(given if isinstance(given, list) else [given]):
        path, weight, *_ = (*item, None, None) if isinstance(item, list) else (item, None)
        if path in (None, MISSING):
            continue
        if isinstance(path, dict):
            files = path.get("cuts") or []
        else:
            files = sorted(Path(path).glob("cuts.*")) if streamed and not is_manifest else path
        yield replace(
            source,
            name=str(path),
            manifests=tuple(map(str, files if isinstance(files, list) else [files])),
            streamed=streamed,
            position=(*source.position, (number, weight)),
        )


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
