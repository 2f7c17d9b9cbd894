"""Hold transcripts against the model: its tokenizer, its CTC frames and its decoder's positions."""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.rules import FORESEEN, Copy
from checkrail.nemo.configs.training_config import TrainingConfig
from checkrail.nemo.data.ctc import CtcFrames
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.data.nemo_archive import ANY_LANGUAGE
from checkrail.nemo.data.tokens import Tokenizers
from checkrail.nemo.data.vocabularies import Vocabulary, unknown_characters
from checkrail.nemo.model.frames import frames_or_note, not_checked

_EXAMPLES = 3
_DROP_CODES = {code.name: code for code in FORESEEN}


class Transcripts:
    def __init__(self, files: dict[str, Path], report: Report) -> None:
        self._models, self._report = Tokenizers(files).models, report
        self._unknown: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)
        self.ctc: CtcFrames | None = None
        self._second_head: CtcFrames | None = None
        self.most_tokens: int | None = None

    @classmethod
    def of_model(
        cls, config: TrainingConfig, files: dict[str, Path], report: Report
    ) -> Transcripts:
        texts = cls(files, report)
        texts.most_tokens = config.most_tokens()
        is_hybrid = config.kind() == "hybrid"
        if not is_hybrid and config.kind() != "ctc":
            return texts
        try:
            parts = config.model_key("preprocessor"), config.model_key("encoder")
        except CheckrailError as refusal:
            report.add(not_checked(refusal.findings[0].problem))
            return texts
        if not files:
            report.add(not_checked("The config names no tokenizer."))
        elif is_hybrid:
            texts._second_head = frames_or_note(*parts, report)
        else:
            texts.ctc = frames_or_note(*parts, report)
        return texts

    def encode(self, text: str, language: str | None) -> list[int]:
        vocabulary = self._vocabulary(language)
        if vocabulary is None:
            return []
        return vocabulary.encode(text)

    def encode_row(self, row: Row) -> list[int]:
        """For the older loader, whose text may be a list of spans in several languages."""
        fields = row.fields
        if fields.get("token_labels") is not None:
            return fields["token_labels"]
        spans = fields["text"]
        if isinstance(spans, str):
            spans = [{"str": spans, "lang": fields.get("lang")}]
        for span in spans:
            if self._models and span["str"] and self._vocabulary(span["lang"]) is None:
                raise ValueError(f"its language, {quoted(span['lang'])}, has no tokenizer")
        copies = [Copy("", 1, fields["duration"], None, None)]
        tokens = []
        for span in spans:
            tokens += self.inspect(row.place, span["str"], span["lang"], copies)
        return tokens

    def inspect(
        self, place: str, text: str, language: str | None, kept: Sequence[Copy]
    ) -> list[int]:
        """Encode a text. Note its unknown characters, and the `kept` copies that CTC cannot use."""
        vocabulary = self._vocabulary(language)
        if not text or vocabulary is None:
            return []
        tokens = vocabulary.encode(text)
        for character in unknown_characters(vocabulary, text, tokens):
            self._unknown[character] += 1
            if self._unknown[character] <= _EXAMPLES:
                self._examples[character].append(place)
        for copy in kept:
            if self._second_head and not self._second_head.fits(tokens, copy.seconds):
                frames = self._second_head.of(copy.seconds)
                finding = codes.CTC_HEAD_IDLE(
                    place=place,
                    problem=f"It has only {frames} frames, so its CTC loss is zero.",
                    remedy="The transducer learns from it. Check its transcript.",
                )
                self._report.add(finding)
        return tokens

    def dropped(self, place: str, name: str | None, copy: Copy) -> None:
        """Rows that are dropped for an error have a finding of their own."""
        if copy.reason == codes.SKIPME.name:
            self._report.add(codes.skipme(place))
        code = _DROP_CODES.get(copy.reason or "")
        if code is None:
            return
        speed = f" at speed {copy.speed}" if copy.speed != 1 else ""
        lengths = f"{copy.seconds:g} s"
        if self.ctc is not None and code is codes.CTC_ZERO_LOSS:
            lengths = f"{self.ctc.of(copy.seconds)} frames"
        if copy.tokens is not None:
            lengths += f" and {copy.tokens} tokens"
        row = "The row" if name is None else quoted(name)
        problem = f"{row} would be dropped{speed}, with {lengths}."
        self._report.add(code(place=place, problem=problem, remedy=FORESEEN[code], value=name))

    def finish(self) -> None:
        for character, rows in self._unknown.most_common():
            name = unicodedata.name(character, f"U+{ord(character):04X}")
            examples = "; ".join(self._examples[character])
            finding = codes.UNKNOWN_CHARACTER(
                place=f"the character {character!r} ({name})",
                problem=f"It has no token, and is in {rows:,} of the rows, such as {examples}.",
                remedy="Normalise the text, or use a tokenizer that has it.",
                value=rows,
            )
            self._report.add(finding)

    def _vocabulary(self, language: str | None) -> Vocabulary | None:
        if not self._models or ANY_LANGUAGE in self._models:
            return self._models.get(ANY_LANGUAGE)
        return self._models.get(str(language))
