"""Datasets declared in a YAML file."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from checkrail.core.findings import quoted
from checkrail.core.io.yaml_files import parse_yaml, read_yaml_mapping
from checkrail.core.options import Options
from checkrail.detectron2.coco.lvis import FORMATS

VARIABLE = "CHECKRAIL_DATASETS"
DEFAULT_FILE = Path("checkrail_datasets.yaml")

_FILE_KEYS = ("json_file", "image_root", "format", "extra_annotation_keys", "skip_bad", "metadata")
_KEYS = (*_FILE_KEYS, "wraps", "mix", "source_field", "batch_by_source")
_RECORD_KEYS = (
    "file_name height width image_id annotations sem_seg_file_name pan_seg_file_name segments_info"
).split()
_PART_KEYS = ("dataset", "ratio", "repeat_threshold")
# These hold names and paths, which stay as typed. From thing_classes on, they are detectron2's.
_TEXT_KEYS = frozenset(
    "json_file image_root format extra_annotation_keys wraps dataset source_field "
    "thing_classes stuff_classes keypoint_names keypoint_flip_map keypoint_connection_rules "
    "evaluator_type panoptic_root panoptic_json sem_seg_root image_dir gt_dir dirname split".split()
)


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
    skip_bad: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    dataset: str
    ratio: float
    repeat_threshold: float | None


@dataclass(frozen=True)
class Mix:
    parts: list[Part]
    source_field: str | None
    batch_by_source: bool
    metadata: dict[str, Any]


Declaration = CocoDeclaration | Wrapped | Mix


def read_declarations() -> dict[str, Declaration]:
    """The datasets of the file that `CHECKRAIL_DATASETS` names, or of the default file if any."""
    chosen = os.environ.get(VARIABLE)
    if not chosen and not DEFAULT_FILE.is_file():
        return {}
    path = Path(chosen or DEFAULT_FILE).expanduser().absolute()
    entries = read_yaml_mapping(path, _TEXT_KEYS)
    for name in _TEXT_KEYS.intersection(entries):
        # A dataset that is itself called `dataset` still has numbers and flags.
        entries[name] = read_yaml_mapping(path, _TEXT_KEYS - {name})[name]
    declared = {}
    with Options(str(path)) as options:
        for name, entry in entries.items():
            short_name = name.removeprefix("checkrail/")
            if short_name in declared:
                problem = f"{quoted(short_name)} is declared with and without checkrail/."
                options.refuse(name, short_name, problem=problem, remedy="Remove one.")
            declared[short_name] = _declaration(name, entry, path.parent, options)
    return declared


def _declaration(name: str, entry: Any, folder: Path, options: Options) -> Declaration:
    fields = options.mapping(name, entry)
    metadata = _metadata(f"{name}.metadata", fields.get("metadata", {}), options)
    options.only(fields, _KEYS, within=f"{name}.")
    kind = next((key for key in ("wraps", "mix") if key in fields), "json_file")
    fitting = {
        "wraps": ("wraps", "skip_bad"),
        "mix": ("mix", "source_field", "batch_by_source"),
        "json_file": _FILE_KEYS,
    }[kind]
    for key in fields:
        if key in _KEYS and key not in (*fitting, "metadata"):
            problem = f"It is set to {quoted(fields[key])}, but does not go with {kind}."
            options.refuse(f"{name}.{key}", fields[key], problem=problem, remedy="Remove it.")
    skip_bad = options.flag(f"{name}.skip_bad", fields.get("skip_bad", False))
    if kind == "wraps":
        wraps = _text(f"{name}.wraps", fields["wraps"], options)
        if wraps.startswith("checkrail/"):
            options.refuse(
                f"{name}.wraps",
                wraps,
                problem=f"{quoted(wraps)} is served by checkrail already.",
                remedy="Give the name that your program registers.",
            )
        return Wrapped(wraps, skip_bad, metadata)
    if kind == "mix":
        entries = enumerate(options.sequence(f"{name}.mix", fields["mix"]))
        parts = [_part(f"{name}.mix[{number}]", part, options) for number, part in entries]
        marker = fields.get("source_field")
        marker = None if marker is None else _text(f"{name}.source_field", marker, options)
        if marker in _RECORD_KEYS:
            problem = f"It would overwrite each record's {marker}."
            options.refuse(f"{name}.source_field", marker, problem=problem, remedy="Use another.")
        by_source = options.flag(f"{name}.batch_by_source", fields.get("batch_by_source", False))
        return Mix(parts, marker, by_source, metadata)
    paths = []
    for key in ("json_file", "image_root"):
        path = os.path.expandvars(options.path(f"{name}.{key}", fields.get(key)))
        if unset := re.search(r"\$\{(\w+)\}", path):
            problem = f"{quoted(path)} uses an unset variable."
            options.refuse(f"{name}.{key}", path, problem=problem, remedy=f"Set {unset[1]}.")
        # A variable is given on the command line, so it is relative to the working directory.
        paths.append(str((Path.cwd() if str(fields.get(key))[:1] == "$" else folder) / path))
    extra_place, extra = f"{name}.extra_annotation_keys", fields.get("extra_annotation_keys")
    extra_keys = options.sequence(extra_place, extra) if extra else []
    file_format = options.choice(
        f"{name}.format", str(fields.get("format", "coco")).lower(), FORMATS
    )
    return CocoDeclaration(
        paths[0],
        os.path.join(paths[1], "") if file_format == "lvis" else paths[1],
        [_text(extra_place, key, options) for key in extra_keys],
        skip_bad,
        file_format,
        metadata,
    )


def _metadata(place: str, entry: Any, options: Options) -> dict[str, Any]:
    metadata = options.mapping(place, entry)
    rules = metadata.get("keypoint_connection_rules")
    if isinstance(rules, list):
        # A rule is two names and a colour, whose numbers were read as text along with the names.
        for rule in rules:
            if isinstance(rule, list) and len(rule) == 3 and isinstance(rule[2], list):
                rule[2] = [parse_yaml(str(channel), place) for channel in rule[2]]
    return metadata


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
        problem = "It is not set." if value is None else f"{quoted(value)} is no name."
        options.refuse(place, value, problem=problem, remedy="Give one name.")
    return str(value)
