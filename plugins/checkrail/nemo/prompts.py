"""Count a manifest's tokens under a prompt format, such as Canary's, with NeMo's formatter."""

from __future__ import annotations

from lhotse import MonoCut, SupervisionSegment

from checkrail.core.report import Report
from checkrail.nemo.corpus import Corpus
from checkrail.nemo.manifest import Row
from checkrail.nemo.measure import TokenCounter, load_tokenizer, not_tokenized


class PromptedCounter:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        tokenizer = load_tokenizer(corpus.tokenizer, corpus.prompt_format)
        self._count = TokenCounter(tokenizer, corpus.prompt_format)

    def __call__(self, rows: list[Row], report: Report) -> tuple[list[Row], list[int]]:
        counted, counts = [], []
        for row in rows:
            fields, seconds = row.fields, row.fields["duration"]
            text, language = fields[self._corpus.text_field], fields.get(self._corpus.lang_field)
            said = SupervisionSegment(
                row.place, row.place, 0, seconds, text=text, language=language
            )
            cut = MonoCut(row.place, 0, seconds, 0, [said], custom=dict(fields))
            try:
                counts.append(self._count(cut))
                counted.append(row)
            except Exception as cause:
                report.reject(not_tokenized(row.place, cause))
        return counted, counts
