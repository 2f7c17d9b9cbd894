"""Count tokens with SentencePiece models, one for all rows or one for each language."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from checkrail.core.errors import BadValueError
from checkrail.core.findings import error
from checkrail.core.options import Options, suggest
from checkrail.core.report import Report
from checkrail.nemo.data.manifest import Row

ANY_LANGUAGE = ""

_SPACE = "\u2581"
_MOST_WORDS = 100_000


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

    @cached_property
    def _words(self) -> WordCounts | None:
        return word_counts(self.models[ANY_LANGUAGE])

    def known(self, rows: list[Row], lang_field: str, report: Report) -> list[Row]:
        """The rows whose language has a model. The others are rejected."""
        if ANY_LANGUAGE in self.models:
            return rows
        known = []
        for row in rows:
            if type(language := row.fields.get(lang_field)) is str and language in self.models:
                known.append(row)
            else:
                problem = "has a language with no tokenizer"
                remedy = f"Give the row a {lang_field!r}. {suggest(language, self.models)}"
                report.reject(error("manifest-language", row.place, language, problem, remedy))
        return known

    def count(self, rows: list[Row], text_field: str, lang_field: str) -> list[int]:
        texts = [row.fields.get(text_field, "") for row in rows]
        if ANY_LANGUAGE not in self.models:
            models = [self.models[row.fields[lang_field]] for row in rows]
            return [len(model.encode(text)) for model, text in zip(models, texts, strict=True)]
        if self._words is not None:
            return list(map(self._words.of, texts))
        return list(map(len, self.models[ANY_LANGUAGE].encode(texts)))


class WordCounts(dict[str, int]):
    """The tokens of each word. Most words recur, so encoding each once is several times faster."""

    def __init__(self, model: SentencePieceProcessor) -> None:
        self._model = model

    def __missing__(self, word: str) -> int:
        if len(self) >= _MOST_WORDS:
            self.clear()
        self[word] = count = len(self._model.encode(word))
        return count

    def of(self, text: str) -> int:
        return sum(map(self.__getitem__, text.split(" ")))


def word_counts(model: SentencePieceProcessor) -> WordCounts | None:
    """None for a model whose tokens cannot be counted by word."""
    return WordCounts(model) if _keeps_words_apart(model) else None


def _keeps_words_apart(model: SentencePieceProcessor) -> bool:
    """Whether the tokens of a text are those of its words, as they are by default."""
    if any(_SPACE in piece[1:] for piece in model.id_to_piece(list(range(len(model))))):
        return False
    # Spaces may be kept or left unmarked, and neighbouring unknown characters become one token.
    words = ["", "a", "", "b", "\u2603", "\u2603", ""]
    return model.encode(" ".join(words)) == [n for word in words for n in model.encode(word)]


def _load(path: Path) -> SentencePieceProcessor:
    try:
        return SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError) as cause:
        problem, remedy = "is not a SentencePiece model", "Give the model's tokenizer.model."
        raise BadValueError(error("bad-tokenizer", path, str(cause), problem, remedy)) from None
