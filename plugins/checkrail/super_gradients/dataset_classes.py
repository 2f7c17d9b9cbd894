"""The classes in each image of a dataset, read without loading an image."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from super_gradients.training.datasets.detection_datasets.detection_dataset import DetectionDataset
from torch.utils.data import ConcatDataset, Subset

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.super_gradients.augmentation.augmented_dataset import (
    AugmentedDataset,
    further_images,
)
from checkrail.super_gradients.class_balance import Floats


def checked_names(dataset: Any, options: Options) -> list[str]:
    """The classes' names, if it has any. Refuses a dataset whose classes cannot be counted."""
    parts = list(parts_of(dataset))
    for part in parts:
        if not tells_classes(part):
            options.refuse(
                "dataset",
                type(part).__name__,
                problem=f"A {type(part).__name__} does not tell its classes.",
                remedy="Use a DetectionDataset or HasClassesInformation, or give a factors file.",
            )
            return []
    if hasattr(dataset, "__len__") and len(dataset) == 0:
        kind = type(dataset).__name__
        options.refuse(
            "dataset", kind, problem=f"The {kind} is empty.", remedy="Check the data path."
        )
    named = [list(part.classes) for part in parts if getattr(part, "classes", None)]
    for other in [names for names in named if names != named[0]][:1]:
        options.refuse(
            "dataset",
            [named[0], other],
            problem=f"It joins different classes, {quoted(named[0])} and {quoted(other)}.",
            remedy="Give all parts the same classes, in the same order.",
        )
    return named[0] if named else []


def tells_classes(dataset: Any) -> bool:
    return hasattr(dataset, "get_sample_classes_information")


def parts_of(dataset: Any) -> Iterator[Any]:
    if tells_classes(dataset) or not isinstance(dataset, (ConcatDataset, Subset)):
        yield dataset
    else:
        for part in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from parts_of(part)


def share_draws(dataset: Any, draws: Floats) -> Floats:
    """Tell mosaic and mixup how often each image is drawn, where the dataset lets them follow.

    Returns how often each image is then trained on, in proportion. A stock dataset picks its
    further images evenly, which thins the balance out.
    """
    if isinstance(dataset, AugmentedDataset):
        dataset.follow_draws(draws)
    elif isinstance(dataset, DetectionDataset):
        further = further_images(dataset.transforms)
        return (draws + further * draws.mean()) / (1 + further)
    elif isinstance(dataset, Subset):
        indices = np.asarray(dataset.indices) % len(dataset.dataset)
        share_draws(dataset.dataset, np.bincount(indices, draws, len(dataset.dataset)))
    elif isinstance(dataset, ConcatDataset):
        parts = zip(dataset.datasets, np.split(draws, dataset.cumulative_sizes[:-1]), strict=True)
        return np.concatenate([share_draws(part, own) for part, own in parts])
    return draws


def _class_columns(dataset: Any) -> Iterator[NDArray[Any]]:
    """As `boxes_by_image`, cut to the class, whose column may differ from dataset to dataset."""
    tables, column = boxes_by_image(dataset)
    return (table[:, [column]] if len(table) else np.empty((0, 1)) for table in tables)


def boxes_by_image(dataset: Any) -> tuple[Iterable[NDArray[Any]], int]:
    """A table of boxes for each image, and the column of the class."""
    if not tells_classes(dataset):
        if isinstance(dataset, Subset):
            whole = list(_class_columns(dataset.dataset))
            return [whole[index] for index in dataset.indices], 0
        return chain.from_iterable(map(_class_columns, dataset.datasets)), 0
    stock = all(
        getattr(type(dataset), method, None) is getattr(DetectionDataset, method)
        # CheckedYoloDataset's own length is stock's.
        or getattr(getattr(dataset, method, None), "__module__", "").startswith("checkrail.")
        for method in ("get_sample_classes_information", "_get_sample_annotations", "__len__")
    )
    if (
        stock
        and dataset._cache_annotations
        and hasattr(dataset.original_target_format, "locations")
    ):
        # The public method makes a dense row for each image, which is what makes stock slow.
        skips = dataset.ignore_empty_annotations
        ids = dataset._non_empty_sample_ids if skips else range(len(dataset))
        tables = map(itemgetter("target"), map(dataset._cached_annotations.__getitem__, ids))
        return tables, dataset.original_target_format.locations["labels"][0]
    if hasattr(dataset, "__len__"):
        rows = map(dataset.get_sample_classes_information, range(len(dataset)))
    else:
        rows = dataset.get_dataset_classes_information()
    return map(_as_table, map(np.asarray, rows)), 0


def _as_table(boxes_by_class: NDArray[Any]) -> NDArray[Any]:
    present = (boxes_by_class != 0).nonzero()[0]
    return present.repeat(boxes_by_class[present].astype(np.int64))[:, None]
