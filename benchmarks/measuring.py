"""Time and memory of one piece of work. Memory figures need Linux."""

from __future__ import annotations

import ctypes
import gc
import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "demos"), str(ROOT / "tests" / "support")]

import launch  # noqa: E402

SCRATCH = ROOT / "output" / "benchmarks"
os.environ.update(launch.offline(SCRATCH))


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


def resident() -> float:
    gc.collect()
    # Freed memory that the allocator still holds would count too.
    ctypes.CDLL(None).malloc_trim(0)
    return megabytes("VmRSS")


def measure(work: Callable[[], object]) -> dict[str, float]:
    """Wall time, user and whole CPU time, and the peak of resident memory above where it stood."""
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")
    cpu, user = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_utime
    start = time.perf_counter()
    work()
    return {
        "wall": time.perf_counter() - start,
        "user": resource.getrusage(resource.RUSAGE_SELF).ru_utime - user,
        "cpu": time.process_time() - cpu,
        "peak": megabytes("VmHWM") - before,
    }


@contextmanager
def own_memory() -> Iterator[dict[str, float]]:
    """The peak of memory that no file backs. The kernel keeps none, so a process samples it."""
    code = (
        "import re, select, sys\n"
        "peak = 0\n"
        "print(flush=True)\n"
        "while not select.select([sys.stdin], [], [], 0.01)[0]:\n"
        "    status = open(f'/proc/{sys.argv[1]}/status').read()\n"
        "    peak = max(peak, int(re.search(r'RssAnon:\\s+(\\d+)', status)[1]))\n"
        "print(peak)"
    )
    figures, before = {}, megabytes("RssAnon")
    command = [sys.executable, "-c", code, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sampler:
        sampler.stdout.readline()
        yield figures
        figures["peak"] = int(sampler.communicate()[0]) * 1024 / 1e6 - before


def whole_process(arguments: Sequence[object], status: int = 0) -> dict[str, float]:
    """Wall time, peak memory and printed lines of `python ARGUMENTS`, which ends with `status`."""
    # A small go-between, because a child's recorded peak starts at its parent's size.
    code = (
        "import resource, subprocess, sys; "
        "done = subprocess.run(sys.argv[1:], capture_output=True); "
        "text = done.stdout + done.stderr; "
        "print(done.returncode, text.count(b'Traceback'), len(text.splitlines()), "
        "resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", code, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    ended, crashed, lines, peak = map(int, subprocess.check_output(command).split())
    if crashed or ended != status:
        raise RuntimeError(f"{arguments} ended with {ended}, or with a traceback")
    return {"wall": time.perf_counter() - start, "peak": peak * 1024 / 1e6, "lines": lines}


def alternate(
    works: dict[str, Any], rounds: int, measure: Callable[[Any], dict[str, float]] = measure
) -> dict[str, dict[str, float]]:
    """The median of each figure, with the contestants taking turns."""
    runs = [{name: measure(work) for name, work in works.items()} for _ in range(rounds)]
    return {
        name: {key: sorted(run[name][key] for run in runs)[rounds // 2] for key in figures}
        for name, figures in runs[0].items()
    }


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function of the running script in a fresh interpreter; JSON carries the values."""
    module = Path(sys.argv[0]).stem
    code = (
        f"import json, sys; sys.path.insert(0, {str(ROOT / 'benchmarks')!r}); import {module}; "
        f"print('RESULT', json.dumps({module}.{function.__name__}(*json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, json.dumps(arguments, default=str)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.rsplit("RESULT ", 1)[1].splitlines()[0])


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row at a time."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
