"""Check manifests for which there is no config. This needs no NeMo."""

from __future__ import annotations

from collections.abc import Iterator

from checkrail.core.report import Report
from checkrail.nemo.data.audio import inspect_audio, several_channels
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.data.manifest import Row


def durations_of_good_rows(corpus: Corpus, audio: bool, report: Report) -> Iterator[float]:
    """What is wrong with the other rows is added to `report`."""
    rows = corpus.good_rows(report)
    if audio:
        rows = _with_audio(rows, report)
    rows = corpus.with_translations(rows)
    for block, _ in corpus.counted(rows, report):
        for row in block:
            yield row.fields["duration"]


def _with_audio(rows: Iterator[Row], report: Report) -> Iterator[Row]:
    for row in rows:
        # The audio of a tarred manifest is inside its tar files.
        if "shard_id" not in row.fields:
            row.fields["duration"], channels, finding = inspect_audio(row)
            if channels > 1:
                report.add(several_channels(row.place, channels))
            if finding is not None:
                report.add(finding)
                if finding.severity == "error":
                    continue
        yield row
