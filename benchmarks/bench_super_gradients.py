"""The loss and the sampler beside SuperGradients' own."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import measuring
import numpy as np
import torch
from super_gradients.training import models
from super_gradients.training.datasets import DetectionDataset
from super_gradients.training.datasets.data_formats.default_formats import XYXY_LABEL
from super_gradients.training.datasets.samplers import ClassBalancedSampler
from super_gradients.training.losses import PPYoloELoss

from checkrail.super_gradients import CheckedPPYoloELoss, RepeatFactorSampler
from counting import counted
from detection_batches import assert_alike, items_and_gradients, predictions, targets

SIZE, IMAGES, CLASSES = (640, 640), 16, 80
CASES = {
    "20 boxes an image": (20, (8, 320), False),
    "100 boxes an image": (100, (8, 320), False),
    "500 boxes an image": (500, (8, 320), False),
    "20 image-sized boxes": (20, (640, 640), False),
    "100 boxes of 500 to 640 px": (100, (500, 640), False),
    "ATSS, 20 boxes": (20, (8, 320), True),
    "ATSS, 100 boxes": (100, (8, 320), True),
}


def losses(static: bool) -> dict[str, PPYoloELoss]:
    return {
        "batched": PPYoloELoss(CLASSES, use_static_assigner=static),
        "sequential": PPYoloELoss(
            CLASSES, use_static_assigner=static, use_batched_assignment=False
        ),
        "ours": CheckedPPYoloELoss(CLASSES, use_static_assigner=static),
    }


def loss_rows(rounds: int) -> Iterator[list[str]]:
    outputs = predictions(IMAGES, CLASSES, SIZE)
    for name, (boxes, sides, static) in CASES.items():
        rows = targets(IMAGES, boxes, CLASSES, SIZE, sides)
        works = {
            k: partial(items_and_gradients, v, outputs, rows) for k, v in losses(static).items()
        }
        as_stock = CheckedPPYoloELoss(CLASSES, use_static_assigner=static, assign_nearest=False)
        assert_alike(items_and_gradients(as_stock, outputs, rows), works["batched"]())
        got = measuring.alternate(works, rounds)
        cells = [f"{figures['user']:.2f} s, {figures['peak']:,.0f} MB" for figures in got.values()]
        faster, smaller = (got["batched"][key] / got["ours"][key] for key in ("user", "peak"))
        yield [name, *cells, f"{faster:.1f}x faster, {smaller:.1f}x less"]


def count_rows() -> Iterator[list[str]]:
    outputs = predictions(IMAGES, CLASSES, SIZE)
    for static, boxes in product((False, True), (8, 20, 100)):
        rows, cells = targets(IMAGES, boxes, CLASSES, SIZE, (8, 320)), []
        for loss in map(losses(static).get, ("batched", "ours")):
            with counted() as counts:
                items_and_gradients(loss, outputs, rows)
            cells.append(f"{counts.kernels.total()}, {counts.waits.total()}")
        yield [f"{'ATSS' if static else 'Task-aligned'}, {boxes} boxes an image", *cells]


class LongTailed(DetectionDataset):
    """100,000 images of 7 boxes, whose 1,200 classes follow Zipf's law."""

    def __init__(self) -> None:
        shares = 1 / np.arange(1, 1201)
        self._boxes = np.ones((100_000, 7, 5))
        self._boxes[..., 4] = np.random.default_rng(0).choice(
            1200, (100_000, 7), p=shares / shares.sum()
        )
        super().__init__(
            ".", XYXY_LABEL, all_classes_list=list(map(str, range(1200))), verbose=False
        )

    def _setup_data_source(self) -> int:
        return len(self._boxes)

    def _load_annotation(self, sample_id: int) -> dict[str, object]:
        return {"target": self._boxes[sample_id], "img_path": "", "resized_img_shape": SIZE}


def comparison(name: str, works: dict[str, Callable[[], object]], rounds: int) -> list[str]:
    stock, ours = measuring.alternate(works, rounds).values()
    user, wall, peak = (stock[key] / ours[key] for key in ("user", "wall", "peak"))
    ratios = f"{user:.2f}x faster ({wall:.2f}x by the clock), {peak:.2f}x less"
    return [name, *(f"{got['user']:.2f} s, {got['peak']:,.0f} MB" for got in (stock, ours)), ratios]


def sampler_row(rounds: int) -> list[str]:
    dataset = LongTailed()
    samplers = {
        kind.__name__: partial(kind, dataset)
        for kind in (ClassBalancedSampler, RepeatFactorSampler)
    }
    return comparison("sampler build, 100,000 images, 1,200 classes", samplers, 2 * rounds + 1)


def step_row(rounds: int) -> list[str]:
    model, images = models.get("yolo_nas_s", num_classes=CLASSES), torch.rand(4, 3, *SIZE)
    rows = targets(4, 100, CLASSES, SIZE, (8, 320))

    def step(loss: PPYoloELoss) -> None:
        model.zero_grad()
        loss(model(images), rows)[0].backward()

    steps = {
        name: partial(step, loss) for name, loss in losses(False).items() if name != "sequential"
    }
    return comparison("whole YOLO-NAS-S step, 4 images of 100 boxes", steps, max(rounds, 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--threads", type=int, default=1, help="with more, waiting counts as CPU time"
    )
    parser.add_argument("--only", choices=["loss", "counts", "sampler", "step"])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    logging.disable(logging.WARNING)
    header = [
        "Loss, forward and backward",
        "Stock batched",
        "Stock sequential",
        "checkrail",
        "Against batched",
    ]
    if arguments.only in (None, "loss"):
        measuring.table(header, loss_rows(arguments.rounds))
    if arguments.only in (None, "counts"):
        measuring.table(["Kernels, waits for the host", "Stock", "checkrail"], count_rows())
    others = {"sampler": sampler_row, "step": step_row}
    rows = (row(arguments.rounds) for name, row in others.items() if arguments.only in (None, name))
    measuring.table(["Work", "Stock", "checkrail", "Ratio"], rows)


if __name__ == "__main__":
    main()
