"""Open a tokenizer's file: SentencePiece, Hugging Face, WordPiece or a list of characters."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import yaml
from sentencepiece import SentencePieceProcessor

from checkrail.core.discovery import require_package
from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import MAX_BYTES, parse_yaml
from checkrail.core.options import Options
from checkrail.nemo import codes
from checkrail.nemo.data.config_files import read_config
from checkrail.nemo.data.nemo_archive import checked_labels
from checkrail.nemo.framework import FRAMEWORK

FILES_IN_A_FOLDER = ("tokenizer.model", "tokenizer.json", "vocab.txt")

# The id that `Characters.marked` gives to an unknown character.
_MARK = -2


class Vocabulary(Protocol):
    def encode(self, text: str, /) -> list[int]: ...
    def unk_id(self) -> int | None: ...


def load_vocabulary(path: Path) -> Vocabulary:
    if is_characters(path):
        return Characters(path)
    if path.suffix.lower() in (".json", ".txt"):
        return HuggingFace(path)
    try:
        return SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError) as cause:
        raise codes.BAD_TOKENIZER.refusal(
            place=path,
            problem=f"It is not a SentencePiece model ({cause}).",
            remedy="Give the model's tokenizer.model.",
            value=str(cause),
        ) from None


def is_characters(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def unknown_characters(vocabulary: Vocabulary, text: str, ids: list[int]) -> set[str]:
    """The characters of `text` that have no token. `ids` is its encoding."""
    encode, unknown = vocabulary.encode, vocabulary.unk_id()
    if isinstance(vocabulary, Characters):
        encode, ids = vocabulary.marked, vocabulary.marked(text)
    if unknown not in ids:
        return set()
    if isinstance(vocabulary, SentencePieceProcessor):
        # It joins a letter and its accent before it looks them up.
        text = unicodedata.normalize("NFC", text)
    return {character for character in set(text) if unknown in encode(character)}


class HuggingFace:
    """Counts as NeMo's `AutoTokenizer` does, with no special tokens."""

    def __init__(self, path: Path) -> None:
        require_package("tokenizers", extra="nemo")
        from tokenizers import BertWordPieceTokenizer, Tokenizer

        try:
            if path.suffix.lower() == ".txt":
                self._tokenizer = BertWordPieceTokenizer(str(path), lowercase=False)
            else:
                self._tokenizer = Tokenizer.from_file(str(path))
        # The library raises nothing more specific.
        except Exception as cause:
            raise codes.BAD_TOKENIZER.refusal(
                place=path,
                problem=f"It is not a Hugging Face tokenizer ({cause}).",
                remedy="Give its tokenizer.json, or a WordPiece vocab.txt.",
                value=str(cause),
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        token = getattr(self._tokenizer.model, "unk_token", None) or "<unk>"
        self._unknown = self._tokenizer.token_to_id(token)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def unk_id(self) -> int | None:
        return self._unknown


def read_labels(path: Path) -> tuple[list[str], Mapping[str, Any]]:
    """The labels, and the keys that say how text is read.

    They stay as typed, except in a training config, where they have to be what training sees.
    """
    text = read_text(path, MAX_BYTES)
    content = parse_yaml(text, path, as_text=["labels"])
    if not isinstance(content, dict):
        # This loader reads every value as text.
        return checked_labels(yaml.BaseLoader(text).get_single_data(), path), {}
    with Options(str(path)) as options:
        if "model" in content:
            content = options.mapping("model", read_config(path)["model"])
        loader = options.mapping("train_ds", content.get("train_ds") or content)
    return checked_labels(content.get("labels"), path), loader


class Characters:
    """From a list of labels, or a config that has `labels`. NeMo's own parser reads the text."""

    def __init__(self, path: Path) -> None:
        labels, loader = read_labels(path)
        FRAMEWORK.require()
        from nemo.collections.common.parts.preprocessing.parsers import make_parser

        parser = partial(
            make_parser,
            labels,
            loader.get("parser", "en"),
            blank_id=loader.get("blank_index", -1),
            do_normalize=loader.get("normalize_transcripts", False),
        )
        self._parser = parser(unk_id=loader.get("unk_index", -1))
        self._marking = parser(unk_id=_MARK)

    def encode(self, text: str) -> list[int]:
        return self._parser(text) or []

    def marked(self, text: str) -> list[int]:
        """Like `encode`, but unknown characters are marked where it would leave them out."""
        return self._marking(text) or []

    def unk_id(self) -> int:
        return _MARK
