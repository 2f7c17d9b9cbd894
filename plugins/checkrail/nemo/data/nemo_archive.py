"""The config and the tokenizer inside a `.nemo` file, read without NeMo."""

from __future__ import annotations

import json
import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from xxhash import xxh3_128

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.cache_folders import cache_folder
from checkrail.core.io.files import reading
from checkrail.core.io.outputs import atomic_write
from checkrail.core.io.yaml_files import parse_yaml
from checkrail.core.options import Options

ANY_LANGUAGE = ""
PARSER_KEYS = ("parser", "normalize_transcripts", "unk_index", "blank_index")
"""With these, a loader says how a character model reads text."""


def is_archive(path: object) -> bool:
    return isinstance(path, (str, Path)) and Path(path).suffix.lower() == ".nemo"


def config_in(path: Path) -> dict[str, Any]:
    with Options(str(path)) as options:
        text = _member(path, "model_config.yaml").decode(errors="replace")
        return options.mapping("model_config.yaml", parse_yaml(text, path))


def tokenizer_in(path: Path) -> dict[str, Path]:
    """A file in the cache for each language."""
    config = config_in(path)
    if not (stated := config.get("tokenizer")):
        labels = config.get("labels") or (config.get("decoder") or {}).get("vocabulary")
        if not labels:
            found = path, NO_VALUE, "has neither a tokenizer nor labels", "Give an ASR model."
            raise BadValueError(error("bad-tokenizer", *found))
        return {ANY_LANGUAGE: labels_file(labels, config.get("train_ds") or {})}
    files = {}
    for language, part in (stated.get("langs") or {ANY_LANGUAGE: stated}).items():
        is_bpe = part.get("type") != "wpe"
        key, name = ("model_path", "tokenizer.model") if is_bpe else ("vocab_path", "vocab.txt")
        member = PurePosixPath(str(part.get(key) or name).removeprefix("nemo:")).name
        files[language] = _cached(_member(path, member), name)
    return files


def labels_file(labels: Any, loader: Mapping[str, Any]) -> Path:
    """A character vocabulary as a file, which is how every tokenizer is handed on."""
    content = {key: loader[key] for key in PARSER_KEYS if loader.get(key) is not None}
    text = json.dumps({"labels": labels, **content}, ensure_ascii=False)
    return _cached(text.encode(), "labels.yaml")


def _member(path: Path, name: str) -> bytes:
    try:
        with reading(path), tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and PurePosixPath(member.name).name == name:
                    return archive.extractfile(member).read()  # type: ignore[union-attr]
        problem = f"has no {name}"
    except (tarfile.TarError, EOFError, zlib.error):
        problem = "is no whole tar archive"
    remedy = "Give a file that NeMo's save_to wrote, or copy it again."
    raise BadValueError(error("read-failed", path, NO_VALUE, problem, remedy))


def _cached(content: bytes, name: str) -> Path:
    path = cache_folder() / "nemo" / "tokenizers" / xxh3_128(content).hexdigest() / name
    if not path.is_file():
        with atomic_write(path) as file:
            file.write(content)
    return path
