"""Hold the classes of a config's datasets against each other."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, product

import numpy as np

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.coco.entries import Id, Name, id_order
from checkrail.detectron2.coco.renumbering import class_key
from checkrail.detectron2.datasets.coco_stores import coco_store
from checkrail.detectron2.datasets.sources import (
    SOURCES,
    has_own_loader,
    reads_own_files,
    registered_metadata,
)
from checkrail.detectron2.storage.store import Store

ID_MAP = "thing_dataset_id_to_contiguous_id"
_SHARED_KEYS = ("thing_classes", "stuff_classes", "keypoint_names", "keypoint_flip_map")

TO_RENUMBER = (
    "Give it the training set's classes, in their order. For a COCO or LVIS file, "
    "`checkrail detectron2 repair TEST_JSON --classes-of TRAIN_JSON --output NEW_JSON` does that."
)


@dataclass(frozen=True)
class ModelClasses:
    """A test set's metadata, extended to every class that the model can predict."""

    id_map: dict[Id, int]
    names: list[Name]
    names_by_id: list[Name]
    """The file's classes alone, in the order of its ids, in which COCO and LVIS list scores."""


MODEL_CLASSES: dict[str, ModelClasses] = {}
"""For each `checkrail/` test set that has passed the check."""


def classes_of(name: str, key: str = "thing_classes") -> list[Name] | None:
    names = registered_metadata(name).get(key)
    return None if names is None else list(names)


def check_same_classes(names: Sequence[str], report: Report) -> None:
    """Datasets that are trained on together."""
    for name, key in product(names[1:], _SHARED_KEYS):
        first, own = classes_of(names[0], key), classes_of(name, key)
        if first is not None and own is not None and not np.array_equal(own, first):
            finding = codes.METADATA_CONFLICT(
                place=name,
                problem=f"It has other {key} than {names[0]}: {quoted(own)}.",
                remedy="Give both the same.",
                value=own,
            )
            report.add(finding)


def check_same_order(test: str, train: str, key: str, remedy: str, report: Report) -> None:
    """Two datasets that have the same names must have them in the same order."""
    tested = _keys(classes_of(test, key) or [])
    trained = _keys(classes_of(train, key) or [])
    if tested != trained and sorted(tested) == sorted(trained):
        finding = codes.METADATA_CONFLICT(
            place=test,
            problem=f"Its {key} are {quoted(tested)}, but those of {train} {quoted(trained)}.",
            remedy=remedy,
            value=tested,
        )
        report.add(finding)


def check_against_file(name: str, store: Store, report: Report) -> None:
    """Names of the user's own may replace the file's, but not change their places or number."""
    given = classes_of(name)
    listed = [label for _, label in store.metadata.get("categories", ())]
    if given is None or not listed or store.metadata["format"] == "lvis":
        return
    moved = any(
        ours in listed and ours != theirs for ours, theirs in zip(given, listed, strict=False)
    )
    if moved or len(given) != len(listed):
        finding = codes.METADATA_CONFLICT(
            place=name,
            problem=f"Its thing_classes are {quoted(given)}, but its file has {quoted(listed)}.",
            remedy="Leave them out, or give the file's, in the order of their ids.",
            value=given,
        )
        report.add(finding)


def check_against_model(test: str, store: Store, train: str, needs: Needs, report: Report) -> None:
    """Each class that has test objects must have the number that it has in the training set.

    Renumbering the test set here would not be safe. An evaluator may be built on its plain name or
    on its file, which checkrail does not serve, and would then give a wrong score without a word.
    """
    MODEL_CLASSES.pop(test, None)
    tested = classes_of(test)
    if tested is None:
        return
    trained = classes_of(train) or tested
    if not needs.stock_model and sorted(_keys(tested)) != sorted(_keys(trained)):
        return
    pairs = enumerate(zip(_keys(tested), _keys(trained), strict=False))
    agreeing = {number for number, (ours, theirs) in pairs if ours == theirs}
    # Labels that have no name are reported by the check of the records.
    used = set(np.unique(store.metadata["classes"]).tolist()) & set(range(len(tested)))
    if not used <= agreeing:
        finding = codes.METADATA_CONFLICT(
            place=test,
            problem=f"Its classes are {quoted(tested)}, but those of {train} {quoted(trained)}.",
            remedy=f"{TO_RENUMBER} If the model was not trained on {train}, "
            "correct or empty DATASETS.TRAIN.",
            value=tested,
        )
        report.add(finding)
        return
    # An evaluator with files of its own goes by thing_classes, and fails on a class with no object.
    if test in SOURCES and (not reads_own_files(test) or _keys(tested) == _keys(trained)):
        _extend_to_model(test, tested, trained, needs)


def _extend_to_model(test: str, tested: list[Name], trained: list[Name], needs: Needs) -> None:
    """`COCOEvaluator` fails on a predicted class that has no id, but ignores an id that is unknown.

    https://github.com/facebookresearch/detectron2/blob/v0.6/detectron2/evaluation/coco_evaluation.py
    """
    file_ids = _file_ids(test, tested)
    if sorted(file_ids.values()) != list(range(len(tested))):
        return
    outputs = len(trained)
    if needs.stock_model and needs.classes is not None:
        outputs = max(outputs, needs.classes)
    largest_id = max((file_id for file_id in file_ids if isinstance(file_id, int)), default=0)
    spare_ids = dict(zip(count(largest_id + 1), range(len(tested), outputs), strict=False))
    names_by_id = [tested[file_ids[file_id]] for file_id in sorted(file_ids, key=id_order)]
    MODEL_CLASSES[test] = ModelClasses(
        id_map=file_ids | spare_ids,
        names=trained + tested[len(trained) :],
        names_by_id=_distinct(names_by_id),
    )


def _file_ids(test: str, names: list[Name]) -> dict[Id, int]:
    """The test set's class number for each category id of the file that evaluators read."""
    metadata = registered_metadata(test)
    is_lvis = metadata.get("evaluator_type") == "lvis"
    if has_own_loader(test) and "json_file" in metadata and not is_lvis:
        # Such a loader may number the classes in its own way, and not say how.
        with suppress(CheckrailError):
            listed = coco_store(metadata["json_file"], "", None).metadata["categories"]
            keys = _keys(names)
            listed_keys = _keys([name for _, name in listed])
            if len(set(keys)) == len(keys) and sorted(listed_keys) == sorted(keys):
                return {file_id: keys.index(class_key(name)) for file_id, name in listed}
    if metadata.get(ID_MAP):
        return dict(metadata[ID_MAP])
    first_id = 1 if is_lvis else 0
    return {first_id + number: number for number in range(len(names))}


def _distinct(names: list[Name]) -> list[Name]:
    """Scores are keyed by name, so a class whose name a later one has too gets its number added."""
    last_number = {name: number for number, name in enumerate(names)}
    distinct = list(names)
    for number, name in enumerate(names):
        if last_number[name] != number:
            distinct[number] = f"{name} ({number})"
    return distinct


def _keys(names: Sequence[Name]) -> list[str]:
    return [class_key(name) for name in names]
