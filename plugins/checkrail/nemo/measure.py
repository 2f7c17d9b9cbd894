"""Measure examples as NeMo's sampler will, with NeMo's own tokenisation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lhotse.cut import Cut
from nemo.collections.common.data.lhotse import sampling
from nemo.collections.common.data.lhotse.dataloader import tokenize, tokenize_with_prompt
from nemo.collections.common.prompts import PromptFormatter
from nemo.collections.common.tokenizers import (
    AggregateTokenizer,
    CanaryTokenizer,
    SentencePieceTokenizer,
)
from nemo.collections.common.tokenizers.aggregate_tokenizer import TokenizerWrapper

from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding, error
from checkrail.nemo.rules import Rules
from checkrail.nemo.tokens import ANY_LANGUAGE, Pieces, WordCounts, word_counts


def load_tokenizer(files: Mapping[str, Path], prompt_format: str | None) -> Any:
    Pieces(files)  # For its clear refusal of a file that is no model.
    loaded = {language: SentencePieceTokenizer(str(path)) for language, path in files.items()}
    if ANY_LANGUAGE in loaded:
        return loaded[ANY_LANGUAGE]
    return (CanaryTokenizer if "canary" in (prompt_format or "") else AggregateTokenizer)(loaded)


def not_tokenized(place: str, cause: Exception) -> Finding:
    remedy = "Give the row the text, language and fields that the model needs."
    reason = f"{type(cause).__name__}: {cause}"
    return error("not-tokenized", place, reason, "cannot be tokenised", remedy)


def translations(example: Any) -> dict[str, Cut]:
    """The cuts that NeMo will make from a cut's `alt_text`. They inherit no field and no tag."""
    if not isinstance(example, Cut) or not (texts := (example.custom or {}).get("alt_text")):
        return {}
    cuts = {}
    for key, fields in texts.items():
        cut = example.map_supervisions(
            partial(replace, text=fields["text"], language=fields["lang"])
        )
        cut.custom = dict(fields)
        cuts[key] = cut
    return cuts


class TokenCounter:
    def __init__(self, tokenizer: Any, prompt_format: str | None) -> None:
        wrapped = isinstance(tokenizer, TokenizerWrapper)
        self._tokenizer = tokenizer
        self._wrapper = tokenizer if wrapped else TokenizerWrapper(tokenizer)
        self._words = _short_way(tokenizer) if prompt_format is None else None
        self._prompt = None
        if prompt_format is not None:
            try:
                self._prompt = PromptFormatter.resolve(prompt_format)(tokenizer)
            except RuntimeError as cause:
                problem, remedy = f"is unknown ({cause})", "Name the model's format."
                raise BadValueError(
                    error("bad-option", "prompt_format", prompt_format, problem, remedy)
                ) from None

    def __call__(self, example: Any) -> int:
        if self._prompt is not None:
            return len(tokenize_with_prompt(example, self._tokenizer, self._prompt).input_ids)
        if not isinstance(example, Cut):
            return tokenize(example, self._wrapper).total_length
        texts = [part for part in example.supervisions if part.text is not None]
        if not texts:
            raise ValueError("it has no transcript")
        if self._words is not None:
            return sum(self._words.of(part.text) for part in texts)
        return sum(len(self._wrapper(part.text, part.language)) for part in texts)


def _short_way(tokenizer: Any) -> WordCounts | None:
    """NeMo tokenises each row again, so the filter counts by word where that is exact."""
    plain = (
        type(tokenizer) is SentencePieceTokenizer
        and not tokenizer.legacy
        and getattr(tokenizer, "ignore_extra_whitespaces", True)
    )
    return word_counts(tokenizer.tokenizer) if plain else None


class Judge:
    """Foresees each of the filters that NeMo applies between a source and its sampler."""

    def __init__(self, rules: Rules, count: TokenCounter, loader: Mapping[str, Any]) -> None:
        self.rules, self.count = rules, count
        self._by_tokens = bool(loader.get("use_multimodal_sampling"))
        self._token_seconds: Any = loader.get("token_equivalent_duration")
        self._flat = rules.buckets.bins[0][1] == math.inf
        self._total = loader.get("measure_total_length", True)
        self._filters = _field_filters(loader)
        self._text_filters = {
            "token-count": sampling.TokenCountFilter(
                loader.get("min_tokens"), loader.get("max_tokens"), self._total
            ),
            "token-rate": sampling.TokenPerTokenFilter(loader.get("min_tpt", -1), rules.max_tpt),
            "max-duration": sampling.DurationFilter(*rules.durations),
        }

    def objections(self, texts: Sequence[tuple[Any, int]]) -> list[str | None]:
        """Why each copy of one row is dropped, or None: for each text in turn, at each speed.

        `texts` holds the row and its translations, each with its token count.
        """
        return self.rules.for_copies(
            lambda rules: [reason for text in texts for reason in self._at_speeds(rules, *text)]
        )

    def _at_speeds(self, rules: Rules, example: Any, tokens: int) -> list[str | None]:
        speeds, is_speech = rules.speeds, isinstance(example, Cut)
        for reason, passes in (self._filters if is_speech else self._text_filters).items():
            if not passes(example):
                return [reason] * len(speeds)
        if not is_speech:
            verdict = rules.buckets.place(
                *self._lengths(example.input_length, example.output_length)
            )
            return [verdict if isinstance(verdict, str) else None] * len(speeds)
        return [self._for_speech(rules, rules.seconds(example.duration, s), tokens) for s in speeds]

    def _for_speech(self, rules: Rules, seconds: float, tokens: int) -> str | None:
        if not self._by_tokens:
            return rules.objection(seconds, tokens)
        frames = math.ceil(seconds / self._token_seconds)
        return rules.objection(seconds, tokens, self._lengths(frames, tokens))

    def _lengths(self, source: int, target: int) -> tuple[int, int]:
        return (source + target if self._flat and self._total else source), target


def _field_filters(loader: Mapping[str, Any]) -> dict[str, Any]:
    """NeMo's filters on a row's own fields, by reason. Before 2.7 it has none."""
    if not hasattr(sampling, "ValidationStatusFilter"):
        return {}
    filters = {"validation-status": sampling.ValidationStatusFilter(loader.get("keep", "pass"))}
    if (cer := loader.get("max_cer")) not in (None, math.inf):
        filters["max-cer"] = sampling.CERFilter(cer)
    if (similarity := loader.get("min_context_speaker_similarity")) not in (None, -1):
        filters["speaker-similarity"] = sampling.ContextSpeakerSimilarityFilter(similarity)
    return filters
