"""Hold the classes of a config's datasets against each other."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.coco_loader import coco_store
from checkrail.detectron2.datasets_file import Wrapped
from checkrail.detectron2.sources import SOURCES, data, file_format
from checkrail.detectron2.storage.store import Store

FOR_SCORING: dict[str, dict[str, Any]] = {}
"""By a test set's name, the metadata that evaluators get in place of the dataset's own."""

_ID_MAP = "thing_dataset_id_to_contiguous_id"
# The evaluators of Pascal VOC and Cityscapes go by thing_classes alone.
_READ_THE_ID_MAP = (None, "coco", "lvis", "coco_panoptic_seg")


def classes_of(name: str) -> list[Any] | None:
    names = data().MetadataCatalog.get(name).as_dict().get("thing_classes")
    return None if names is None else list(names)


def check_same_classes(names: Sequence[str], report: Report) -> None:
    """Datasets that are trained on together."""
    first = classes_of(names[0])
    for name in names[1:]:
        if first is not None and classes_of(name) not in (None, first):
            finding = codes.METADATA_CONFLICT(
                place=name,
                problem=f"It has other classes than {names[0]}: {quoted(classes_of(name))}.",
                remedy="Give both the same categories.",
                value=classes_of(name),
            )
            report.add(finding)


def check_against_file(name: str, store: Store, report: Report) -> None:
    """Names of the user's own may replace the file's, but not change their places or number."""
    given, listed = classes_of(name), [label for _, label in store.metadata.get("categories", ())]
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


def match_to_model(test: str, store: Store, train: str, needs: Needs, report: Report) -> None:
    """Have evaluators read the model's class numbers as those of the training set.

    They turn a predicted number into the file's id by the id map, so only that has to change.
    """
    FOR_SCORING.pop(test, None)
    tested, trained = classes_of(test), classes_of(train)
    if tested is None:
        return
    metadata, trained = data().MetadataCatalog.get(test).as_dict(), trained or tested
    if not needs.stock_model and sorted(map(_key, tested)) != sorted(map(_key, trained)):
        return
    used = set(np.unique(store.metadata["classes"]).tolist())
    numbers = _model_numbers(tested, trained, used)
    is_moved = numbers is None or any(numbers[n] != n for n in used if 0 <= n < len(numbers))
    has_id_map = metadata.get("evaluator_type") in _READ_THE_ID_MAP
    if numbers is None or (is_moved and not (test in SOURCES and has_id_map)):
        remedy = "Give it the training set's classes, in their order."
        if numbers is not None and has_id_map:
            remedy = f"Serve it under a checkrail/ name, which matches them by name. Or: {remedy}"
        finding = codes.METADATA_CONFLICT(
            place=test,
            problem=f"Its classes are {quoted(tested)}, but those of {train} {quoted(trained)}.",
            remedy=remedy,
            value=tested,
        )
        report.add(finding)
    elif test in SOURCES and has_id_map:
        outputs = max(max(numbers) + 1, len(trained), (needs.classes or 0) * needs.stock_model)
        FOR_SCORING[test] = _for_scoring(metadata, _file_ids(test, metadata), numbers, outputs)
        if is_moved:
            finding = codes.CLASSES_MATCHED(
                place=test,
                problem=f"It numbers its classes in another way than {train}.",
                remedy="They are matched by name for scoring.",
            )
            report.add(finding)


def _key(name: Any) -> str:
    return str(name).strip().casefold()


def _model_numbers(tested: list[Any], trained: list[Any], used: set[int]) -> list[int] | None:
    """For each tested class. None if the names do not settle it for one that has objects."""
    ours, theirs = list(map(_key, tested)), list(map(_key, trained))
    if ours == theirs[: len(ours)]:
        return list(range(len(ours)))
    number_of, unpredicted, numbers = (
        {key: n for n, key in enumerate(theirs)},
        count(len(theirs)),
        [],
    )
    for number, key in enumerate(ours):
        is_certain = theirs.count(key) == 1 and ours.count(key) == 1
        if not is_certain and number in used:
            return None
        numbers.append(number_of[key] if is_certain else next(unpredicted))
    return numbers


def _file_ids(test: str, metadata: dict[str, Any]) -> dict[Any, int]:
    """The test set's class number for each category id of the file that evaluators read."""
    names, source = list(map(_key, metadata["thing_classes"])), SOURCES[test]
    is_lvis = metadata.get("evaluator_type") == "lvis"
    has_own_loader = isinstance(source, Wrapped) and file_format(source.dataset) is None
    if has_own_loader and "json_file" in metadata and not is_lvis:
        # Such a loader may number the classes in its own way, and not say how.
        with suppress(CheckrailError):
            listed = coco_store(metadata["json_file"], "", None).metadata["categories"]
            if sorted(_key(name) for _, name in listed) == sorted(set(names)) == sorted(names):
                return {file_id: names.index(_key(name)) for file_id, name in listed}
    return metadata.get(_ID_MAP) or {n + is_lvis: n for n in range(len(names))}


def _for_scoring(
    metadata: dict[str, Any], file_ids: dict[Any, int], numbers: list[int], outputs: int
) -> dict[str, Any]:
    tested = list(metadata["thing_classes"])
    if sorted(file_ids.values()) != list(range(len(tested))):
        return {}
    id_map = {file_id: numbers[number] for file_id, number in file_ids.items()}
    # An evaluator fails on a class that has no id, and ignores an id that the file lacks.
    spare = count(max((key for key in file_ids if isinstance(key, int)), default=0) + 1)
    id_map |= {next(spare): n for n in sorted(set(range(outputs)) - set(numbers))}
    # Scores by class come in the order of the ids, and are keyed by name.
    in_order = sorted(file_ids, key=lambda file_id: (isinstance(file_id, str), file_id))
    names = [tested[file_ids[file_id]] for file_id in in_order]
    last = {name: n for n, name in enumerate(names)}
    names = [name if last[name] == n else f"{name} ({n})" for n, name in enumerate(names)]
    return {_ID_MAP: id_map, "thing_classes": names}
