"""Foresee which examples NeMo's loader will drop, and why."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lhotse.cut import Cut
from nemo.collections.common.data.lhotse import sampling

from checkrail.nemo.buckets.rules import Rules
from checkrail.nemo.data.nemo_tokens import TokenCounter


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


class DropRules:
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

    def drop_reasons(self, texts: Sequence[tuple[Any, int]]) -> list[str | None]:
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
            bucket = rules.buckets.place(
                *self._lengths(example.input_length, example.output_length)
            )
            return [bucket if isinstance(bucket, str) else None] * len(speeds)
        return [self._for_speech(rules, rules.seconds(example.duration, s), tokens) for s in speeds]

    def _for_speech(self, rules: Rules, seconds: float, tokens: int) -> str | None:
        if not self._by_tokens:
            return rules.drop_reason(seconds, tokens)
        frames = math.ceil(seconds / self._token_seconds)
        return rules.drop_reason(seconds, tokens, self._lengths(frames, tokens))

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
