"""CPU time for one training image: stock's loader, Ultralytics' and checkrail's.

Ultralytics is no dependency. Its rows appear if it can be imported.
"""

from __future__ import annotations

import argparse
import logging
import os
import random
import shutil
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import measuring
import cv2
import numpy as np
import torch
from super_gradients.training.dataloaders import dataloaders

from checkrail.super_gradients import checked_yolo_train

BATCH = 16
LOADER = {"batch_size": BATCH, "num_workers": 0, "pin_memory": False}


def ultralytics_loader(images: Path, classes: int, size: int, cache: str | None) -> Any:
    """Mosaic, stock's ranges for the warp, mixup, HSV and a flip."""
    settings = measuring.SCRATCH / "ultralytics"
    settings.mkdir(parents=True, exist_ok=True)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(settings))
    from ultralytics.cfg import get_cfg
    from ultralytics.data import YOLODataset

    ranges = {"degrees": 10.0, "translate": 0.1, "scale": 0.9, "shear": 2.0}
    dataset = YOLODataset(
        img_path=str(images),
        imgsz=size,
        batch_size=BATCH,
        cache=cache,
        hyp=get_cfg(overrides={"mosaic": 1.0, "mixup": 1.0, **ranges}),
        data={"names": dict(enumerate(map(str, range(classes)))), "channels": 3},
    )
    # It adds Albumentations' blurs if that is installed, which the other two do not run.
    steps = dataset.transforms.transforms
    steps[:] = [step for step in steps if type(step).__name__ != "Albumentations"]
    return torch.utils.data.DataLoader(dataset, BATCH, True, collate_fn=dataset.collate_fn)


def milliseconds_an_image(loader: Any, images: int) -> dict[str, float]:
    start, seen = time.process_time(), 0
    while seen < images:
        for batch in loader:
            seen += len(batch["img"] if isinstance(batch, dict) else batch[0])
            if seen >= images:
                break
    return {"cpu": 1000 * (time.process_time() - start) / seen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="holds images/ and labels/")
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--images", type=int, default=128, help="in each round")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if arguments.folder is None:
        print("Give a folder of photographs: nox -s benchmarks -- augmentation FOLDER")
        return
    logging.disable(logging.WARNING)
    folder, size = arguments.folder, arguments.size
    params = {"data_dir": str(folder), "images_dir": "images", "labels_dir": "labels"}
    params |= {"classes": list(map(str, range(arguments.classes))), "input_dim": [size, size]}
    loaders = {
        "Stock": dataloaders.coco_detection_yolo_format_train(dict(params), dict(LOADER)),
        "checkrail, `cache_images: false`": checked_yolo_train(
            params | {"cache_images": False}, LOADER
        ),
        "checkrail": checked_yolo_train(params, LOADER),
    }
    if find_spec("ultralytics"):
        # Ultralytics writes its label cache beside the labels, so it gets a copy.
        copy = measuring.SCRATCH / "photographs"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(folder, copy)
        for name, cache in {"Ultralytics": None, "Ultralytics, `cache: ram`": "ram"}.items():
            loaders[name] = ultralytics_loader(copy / "images", arguments.classes, size, cache)
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    random.seed(0)
    np.random.seed(0)
    got = measuring.alternate(
        loaders, arguments.rounds, lambda loader: milliseconds_an_image(loader, arguments.images)
    )
    stock = got["Stock"]["cpu"]
    rows = ([name, f"{t['cpu']:.1f} ms", f"{stock / t['cpu']:.1f}x"] for name, t in got.items())
    measuring.table(["Loader", "CPU time an image", "Faster than stock"], rows)


if __name__ == "__main__":
    main()
