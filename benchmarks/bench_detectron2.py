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
import hotcoco
import pyarrow as pa
import psutil
from detectron2.data import DatasetFromList, get_detection_dataset_dicts
from detectron2.data.datasets import register_coco_instances, register_lvis_instances

from checkrail.detectron2 import SerializedList, open_dataset

FOLDER = measuring.SCRATCH / "detectron2"
# detectron2 takes LVIS's classes from the name.
NAME = "generated_v1"


def generate(images: int, lvis: bool = False) -> Path:
    """Polygons of 8 to 48 points with two decimals, as many an image as in COCO or LVIS."""
    path, rng = FOLDER / f"{'lvis' if lvis else 'coco'}_{images}.json", np.random.default_rng(0)
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    listed = [
        {"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480} for n in range(images)
    ]
    classes, count = (1203, images * 127 // 10) if lvis else (80, images * 850 // 118)
    categories = [{"id": n + 1, "name": f"class {n}", "frequency": "c"} for n in range(classes)]
    for image in listed if lvis else ():
        image["coco_url"] = f"train2017/{image.pop('file_name')}"
        image["neg_category_ids"] = rng.integers(1, classes + 1, 9).tolist()
        image["not_exhaustive_category_ids"] = []
    owners, sizes = rng.integers(images, size=count).tolist(), rng.integers(8, 49, count).tolist()
    with path.with_suffix(".part").open("w") as file:
        file.write(
            json.dumps({"images": listed, "categories": categories})[:-1] + ', "annotations": ['
        )
        for number, (image, points) in enumerate(zip(owners, sizes, strict=True)):
            uniform = rng.random(2 * points + 4)
            box = uniform[:4] * (400, 300, 230, 170) + (0, 0, 10, 10)
            polygon = (box[:2] + box[2:] * uniform[4:].reshape(-1, 2)).round(2).ravel().tolist()
            entry = {
                "id": number + 1,
                "image_id": image,
                "category_id": number % classes + 1,
                "iscrowd": 0,
            }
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
    register = register_lvis_instances if "lvis" in Path(path).name else register_coco_instances
    register(NAME, {}, path, "images/")
    held = []

    def work() -> None:
        if ours:
            held.append(open_dataset(NAME, filter_empty=True))
        else:
            held.append(DatasetFromList(get_detection_dataset_dicts(NAME), copy=False))

    with measuring.own_memory() as memory:
        figures: dict[str, Any] = measuring.measure(work)
    figures |= {"with_mapped": figures["peak"], "peak": memory["peak"]}
    (FOLDER / f"{ours}.pickle").write_bytes(pickle.dumps(held[0]))
    return figures | {"bytes": held[0].path.stat().st_size if ours else held[0]._lst.nbytes}


def start_peer(path: str, peer: str) -> dict[str, Any]:
    """hotcoco parses into memory. Arrow maps a file, which is written from stock's records."""
    register_coco_instances(NAME, {}, path, "images/")
    table_file, held = FOLDER / "records.arrow", []

    def work() -> None:
        if peer == "hotcoco":
            held.append(hotcoco.COCO(path))
            return
        if peer == "arrow":
            table = pa.Table.from_pylist(get_detection_dataset_dicts(NAME))
            with pa.ipc.new_file(str(table_file), table.schema) as writer:
                writer.write_table(table)
        held.append(pa.ipc.open_file(pa.memory_map(str(table_file))).read_all())

    def read(index: int) -> Any:
        if peer == "hotcoco":
            return held[0].load_anns(held[0].get_ann_ids([index]))
        return held[0].slice(index, 1).to_pylist()

    figures: dict[str, Any] = measuring.measure(work)
    length = len(held[0].get_img_ids() if peer == "hotcoco" else held[0])
    order = np.random.default_rng(1).integers(length, size=10_000).tolist()
    reading = measuring.alternate({"read": lambda: all(read(n) is not None for n in order)}, 3)
    return figures | {"read": reading["read"]["wall"] / len(order) * 1e6}


def peer_rows(images: int) -> Iterator[list[str]]:
    path = generate(images)
    hot, arrow, warm = (
        measuring.in_new_process(start_peer, path, peer) for peer in ("hotcoco", "arrow", "warm")
    )
    for name, first, later in (("hotcoco", hot, hot), ("pyarrow", arrow, warm)):
        loaded = f"{first['wall']:.1f} s, {first['peak']:,.0f} MB"
        yield [name, loaded, f"{later['wall']:.3f} s", f"{later['read']:.1f} µs"]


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


def rows(images: int, lvis: bool = False) -> Iterator[list[str]]:
    path = generate(images, lvis)

    def started(kind: str) -> dict[str, float]:
        if kind == "first":
            shutil.rmtree(os.environ["CHECKRAIL_CACHE"], ignore_errors=True)
        return measuring.in_new_process(start, path, kind != "stock")

    kinds = {kind: kind for kind in ("stock", "first", "warm")}
    stock, first, warm = measuring.alternate(
        kinds, 5 if images < 50_000 else 1 if lvis else 3, started
    ).values()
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
        f"{stock['wall'] / first['wall']:.1f}x faster, "
        f"{first['peak'] / stock['peak']:.2f} of the memory",
    ]
    yield [
        "the same, with pages of mapped files",
        *(f"{got['with_mapped']:,.0f} MB" for got in (stock, first)),
        f"{first['with_mapped'] / stock['with_mapped']:.2f}",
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
    if lvis:
        return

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
    parts = ["coco", "peers", "lvis"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    if arguments.huge:
        return past_4_gib()
    for images in arguments.images:
        if "coco" in arguments.parts:
            measuring.table([f"{images:,} images", "Stock", "checkrail", "Ratio"], rows(images))
        if "peers" in arguments.parts:
            measuring.table(["Peer", "First load", "Later start", "Random read"], peer_rows(images))
        lvis_images = images * 100 // 118
        header = [f"LVIS, {lvis_images:,} images", "Stock", "checkrail", "Ratio"]
        if "lvis" in arguments.parts:
            measuring.table(header, rows(lvis_images, lvis=True))


if __name__ == "__main__":
    main()
