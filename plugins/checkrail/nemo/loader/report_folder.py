"""Choose the folder of a run's report, so that runs side by side keep their own."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import BinaryIO

from nemo.utils import AppState, logging

from checkrail.core.io.locks import is_removed, lock, lock_if_free
from checkrail.core.io.outputs import locked, writing
from checkrail.nemo.loader.report_writer import writer_for

_IN_USE = ".run"

# A process holds a shared lock on its folder's mark for as long as it lives.
_marks: dict[Path, BinaryIO] = {}


def begin_report(given: Path | None, sources: Sequence[str], *run_names: str) -> Path:
    """The folder that was asked for, or if another run is using it, one with a number added.

    `run_names` are what the ranks have agreed to call their run, if they can talk yet.
    """
    wanted = (given or Path(AppState().log_dir or "", "checkrail_report")).absolute()
    for number in count(1):
        folder = wanted
        if number > 1:
            folder = wanted.with_name(f"{wanted.name}_{number}")
        mark = folder / _IN_USE
        with locked(mark), writing(mark):
            is_new = False
            if folder not in _marks or is_removed(_marks[folder]):
                file = mark.open("a+b")
                names = _names_of_this_run(run_names)
                owners = set(mark.read_bytes().split())
                # Where there are no locks, every run takes the first folder.
                is_new = lock_if_free(file) or not lock(file, shared=True)
                if not is_new and not names & owners:
                    file.close()
                    continue
                if is_new:
                    mark.write_bytes(b" ".join(names))
                    lock(file, shared=True)
                _marks[folder] = file
            writer_for(folder, logging).begin(sources, is_new=is_new)
        return folder
    raise AssertionError


def _names_of_this_run(agreed: Sequence[str]) -> set[bytes]:
    """Names of which any two ranks of a run share at least one.

    They come from the environment, since a loader is often built before the ranks can talk.
    """
    variables, names = os.environ, {f"process:{os.getpid()}", *agreed}
    if int(variables.get("SLURM_NTASKS") or 1) > 1:
        names.add(f"job:{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}")
    if int(variables.get("WORLD_SIZE") or 1) > 1:
        if "MASTER_PORT" in variables:
            names.add(f"address:{variables.get('MASTER_ADDR')}:{variables['MASTER_PORT']}")
        # Lightning starts the other ranks from the first.
        if "MASTER_PORT" not in variables or int(variables.get("LOCAL_RANK") or 0) > 0:
            names.add(f"process:{os.getppid()}")
    return {name.encode() for name in names}
