"""AP on small objects, with and without `assign_nearest`."""

from __future__ import annotations

import argparse
import logging
import random
from itertools import chain, islice, repeat
from pathlib import Path

import measuring
import numpy as np
import torch
from PIL import Image, ImageDraw

import sample_data
from checkrail.super_gradients import (
    CheckedPPYoloELoss,
    checked_yolo_train,
    checked_yolo_val,
    detection_metric,
)
from small_detector import SmallDetector

SIZE = 128


def specks(folder: Path) -> Path:
    """Eight boxes of 3 to 12 px in each noisy image."""
    rng = np.random.default_rng(0)
    for split, count in {"train": 300, "valid": 100}.items():
        for part in ("images", "labels"):
            (folder / split / part).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            picture = Image.fromarray(rng.integers(60, 170, (SIZE, SIZE, 3), dtype=np.uint8))
            lines = []
            for label in rng.integers(3, size=8):
                w, h = rng.integers(3, 13, 2).tolist()
                x, y = int(rng.integers(SIZE - w)), int(rng.integers(SIZE - h))
                colour = [*sample_data.COLOURS.values()][label]
                ImageDraw.Draw(picture).rectangle([x, y, x + w - 1, y + h - 1], colour)
                box = np.array([x + w / 2, y + h / 2, w, h]) / SIZE
                lines.append(" ".join(map(str, [label, *box.tolist()])))
            picture.save(folder / split / "images" / f"{number}.png")
            (folder / split / "labels" / f"{number}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text("train: train/images\nval: valid/images\nnc: 3\n")
    return folder


def scores(data_yaml: Path, nearest: bool, seed: int, steps: int) -> list[float]:
    """mAP@0.50, mAP@0.50:0.95, and the share of boxes that got no anchor."""
    for reseed in (random.seed, np.random.seed, torch.manual_seed):
        reseed(seed)
    data = {"data_yaml": str(data_yaml), "input_dim": [SIZE, SIZE]}
    sampler = {"RepeatFactorSampler": {"seed": seed}}
    train = checked_yolo_train(data, {"batch_size": 8, "num_workers": 0, "sampler": sampler})
    classes = len(train.dataset.classes)
    model = SmallDetector(classes)
    loss = CheckedPPYoloELoss(classes, use_static_assigner=False, assign_nearest=nearest)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for images, targets in islice(chain.from_iterable(repeat(train)), steps):
        optimizer.zero_grad()
        loss(model(images), targets)[0].backward()
        optimizer.step()
        schedule.step()
    metrics = {
        "mAP@0.50": detection_metric(classes),
        "mAP@0.50:0.95": detection_metric(classes, iou_thres=(0.5, 0.95)),
    }
    with torch.no_grad():
        for images, targets in checked_yolo_val(data, {"num_workers": 0}):
            for metric in metrics.values():
                metric.update(model.eval()(images), targets, "cpu", images)
    found = [metric.compute()[key] for key, metric in metrics.items()]
    return [*found, loss.boxes_unassigned / loss.boxes_seen]


def row(name: str, data_yaml: Path, nearest: bool, steps: int) -> list[str]:
    runs = np.array([scores(data_yaml, nearest, seed, steps) for seed in range(3)])
    by_seed = [", ".join(f"{score:.3f}" for score in column) for column in runs.T[:2]]
    return [name, str(nearest).lower(), *by_seed, f"{runs[:, 2].mean():.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_yaml", type=Path, nargs="*", help="beside the generated specks")
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    sets = {"specks": specks(measuring.SCRATCH / "specks") / "data.yaml"}
    sets |= {path.parent.name: path for path in arguments.data_yaml}
    measuring.table(
        ["Data", "`assign_nearest`", "mAP@0.50 by seed", "mAP@0.50:0.95", "Boxes with no anchor"],
        (
            row(name, path, nearest, arguments.steps)
            for name, path in sets.items()
            for nearest in (False, True)
        ),
    )


if __name__ == "__main__":
    main()
