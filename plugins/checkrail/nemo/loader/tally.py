"""Rows and hours by outcome."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from checkrail.core.findings import Finding, printable
from checkrail.nemo import codes
from checkrail.nemo.buckets.rules import REMEDIES

KEPT = "kept"

_MOST_DROPPED, _MOST_TO_BINS = 0.5, 0.05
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

    def to_plain(self) -> dict[str, Any]:
        return {k: {"rows": n, "hours": self.seconds[k] / 3600} for k, n in self.rows.items()}

    def add_plain(self, plain: Mapping[str, Any]) -> Tally:
        for outcome, amount in plain.items():
            self.add(outcome, amount["hours"] * 3600, amount["rows"])
        return self

    def __str__(self) -> str:
        def amount(outcome: str) -> str:
            return f"{self.rows.get(outcome, 0):,} ({self.seconds.get(outcome, 0) / 3600:.3f} h)"

        reasons = "".join(f"; {k}: {amount(k)}" for k in sorted(self.rows) if k != KEPT)
        share = self.dropped / max(self.read, 1)
        text = (
            f"read {self.read:,} rows, kept {amount(KEPT)}, dropped {self.dropped:,} ({share:.1%})"
        )
        return printable(text + reasons)


def excess_of_drops(
    source: str, tally: Tally, limit: float | None, more: str = ""
) -> Finding | None:
    """The error that stops training over a source, if any. `limit` is the user's own."""
    if tally.read == 0:
        return codes.NO_ROWS(place=source, problem="It is empty.", remedy="Check the path.")
    asked_for = sum(tally.rows.get(reason, 0) for reason in _ASKED_FOR)
    offered, to_bins = tally.read - asked_for, [r for r in _BY_BINS if r in tally.rows]
    reasons = [reason for reason in tally.rows if reason != KEPT]
    share = _MOST_DROPPED if limit is None else limit
    if KEPT not in tally.rows:
        excess = "every row"
    elif tally.dropped - asked_for > share * offered:
        excess = f"more than max_drop_share = {share:g}"
    elif limit is None and sum(map(tally.rows.__getitem__, to_bins)) > _MOST_TO_BINS * offered:
        excess, reasons = f"over {_MOST_TO_BINS:.0%} to its bins alone", to_bins
    else:
        return None
    commonest = max(reasons, key=tally.rows.__getitem__)
    remedy = REMEDIES.get(commonest, "Correct the rows, or the limit that they break.")
    if KEPT in tally.rows:
        remedy += " To train without them, set max_drop_share."
    return codes.TOO_MANY_DROPS(
        place=source, problem=f"It loses {excess}: {tally}.", remedy=f"{remedy} {more}".strip()
    )
