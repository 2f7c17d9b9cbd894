"""How to tell the files that the commands write from a user's other files."""

from __future__ import annotations

from pathlib import Path

from checkrail.core.io.outputs import FileKind
from checkrail.nemo.buckets.plans import KEYS
from checkrail.nemo.data.config_files import read_config

ADOPTED_HEADER = "# Written by checkrail nemo adopt.\n"
ADOPTED_CONFIG = FileKind.starting_with("a config that adopt wrote", ADOPTED_HEADER.encode())


def _is_plan(path: Path) -> bool:
    """A plan, or one for each part of a `multi_config`, and nothing else."""
    content = read_config(path)
    parts = list(content.values())
    if not all(isinstance(part, dict) and part for part in parts):
        parts = [content]
    return all(set(part) <= set(KEYS) for part in parts)


PLAN = FileKind("a bucket plan", _is_plan)
