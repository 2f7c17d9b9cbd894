"""The classes in each image of a dataset, read without loading an image."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from operator import itemgetter

import numpy as np
from super_gradients.training.datasets.detection_datasets.detection_dataset import DetectionDataset
from torch.utils.data import ConcatDataset, Dataset, Subset

from checkrail.core.findings import quoted
from checkrail.core.options import Options
from checkrail.super_gradients.augmentation.augmented_dataset import (
    AugmentedDataset,
    further_images,
)
from checkrail.super_gradients.balance.counts import Floats


def checked_names(dataset: Dataset, options: Options) -> list[str]:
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
    names_by_part = [list(part.classes) for part in parts if getattr(part, "classes", None)]
    if not names_by_part:
        return []
    first = names_by_part[0]
    for other in names_by_part:
        if other != first:
            options.refuse(
                "dataset",
                [first, other],
                problem=f"It joins different classes, {quoted(first)} and {quoted(other)}.",
                remedy="Give all parts the same classes, in the same order.",
            )
            break
    return first


def tells_classes(dataset: Dataset) -> bool:
    return hasattr(dataset, "get_sample_classes_information")


def parts_of(dataset: Dataset) -> Iterator[Dataset]:
    """The datasets inside any nesting of `ConcatDataset` and `Subset`."""
    if tells_classes(dataset) or not isinstance(dataset, (ConcatDataset, Subset)):
        yield dataset
    elif isinstance(dataset, Subset):
        yield from parts_of(dataset.dataset)
    else:
        for part in dataset.datasets:
            yield from parts_of(part)


def share_draws(dataset: Dataset, draws: Floats) -> Floats:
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


def boxes_by_image(dataset: Dataset) -> tuple[Iterable[np.ndarray], int]:
    """A table of boxes for each image, and the column of the class."""
    if not tells_classes(dataset):
        if isinstance(dataset, Subset):
            whole = list(_class_columns(dataset.dataset))
            return [whole[index] for index in dataset.indices], 0
        return chain.from_iterable(map(_class_columns, dataset.datasets)), 0
    if _has_stocks_annotation_cache(dataset):
        # The public method makes a dense row for each image, which is what makes stock slow.
        ids = range(len(dataset))
        if dataset.ignore_empty_annotations:
            ids = dataset._non_empty_sample_ids
        annotations = map(dataset._cached_annotations.__getitem__, ids)
        class_column = dataset.original_target_format.locations["labels"][0]
        return map(itemgetter("target"), annotations), class_column
    if hasattr(dataset, "__len__"):
        rows = map(dataset.get_sample_classes_information, range(len(dataset)))
    else:
        rows = dataset.get_dataset_classes_information()
    return map(_as_table, map(np.asarray, rows)), 0


def _has_stocks_annotation_cache(dataset: Dataset) -> bool:
    """Whether the cached annotations say the same as the dataset's public methods would."""
    for name in ("get_sample_classes_information", "_get_sample_annotations", "__len__"):
        method = getattr(type(dataset), name, None)
        # CheckedYoloDataset overrides `__len__`, but gives stock's length.
        is_ours = getattr(method, "__module__", "").startswith("checkrail.")
        if method is not getattr(DetectionDataset, name) and not is_ours:
            return False
    return dataset._cache_annotations and hasattr(dataset.original_target_format, "locations")


def _class_columns(dataset: Dataset) -> Iterator[np.ndarray]:
    """As `boxes_by_image`, cut to the class, whose column may differ from dataset to dataset."""
    tables, column = boxes_by_image(dataset)
    for table in tables:
        yield table[:, [column]] if len(table) else np.empty((0, 1))


def _as_table(boxes_by_class: np.ndarray) -> np.ndarray:
    """One row for each box, which holds its class."""
    present = (boxes_by_class != 0).nonzero()[0]
    return present.repeat(boxes_by_class[present].astype(np.int64))[:, None]
