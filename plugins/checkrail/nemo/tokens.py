"""Count tokens with SentencePiece models, one for all rows or one for each language."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding, error
from checkrail.core.options import Options, suggest
from checkrail.nemo.manifest import Row

ANY_LANGUAGE = ""


def model_files(given: Any) -> dict[str, Path]:
    """The model file of each language, from a file, a folder, or a mapping of them."""
    by_language = given if isinstance(given, Mapping) else {ANY_LANGUAGE: given}
    files = {}
    with Options("tokenizer") as options:
        for language, place in by_language.items():
            path = options.path(language or "path", place)
            files[str(language)] = path = path / "tokenizer.model" if path.is_dir() else path
            if not path.is_file():
                remedy = "Give a SentencePiece model, or the folder of its tokenizer.model."
                options.refuse(language or "path", str(path), "does not exist", remedy)
    return files


class Pieces:
    def __init__(self, files: Mapping[str, Path]) -> None:
        self.models = {language: _load(path) for language, path in files.items()}

    def unknown_language(self, row: Row, lang_field: str) -> Finding | None:
        language = row.fields.get(lang_field)
        if ANY_LANGUAGE in self.models or (type(language) is str and language in self.models):
            return None
        remedy = f"Give the row a {lang_field!r}. {suggest(language, self.models)}"
        return error(
            "manifest-language", row.place, language, "has a language with no tokenizer", remedy
        )

    def count(self, texts: Sequence[str], languages: Sequence[Any]) -> list[int]:
        if ANY_LANGUAGE in self.models:
            return list(map(len, self.models[ANY_LANGUAGE].encode(list(texts))))
        pairs = zip(texts, languages, strict=True)
        return [len(self.models[language].encode(text)) for text, language in pairs]


def _load(path: Path) -> SentencePieceProcessor:
    try:
        return SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError) as cause:
        problem, remedy = "is not a SentencePiece model", "Give the model's tokenizer.model."
        raise BadValueError(error("bad-tokenizer", path, str(cause), problem, remedy)) from None
