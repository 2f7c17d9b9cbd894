"""Count tokens with NeMo's own tokenizers and prompt formats, as its sampler will."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from lhotse import MonoCut, SupervisionSegment
from lhotse.cut import Cut
from nemo.collections.common.data.lhotse.dataloader import tokenize, tokenize_with_prompt
from nemo.collections.common.data.lhotse.text_adapters import Formattable
from nemo.collections.common.prompts import PromptFormatter
from nemo.collections.common.tokenizers import (
    AggregateTokenizer,
    AutoTokenizer,
    CanaryTokenizer,
    SentencePieceTokenizer,
    TokenizerSpec,
    canary_tokenizer,
)
from nemo.collections.common.tokenizers.aggregate_tokenizer import TokenizerWrapper
from sentencepiece import SentencePieceProcessor, set_min_log_level

from checkrail.core.codes import BAD_OPTION
from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.data.nemo_archive import ANY_LANGUAGE
from checkrail.nemo.data.tokens import Tokenizers, WordCounts, word_counts

Example: TypeAlias = Cut | Formattable


def cuts_in(example: Example) -> list[Cut]:
    """The audio of an example: a cut itself, those of a conversation, or none for text."""
    if isinstance(example, Cut):
        return [example]
    if hasattr(example, "list_cuts"):
        return example.list_cuts()
    return []


def load_tokenizer(files: Mapping[str, Path], prompt_format: str | None) -> TokenizerSpec:
    models = Tokenizers(files).models
    is_canary = "canary" in (prompt_format or "")
    others = [n for n, model in models.items() if not isinstance(model, SentencePieceProcessor)]
    if others == [ANY_LANGUAGE] and prompt_format is None:
        return models[ANY_LANGUAGE].encode
    if others == [ANY_LANGUAGE] and files[ANY_LANGUAGE].with_name("tokenizer_config.json").exists():
        return AutoTokenizer(str(files[ANY_LANGUAGE].parent), use_fast=True)
    if others:
        raise codes.BAD_TOKENIZER.refusal(
            place=files[others[0]],
            problem="It cannot serve a prompt format, or one language of several.",
            remedy="Give SentencePiece models, or a Hugging Face tokenizer's whole folder.",
        )
    if ANY_LANGUAGE in files:
        path = str(files[ANY_LANGUAGE])
        if is_canary and hasattr(canary_tokenizer, "CanaryBPETokenizer"):
            # Later Canary models have one vocabulary, with the special tokens in it.
            return canary_tokenizer.CanaryBPETokenizer(path)
        return SentencePieceTokenizer(path)
    loaded = {language: SentencePieceTokenizer(str(path)) for language, path in files.items()}
    if is_canary:
        return CanaryTokenizer(loaded)
    return AggregateTokenizer(loaded)


def build_special_tokenizer(tokens: list[str], folder: str) -> None:
    # SentencePiece would print a screenful about its training.
    set_min_log_level(2)
    CanaryTokenizer.build_special_tokenizer(tokens, folder)


class TokenCounter:
    def __init__(self, tokenizer: TokenizerSpec, prompt_format: str | None) -> None:
        self.tokenizer = tokenizer
        self.has_prompt = prompt_format is not None
        self._wrapper = tokenizer
        if not isinstance(tokenizer, TokenizerWrapper):
            self._wrapper = TokenizerWrapper(tokenizer)
        self._words: WordCounts | None = None
        self._prompt: PromptFormatter | None = None
        if prompt_format is None:
            self._words = _count_by_word(tokenizer)
        else:
            try:
                self._prompt = PromptFormatter.resolve(prompt_format)(tokenizer)
            except RuntimeError as cause:
                raise BAD_OPTION.refusal(
                    place="prompt_format",
                    problem=f"{quoted(prompt_format)} is unknown ({cause}).",
                    remedy="Name the model's format.",
                    value=prompt_format,
                ) from None

    @cached_property
    def _slots(self) -> list[str]:
        # Older Canary manifests say taskname for task.
        slots = {"taskname"}
        if self._prompt is not None:
            for role in self._prompt.get_roles():
                slots.update(self._prompt.get_slots(role))
        return sorted(slots - {"text"})

    def kind_of(self, example: Example) -> tuple[object, ...]:
        """A key that is equal for examples that differ only in their words.

        If one example of a kind can be tokenised, all can.
        """
        supervisions = getattr(example, "supervisions", ())
        languages = tuple([(each.language, each.text is None) for each in supervisions])
        kind = type(example), languages or getattr(example, "language", None)
        if not self.has_prompt:
            return kind
        custom = example.custom or {}
        return *kind, *custom, *[str(custom.get(slot)) for slot in self._slots]

    def __call__(self, example: Example) -> int | None:
        """None for a cut with no transcript. Other examples get their tokens, as in NeMo."""
        if self._prompt is not None:
            return len(tokenize_with_prompt(example, self.tokenizer, self._prompt).input_ids)
        if not isinstance(example, Cut):
            return text_lengths(tokenize(example, self._wrapper))[2]
        texts = [part for part in example.supervisions if part.text is not None]
        if not texts:
            return None
        if self._words is not None:
            return sum(self._words.of(part.text) for part in texts)
        return sum(len(self._wrapper(part.text, part.language)) for part in texts)


def stored_tokens(example: Example, prompted: bool) -> int | None:
    """The count of the tokens that NeMo or a manifest has put on an example, if any."""
    input_ids = (example.custom or {}).get("input_ids")
    if input_ids is not None:
        return len(input_ids)
    if prompted or not isinstance(example, Cut) or not example.supervisions:
        return None
    total = 0
    for supervision in example.supervisions:
        tokens = (supervision.custom or {}).get("tokens")
        if tokens is None:
            return None
        total += len(tokens)
    return total


def text_lengths(example: Formattable) -> tuple[int, int, int]:
    """The input, output and total tokens of a text or a conversation that has been tokenised."""
    if getattr(example, "input_ids", None) is not None:
        answer = 0
        if getattr(example, "answer_ids", None) is not None:
            answer = example.output_length
        return example.input_length, answer, example.total_length
    if hasattr(example, "target"):
        source, target = len(example.source.tokens), len(example.target.tokens)
        return source, target, source + target
    return len(example.tokens), 0, len(example.tokens)


def _count_by_word(tokenizer: TokenizerSpec) -> WordCounts | None:
    """Counting by word is faster, and exact for a plain SentencePiece model."""
    if type(tokenizer) is not SentencePieceTokenizer or tokenizer.legacy:
        return None
    if not getattr(tokenizer, "ignore_extra_whitespaces", True):
        return None
    return word_counts(tokenizer.tokenizer)


class PromptedCounter:
    """Counts the tokens of manifest rows under a prompt format, such as Canary's."""

    def __init__(
        self, files: Mapping[str, Path], prompt_format: str, text_field: str, lang_field: str
    ) -> None:
        self._text_field, self._lang_field = text_field, lang_field
        self._count = TokenCounter(load_tokenizer(files, prompt_format), prompt_format)

    def __call__(self, rows: list[Row], report: Report) -> tuple[list[Row], list[int]]:
        counted, counts = [], []
        for row in rows:
            fields, seconds = row.fields, row.fields["duration"]
            text, language = fields.get(self._text_field), fields.get(self._lang_field)
            supervision = SupervisionSegment(
                row.place, row.place, 0, seconds, text=text, language=language
            )
            cut = MonoCut(row.place, 0, seconds, 0, [supervision], custom=dict(fields))
            try:
                counts.append(self._count(cut) or 0)
                counted.append(row)
            except Exception as cause:
                report.reject(codes.not_tokenized(row.place, cause))
        return counted, counts
