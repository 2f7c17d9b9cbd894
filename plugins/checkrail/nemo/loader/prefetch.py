"""Read ahead in a thread, and raise its errors in the reader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

_BLOCK = 256


class Prefetched:
    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._source)

        def read() -> list[Any]:
            return list(islice(items, _BLOCK))

        with ThreadPoolExecutor(1, "checkrail-prefetch") as pool:
            coming = pool.submit(read)
            while block := coming.result():
                coming = pool.submit(read)
                yield from block
