"""The config and the tokenizer inside a `.nemo` file, read without NeMo."""

from __future__ import annotations

import tarfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast

import yaml
from xxhash import xxh3_128

from checkrail.core.codes import READ_FAILED
from checkrail.core.findings import quoted
from checkrail.core.io.cache import Entry, cached
from checkrail.core.io.files import read_bounded, reading
from checkrail.core.io.outputs import atomic_write
from checkrail.core.io.yaml_files import MAX_BYTES, parse_yaml
from checkrail.core.options import Options
from checkrail.nemo import codes

MAX_TOKENIZER_BYTES = 64 * 2**20
ANY_LANGUAGE = ""
PARSER_KEYS = ("parser", "normalize_transcripts", "unk_index", "blank_index")
"""With these, a loader says how a character model reads text."""


def is_archive(path: object) -> bool:
    return isinstance(path, (str, Path)) and Path(path).suffix.lower() == ".nemo"


def config_in(path: Path) -> dict[str, Any]:
    with Options(str(path)) as options:
        text = _member(path, "model_config.yaml", MAX_BYTES).decode(errors="replace")
        return options.mapping("model_config.yaml", parse_yaml(text, path))


def tokenizer_in(path: Path) -> dict[str, Path]:
    """A file in the cache for each language."""
    config = config_in(path)
    with Options(str(path)) as options:
        stated = options.mapping("tokenizer", config.get("tokenizer") or {})
        decoder = options.mapping("decoder", config.get("decoder") or {})
        loader = options.mapping("train_ds", config.get("train_ds") or {})
        languages = options.mapping("langs", stated.get("langs") or {ANY_LANGUAGE: stated})
        parts = {name: options.mapping(name, part) for name, part in languages.items()}
    if not stated:
        labels = config.get("labels") or decoder.get("vocabulary")
        if not labels:
            raise codes.BAD_TOKENIZER.refusal(
                place=path,
                problem="It has neither a tokenizer nor labels.",
                remedy="Give an ASR model.",
            )
        return {ANY_LANGUAGE: labels_file(labels, loader, path)}
    files = {}
    for language, part in parts.items():
        if part.get("type") == "wpe":
            key, name = "vocab_path", "vocab.txt"
        else:
            key, name = "model_path", "tokenizer.model"
        member = PurePosixPath(str(part.get(key) or name).removeprefix("nemo:")).name
        files[language] = _as_file(_member(path, member, MAX_TOKENIZER_BYTES), name, path)
    return files


def checked_labels(labels: object, place: object) -> list[str]:
    if not isinstance(labels, list) or not all(isinstance(each, str) for each in labels):
        if isinstance(labels, list):
            labels = [each for each in labels if not isinstance(each, str)]
        raise codes.BAD_TOKENIZER.refusal(
            place=place,
            problem=f"The labels are not a list of texts: YAML reads {quoted(labels)} there.",
            remedy='Write them in quotes, as in labels: [" ", "a", "no", "1"].',
            value=labels,
        )
    return labels


def labels_file(labels: object, loader: Mapping[str, object], source: Path | None = None) -> Path:
    """A character vocabulary as a file, which is how every tokenizer is handed on."""
    content = {key: loader[key] for key in PARSER_KEYS if loader.get(key) is not None}
    content["labels"] = checked_labels(labels, source or "the tokenizer")
    return _as_file(yaml.safe_dump(content).encode(), "labels.yaml", source)


def _member(path: Path, name: str, max_bytes: int) -> bytes:
    try:
        with reading(path), tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and PurePosixPath(member.name).name == name:
                    file = cast(BinaryIO, archive.extractfile(member))
                    return read_bounded(file, max_bytes, f"{path}, {name}")
        problem = f"It has no {quoted(name)}."
    except (tarfile.TarError, EOFError, zlib.error):
        problem = "It is no whole tar archive."
    remedy = "Give a file that NeMo's save_to wrote, or copy it again."
    raise READ_FAILED.refusal(place=path, problem=problem, remedy=remedy)


def _as_file(content: bytes, name: str, source: Path | None) -> Path:
    """The path lasts as long as this process, so it must go into no file that the user keeps."""

    def build(entry: Entry) -> None:
        with atomic_write(entry.folder / name) as file:
            file.write(content)

    # One model may hold several tokenizers, so none supersedes another.
    entry = cached(
        "nemo-tokenizer",
        build,
        sources=[] if source is None else [source.absolute()],
        options=(name, xxh3_128(content).hexdigest()),
        content=None,
    )
    return entry.keep() / name
