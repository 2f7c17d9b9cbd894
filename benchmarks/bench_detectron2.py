"""`load_coco` and `SerializedList` beside `load_coco_json` and `DatasetFromList`."""

from __future__ import annotations

import argparse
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
from coco_files import FOLDER, IMAGES, PER_IMAGE, repeated
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, get_detection_dataset_dicts
from detectron2.data import build_detection_train_loader as train_loader
from detectron2.data.datasets import (
    load_coco_json,
    register_coco_instances,
    register_lvis_instances,
)
from detectron2.structures import BoxMode
from PIL import Image

from checkrail.detectron2 import SerializedList, open_dataset, setup_environment, wrap_dataset

# detectron2 takes LVIS's classes from the name.
NAME = "generated_v1"
# The records of the mix name so many images in turn.
MIX_FILES = 10


def config(*names: str) -> Any:
    cfg = get_cfg()
    cfg.DATASETS.TRAIN, cfg.DATALOADER.NUM_WORKERS = names, 0
    cfg.DATALOADER.ASPECT_RATIO_GROUPING, cfg.MODEL.ROI_HEADS.NUM_CLASSES = False, 1203
    return cfg


def records_of(loader: Any) -> Any:
    records = loader.dataset.dataset._dataset
    return records.datasets[0] if hasattr(records, "datasets") else records


def start(path: str, who: str) -> dict[str, Any]:
    """From a dataset's name to its training loader. A "load" is the annotations' part of that."""
    register = register_lvis_instances if "lvis" in Path(path).name else register_coco_instances
    register(NAME, {}, path, str(IMAGES))
    held = []

    def work() -> None:
        if who == "load":
            open_dataset(NAME, filter_empty=True)
        else:
            held.append(train_loader(config(NAME if who == "stock" else wrap_dataset(NAME))))

    with measuring.own_memory() as memory:
        figures: dict[str, Any] = measuring.measure(work)
    figures |= {"with_mapped": figures["peak"], "peak": memory["peak"]}
    if not held:
        return figures
    records, ours = records_of(held[0]), who != "stock"
    (FOLDER / f"{ours}.pickle").write_bytes(pickle.dumps(records))
    return figures | {"bytes": records.path.stat().st_size if ours else records._lst.nbytes}


def start_own_loader(path: str, ours: bool) -> dict[str, Any]:
    DatasetCatalog.register(NAME, partial(load_coco_json, path, str(IMAGES), NAME))
    return measuring.measure(lambda: train_loader(config(wrap_dataset(NAME) if ours else NAME)))


def start_mix(ours: bool) -> dict[str, float]:
    """What stays in memory, mapped pages included, for a million images and after 100,000 draws."""
    box = {"bbox": [1.0, 2.0, 30.0, 40.0], "bbox_mode": BoxMode.XYWH_ABS}

    def records(count: int) -> list[dict[str, Any]]:
        return [
            {"file_name": f"{FOLDER}/{n % MIX_FILES}.jpg", "image_id": n}
            | {"height": 480, "width": 640, "annotations": [box | {"category_id": n % 80}]}
            for n in range(count)
        ]

    sizes = {"few": 10_000, "many": 990_000}
    for name, count in sizes.items():
        DatasetCatalog.register(name, partial(records, count))
    declared = FOLDER / "mix.yaml"
    declared.write_text("both: {mix: [{dataset: few, ratio: 1}, {dataset: many, ratio: 1}]}")
    os.environ["CHECKRAIL_DATASETS"] = str(declared)
    setup_environment()
    cfg, held = config("checkrail/both") if ours else config(*sizes), []

    def work() -> None:
        held.append(iter(train_loader(cfg, mapper=dict)))
        for _ in range(100_000 // cfg.SOLVER.IMS_PER_BATCH):
            next(held[0])

    before = measuring.resident()
    return measuring.measure(work) | {"held": measuring.resident() - before}


def other_rows(path: Path) -> Iterator[list[str]]:
    measuring.in_new_process(start_own_loader, path, True)
    stock, ours = measuring.alternate(
        {"stock": False, "ours": True}, 3, partial(measuring.in_new_process, start_own_loader, path)
    ).values()
    yield compared("a later start with its own loader", "{:.1f} s", stock["wall"], ours["wall"])
    for number in range(MIX_FILES):
        Image.new("RGB", (640, 480)).save(FOLDER / f"{number}.jpg")
    shutil.rmtree(os.environ["CHECKRAIL_CACHE"], ignore_errors=True)
    stock, first, ours = (measuring.in_new_process(start_mix, ours) for ours in (False, True, True))
    yield compared("a mix of a million images, held", "{:,.0f} MB", stock["held"], ours["held"])
    yield compared("the same, at its peak", "{:,.0f} MB", stock["peak"], ours["peak"])
    yield compared("a first start, held", "{:,.0f} MB", stock["held"], first["held"])
    yield compared("a first start, at its peak", "{:,.0f} MB", stock["peak"], first["peak"])


def compared(work: str, form: str, stock: float, ours: float) -> list[str]:
    return [work, form.format(stock), form.format(ours), f"{ours / stock:.3f}"]


def start_peer(path: str, peer: str) -> dict[str, Any]:
    """hotcoco parses into memory. Arrow maps a file, which is written from stock's records."""
    register_coco_instances(NAME, {}, path, str(IMAGES))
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


def peer_rows(path: Path) -> Iterator[list[str]]:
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


def rows(path: Path, rounds: int) -> Iterator[list[str]]:
    def started(who: str) -> dict[str, float]:
        if who == "load":
            shutil.rmtree(os.environ["CHECKRAIL_CACHE"], ignore_errors=True)
        return measuring.in_new_process(start, path, who)

    turns = {who: who for who in ("stock", "load", "images", "warm")}
    stock, first, images, warm = measuring.alternate(turns, rounds, started).values()
    yield compared("start with a warm cache", "{:.2f} s", stock["wall"], warm["wall"])
    yield compared("first load, CPU time", "{:.1f} s", stock["cpu"], first["cpu"])
    yield compared("first load, by the clock", "{:.1f} s", stock["wall"], first["wall"])
    yield ["first check of the images", "", f"{images['wall']:.1f} s", ""]
    yield compared("first load, own memory", "{:,.0f} MB", stock["peak"], first["peak"])
    yield compared("with mapped files", "{:,.0f} MB", stock["with_mapped"], first["with_mapped"])
    yield compared("bytes held", "{:,.0f} MB", stock["bytes"] / 1e6, warm["bytes"] / 1e6)

    datasets = [pickle.loads((FOLDER / f"{ours}.pickle").read_bytes()) for ours in (False, True)]
    order = np.random.default_rng(1).integers(len(datasets[0]), size=10_000).tolist()
    if any(datasets[0][index] != datasets[1][index] for index in order):
        raise RuntimeError("the records differ")
    works = {str(n): partial(read_all, dataset, order) for n, dataset in enumerate(datasets)}
    theirs, ours = (
        got["wall"] / len(order) * 1e6 for got in measuring.alternate(works, 7).values()
    )
    yield compared("random read", "{:.1f} µs", theirs, ours)
    del datasets, works
    if not path.name.startswith("instances"):
        return

    for name, children in {
        "8 spawned workers and their parent": 8,
        "2 processes, as 2 ranks": 1,
    }.items():
        bare, theirs, ours = (
            measuring.in_new_process(pss_of, kind, children)
            for kind in ("nothing", "False", "True")
        )
        copies = (theirs - bare) / stock["bytes"], (ours - bare) / warm["bytes"]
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
    parser.add_argument("sample", type=Path, nargs="?", help="a COCO file with polygons and crowds")
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--rounds", type=int, default=3)
    parts = [*PER_IMAGE, "others", "peers", "huge"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    if arguments.sample is None:
        print("Give a COCO file: nox -s benchmarks -- detectron2 COCO_JSON")
        return
    made = partial(repeated, arguments.sample, arguments.images)
    for part in arguments.parts:
        header = [part, "Stock", "checkrail", "Ratio"]
        if part in PER_IMAGE:
            measuring.table(header, rows(made(part), arguments.rounds))
        elif part == "others":
            measuring.table(header, other_rows(made("instances")))
        elif part == "peers":
            header = ["Peer", "First load", "Later start", "Random read"]
            measuring.table(header, peer_rows(made("instances")))
        else:
            past_4_gib()


if __name__ == "__main__":
    main()
