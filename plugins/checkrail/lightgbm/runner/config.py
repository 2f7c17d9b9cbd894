"""Read a run's config: YAML or LightGBM's own `key = value` file, and overrides."""

from __future__ import annotations

import importlib
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightgbm.basic import LightGBMError

from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import error, warning
from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import MAX_BYTES, parse_yaml, read_yaml_mapping
from checkrail.core.options import Options
from checkrail.lightgbm.fitting.parameters import by_main_name, main_names, overruled
from checkrail.lightgbm.runner.columns import TABLE_KEYS

logger = logging.getLogger(__name__)

_ASSIGNMENT = re.compile(r"\s*([\w.]+)\s*=(.*)")
INPUT_FILES = ("forcedbins_filename", "forcedsplits_filename")
# YAML would read a file called 010 or no as a number or a boolean, and a comma not at all.
_AS_TYPED = ("data", "input_model", "output_model", "output_result", *INPUT_FILES, *TABLE_KEYS)
# LightGBM's own spellings of true and false, and of several lists.
_NOT_YAML = re.compile(r"[+-]|\[[\d,\s]*\](\s*,\s*\[[\d,\s]*\])+")


@dataclass(frozen=True)
class Config:
    name: str
    folder: Path
    params: dict[str, Any]

    @classmethod
    def read(cls, path: Path | None, overrides: Sequence[str] = ()) -> Config:
        name = "the command line" if path is None else str(path)
        with Options(name) as options:
            given = {} if path is None else _read_file(path, options)
            params = by_main_name(given)
            for key, value in overruled(given).items():
                if value != params[main := main_names()[key]]:
                    problem = f"contradicts its alias {main} = {params[main]!r}"
                    if given.get(main) is None:
                        options.refuse(key, value, problem, "Keep one of them.")
                    else:
                        found = key, value, problem, "It is ignored."
                        logger.warning("%s", warning("option-ignored", *found))
            for override in overrides:
                key, _, text = override.partition("=")
                _assign(params, key.strip(), text, f"override {key}")
            options.only(params, [*main_names(), *TABLE_KEYS])
        groups = params.get("interaction_constraints")
        # As YAML, one group is a flat list, which LightGBM would ignore.
        if isinstance(groups, list) and groups and all(type(entry) is int for entry in groups):
            params["interaction_constraints"] = [groups]
        return cls(name, Path() if path is None else path.parent, params)

    def input_path(self, given: object) -> Path:
        """Relative to the working directory, as in LightGBM, or failing that to the config."""
        path = Path(str(given)).expanduser()
        return self.folder / path if not path.exists() and (self.folder / path).exists() else path

    def output_path(self, key: str, default: str, inputs: Sequence[Path], options: Options) -> Path:
        path = options.path(key, str(self.params.get(key) or default))
        sources = [source.resolve() for source in inputs]
        if path.is_dir() or any(path.resolve().is_relative_to(source) for source in sources):
            options.refuse(key, str(path), "is a folder or one of the inputs", "Name a new file.")
        return path

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Let `module:name` find a file beside the config, or in the working directory."""
        folders = [str(self.folder.resolve()), str(Path.cwd())]
        sys.path[:0] = folders
        importlib.invalidate_caches()
        try:
            yield
        finally:
            for folder in folders:
                sys.path.remove(folder)


@contextmanager
def refusing_as_checkrail() -> Iterator[None]:
    try:
        yield
    except (LightGBMError, ValueError) as cause:
        if isinstance(cause, CheckrailError):
            raise
        remedy = "Correct the parameter or the data that it names."
        raise CheckrailError(
            error("lightgbm-refused", "LightGBM", str(cause).strip(), "stopped", remedy)
        ) from cause


def _read_file(path: Path, options: Options) -> dict[str, Any]:
    lines = read_text(path, MAX_BYTES).splitlines()
    settings = {
        n: text for n, line in enumerate(lines, 1) if (text := line.partition("#")[0].strip())
    }
    if not settings or not _ASSIGNMENT.match(next(iter(settings.values()))):
        return read_yaml_mapping(path)
    params: dict[str, Any] = {}
    for number, line in settings.items():
        place = f"{path}, line {number}"
        if not (match := _ASSIGNMENT.match(line)):
            remedy = "Write `key = value`, or start a comment with #."
            raise BadValueError(error("bad-config", place, line, "is no setting", remedy))
        earlier = dict(params)
        name = _assign(params, match[1], match[2], place)
        if "." not in match[1] and earlier.get(name, params[name]) != params[name]:
            problem = f"contradicts an earlier {name} = {earlier[name]!r}"
            options.refuse(f"line {number}", line, problem, "Keep one of them.")
    return params


def _assign(params: dict[str, Any], key: str, text: str, place: str) -> str:
    """Set `key`, which may be `outer.inner`, and return its main name."""
    outer, _, inner = key.partition(".")
    name, text = main_names().get(outer, outer), text.strip()
    value: Any
    if name in _AS_TYPED:
        value = text.strip("\"'")
    elif _NOT_YAML.fullmatch(text):
        value = "".join(text.split())
    else:
        value = parse_yaml(text, place)
    if inner:
        earlier = params.get(name)
        value = {**(earlier if isinstance(earlier, dict) else {}), inner: value}
    params[name] = value
    return name
