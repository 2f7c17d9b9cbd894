"""Read a run's config: YAML or LightGBM's own `key = value` file, and overrides."""

from __future__ import annotations

import importlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightgbm.basic import LightGBMError

from checkrail.core.codes import BAD_CONFIG, OPTION_IGNORED
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.core.io.files import read_text
from checkrail.core.io.outputs import Output
from checkrail.core.io.yaml_files import MAX_BYTES, parse_yaml, read_yaml_mapping
from checkrail.core.options import Options
from checkrail.lightgbm.inputs.binning import COMPANIONS
from checkrail.lightgbm.inputs.parameters import as_list, by_main_name, main_names, overruled
from checkrail.lightgbm.runner import codes
from checkrail.lightgbm.runner.columns import COLUMN_KEYS, TABLE_KEYS

logger = logging.getLogger(__name__)

_ASSIGNMENT = re.compile(r"\s*([\w.]+)\s*=(.*)")
INPUT_FILES = ("forcedbins_filename", "forcedsplits_filename")
# YAML would read a name such as 010 or no as a number or a boolean, and a comma not at all.
_AS_TYPED = ("data", "input_model", "output_model", "output_result", *INPUT_FILES, *TABLE_KEYS)
_LISTS_AS_TYPED = ("valid", *COLUMN_KEYS)
# LightGBM's own spellings of true and false, and of several lists.
_NOT_YAML = re.compile(r"[+-]|\[[\d,\s]*\](\s*,\s*\[[\d,\s]*\])+")


@dataclass(frozen=True)
class Config:
    name: str
    path: Path | None
    params: dict[str, Any]
    overridden: list[str]
    """The keys that the command line gave. The file's may be meant for another command."""

    @classmethod
    def read(cls, path: Path | None, overrides: Sequence[str] = ()) -> Config:
        name = "the command line" if path is None else str(path)
        with Options(name) as options:
            given = {} if path is None else _read_file(path, options)
            params = by_main_name(given)
            _check_spellings(given, params, options)
            overridden = []
            for override in overrides:
                key, _, text = override.partition("=")
                overridden.append(_assign(params, key.strip(), text, f"override {key}"))
            options.only(params, [*main_names(), *TABLE_KEYS])
        groups = params.get("interaction_constraints")
        # As YAML, one group is a flat list, which LightGBM would ignore.
        if isinstance(groups, list) and groups and all(type(entry) is int for entry in groups):
            params["interaction_constraints"] = [groups]
        return cls(name, path, params, overridden)

    @property
    def folder(self) -> Path:
        return Path() if self.path is None else self.path.parent

    def input_path(self, given: object) -> Path:
        """Relative to the working directory, as in LightGBM, or failing that to the config."""
        path = Path(os.path.expanduser(str(given)))
        beside = self.folder / path
        if not os.path.exists(path) and os.path.exists(beside):
            return beside
        return path

    def inputs(self, data: Sequence[Path]) -> list[Path]:
        """The config, the files that it names, and `data` with its companions."""
        named = [*as_list(self.params.get("valid")), *map(self.params.get, INPUT_FILES)]
        files = [*data, *(self.input_path(path) for path in named if path)]
        companions = [Path(f"{path}{suffix}") for path in files for suffix in COMPANIONS.values()]
        if self.path is None:
            return [*files, *companions]
        return [*files, *companions, self.path]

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


def logging_apart_from(output: Output) -> AbstractContextManager[object]:
    """LightGBM prints its log on stdout, which may be the pipe that the result goes through."""
    if output.is_stream:
        return redirect_stdout(sys.stderr)
    return nullcontext()


@contextmanager
def refusing_as_checkrail() -> Iterator[None]:
    try:
        yield
    except (LightGBMError, ValueError) as cause:
        if isinstance(cause, CheckrailError):
            raise
        reason = str(cause).strip().rstrip(".")
        raise codes.LIGHTGBM_REFUSED.refusal(
            place="LightGBM",
            problem=f"It stopped: {reason}.",
            remedy="Correct the parameter or the data that it names.",
            value=reason,
        ) from cause


def _check_spellings(given: dict[str, Any], params: dict[str, Any], options: Options) -> None:
    """Two spellings of a key may differ only if one is its main name, which then wins."""
    for key, value in overruled(given).items():
        main = main_names()[key]
        if value == params[main]:
            continue
        problem = f"{quoted(value)} contradicts {main} = {quoted(params[main])}."
        if given.get(main) is None:
            options.refuse(key, value, problem=problem, remedy="Keep one of them.")
        else:
            remedy = "The main name wins, as in LightGBM."
            finding = OPTION_IGNORED(place=key, problem=problem, remedy=remedy, value=value)
            logger.warning("%s", finding)


def _read_file(path: Path, options: Options) -> dict[str, Any]:
    settings = {}
    for number, line in enumerate(read_text(path, MAX_BYTES).splitlines(), 1):
        setting = line.partition("#")[0].strip()
        if setting:
            settings[number] = setting
    # The first setting tells LightGBM's own format from YAML.
    if not _ASSIGNMENT.match(next(iter(settings.values()), "")):
        as_typed = (*_AS_TYPED, *_LISTS_AS_TYPED)
        aliases = [alias for alias, name in main_names().items() if name in as_typed]
        return read_yaml_mapping(path, as_text={*as_typed, *aliases})
    params: dict[str, Any] = {}
    for number, line in settings.items():
        place = f"{path}, line {number}"
        match = _ASSIGNMENT.match(line)
        if match is None:
            raise BAD_CONFIG.refusal(
                place=place,
                problem=f"{quoted(line)} is no setting.",
                remedy="Write `key = value`, or start a comment with #.",
                value=line,
            )
        earlier = dict(params)
        name = _assign(params, match[1], match[2], place)
        if "." not in match[1] and earlier.get(name, params[name]) != params[name]:
            options.refuse(
                f"line {number}",
                line,
                problem=f"{quoted(line)} contradicts an earlier {name} = {quoted(earlier[name])}.",
                remedy="Keep one of them.",
            )
    return params


def _assign(params: dict[str, Any], key: str, text: str, place: str) -> str:
    """Set `key`, which may be `outer.inner`, and return its main name."""
    outer, _, inner = key.partition(".")
    name, text = main_names().get(outer, outer), text.strip()
    value: object
    if name in _AS_TYPED:
        value = text.strip("\"'")
    elif name in _LISTS_AS_TYPED and text.startswith("["):
        value = parse_yaml(f"{name}: {text}", place, as_text=[name])[name]
    elif name in _LISTS_AS_TYPED:
        value = None if text in ("", "null") else text.strip("\"'")
    elif _NOT_YAML.fullmatch(text):
        value = "".join(text.split())
    else:
        value = parse_yaml(text, place)
    if inner:
        earlier = params.get(name)
        if not isinstance(earlier, dict):
            earlier = {}
        value = {**earlier, inner: value}
    params[name] = value
    return name
