"""Datasets declared in a YAML file.

`Options` checks it, as msgspec would stop at the first problem and give no remedy.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from checkrail.core.findings import quoted
from checkrail.core.io.yaml_files import parse_yaml, read_yaml_mapping
from checkrail.core.options import Options
from checkrail.detectron2.coco.lvis import FORMATS

PREFIX = "checkrail/"
VARIABLE = "CHECKRAIL_DATASETS"
DEFAULT_FILE = Path("checkrail_datasets.yaml")

_KEYS_OF_KIND = {
    "json_file": (
        "json_file",
        "image_root",
        "format",
        "extra_annotation_keys",
        "skip_bad",
        "metadata",
    ),
    "wraps": ("wraps", "skip_bad", "metadata"),
    "mix": ("mix", "source_field", "batch_by_source", "metadata"),
}
_KEYS = frozenset().union(*_KEYS_OF_KIND.values())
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
    metadata: dict[str, object]


@dataclass(frozen=True)
class Wrapped:
    dataset: str
    skip_bad: bool = False
    metadata: dict[str, object] = field(default_factory=dict)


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
    metadata: dict[str, object]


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
            short_name = name.removeprefix(PREFIX)
            if short_name in declared:
                problem = f"{quoted(short_name)} is declared with and without checkrail/."
                options.refuse(name, short_name, problem=problem, remedy="Remove one.")
            declared[short_name] = _declaration(name, entry, path.parent, options)
    return declared


def _declaration(name: str, entry: object, folder: Path, options: Options) -> Declaration:
    fields = options.mapping(name, entry)
    metadata = _metadata(f"{name}.metadata", fields.get("metadata", {}), options)
    options.only(fields, _KEYS, within=f"{name}.")
    kind = next((key for key in ("wraps", "mix") if key in fields), "json_file")
    for key, value in fields.items():
        if key in _KEYS and key not in _KEYS_OF_KIND[kind]:
            problem = f"It is set to {quoted(value)}, but does not go with {kind}."
            options.refuse(f"{name}.{key}", value, problem=problem, remedy="Remove it.")
    skip_bad = options.flag(f"{name}.skip_bad", fields.get("skip_bad", False))
    if kind == "wraps":
        return Wrapped(_wrapped_name(f"{name}.wraps", fields["wraps"], options), skip_bad, metadata)
    if kind == "mix":
        return _mix(name, fields, metadata, options)
    json_file = _path(f"{name}.json_file", fields.get("json_file"), folder, options)
    image_root = _path(f"{name}.image_root", fields.get("image_root"), folder, options)
    extra_keys = _texts(
        f"{name}.extra_annotation_keys", fields.get("extra_annotation_keys"), options
    )
    given_format = str(fields.get("format", "coco")).lower()
    file_format = options.choice(f"{name}.format", given_format, FORMATS)
    if file_format == "lvis":
        image_root = os.path.join(image_root, "")
    return CocoDeclaration(json_file, image_root, extra_keys, skip_bad, file_format, metadata)


def _wrapped_name(place: str, value: object, options: Options) -> str:
    name = _text(place, value, options)
    if name.startswith(PREFIX):
        options.refuse(
            place,
            name,
            problem=f"{quoted(name)} is served by checkrail already.",
            remedy="Give the name that your program registers.",
        )
    return name


def _mix(
    name: str, fields: dict[str, object], metadata: dict[str, object], options: Options
) -> Mix:
    entries = enumerate(options.sequence(f"{name}.mix", fields["mix"]))
    parts = [_part(f"{name}.mix[{number}]", part, options) for number, part in entries]
    place, source_field = f"{name}.source_field", None
    if fields.get("source_field") is not None:
        source_field = _text(place, fields["source_field"], options)
    if source_field in _RECORD_KEYS:
        problem = f"It would overwrite each record's {source_field}."
        options.refuse(place, source_field, problem=problem, remedy="Use another.")
    by_source = options.flag(f"{name}.batch_by_source", fields.get("batch_by_source", False))
    return Mix(parts, source_field, by_source, metadata)


def _path(place: str, value: object, folder: Path, options: Options) -> str:
    path = os.path.expandvars(options.path(place, value))
    unset = re.search(r"\$\{(\w+)\}", path)
    if unset is not None:
        problem = f"{quoted(path)} uses an unset variable."
        options.refuse(place, path, problem=problem, remedy=f"Set {unset[1]}.")
    if str(value).startswith("$"):
        # A variable is given on the command line, so it is relative to the working directory.
        folder = Path.cwd()
    return str(folder / path)


def _metadata(place: str, entry: object, options: Options) -> dict[str, object]:
    metadata = options.mapping(place, entry)
    rules = metadata.get("keypoint_connection_rules")
    if isinstance(rules, list):
        # A rule is two names and a colour, whose numbers were read as text along with the names.
        for rule in rules:
            if isinstance(rule, list) and len(rule) == 3 and isinstance(rule[2], list):
                rule[2] = [parse_yaml(str(channel), place) for channel in rule[2]]
    return metadata


def _part(place: str, entry: object, options: Options) -> Part:
    fields = options.mapping(place, entry)
    options.only(fields, _PART_KEYS, within=f"{place}.")
    threshold = fields.get("repeat_threshold")
    if threshold is not None:
        threshold = options.number(f"{place}.repeat_threshold", threshold, minimum=0)
    dataset = _text(f"{place}.dataset", fields.get("dataset"), options)
    return Part(dataset, options.number(f"{place}.ratio", fields.get("ratio"), above=0), threshold)


def _texts(place: str, values: object, options: Options) -> list[str]:
    if not values:
        return []
    return [_text(place, value, options) for value in options.sequence(place, values)]


def _text(place: str, value: object, options: Options) -> str:
    if not isinstance(value, str) or not value:
        problem = "It is not set." if value is None else f"{quoted(value)} is no name."
        options.refuse(place, value, problem=problem, remedy="Give one name.")
    return str(value)
