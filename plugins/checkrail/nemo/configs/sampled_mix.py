"""Read a loader's sources as its sampler will be offered them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from checkrail.core.options import Options
from checkrail.core.report import Report
from checkrail.nemo import FRAMEWORK, codes
from checkrail.nemo.buckets.mix import Mix, Part
from checkrail.nemo.buckets.rules import Bin
from checkrail.nemo.configs.training_config import DataSource, Loader
from checkrail.nemo.data.lengths import Lengths

_ROWS_PER_BLOCK = 4096
# Some of the types that NeMo has to read never end.
_MOST_OTHER_ROWS = 200_000


def read_mix(
    loader: Loader, sources: Sequence[DataSource], files: dict[str, Path], report: Report
) -> Mix:
    """The bins that the loader may have already are no limit. `files` are the tokenizer's."""
    parts = [_read(_without_bins(source, bool(files)), files, report) for source in sources]
    report.raise_errors()
    weights = _weights(loader, sources, [part.rows_read for part in parts])
    kept = []
    for part, weight in zip(parts, weights, strict=True):
        if part.lengths.count and weight:
            kept.append(part._replace(weight=weight))
        elif weight:
            raise codes.NO_ROWS.refusal(
                place=part.name,
                problem=f"None of its {part.rows_read:,} rows is within the loader's limits.",
                remedy="Widen them, or leave this source out.",
                value=part.rows_read,
            )
    if not kept:
        raise codes.NO_ROWS.refusal(
            place=loader.place,
            problem="All its sources have a weight of 0.",
            remedy="Give one a weight.",
        )
    in_tokens = bool(loader.settings.get("use_multimodal_sampling"))
    return Mix(kept, in_tokens, is_2d=any(part.lengths.tokens.any() for part in kept))


def _without_bins(source: DataSource, has_tokens: bool) -> DataSource:
    def limits(settings: Any) -> dict[str, Any]:
        dropped = ["bins", "bucket_duration_bins", "bucket_batch_size", "strict"]
        for key in ("min_tps", "max_tps", "min_tpt", "max_tpt"):
            dropped += [key] if isinstance(settings.get(key), list) or not has_tokens else []
        return {key: value for key, value in settings.items() if key not in dropped}

    loader = replace(source.loader, settings=limits(source.loader.settings))
    return replace(source, loader=loader, own=limits(source.own))


def _read(source: DataSource, files: dict[str, Path], report: Report) -> Part:
    rows = (
        _of_others(source, files, report) if source.entry else _of_manifests(source, files, report)
    )
    read = 0

    def blocks() -> Iterator[tuple[list[float], list[int]]]:
        nonlocal read
        while block := list(islice(rows, _ROWS_PER_BLOCK)):
            read += len(block)
            copies = list(chain.from_iterable(block))
            yield [length for length, _ in copies], [int(tokens) for _, tokens in copies]

    lengths = Lengths.of(blocks())
    return Part(source.name, lengths, read)


def _of_manifests(
    source: DataSource, files: dict[str, Path], report: Report
) -> Iterator[list[Bin]]:
    """For each row, the lengths of its copies that pass the limits."""
    settings, rules, unit = source.loader.settings, source.rules(), None
    if settings.get("use_multimodal_sampling"):
        with Options(source.loader.place) as options:
            key = "token_equivalent_duration"
            unit = options.number(key, settings.get(key), above=0)
    corpus, skip_bad = source.corpus(files, needs_text=bool(files)), report.skip_bad
    report.skip_bad = skip_bad or bool(source.own.get("skip_bad"))
    lengths: list[Bin] | None = None
    for block, counts in corpus.counted(corpus.with_translations(corpus.good_rows(report)), report):
        for row, tokens in zip(block, counts, strict=True):
            if row.translation is None and lengths is not None:
                yield lengths
                lengths = None
            copies = rules.copies("", row.fields["duration"], tokens, source.field_reason(row))
            seconds = [copy.seconds for copy in copies if copy.reason is None]
            lengths = lengths or []
            lengths += [
                (each if unit is None else math.ceil(each / unit), tokens) for each in seconds
            ]
    report.skip_bad = skip_bad
    if lengths is not None:
        yield lengths


def _of_others(source: DataSource, files: dict[str, Path], report: Report) -> Iterator[list[Bin]]:
    FRAMEWORK.require()
    from checkrail.nemo.loader.other_sources import lengths_by_row

    rows = lengths_by_row(source.name, source.entry, source.loader.settings, source.rules(), files)
    yield from islice(rows, _MOST_OTHER_ROWS)
    if next(rows, None) is not None:
        finding = codes.ROWS_SAMPLED(
            place=source.name,
            problem=f"It is judged by its first {_MOST_OTHER_ROWS:,} rows.",
            remedy="Shuffle it if it is sorted.",
            value=_MOST_OTHER_ROWS,
        )
        report.add(finding)


def _weights(loader: Loader, sources: Sequence[DataSource], rows: list[int]) -> list[float]:
    """How often a row of each source is drawn.

    The entries of an `input_cfg` are drawn alike unless they have weights, and the paths of a list
    by their rows. Weights apply before any row is dropped.
    """
    if loader.settings.get("force_finite") or loader.settings.get("metadata_only"):
        return [1.0] * len(sources)
    given = loader.settings.get("reweight_temperature")
    siblings: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
    paths = [tuple(number for number, _ in source.position) for source in sources]
    with Options(loader.place) as options:
        for source, path, count in zip(sources, paths, rows, strict=True):
            for level, (number, stated) in enumerate(source.position):
                is_list = level == len(path) - 1
                weight = (count if is_list else 1) if stated is None else stated
                weight = options.number(f"the weight of {source.name}", weight, minimum=0)
                power = (given[level : level + 1] or [1])[0] if isinstance(given, list) else given
                if power is not None and not is_list:
                    weight **= options.number("reweight_temperature", power)
                siblings[path[:level]][number] = weight
    totals = {above: sum(weights.values()) or 1 for above, weights in siblings.items()}
    return [
        math.prod(siblings[path[:n]][path[n]] / totals[path[:n]] for n in range(len(path)))
        / max(count, 1)
        for path, count in zip(paths, rows, strict=True)
    ]
