"""One pass over one source, through NeMo's own iterators, with nothing lost on the way."""

from __future__ import annotations

import copy
import json
import os
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from lhotse.dataset.dataloading import resolve_seed
from lhotse.serialization import open_best
from nemo.collections.common.data.lhotse.nemo_adapters import (
    LazyNeMoIterator,
    LazyNeMoTarredIterator,
    expand_sharded_filepaths,
)

from checkrail.core.errors import BadValueError, CheckrailError
from checkrail.core.findings import NO_VALUE, Finding, error
from checkrail.nemo.data.audio import contradiction, inspect_audio, unreadable
from checkrail.nemo.data.manifest import MAX_SECONDS, Row, read_manifest

_ROW_KEY = "_checkrail_row"


@dataclass(slots=True)
class Item:
    """One row of a source. If it gave no `example`, `lost` is its drop reason."""

    place: str
    name: str | None
    seconds: float
    example: Any = None
    lost: str | None = None
    finding: Finding | None = None


class ManifestReader:
    """A NeMo manifest of plain audio files, or a tarred one under `metadata_only`."""

    def __init__(self, config: Mapping[str, Any], verify_audio: bool) -> None:
        self.name = str(config["manifest_filepath"])
        self.paths: list[str] = list(expand_sharded_filepaths(self.name))
        self._config, self._epoch = config, 0
        self._opens_audio = not config.get("metadata_only")
        self._verify_audio = verify_audio
        keys = ("text_field", "lang_field", "shard_seed", "extra_fields")
        self._arguments = {key: config[key] for key in keys if key in config}

    def rows(self, path: str) -> Iterator[Row]:
        remote = "://" in path or path.startswith("pipe:")
        return read_manifest(
            path, self._config.get("text_field", "text"), _fetch if remote else None
        )

    def __iter__(self) -> Iterator[Item]:
        stock = LazyNeMoIterator(self.name, metadata_only=not self._opens_audio, **self._arguments)
        # NeMo turns each row of `source` into one cut, so it is fed one checked row at a time.
        waiting: list[dict[str, Any]] = []
        stock.source = iter(waiting.pop, None)
        cuts = iter(stock)
        for row in (row for path in self._in_order(self.paths) for row in self.rows(path)):
            item = _item_of(row)
            if item.lost is None and self._opens_audio:
                # Given a sampling rate, NeMo trusts the row and does not look at the file.
                trusted = "sampling_rate" in row.fields or "sample_rate" in row.fields
                if self._verify_audio or not trusted:
                    seconds, item.finding = inspect_audio(row, header=trusted)
                    row.fields["duration"] = seconds if item.finding else item.seconds
            if item.lost is None and (item.finding is None or item.finding.severity != "error"):
                waiting.append(dict(row.fields))
                try:
                    _attach(item, row, next(cuts))
                except Exception as cause:
                    item.finding, cuts = unreadable(row, cause), iter(stock)
            yield item

    def _in_order(self, shards: Iterable[Any]) -> list[Any]:
        order = list(shards)
        if self._config.get("shuffle"):
            seed = resolve_seed(self._config.get("shard_seed", "trng"))
            random.Random(seed + self._epoch).shuffle(order)
        self._epoch += 1
        return order


class TarReader(ManifestReader):
    """A tarred NeMo manifest, a shard at a time, so that rows which never come are noticed."""

    def __init__(self, config: Mapping[str, Any], skip_bad: bool) -> None:
        super().__init__(config, verify_audio=False)
        self._whole: dict[Any, list[Row]] = defaultdict(list)
        self._homeless: list[Row] = []
        self._slicing = {key: config[key] for key in ["slice_length"] if config.get(key)}
        with tempfile.TemporaryDirectory() as folder:
            manifest: Any = self.name if len(self.paths) > 1 else self._stand_in(Path(folder))
            skip = config.get("skip_missing_manifest_entries") or config.get("tarred_random_access")
            self._stock = LazyNeMoTarredIterator(
                manifest,
                config["tarred_audio_filepaths"],
                # A row that was skipped as bad leaves its audio without an entry.
                skip_missing_manifest_entries=bool(skip) or skip_bad,
                **self._slicing,
                **self._arguments,
            )
        self._manifests = dict(zip(self._stock.shard_id_to_manifest, self.paths, strict=False))
        for tar in self._stock.tar_paths:
            if ":" not in tar and not os.path.isfile(tar):
                remedy = "Restore it, or correct tarred_audio_filepaths."
                raise BadValueError(error("missing-audio", tar, NO_VALUE, "does not exist", remedy))

    def _stand_in(self, folder: Path) -> Path:
        """NeMo reads an unsharded manifest at construction, so it gets only the shards' numbers."""
        for row in self.rows(self.paths[0]):
            shard = row.fields.get("shard_id")
            if type(shard) is int:
                self._whole[shard].append(row)
            else:
                missing = error("manifest-row", row.place, shard, "has no shard_id", "Give one.")
                self._homeless.append(row._replace(problem=row.problem or missing))
        path = folder / Path(self.paths[0]).name.removesuffix(".gz")
        path.write_text("".join(json.dumps({"shard_id": shard}) + "\n" for shard in self._whole))
        return path

    def __iter__(self) -> Iterator[Item]:
        yield from map(_item_of, self._homeless)
        for shard in self._in_order(self._stock.shard_ids):
            rows = self._whole[shard] if self._whole else list(self.rows(self._manifests[shard]))
            items = [_item_of(row) for row in rows]
            stock = copy.copy(self._stock)
            stock.epoch = self._epoch + shard
            stock.paths = [rows[0].manifest if rows else self.name]
            stock.shard_id_to_manifest = {
                shard: [
                    {**row.fields, _ROW_KEY: number, "_skipme": item.lost is not None}
                    for number, (row, item) in enumerate(zip(rows, items, strict=True))
                    if type(row.fields.get("audio_filepath")) is str
                ]
            }
            yield from (item for item in items if item.lost)
            awaited = {number: item for number, item in enumerate(items) if not item.lost}
            for cut in stock:
                del cut.custom["_skipme"]
                number = cut.custom.pop(_ROW_KEY)
                # A copy, or the shard's audio would all stay in memory through `items`.
                item = copy.copy(items[number])
                awaited.pop(number, None)
                _attach(item, rows[number], cut)
                yield item
            # With slice_length, most rows are left out on purpose.
            for item in () if self._slicing else awaited.values():
                item.lost = "missing-from-tar"
                yield item


class ExampleReader:
    """Any other source, as NeMo's own parser gives it."""

    paths: tuple[str, ...] = ()

    def __init__(self, name: str, examples: Iterable[Any], verify_audio: bool) -> None:
        self.name, self._examples, self._verify_audio = name, examples, verify_audio

    def __iter__(self) -> Iterator[Item]:
        for number, example in enumerate(self._examples):
            name = getattr(example, "id", None)
            place = f"{self.name}, {f'entry {number}' if name is None else f'id {name}'}"
            item = Item(place, name, getattr(example, "duration", 0.0), example)
            recording = getattr(example, "recording", None) if self._verify_audio else None
            for source in getattr(recording, "sources", ()):
                if source.type == "file" and not os.path.isfile(source.source):
                    problem, remedy = "names no existing file", "Restore it, or correct the path."
                    item.finding = error("missing-audio", place, source.source, problem, remedy)
            yield item


@contextmanager
def reading_source(name: str) -> Iterator[None]:
    """Turn whatever NeMo or Lhotse raises over a source into a refusal that names it."""
    try:
        yield
    except CheckrailError:
        raise
    except Exception as cause:
        problem = f"cannot be read ({type(cause).__name__}: {cause})"
        remedy = "Correct the source, or its input_cfg entry."
        raise CheckrailError(error("source-failed", name, NO_VALUE, problem, remedy)) from cause


def _item_of(row: Row) -> Item:
    seconds, name = row.fields.get("duration", 0.0), row.fields.get("audio_filepath")
    known = isinstance(seconds, (int, float)) and 0 < seconds < MAX_SECONDS
    item = Item(row.place, name and str(name), seconds if known else 0.0, finding=row.problem)
    if row.problem is not None:
        item.lost = row.problem.code
    elif row.fields.get("_skipme"):
        item.lost = "skipme"
    return item


def _attach(item: Item, row: Row, cut: Any) -> None:
    if cut.duration <= 0:
        item.finding = unreadable(row, "it holds no samples")
        return
    item.finding = item.finding or contradiction(row, item.seconds, cut.duration)
    item.example, item.seconds = cut, cut.duration


def _fetch(path: str) -> BinaryIO:
    return open_best(path, "rb")
