"""Rows and hours by outcome."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from checkrail.core.findings import Finding, printable
from checkrail.nemo import codes
from checkrail.nemo.buckets.rules import REMEDIES

KEPT = "kept"

# Without max_drop_share: the share of a source that may be dropped in all, and by the bins alone.
_MOST_DROPPED = 0.5
_MOST_TO_BINS = 0.05
_BY_BINS = (codes.TOO_LONG.name, codes.TOO_MANY_TOKENS.name)
_ASKED_FOR = (codes.SKIPME.name, codes.MAX_UTTS.name)


class Tally:
    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.seconds: dict[str, float] = {}
        self.read = 0

    @classmethod
    def of(cls, parts: Iterable[Tally]) -> Tally:
        total = cls()
        for part in parts:
            for outcome, rows in part.rows.items():
                total.add(outcome, part.seconds[outcome], rows)
        return total

    def add(self, outcome: str, seconds: float, rows: int = 1) -> None:
        self.rows[outcome] = self.rows.get(outcome, 0) + rows
        self.seconds[outcome] = self.seconds.get(outcome, 0.0) + seconds
        self.read += rows

    @property
    def dropped(self) -> int:
        return self.read - self.rows.get(KEPT, 0)

    def to_plain(self) -> dict[str, dict[str, float]]:
        return {
            outcome: {"rows": rows, "hours": self.seconds[outcome] / 3600}
            for outcome, rows in self.rows.items()
        }

    def add_plain(self, plain: Mapping[str, Any]) -> Tally:
        for outcome, amount in plain.items():
            self.add(outcome, amount["hours"] * 3600, amount["rows"])
        return self

    def __str__(self) -> str:
        def amount(outcome: str) -> str:
            return f"{self.rows.get(outcome, 0):,} ({self.seconds.get(outcome, 0) / 3600:.3f} h)"

        share = self.dropped / max(self.read, 1)
        text = f"read {self.read:,} rows, kept {amount(KEPT)}, "
        text += f"dropped {self.dropped:,} ({share:.1%})"
        for reason in sorted(self.rows.keys() - {KEPT}):
            text += f"; {reason}: {amount(reason)}"
        return printable(text)


def excess_of_drops(
    source: str, tally: Tally, limit: float | None, more: str = ""
) -> Finding | None:
    """The error that stops training over a source, if any. `limit` is the user's own."""
    if tally.read == 0:
        return codes.empty_source(source)
    asked_for = sum(tally.rows.get(reason, 0) for reason in _ASKED_FOR)
    offered = tally.read - asked_for
    to_bins = [reason for reason in _BY_BINS if reason in tally.rows]
    reasons = [reason for reason in tally.rows if reason != KEPT]
    share = _MOST_DROPPED if limit is None else limit
    if KEPT not in tally.rows:
        excess = "every row"
    elif tally.dropped - asked_for > share * offered:
        excess = f"more than max_drop_share = {share:g}"
    elif limit is None and sum(tally.rows[each] for each in to_bins) > _MOST_TO_BINS * offered:
        excess, reasons = f"over {_MOST_TO_BINS:.0%} to its bins alone", to_bins
    else:
        return None
    commonest = max(reasons, key=lambda reason: tally.rows[reason])
    remedy = REMEDIES.get(commonest, "Correct the rows, or the limit that they break.")
    if KEPT in tally.rows:
        remedy += " To train without them, set max_drop_share."
    return codes.TOO_MANY_DROPS(
        place=source, problem=f"It loses {excess}: {tally}.", remedy=f"{remedy} {more}".strip()
    )
