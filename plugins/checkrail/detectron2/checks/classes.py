"""Hold the classes of a config's datasets against each other."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, product
from typing import Any

import numpy as np

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.coco_loader import coco_store
from checkrail.detectron2.datasets_file import Wrapped
from checkrail.detectron2.sources import SOURCES, data, file_format, open_store, reads_own_files
from checkrail.detectron2.storage.store import Store

_ID_MAP = "thing_dataset_id_to_contiguous_id"
_SHARED_KEYS = ("thing_classes", "stuff_classes", "keypoint_names", "keypoint_flip_map")


@dataclass(frozen=True)
class Match:
    """A test set under the model's class numbers."""

    numbers: list[int]
    """For each of the test set's own."""

    metadata: dict[str, Any]
    names_by_id: list[Any]
    """COCO's and LVIS's scores by class come in the order of the file's ids."""

    @property
    def moves_classes(self) -> bool:
        return self.numbers != list(range(len(self.numbers)))


MATCHES: dict[str, Match] = {}


def classes_of(name: str, key: str = "thing_classes") -> list[Any] | None:
    names = data().MetadataCatalog.get(name).as_dict().get(key)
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
    """For what cannot be matched by name: the same names must not stand in another order."""
    tested, trained = (list(map(_key, classes_of(name, key) or ())) for name in (test, train))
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

    They turn a predicted number into the file's id by the id map, so the file stays as it is.
    """
    MATCHES.pop(test, None)
    tested, trained = classes_of(test), classes_of(train)
    if tested is None:
        return
    metadata, trained = data().MetadataCatalog.get(test).as_dict(), trained or tested
    if not needs.stock_model and sorted(map(_key, tested)) != sorted(map(_key, trained)):
        return
    used = set(np.unique(store.metadata["classes"]).tolist())
    numbers = _model_numbers(tested, trained, used)
    is_moved = numbers is None or any(numbers[n] != n for n in used if 0 <= n < len(numbers))
    # Such an evaluator goes by thing_classes, and fails on a class that has no object.
    can_match = not reads_own_files(test) or sorted(numbers or ()) == list(range(len(trained)))
    if numbers is None or (is_moved and not (test in SOURCES and can_match)):
        remedy = "Give it the training set's classes, in their order."
        if numbers is not None and can_match:
            remedy = f"Serve it under a checkrail/ name, which matches them by name. Or: {remedy}"
        finding = codes.METADATA_CONFLICT(
            place=test,
            problem=f"Its classes are {quoted(tested)}, but those of {train} {quoted(trained)}.",
            remedy=remedy,
            value=tested,
        )
        report.add(finding)
    elif is_moved and train not in SOURCES and not _is_here(train):
        finding = codes.METADATA_CONFLICT(
            place=test,
            problem=f"Its classes are {quoted(tested)}, and have other numbers in {train}. "
            "That is not on this machine, so the model may not be of it.",
            remedy=f"If it is, name it checkrail/{train} in DATASETS.TRAIN. If not, empty that.",
            value=tested,
        )
        report.add(finding)
    elif test in SOURCES and can_match:
        outputs = max(max(numbers) + 1, len(trained), (needs.classes or 0) * needs.stock_model)
        match = _match(tested, trained, _file_ids(test, metadata), numbers, outputs)
        if match is not None:
            MATCHES[test] = match
        if is_moved:
            finding = codes.CLASSES_MATCHED(
                place=test,
                problem=f"It numbers its classes in another way than {train}.",
                remedy="They are matched by name. Give evaluators this name, with its prefix.",
            )
            report.add(finding)


def _is_here(name: str) -> bool:
    with suppress(Exception):
        open_store(name)
        return True
    return False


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


def _match(
    tested: list[Any],
    trained: list[Any],
    file_ids: dict[Any, int],
    numbers: list[int],
    outputs: int,
) -> Match | None:
    if sorted(file_ids.values()) != list(range(len(tested))):
        return None
    id_map = {file_id: numbers[number] for file_id, number in file_ids.items()}
    # An evaluator fails on a class that has no id, and ignores an id that the file lacks.
    spare = count(max((key for key in file_ids if isinstance(key, int)), default=0) + 1)
    id_map |= {next(spare): n for n in sorted(set(range(outputs)) - set(numbers))}
    by_number = dict(enumerate(trained)) | dict(zip(numbers, tested, strict=True))
    metadata = {_ID_MAP: id_map, "thing_classes": [by_number[n] for n in range(len(by_number))]}
    # Scores by class are keyed by name.
    in_order = sorted(file_ids, key=lambda file_id: (isinstance(file_id, str), file_id))
    names = [tested[file_ids[file_id]] for file_id in in_order]
    last = {name: n for n, name in enumerate(names)}
    names = [name if last[name] == n else f"{name} ({n})" for n, name in enumerate(names)]
    return Match(numbers, metadata, names)
