"""Datasets declared in a YAML file."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkrail.core.io.yaml_files import read_yaml_mapping
from checkrail.core.options import Options

VARIABLE = "CHECKRAIL_DATASETS"
DEFAULT_FILE = Path("checkrail_datasets.yaml")

_KEYS = ("json_file", "image_root", "extra_annotation_keys", "skip_bad", "metadata", "wraps")


@dataclass(frozen=True)
class Declaration:
    json_file: str
    image_root: str
    extra_keys: list[str]
    skip_bad: bool
    metadata: dict[str, Any]
    wraps: str | None = None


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
    if "wraps" in fields:
        options.only(fields, ("wraps", "metadata"), within=f"{name}.")
        wraps = fields["wraps"]
        if not isinstance(wraps, str) or wraps.startswith("checkrail/"):
            remedy = "Give the name that your program registers."
            options.refuse(f"{name}.wraps", wraps, "is not a stock dataset's name", remedy)
        return Declaration("", "", [], False, metadata, str(wraps))
    options.only(fields, _KEYS, within=f"{name}.")
    paths = []
    for key in ("json_file", "image_root"):
        path = os.path.expandvars(options.path(f"{name}.{key}", fields.get(key)))
        if unset := re.search(r"\$\{(\w+)\}", path):
            options.refuse(f"{name}.{key}", path, "uses an unset variable", f"Set {unset[1]}.")
        # A variable is given on the command line, so it is relative to the working directory.
        paths.append(str((Path.cwd() if str(fields.get(key))[:1] == "$" else folder) / path))
    extra = fields.get("extra_annotation_keys")
    return Declaration(
        paths[0],
        paths[1],
        options.sequence(f"{name}.extra_annotation_keys", extra) if extra else [],
        options.flag(f"{name}.skip_bad", fields.get("skip_bad", False)),
        metadata,
    )
