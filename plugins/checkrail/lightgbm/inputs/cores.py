"""How many threads a run may use."""

from __future__ import annotations

import os

# The most that a user may ask for. Far more would use up the system's threads.
THREAD_LIMIT = 4096


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
