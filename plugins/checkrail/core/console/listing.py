"""List the installed plugins without importing a framework."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint

from checkrail.core import discovery
from checkrail.core.discovery import Framework

_PROBE_SECONDS = 120
_PROBE = "import sys, importlib.metadata as m; m.EntryPoint('', sys.argv[1], '').load()"


@dataclass(frozen=True)
class Listing:
    name: str
    framework: str
    installed: bool
    config_line: str


def inventory() -> Iterator[Listing]:
    """Every usable plugin. The broken ones are logged."""
    for name, declaration in discovery.declared(discovery.FRAMEWORKS).items():
        with discovery.reporting_failure(declaration):
            yield from _listings(name, declaration.load())


def _listings(name: str, framework: Framework) -> Iterator[Listing]:
    for kind_name, kind in framework.kinds.items():
        for entry in discovery.declared(framework.group(kind_name)).values():
            if failure := _failure(entry, framework):
                discovery.logger.warning("%s", discovery.broken(entry, failure))
            else:
                line = kind.config_line.format(
                    name=entry.name, target=entry.value.replace(":", ".")
                )
                yield Listing(entry.name, name, framework.installed, line)


def _failure(entry: EntryPoint, framework: Framework) -> str | None:
    """Why a third-party plugin does not load. A child process tries, as it may import anything."""
    if discovery.is_own(entry):
        return None
    command = [sys.executable, "-c", _PROBE, entry.value]
    try:
        probe = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"its import took over {_PROBE_SECONDS} s"
    if probe.returncode == 0:
        return None
    lines = probe.stderr.strip().splitlines()
    if not lines:
        return f"exit status {probe.returncode}"
    if f"No module named '{framework.module}'" in lines[-1]:
        # The plugin is sound, and will load once its framework is installed.
        return None
    return lines[-1]
