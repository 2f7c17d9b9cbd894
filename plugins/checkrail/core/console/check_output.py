"""What every `check` command has in common: its output and its exit status."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import click

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Severity, printable
from checkrail.core.report import Report

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@dataclass
class Check:
    report: Report = field(default_factory=Report)
    summary: dict[str, Any] = field(default_factory=dict)
    text: list[str] = field(default_factory=list)
    """The summary as people read it."""


@contextmanager
def checking(as_json: bool) -> Iterator[Check]:
    """Print what the block found or raised, and exit with 1 if any of it is an error."""
    check = Check()
    report = check.report
    try:
        yield check
    except CheckrailError as refusal:
        # A refusal from `raise_errors` repeats findings that the report has.
        for finding in [found for found in refusal.findings if found not in report.findings]:
            report.add(finding)
    errors, warnings = report.total("error"), report.total("warning")
    if as_json:
        document = {
            "errors": errors,
            "warnings": warnings,
            "counts": {code: count for (_, code), count in report.counts.items()},
            "findings": [finding.to_json() for finding in report.findings],
            "summary": check.summary,
        }
        click.echo(json.dumps(document, indent=2))
    else:
        for severity in get_args(Severity):
            for line in report.digest(severity):
                click.echo(f"{severity}: {line}")
        for text in [*check.text, f"errors: {errors:,}, warnings: {warnings:,}"]:
            for line in text.split("\n"):
                click.echo(printable(line))
    if errors:
        raise click.exceptions.Exit(1)
