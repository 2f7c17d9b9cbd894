"""Open a tokenizer's file: SentencePiece, Hugging Face, WordPiece or a list of characters."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from sentencepiece import SentencePieceProcessor

from checkrail.core.discovery import require_package
from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.io.files import read_text
from checkrail.core.io.yaml_files import MAX_BYTES, parse_yaml
from checkrail.nemo import FRAMEWORK

FILES_IN_A_FOLDER = ("tokenizer.model", "tokenizer.json", "vocab.txt")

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
        problem, remedy = "is not a SentencePiece model", "Give the model's tokenizer.model."
        raise BadValueError(error("bad-tokenizer", path, str(cause), problem, remedy)) from None


def is_characters(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def unknown_characters(vocabulary: Vocabulary, text: str, ids: list[int]) -> set[str]:
    """Those of `text`, which was encoded as `ids`, that have no token."""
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
            problem = "is not a Hugging Face tokenizer"
            remedy = "Give its tokenizer.json, or a WordPiece vocab.txt."
            raise BadValueError(error("bad-tokenizer", path, str(cause), problem, remedy)) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        token = getattr(self._tokenizer.model, "unk_token", None) or "<unk>"
        self._unknown = self._tokenizer.token_to_id(token)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def unk_id(self) -> int | None:
        return self._unknown


class Characters:
    """From a list of labels, or a config that has `labels`. NeMo's own parser reads the text."""

    def __init__(self, path: Path) -> None:
        content = parse_yaml(read_text(path, MAX_BYTES), path)
        model: Any = content.get("model", content) if isinstance(content, Mapping) else {}
        labels = content if isinstance(content, list) else model.get("labels")
        if not isinstance(labels, list) or not all(isinstance(each, str) for each in labels):
            remedy = 'Write it as in labels: [" ", "a", "1"], with digits in quotes.'
            found = labels or NO_VALUE, "has no list of characters", remedy
            raise BadValueError(error("bad-tokenizer", path, *found))
        FRAMEWORK.require()
        from nemo.collections.common.parts.preprocessing.parsers import make_parser

        loader = model.get("train_ds") or model
        self._parser, self._marking = (
            make_parser(
                labels,
                loader.get("parser", "en"),
                unk_id=unknown,
                blank_id=loader.get("blank_index", -1),
                do_normalize=loader.get("normalize_transcripts", False),
            )
            for unknown in (loader.get("unk_index", -1), _MARK)
        )

    def encode(self, text: str) -> list[int]:
        return self._parser(text) or []

    def marked(self, text: str) -> list[int]:
        """As `encode`, which by default leaves unknown characters out."""
        return self._marking(text) or []

    def unk_id(self) -> int:
        return _MARK
