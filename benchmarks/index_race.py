"""Start a data loader many times, with a sampler that yields from a tensor, wrapped and not."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections import Counter
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, Sampler

from checkrail.core import CheckrailError
from checkrail.detectron2 import PlainIndexSampler, SerializedList

RECORDS, BATCH, WORKERS = 205_996, 64, 8
OUTCOMES = {0: "sound", 1: "wild index", 2: "wrong record", 3: "other error"}


class FromTensor(Sampler):
    def __init__(self, order: torch.Tensor) -> None:
        self.order = order

    def __iter__(self) -> Iterator[torch.Tensor]:
        yield from self.order


def one_start(records: SerializedList, wrapped: bool) -> int:
    order = torch.randperm(RECORDS)
    expected = order[: BATCH * 2 * WORKERS].tolist()
    sampler = PlainIndexSampler(FromTensor(order)) if wrapped else FromTensor(order)
    try:
        batches = iter(
            DataLoader(records, BATCH, sampler=sampler, num_workers=WORKERS, collate_fn=list)
        )
        got = [record for _ in range(2 * WORKERS) for record in next(batches)]
    except Exception as failure:
        return 1 if isinstance(failure, CheckrailError) else 3
    return 0 if got == expected else 2


def in_child(records: SerializedList, wrapped: bool) -> str:
    """A failing start may crash or hang, so each has its own process group and a deadline."""
    if (child := os.fork()) == 0:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        signal.alarm(20)
        os._exit(one_start(records, wrapped))
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    os.killpg(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return OUTCOMES[status] if status >= 0 else signal.Signals(-status).name


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=100)
    starts = parser.parse_args().starts
    torch.set_num_threads(1)
    records = SerializedList(range(RECORDS))
    bare, wrapped = (
        Counter(in_child(records, flag) for _ in range(starts)) for flag in (False, True)
    )
    print(f"torch {torch.__version__}\nwithout the wrapper: {dict(bare)}\nwith it: {dict(wrapped)}")
    return 0 if bare["sound"] < starts == wrapped["sound"] else 1


if __name__ == "__main__":
    sys.exit(main())
