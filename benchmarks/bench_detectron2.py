"""`load_coco` and `SerializedList` beside `load_coco_json` and `DatasetFromList`."""

from __future__ import annotations

import argparse
import json
import os
import pickle
import shutil
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import measuring
import numpy as np
import psutil
from detectron2.data import DatasetFromList, get_detection_dataset_dicts
from detectron2.data.datasets import register_coco_instances

from checkrail.detectron2 import SerializedList, open_dataset

FOLDER = measuring.SCRATCH / "detectron2"


def generate(images: int) -> Path:
    """7.2 annotations an image, each a polygon of 8 to 48 points with two decimals."""
    path, rng = FOLDER / f"coco_{images}.json", np.random.default_rng(0)
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    listed = [
        {"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480} for n in range(images)
    ]
    categories = [{"id": n, "name": f"class {n}"} for n in range(1, 81)]
    count = images * 850 // 118
    owners, sizes = rng.integers(images, size=count).tolist(), rng.integers(8, 49, count).tolist()
    with path.with_suffix(".part").open("w") as file:
        file.write(
            json.dumps({"images": listed, "categories": categories})[:-1] + ', "annotations": ['
        )
        for number, (image, points) in enumerate(zip(owners, sizes, strict=True)):
            uniform = rng.random(2 * points + 4)
            box = uniform[:4] * (400, 300, 230, 170) + (0, 0, 10, 10)
            polygon = (box[:2] + box[2:] * uniform[4:].reshape(-1, 2)).round(2).ravel().tolist()
            entry = {"id": number, "image_id": image, "category_id": number % 80 + 1, "iscrowd": 0}
            entry |= {
                "area": box[2] * box[3],
                "bbox": box.round(2).tolist(),
                "segmentation": [polygon],
            }
            file.write("," * bool(number) + json.dumps(entry))
        file.write("]}")
    return path.with_suffix(".part").rename(path)


def start(path: str, ours: bool) -> dict[str, Any]:
    """Everything between naming a dataset and having it ready for the data loader."""
    register_coco_instances("generated", {}, path, "images")
    held = []

    def work() -> None:
        if ours:
            held.append(open_dataset("generated", filter_empty=True))
        else:
            held.append(DatasetFromList(get_detection_dataset_dicts("generated"), copy=False))

    figures: dict[str, Any] = measuring.measure(work)
    (FOLDER / f"{ours}.pickle").write_bytes(pickle.dumps(held[0]))
    return figures | {"bytes": held[0].path.stat().st_size if ours else held[0]._lst.nbytes}


def read_all(dataset: Any, order: Any) -> None:
    for index in order:
        dataset[index]


def hold(dataset: Any, ready: Any, done: Any) -> None:
    read_all(dataset, range(len(dataset)))
    ready.release()
    done.wait()


def total_pss(dataset: Any, method: str, children: int) -> int:
    """Of this process and its children, once each has read every record."""
    context = get_context(method)
    ready, done = context.Semaphore(0), context.Event()
    processes = [context.Process(target=hold, args=(dataset, ready, done)) for _ in range(children)]
    for process in processes:
        process.start()
    read_all(dataset, range(len(dataset)))
    for _ in processes:
        ready.acquire()
    pids = [os.getpid(), *(process.pid for process in processes)]
    total = sum(psutil.Process(pid).memory_full_info().pss for pid in pids)
    done.set()
    for process in processes:
        process.join()
    return total


def pss_of(kind: str, children: int) -> int:
    dataset = (
        SerializedList([{}])
        if kind == "nothing"
        else pickle.loads((FOLDER / f"{kind}.pickle").read_bytes())
    )
    return total_pss(dataset, "spawn", children)


def rows(images: int) -> Iterator[list[str]]:
    path = generate(images)

    def started(kind: str) -> dict[str, float]:
        if kind == "first":
            shutil.rmtree(os.environ["CHECKRAIL_CACHE"], ignore_errors=True)
        return measuring.in_new_process(start, path, kind != "stock")

    kinds = {kind: kind for kind in ("stock", "first", "warm")}
    stock, first, warm = measuring.alternate(kinds, 5 if images < 50_000 else 1, started).values()
    yield [
        "start with a warm cache",
        f"{stock['wall']:.1f} s",
        f"{warm['wall']:.3f} s",
        f"{stock['wall'] / warm['wall']:.0f}x faster",
    ]
    cells = (f"{got['wall']:.1f} s, {got['peak']:,.0f} MB" for got in (stock, first))
    yield [
        "first load",
        *cells,
        f"{first['wall'] / stock['wall']:.2f} of the time, "
        f"{first['peak'] / stock['peak']:.2f} of the memory",
    ]
    yield [
        "bytes held",
        *(f"{got['bytes'] / 2**20:.0f} MiB" for got in (stock, first)),
        f"{first['bytes'] / stock['bytes']:.2f}",
    ]

    datasets = [pickle.loads((FOLDER / f"{ours}.pickle").read_bytes()) for ours in (False, True)]
    order = np.random.default_rng(1).integers(len(datasets[0]), size=10_000).tolist()
    if any(datasets[0][index] != datasets[1][index] for index in order):
        raise RuntimeError("the records differ")
    works = {str(n): partial(read_all, dataset, order) for n, dataset in enumerate(datasets)}
    theirs, ours = (
        got["wall"] / len(order) * 1e6 for got in measuring.alternate(works, 7).values()
    )
    yield ["random read", f"{theirs:.1f} µs", f"{ours:.1f} µs", f"{ours / theirs:.2f}x"]
    del datasets, works

    for name, children in {
        "8 spawned workers and their parent": 8,
        "2 processes, as 2 ranks": 1,
    }.items():
        bare, theirs, ours = (
            measuring.in_new_process(pss_of, kind, children)
            for kind in ("nothing", "False", "True")
        )
        copies = (theirs - bare) / stock["bytes"], (ours - bare) / first["bytes"]
        yield [
            f"total PSS, {name}",
            *(f"{count:.2f} copies" for count in copies),
            f"{(ours - bare) / (theirs - bare):.2f}",
        ]


def past_4_gib() -> None:
    began = time.perf_counter()
    records = SerializedList((n, np.random.default_rng(n).bytes(2**22)) for n in range(1100))
    last = records[-1] == (1099, np.random.default_rng(1099).bytes(2**22))
    size, seconds = records.path.stat().st_size / 2**30, time.perf_counter() - began
    peak = measuring.megabytes("VmHWM")
    print(
        f"{size:.2f} GiB in {seconds:.0f} s, process peak {peak:.0f} MB, last record intact: {last}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[11_800, 118_000])
    parser.add_argument(
        "--huge", action="store_true", help="only write and read a store past 4 GiB"
    )
    arguments = parser.parse_args()
    if arguments.huge:
        return past_4_gib()
    for images in arguments.images:
        measuring.table([f"{images:,} images", "Stock", "checkrail", "Ratio"], rows(images))


if __name__ == "__main__":
    main()
