"""Stream manifests with their token counts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from checkrail.core.console.progress import progress
from checkrail.core.errors import BadValueError
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.data.lengths import Lengths
from checkrail.nemo.data.manifest import Row, read_manifest
from checkrail.nemo.data.shards import expand_shards
from checkrail.nemo.data.tokens import Tokenizers
from checkrail.nemo.framework import FRAMEWORK

_ROWS_PER_BLOCK = 4096


@dataclass(frozen=True)
class Corpus:
    """Manifests, and how to count their tokens."""

    manifests: tuple[str, ...]
    tokenizer: dict[str, Path]
    prompt_format: str | None = None
    text_field: str = "text"
    lang_field: str = "lang"

    @property
    def paths(self) -> list[str]:
        return [path for pattern in self.manifests for path in expand_shards(pattern)]

    def good_rows(self, report: Report) -> Iterator[Row]:
        with progress("Reading manifests", None, "row") as bar:
            for path in self.paths:
                empty = True
                for row in read_manifest(path, self.text_field, cuts_too=True, text_elsewhere=True):
                    bar.update()
                    empty = False
                    if row.problem is not None:
                        report.reject(row.problem)
                    elif row.fields.get("_skipme"):
                        report.add(codes.skipme(row.place))
                    else:
                        yield row
                if empty:
                    report.reject(codes.empty_source(path))

    def with_translations(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Each row, followed by those that NeMo makes from its `alt_text`."""
        for row in rows:
            yield row
            translations = row.fields.get("alt_text") or {}
            for key, given in translations.items():
                fields = given | {
                    "audio_filepath": row.fields.get("audio_filepath"),
                    "duration": row.fields.get("duration"),
                    self.text_field: given["text"],
                    self.lang_field: given["lang"],
                }
                yield row._replace(fields=fields, translation=key)

    def counted(self, rows: Iterator[Row], report: Report) -> Iterator[tuple[list[Row], list[int]]]:
        """Blocks of rows with their token counts, which are 0 if there is no tokenizer."""
        tokenizers = Tokenizers(self.tokenizer)
        prompted = None
        if self.prompt_format is not None and self.tokenizer:
            FRAMEWORK.require()
            from checkrail.nemo.data.nemo_tokens import PromptedCounter

            prompted = PromptedCounter(
                self.tokenizer, self.prompt_format, self.text_field, self.lang_field
            )
        while block := list(islice(rows, _ROWS_PER_BLOCK)):
            if not self.tokenizer:
                yield block, [0] * len(block)
            elif prompted is not None:
                yield prompted(block, report)
            else:
                known = tokenizers.known(block, self.lang_field, report)
                yield known, tokenizers.count(known, self.text_field, self.lang_field)

    def lengths(self, report: Report) -> Lengths:
        blocks = self.counted(self.with_translations(self.good_rows(report)), report)
        lengths = Lengths.of(
            ([row.fields["duration"] for row in rows], tokens) for rows, tokens in blocks
        )
        report.raise_errors()
        if lengths.count == 0:
            nothing = codes.NO_ROWS(
                place=self.manifests[0], problem="It has no usable row.", remedy="See above."
            )
            raise BadValueError(*report.digest("warning"), nothing)
        return lengths
