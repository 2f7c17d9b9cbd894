"""Foresee which examples NeMo's loader will drop, and why."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lhotse.cut import Cut, MultiCut
from lhotse.utils import fastcopy
from nemo.collections.common.data.lhotse import dataloader, sampling

from checkrail.nemo import codes
from checkrail.nemo.buckets.rules import Bin, Copy, Rules
from checkrail.nemo.data.config_files import LoaderConfig
from checkrail.nemo.data.ctc import CtcFrames, Encode
from checkrail.nemo.data.nemo_tokens import (
    Example,
    TokenCounter,
    cuts_in,
    stored_tokens,
    text_lengths,
)

_MOST_KINDS = 1000


class DropRules:
    """The filters that NeMo applies between a source and its sampler, and the filter's own.

    Args:
        rules: The bins and limits.
        count: Counts tokens. None where neither the rules nor NeMo have a use for them.
        loader: The loader's settings.
        skip_bad: Whether a row that cannot be tokenised has to be kept from NeMo.
    """

    def __init__(
        self, rules: Rules, count: TokenCounter | None, loader: LoaderConfig, skip_bad: bool
    ) -> None:
        self.rules, self._count, self._loader = rules, count, loader
        self._needs_tokens = rules.needs_tokens
        self._nemo_tokenizes = count is not None and loader.get("pretokenize", True)
        self._multimodal = bool(loader.get("use_multimodal_sampling"))
        self._total = loader.get("measure_total_length", True)
        self._field_filters = _field_filters(loader)
        # NeMo's filters on fields pass over the MixedCut that noise or padding makes of a row.
        self._nemo_sees_fields = not (loader.get("noise_path") or loader.get("pad_min_duration"))
        self._text_window = None
        if self._multimodal and self._nemo_tokenizes:
            self._text_window = loader.get("cut_text_into_windows_tokens")
        self._may_wait = (
            self._nemo_tokenizes
            and not rules.adds_limits
            and self._nemo_sees_fields
            and self._text_window is None
            and not (skip_bad and count is not None and count.has_prompt)
        )
        self.ctc: tuple[CtcFrames, Encode] | None = None
        self._tried: set[tuple[object, ...]] = set()

    def can_wait(self, example: Example) -> bool:
        """Whether NeMo may have the example first, so that its tokens need not be counted twice.

        This needs the filter to drop no more than NeMo does, and tokenising to succeed. Only a
        row's language or fields can make it fail, so the first row of each kind does not wait.
        """
        if not self._may_wait or self._count is None:
            return False
        if isinstance(example, Cut) and example.custom and "alt_text" in example.custom:
            return False
        return self._count.kind_of(example) in self._tried

    def copies_of(self, example: Example, tokenized: bool = False) -> tuple[list[Copy], bool]:
        """What becomes of each copy of a row, and whether only the filter can make it so."""
        kind = None
        is_first_try = self._may_wait and not tokenized and len(self._tried) < _MOST_KINDS
        if is_first_try and self._count is not None:
            # Tokenising adds fields to the example, so take its kind first.
            kind = self._count.kind_of(example)
        texts = [(part, *self._counted(text, tokenized)) for part, text in self.texts_of(example)]
        if kind is not None:
            self._tried.add(kind)

        def copies_under(rules: Rules) -> list[Copy]:
            copies = []
            for part, text, tokens in texts:
                copies += self._copies(rules, part, text, tokens)
            return copies

        copies, must_remove = self.rules.decide_drops(copies_under)
        if self.ctc is not None and isinstance(example, Cut):
            by_part = {part: text for part, text, _ in texts}
            for number, copy in enumerate(copies):
                text = by_part[copy.text_part]
                if copy.reason is None and not _can_align(text, copy, *self.ctc):
                    copies[number] = copy._replace(reason=codes.CTC_ZERO_LOSS.name)
        return copies, must_remove

    def lengths_of(self, example: Example) -> list[Bin]:
        """What the sampler measures of each copy of a row that passes the rules."""
        lengths: list[Bin] = []
        for part, given in self.texts_of(example):
            text, tokens = self._counted(given, tokenized=False)
            if not isinstance(text, Cut) and not self._multimodal:
                raise ValueError("text needs use_multimodal_sampling")
            for copy in self._copies(self.rules, part, text, tokens):
                if copy.reason is None and isinstance(text, Cut):
                    length = self._frames(copy.seconds) if self._multimodal else copy.seconds
                    lengths.append((length, tokens or 0))
                elif copy.reason is None:
                    source, target, _ = text_lengths(text)
                    lengths.append((max(source, 1), target))
        return lengths

    def texts_of(self, example: Example) -> list[tuple[str, Example]]:
        """The examples that NeMo makes of one before it tokenises, each with words to name it."""
        if self._text_window is not None and self._count is not None:
            split = dataloader._cut_text_into_windows
            windows = split(example, self._text_window, self._count.tokenizer)
            return [(f", window {number}", window) for number, window in enumerate(windows, 1)]
        selector = self._loader.get("channel_selector")
        if selector is not None and isinstance(example, MultiCut):
            example = dataloader._select_channel(example, selector)
        texts = [("", example)]
        if isinstance(example, Cut) and example.custom:
            # These inherit no field and no tag.
            for key, fields in (example.custom.get("alt_text") or {}).items():
                translate = partial(replace, text=fields["text"], language=fields["lang"])
                translation = fastcopy(example.map_supervisions(translate), custom=dict(fields))
                texts.append((f", alt_text {key}", translation))
        return texts

    def _counted(self, example: Example, tokenized: bool) -> tuple[Example, int | None]:
        count, tokens = self._count, None
        if tokenized or (count is None and self._needs_tokens):
            tokens = stored_tokens(example, prompted=count is not None and count.has_prompt)
        if tokens is None and count is not None:
            if not self._nemo_tokenizes:
                example = fastcopy(example, custom=dict(example.custom or {}))
            tokens = count(example)
        if tokens is None and self._needs_tokens:
            if count is None:
                raise ValueError("the loader has no tokenizer")
            raise ValueError("it has no text")
        return example, tokens

    def _copies(self, rules: Rules, part: str, example: Example, tokens: int | None) -> list[Copy]:
        if not isinstance(example, Cut):
            seconds = sum(cut.duration for cut in cuts_in(example))
            reason = self._text_reason(rules, example, seconds)
            return [Copy(part, speed, seconds, tokens, reason) for speed in rules.speeds]
        reason = None
        if self._nemo_sees_fields or rules is self.rules:
            reason = self._field_reason(example)
        measure = None
        if self._multimodal and rules.buckets.has_limits:
            measure = self._in_tokens
        return rules.copies(part, example.duration, tokens, reason, measure)

    def _field_reason(self, cut: Cut) -> str | None:
        for reason, passes in self._field_filters.items():
            if not passes(cut):
                return reason
        return None

    def _frames(self, seconds: float) -> int:
        return math.ceil(seconds / self._loader["token_equivalent_duration"])

    def _in_tokens(self, seconds: float, tokens: int) -> tuple[int, int]:
        frames = self._frames(seconds)
        if self._total and not self.rules.buckets.is_2d:
            return frames + tokens, tokens
        return frames, tokens

    def _text_reason(self, rules: Rules, example: Example, seconds: float) -> str | None:
        if seconds:
            reason = rules.duration_reason(seconds)
            if reason is not None:
                return reason
        least, most = self._loader.get("min_tokens"), self._loader.get("max_tokens")
        if not (rules.buckets.has_limits or least or most or rules.limits_tpt):
            return None
        if self._count is None:
            raise ValueError("its length is in tokens, and the filter has no tokenizer")
        source, target, total = text_lengths(example)
        length = total if self._total else source
        if length < (least or 0) or (most is not None and length > most):
            return "token-count"
        if rules.limits_tpt:
            ratio = sampling.TokenPerTokenFilter(*rules.tokens_per_token)
            if not ratio(example):
                return "token-rate"
        if rules.buckets.is_2d:
            length = source
        bucket = rules.buckets.select_bucket(length, target)
        return bucket if isinstance(bucket, str) else None


def _can_align(cut: Cut, copy: Copy, frames: CtcFrames, encode: Encode) -> bool:
    if copy.tokens is not None and 2 * copy.tokens <= frames.of(copy.seconds):
        return True
    tokens: list[int] = []
    for supervision in cut.supervisions:
        own = (supervision.custom or {}).get("tokens")
        if own is None:
            own = encode(supervision.text or "", supervision.language)
        tokens.extend(own)
    return frames.fits(tokens, copy.seconds)


def _field_filters(loader: LoaderConfig) -> dict[str, Callable[[Cut], bool]]:
    """NeMo's filters on a row's own fields, by reason. Before 2.7 it has none."""
    if not hasattr(sampling, "ValidationStatusFilter"):
        return {}
    filters = {"validation-status": sampling.ValidationStatusFilter(loader.get("keep", "pass"))}
    cer = loader.get("max_cer")
    if cer not in (None, math.inf):
        filters["max-cer"] = sampling.CERFilter(cer)
    similarity = loader.get("min_context_speaker_similarity")
    if similarity not in (None, -1):
        filters["speaker-similarity"] = sampling.ContextSpeakerSimilarityFilter(similarity)
    return filters
