"""Datasets declared in a YAML file."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkrail.core.io.yaml_files import read_yaml_mapping
from checkrail.core.options import Options
from checkrail.detectron2.coco.lvis import FORMATS

VARIABLE = "CHECKRAIL_DATASETS"
DEFAULT_FILE = Path("checkrail_datasets.yaml")

_FILE_KEYS = ("json_file", "image_root", "format", "extra_annotation_keys", "skip_bad", "metadata")
_KEYS = (*_FILE_KEYS, "wraps", "mix", "source_field")
_PART_KEYS = ("dataset", "ratio", "repeat_threshold")


@dataclass(frozen=True)
class CocoDeclaration:
    json_file: str
    image_root: str
    extra_keys: list[str]
    skip_bad: bool
    file_format: str
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Wrapped:
    dataset: str
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Part:
    dataset: str
    ratio: float
    repeat_threshold: float | None


@dataclass(frozen=True)
class Mix:
    parts: list[Part]
    source_field: str | None
    metadata: dict[str, Any]


Declaration = CocoDeclaration | Wrapped | Mix


def read_declarations() -> dict[str, Declaration]:
    """The datasets of the file that `CHECKRAIL_DATASETS` names, or of the default file if any."""
    chosen = os.environ.get(VARIABLE)
    if not chosen and not DEFAULT_FILE.is_file():
        return {}
    path = Path(chosen or DEFAULT_FILE).expanduser().absolute()
    with Options(str(path)) as options:
        return {
            name.removeprefix("checkrail/"): _declaration(name, entry, path.parent, options)
            for name, entry in read_yaml_mapping(path).items()
        }


def _declaration(name: str, entry: Any, folder: Path, options: Options) -> Declaration:
    fields = options.mapping(name, entry)
    metadata = options.mapping(f"{name}.metadata", fields.get("metadata", {}))
    options.only(fields, _KEYS, within=f"{name}.")
    kind = next((key for key in ("wraps", "mix") if key in fields), "json_file")
    fitting = {"wraps": ("wraps",), "mix": ("mix", "source_field"), "json_file": _FILE_KEYS}[kind]
    for key in fields:
        if key in _KEYS and key not in (*fitting, "metadata"):
            options.refuse(f"{name}.{key}", fields[key], f"does not go with {kind}", "Remove it.")
    if kind == "wraps":
        wraps = _text(f"{name}.wraps", fields["wraps"], options)
        if wraps.startswith("checkrail/"):
            remedy = "Give the name that your program registers."
            options.refuse(f"{name}.wraps", wraps, "is served by checkrail already", remedy)
        return Wrapped(wraps, metadata)
    if kind == "mix":
        entries = enumerate(options.sequence(f"{name}.mix", fields["mix"]))
        parts = [_part(f"{name}.mix[{number}]", part, options) for number, part in entries]
        field = fields.get("source_field")
        field = None if field is None else _text(f"{name}.source_field", field, options)
        return Mix(parts, field, metadata)
    paths = []
    for key in ("json_file", "image_root"):
        path = os.path.expandvars(options.path(f"{name}.{key}", fields.get(key)))
        if unset := re.search(r"\$\{(\w+)\}", path):
            options.refuse(f"{name}.{key}", path, "uses an unset variable", f"Set {unset[1]}.")
        # A variable is given on the command line, so it is relative to the working directory.
        paths.append(str((Path.cwd() if str(fields.get(key))[:1] == "$" else folder) / path))
    extra = fields.get("extra_annotation_keys")
    file_format = options.choice(
        f"{name}.format", str(fields.get("format", "coco")).lower(), FORMATS
    )
    return CocoDeclaration(
        paths[0],
        os.path.join(paths[1], "") if file_format == "lvis" else paths[1],
        options.sequence(f"{name}.extra_annotation_keys", extra) if extra else [],
        options.flag(f"{name}.skip_bad", fields.get("skip_bad", False)),
        file_format,
        metadata,
    )


def _part(place: str, entry: Any, options: Options) -> Part:
    fields = options.mapping(place, entry)
    options.only(fields, _PART_KEYS, within=f"{place}.")
    threshold = fields.get("repeat_threshold")
    if threshold is not None:
        threshold = options.number(f"{place}.repeat_threshold", threshold, minimum=0)
    dataset = _text(f"{place}.dataset", fields.get("dataset"), options)
    return Part(dataset, options.number(f"{place}.ratio", fields.get("ratio"), above=0), threshold)


def _text(place: str, value: Any, options: Options) -> str:
    if not isinstance(value, str) or not value:
        options.refuse(place, value, "is no name", "Give it as text.")
    return str(value)
