"""Collect findings: count them all, keep a bounded number, show a few of each kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding, Severity

KEPT_PER_CODE = 1000
SHOWN_PER_CODE = 10


class Logger(Protocol):
    """The standard library's logger, or NeMo's."""

    def info(self, msg: str, /) -> None: ...
    def warning(self, msg: str, /) -> None: ...


class Report:
    """The findings of one check. With `skip_bad`, a rejected entry is a warning, not an error."""

    def __init__(self, *, skip_bad: bool = False) -> None:
        self.skip_bad = skip_bad
        self.counts: Counter[tuple[Severity, str]] = Counter()
        self.findings: list[Finding] = []

    def add(self, finding: Finding) -> None:
        kind = finding.severity, finding.code
        self.counts[kind] += 1
        if self.counts[kind] <= KEPT_PER_CODE:
            self.findings.append(finding)

    def reject(self, finding: Finding) -> None:
        """Record the error of one entry, which the caller then leaves out."""
        if self.skip_bad:
            finding = finding.skipped()
        self.add(finding)

    def merge(self, other: Report) -> None:
        for finding in other.findings:
            self.add(finding)
        # The other report has also counted findings that it did not keep.
        kept = Counter((finding.severity, finding.code) for finding in other.findings)
        self.counts += other.counts - kept

    def to_plain(self) -> dict[str, Any]:
        return {
            "counts": [[*kind, count] for kind, count in self.counts.items()],
            "findings": [finding.to_json() for finding in self.findings],
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Report:
        report = cls()
        report.counts.update({(level, code): count for level, code, count in plain["counts"]})
        report.findings = [Finding(**fields) for fields in plain["findings"]]
        return report

    def total(self, severity: Severity) -> int:
        return sum(count for (level, _), count in self.counts.items() if level == severity)

    def digest(self, severity: Severity, shown: int = SHOWN_PER_CODE) -> list[Finding | str]:
        """The first findings of each code, each group followed by how many were left out."""
        lines: list[Finding | str] = []
        for (level, code), count in self.counts.items():
            if level == severity:
                group = [f for f in self.findings if (f.severity, f.code) == (level, code)]
                lines += group[:shown]
                if count > shown:
                    lines.append(f"... and {count - shown:,} more [{code}]")
        return lines

    def raise_errors(self) -> None:
        if self.total("error"):
            raise BadValueError(*self.digest("error"))

    def log(self, logger: Logger, shown: int = SHOWN_PER_CODE) -> None:
        for line in self.digest("warning", shown):
            logger.warning(str(line))
        for line in self.digest("info", shown):
            logger.info(str(line))
