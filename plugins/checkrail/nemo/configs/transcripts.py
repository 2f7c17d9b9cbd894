"""Find transcripts that teach nothing: too long for CTC, or with characters that have no token."""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from itertools import pairwise

from checkrail.core.errors import CheckrailError
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.rules import Copy, Rules
from checkrail.nemo.configs.training_config import TrainingConfig, is_ctc_head
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.data.tokens import Pieces
from checkrail.nemo.data.vocabularies import unknown_characters

_EXAMPLES = 3


class Transcripts:
    def __init__(self, config: TrainingConfig, report: Report) -> None:
        self._config, self.report = config, report
        self._unknown: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = defaultdict(list)

    def inspector(self, corpus: Corpus, rules: Rules) -> Callable[[Row, list[Copy]], None]:
        """A function to call with each row and its copies."""
        pieces = Pieces(corpus.tokenizer)
        frames_of = self._frames_of
        if frames_of and not pieces.models:
            self._not_checked("It names no tokenizer.", "Give --tokenizer.")

        def inspect(row: Row, copies: list[Copy]) -> None:
            kept = [copy for copy in copies if copy.reason is None]
            if not kept or (vocabulary := pieces.of(row, corpus.lang_field)) is None:
                return
            text = row.fields.get(corpus.text_field, "")
            ids = vocabulary.encode(text)
            for character in unknown_characters(vocabulary, text, ids):
                self._unknown[character] += 1
                if self._unknown[character] <= _EXAMPLES:
                    self._examples[character].append(row.place)
            if frames_of is None:
                return
            # CTC needs a blank between two equal tokens.
            needed = len(ids) + sum(first == second for first, second in pairwise(ids))
            for copy in kept:
                if needed > (frames := frames_of(round(copy.seconds * rules.sample_rate))):
                    self._too_long(row, copy, needed, frames)

        return inspect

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
            self.report.add(finding)

    def _too_long(self, row: Row, copy: Copy, needed: int, frames: int) -> None:
        speed = f" at speed {copy.speed}" if copy.speed != 1 else ""
        finding = codes.CTC_ZERO_LOSS(
            place=copy.part,
            problem=f"It needs {needed} frames and has {frames}{speed}, so its CTC loss is zero.",
            remedy="Check its transcript, or use larger tokens or less subsampling.",
            value=row.fields.get("audio_filepath"),
        )
        self.report.add(finding)

    @cached_property
    def _frames_of(self) -> Callable[[int], int] | None:
        """The encoder's frames for a number of samples. None unless the model has a CTC head."""
        config = self._config
        try:
            if not is_ctc_head(config.model_key("aux_ctc") or config.model_key("decoder")):
                return None
            if find_spec("nemo") is None:
                self._not_checked("Only NeMo can count its frames.", "Install NeMo.")
                return None
            from checkrail.nemo.model.frames import frame_counter

            return frame_counter(config.model_key("preprocessor"), config.model_key("encoder"))
        except CheckrailError as refusal:
            self._not_checked(refusal.findings[0].problem, refusal.findings[0].remedy)
            return None

    def _not_checked(self, reason: str, remedy: str) -> None:
        finding = codes.CTC_ZERO_LOSS_UNCHECKED(
            place=self._config.path,
            problem=f"{reason} So rows were not checked for CTC.",
            remedy=remedy,
        )
        self.report.add(finding)
