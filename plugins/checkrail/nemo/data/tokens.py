"""Count tokens with one tokenizer for all rows, or one for each language."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from checkrail.core.findings import quoted
from checkrail.core.options import Options, suggest
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.data.nemo_archive import (
    ANY_LANGUAGE,
    config_in,
    is_archive,
    labels_file,
    tokenizer_in,
)
from checkrail.nemo.data.vocabularies import (
    FILES_IN_A_FOLDER,
    Vocabulary,
    is_characters,
    load_vocabulary,
)

_SPACE = "\u2581"
_MOST_WORDS = 100_000


TokenizerSource = str | Path | Mapping[str, str | Path | None] | list[str]
"""A file or folder, a mapping from language to one of those, or a list of characters."""


def model_files(given: object) -> dict[str, Path]:
    """The file of each language, from a file, a folder, a mapping of them, or a list of labels."""
    if isinstance(given, list):
        return {ANY_LANGUAGE: labels_file(given, {})}
    by_language = given if isinstance(given, Mapping) else {ANY_LANGUAGE: given}
    files: dict[str, Path] = {}
    with Options("tokenizer") as options:
        for language, place in by_language.items():
            if not isinstance(language, str):
                options.refuse(
                    "a language",
                    language,
                    problem=f"YAML reads it as {quoted(language)}, and so will training.",
                    remedy='Write it in quotes, as in "no".',
                )
                continue
            path = options.path(language or "path", place)
            if path.is_dir():
                known = [path / name for name in FILES_IN_A_FOLDER]
                path = next(filter(Path.is_file, known), known[0])
            if not path.is_file():
                options.refuse(
                    language or "path",
                    str(path),
                    problem=f"{quoted(str(path))} does not exist.",
                    remedy="Give a tokenizer's file or folder on this machine, or a .nemo file.",
                )
            elif is_archive(path):
                files |= {own or language: file for own, file in tokenizer_in(path).items()}
            else:
                files[language] = path
    return files


def is_character_model(given: object, files: Mapping[str, Path]) -> bool:
    """Whether `files` came from the `.nemo` file of a model that gives its sampler no tokens."""
    return is_archive(given) and any(map(is_characters, files.values()))


def prompt_format_of(given: object) -> str | None:
    """The model's prompt format, if the tokenizer is given as a `.nemo` file."""
    path = Path(str(given))
    if is_archive(given) and path.is_file():
        return config_in(path).get("prompt_format")
    return None


class Tokenizers:
    """One tokenizer for each language, or one under `ANY_LANGUAGE` for all rows."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self.models = {language: load_vocabulary(path) for language, path in files.items()}

    @cached_property
    def _words(self) -> WordCounts | None:
        model = self.models.get(ANY_LANGUAGE)
        if isinstance(model, SentencePieceProcessor):
            return word_counts(model)
        return None

    def of(self, row: Row, lang_field: str) -> Vocabulary:
        """The tokenizer of a row that is `known`."""
        if ANY_LANGUAGE in self.models:
            return self.models[ANY_LANGUAGE]
        return self.models[row.fields[lang_field]]

    def known(self, rows: list[Row], lang_field: str, report: Report) -> list[Row]:
        """The rows whose language has a model. The others are rejected."""
        if ANY_LANGUAGE in self.models:
            return rows
        known = []
        for row in rows:
            language = row.fields.get(lang_field)
            if type(language) is str and language in self.models:
                known.append(row)
            else:
                report.reject(
                    codes.MANIFEST_LANGUAGE(
                        place=row.place,
                        problem=f"The row's language, {quoted(language)}, has no tokenizer.",
                        remedy=f"Give the row a {lang_field!r}. {suggest(language, self.models)}",
                        value=language,
                    )
                )
        return known

    def count(self, rows: list[Row], text_field: str, lang_field: str) -> list[int]:
        texts = [row.fields.get(text_field, "") for row in rows]
        if self._words is not None:
            return list(map(self._words.of, texts))
        models = [self.of(row, lang_field) for row in rows]
        return [len(model.encode(text)) for model, text in zip(models, texts, strict=True)]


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
