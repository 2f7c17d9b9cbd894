"""One source behind the filter: each row is passed on, or counted under its reason."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo.collections.common.data.lhotse.cutset import attach_tags
from nemo.utils import logging

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, error
from checkrail.core.report import SHOWN_PER_CODE
from checkrail.nemo.buckets.rules import REMEDIES
from checkrail.nemo.data.manifest import place_of_text
from checkrail.nemo.data.nemo_tokens import not_tokenized
from checkrail.nemo.loader.drop_reasons import DropRules, translations
from checkrail.nemo.loader.readers import Item, reading_source
from checkrail.nemo.loader.report_writer import DROPS_FILE, writer_for
from checkrail.nemo.loader.tally import KEPT, Tally

# An endless or vast source cannot wait for its end to be found wanting.
_ROWS_BETWEEN_CHECKS = 10_000


@dataclass
class Settings:
    drop_rules: DropRules
    skip_bad: bool
    verify_audio: bool
    report_dir: Path
    reports: bool = True
    """False where another rank reads, and reports, the very same rows."""


class FilteredSource:
    def __init__(
        self, name: str, items: Iterable[Item], tags: Mapping[str, Any], settings: Settings
    ) -> None:
        self._name, self._items, self._tags, self._settings = name, items, tags, settings
        self._passes = 0
        self._warnings: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Any]:
        with reading_source(self._name):
            yield from self._one_pass()

    def _one_pass(self) -> Iterator[Any]:
        settings, speeds = self._settings, self._settings.drop_rules.rules.speeds
        writer = writer_for(settings.report_dir, logging) if settings.reports else None
        # perturb_speed makes three passes at once. Each pass counts the rows at one speed.
        turn, first_round = self._passes % len(speeds), self._passes < len(speeds)
        self._passes += 1
        tally, passed_on = Tally(), 0
        try:
            for item in self._items:
                reasons, tokens = self._examine(item)
                seconds, wanted = item.seconds / speeds[turn], None in reasons
                passed_on += wanted
                for key, reason in zip(tokens, reasons[turn :: len(speeds)], strict=True):
                    tally.add(reason or KEPT, seconds)
                    if writer is not None:
                        drop = _describe(item, key, tokens[key], speeds[turn]) if reason else None
                        writer.count(self._name, reason or KEPT, seconds, drop)
                    if tally.read % _ROWS_BETWEEN_CHECKS == 0:
                        self._check_share(tally, passed_on)
                if wanted:
                    yield item.example
            self._check_share(tally, passed_on)
        except Exception:
            if writer is not None:
                writer.write()
            raise
        if writer is not None and first_round:
            writer.write(always_log=True)

    def _examine(self, item: Item) -> tuple[list[str | None], Mapping[str | None, int | None]]:
        """The drop reason of each copy, and the tokens of each text by its `alt_text` key."""
        drop_rules = self._settings.drop_rules
        reasons: list[str | None] = []
        tokens: dict[str | None, int] = {}
        if item.example is not None and (item.finding is None or item.finding.severity != "error"):
            try:
                # Prompts read tags, which NeMo would only attach later.
                example = attach_tags(item.example, self._tags)
                texts = {None: example} | translations(example)
                tokens = {key: drop_rules.count(text) for key, text in texts.items()}
                reasons = drop_rules.drop_reasons([(texts[key], tokens[key]) for key in texts])
            except Exception as cause:
                item.finding = not_tokenized(item.place, cause)
        if (finding := item.finding) is not None:
            if finding.severity == "error":
                if not self._settings.skip_bad:
                    raise BadValueError(
                        finding, "To leave out and list bad rows, set skip_bad: true."
                    )
                item.lost, finding = finding.code, finding.as_warning("Skipped.")
            self._warnings[finding.code] += 1
            if self._warnings[finding.code] <= SHOWN_PER_CODE:
                logging.warning(str(finding))
        if item.lost:
            return [item.lost] * len(drop_rules.rules.speeds), {None: None}
        return reasons, tokens

    def _check_share(self, tally: Tally, passed_on: int) -> None:
        marked, limit = tally.rows.get("skipme", 0), self._settings.drop_rules.rules.max_drop_share
        if passed_on and tally.dropped - marked <= limit * (tally.read - marked):
            return
        if tally.read == 0:
            raise BadValueError(
                error("no-rows", self._name, NO_VALUE, "is empty", "Check the path.")
            )
        commonest = max(
            (reason for reason in tally.rows if reason != KEPT), key=tally.rows.__getitem__
        )
        excess = f"more than max_drop_share = {limit:g}" if passed_on else "every row"
        remedy = REMEDIES.get(commonest, "Correct the rows, or the limit that they break.")
        remedy += f" The rows are listed in {self._settings.report_dir / DROPS_FILE}."
        raise BadValueError(
            error("too-many-drops", self._name, NO_VALUE, f"loses {excess}: {tally}", remedy)
        )


def _describe(item: Item, key: str | None, tokens: int | None, speed: float) -> dict[str, Any]:
    place = place_of_text(item.place, key)
    drop = {"place": place, "name": item.name, "duration": item.seconds, "tokens": tokens}
    if speed != 1:
        drop["speed"] = speed
    if item.finding is not None:
        drop["finding"] = str(item.finding)
    return drop
