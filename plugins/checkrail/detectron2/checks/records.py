"""Hold one dataset's records and images against what the config needs of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from checkrail.core.codes import BAD_CONFIG, EMPTY_BOX, LABEL_CLASS, ErrorCode
from checkrail.core.findings import Finding, quoted
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.checks.classes import classes_of
from checkrail.detectron2.checks.images import all_missing, faulty_images, faulty_labels
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.checks.scoring import known_scorers
from checkrail.detectron2.datasets.sources import open_store, reads_own_files, skips_bad
from checkrail.detectron2.storage import summary as traits
from checkrail.detectron2.storage.store import Store
from checkrail.detectron2.storage.summary import Summary

Mask = NDArray[np.bool_]

# With a larger share of empty boxes, they are taken to be in another format.
_MOST_LOST = 0.25

_TO_SCORE_BOXES = (
    'To score boxes only, give tasks=("bbox",) to the evaluator of the trainer or the LazyConfig. '
    "With a loop of your own, name the test set without checkrail/."
)
TO_SKIP = (
    "To leave such images out, give the dataset skip_bad: true in the datasets file, "
    "as in `mine: {wraps: my_dataset, skip_bad: true}`."
)


@dataclass(frozen=True)
class Split:
    """A checked training set or test set."""

    name: str
    store: Store
    summary: Summary
    kept: Mask


@dataclass(frozen=True)
class _Rule:
    faulty: Mask
    """Which images break it."""

    code: ErrorCode
    problem: str
    remedy: str


def checked_split(name: str, needs: Needs, report: Report, *, training: bool) -> Split:
    """Adds what it finds to `report`. Images that `skip_bad` leaves out are not `kept`."""
    store = open_store(name)
    summary = Summary.of(store.metadata)
    if training:
        kept = summary.kept(needs.filter_empty, needs.min_keypoints)
    else:
        kept = summary.kept(filter_empty=False, min_keypoints=0)
    split = Split(name, store, summary, kept)
    if summary.annotated:
        _check_labels(split, needs, report, training)
        _check_boxes(split, report)
    if not training:
        _check_for_scoring(split, report)
        needs = _without_unscored(split, needs, report)
    if training and needs.stock_mapper and summary.annotated:
        _check_against_config(split, needs, report)
    found = list(_image_faults(split, needs))
    for number, finding in _object_faults(split, needs, training):
        # What an evaluator reads cannot depend on the config, so a test set loses no such image.
        if training:
            found.append((number, finding))
        else:
            report.add(finding)
    _skip_or_refuse(split, found, report, training)
    if not kept.any() and not found:
        finding = codes.DATASET_EMPTY(
            place=name,
            problem=f"None of its {len(store):,} images can be used.",
            remedy="Check the annotations, or turn off DATALOADER.FILTER_EMPTY_ANNOTATIONS.",
        )
        report.add(finding)
    return split


def _skip_or_refuse(
    split: Split, found: list[tuple[int, Finding]], report: Report, training: bool
) -> None:
    skips = skips_bad(split.name)
    if skips:
        obstacle = _obstacle_to_skipping(split, {number for number, _ in found}, training)
        if obstacle is not None:
            skips = False
            finding = BAD_CONFIG(
                place=split.name,
                problem=f"skip_bad cannot leave its faulty images out, as {obstacle}.",
                remedy="Mend what is listed here.",
            )
            report.add(finding)
    for number, finding in found:
        report.add(finding.skipped() if skips else finding)
        split.kept[number] = False


def _obstacle_to_skipping(split: Split, faulty: set[int], training: bool) -> str | None:
    if len(faulty) > split.kept.sum() / 2:
        return f"they are {len(faulty):,} of {split.kept.sum():,}"
    if faulty and not training and reads_own_files(split.name):
        return "its evaluator would count their objects as missed"
    return None


def _check_boxes(split: Split, report: Report) -> None:
    """A few empty boxes are left out, as in stock. Many show that the format is another."""
    metadata, objects = split.store.metadata, int(split.summary.objects.sum())
    lost = metadata.get("lost_objects")
    if lost is None:
        # A file's reader has named each one.
        lost = Report.from_plain(metadata["report"]).counts["warning", EMPTY_BOX.name]
    problem = f"{lost:,} of its {objects:,} boxes cover none of their image, or one pixel."
    remedy = "Give them in pixels, in the order of their bbox_mode."
    if lost > max(objects * _MOST_LOST, 2):
        report.add(codes.BAD_RECORD(place=split.name, problem=problem, remedy=remedy, value=lost))
    elif lost and "lost_objects" in metadata:
        report.add(EMPTY_BOX(place=split.name, problem=problem, remedy=remedy, value=lost))


def _check_against_config(split: Split, needs: Needs, report: Report) -> None:
    """A line of the config mends these faults, so `skip_bad` leaves no image out for them."""
    with_runs = np.flatnonzero(_having(split, traits.RUN_LENGTH) & ~_having(split, traits.BAD_MASK))
    if needs.mask_format == "polygon" and len(with_runs):
        finding = codes.COCO_MASK(
            place=_place(split, int(with_runs[0])),
            problem="It has a run-length mask, which the polygon format cannot take.",
            remedy="Set INPUT.MASK_FORMAT, or the mapper's instance_mask_format, to bitmask.",
        )
        report.add(finding)
    empty = np.flatnonzero(split.kept & (split.summary.objects == 0))
    if needs.crops_masks and len(empty):
        finding = BAD_CONFIG(
            place=_place(split, int(empty[0])),
            problem="It has no object, on which detectron2's mapper fails when it crops masks.",
            remedy="Turn on DATALOADER.FILTER_EMPTY_ANNOTATIONS, or turn off INPUT.CROP.",
        )
        report.add(finding)
    names = classes_of(split.name, "keypoint_names")
    if needs.keypoints is not None and names is not None and len(names) != needs.keypoints:
        finding = codes.KEYPOINT_COUNT(
            place=split.name,
            problem=f"It has {len(names):,} keypoint_names, and the model {needs.keypoints:,}.",
            remedy="Name each keypoint, or correct the model's number.",
            value=len(names),
        )
        report.add(finding)


def _place(split: Split, number: int) -> str:
    file = split.summary.files[number]
    return f"{split.name}, {file}" if file else f"{split.name}, record {number}"


def _image_faults(split: Split, needs: Needs) -> Iterator[tuple[int, Finding]]:
    skips = skips_bad(split.name)
    if not (needs.reads_images or needs.may_read_images or skips):
        return
    # If no image can be read, a user's mapper has its own way to, or fails at the first step.
    trusts_mapper = not (needs.stock_mapper or skips)
    if trusts_mapper and all_missing(split.summary):
        return
    faults = faulty_images(split.name, split.summary)
    if trusts_mapper:
        faults = {n: f for n, f in faults.items() if f.code != codes.IMAGE_DEPTH.name}
        if len(faults) == sum(file is not None for file in split.summary.files):
            return
    if needs.semantic is not None:
        faults = faulty_labels(split.name, split.summary, *needs.semantic) | faults
    yield from ((number, finding) for number, finding in faults.items() if split.kept[number])


def _without_unscored(split: Split, needs: Needs, report: Report) -> Needs:
    """A test set needs masks and keypoints only if they are scored."""
    if needs.tests_with_labels:
        return needs
    if any(rule.faulty.any() for rule in _mask_rules(split, needs)):
        has_masks = bool(_having(split, traits.HAS_MASK).any())
        if not _is_scored(split.name, "segm", has_masks, needs, report):
            needs = replace(needs, mask_format=None)
    if any(rule.faulty.any() for rule in _keypoint_rules(split, needs)):
        has_keypoints = bool((split.summary.keypoint_range[:, 1] > 0).any())
        if not _is_scored(split.name, "keypoints", has_keypoints, needs, report):
            needs = replace(needs, keypoints=None)
    return needs


def _is_scored(name: str, task: str, is_labelled: bool, needs: Needs, report: Report) -> bool:
    """Where the evaluators are not known, a test set is taken to be for what it has labels of."""
    scorers = known_scorers(name, needs)
    if scorers is not None:
        return any(scorer.scores(task) for scorer in scorers)
    if not is_labelled:
        finding = codes.TEST_BOXES_ONLY(
            place=name,
            problem=f"It has no labels for the task {task!r}, which therefore cannot be scored.",
            remedy='Give COCOEvaluator tasks=("bbox",).',
        )
        report.add(finding)
    return is_labelled


def _object_faults(split: Split, needs: Needs, training: bool) -> Iterator[tuple[int, Finding]]:
    """The images that have an object which cannot be trained on or scored, by their number."""
    labels = _mask_rules(split, needs) + _keypoint_rules(split, needs)
    if not training and not needs.tests_with_labels:
        labels = [replace(rule, remedy=f"{rule.remedy} {_TO_SCORE_BOXES}") for rule in labels]
    for rule in _box_rules(split, needs, training) + labels:
        for number in np.flatnonzero(rule.faulty).tolist():
            place = _place(split, number)
            yield number, rule.code(place=place, problem=rule.problem, remedy=rule.remedy)


def _box_rules(split: Split, needs: Needs, training: bool) -> list[_Rule]:
    if not needs.stock_mapper:
        return []
    broken = _Rule(
        _having(split, traits.BROKEN),
        codes.BAD_RECORD,
        problem="It has no annotations, or one lacks a finite bbox in pixels or a category_id.",
        remedy="Correct the record.",
    )
    rotated = _Rule(
        _having(split, traits.ROTATED),
        codes.BAD_RECORD,
        problem="It has a rotated box, which detectron2's own mapper cannot take.",
        remedy="Give a mapper that calls annotations_to_instances_rotated.",
    )
    return [broken, rotated] if training else [broken]


def _mask_rules(split: Split, needs: Needs) -> list[_Rule]:
    if needs.mask_format is None:
        return []
    if not needs.stock_mapper and not _having(split, traits.HAS_MASK).any():
        # A fork may learn masks from boxes alone.
        return []
    missing = _Rule(
        _having(split, traits.NO_MASK),
        codes.COCO_NO_MASK,
        problem="An object has no mask.",
        remedy="Add one, or train boxes only.",
    )
    faulty = _Rule(
        _having(split, traits.BAD_MASK),
        codes.COCO_MASK,
        problem="A polygon is not three or more whole points, or a mask does not fit the image.",
        remedy="Encode the mask again.",
    )
    return [missing, faulty]


def _keypoint_rules(split: Split, needs: Needs) -> list[_Rule]:
    if needs.keypoints is None:
        return []
    least, most = split.summary.keypoint_range.T
    other_number = _Rule(
        split.kept & ((least < needs.keypoints) | (most > needs.keypoints)),
        codes.KEYPOINT_COUNT,
        problem=f"An object does not have the model's {needs.keypoints:,} keypoints.",
        remedy="Pad them with 0, 0, 0, or correct the model's number of keypoints.",
    )
    return [other_number]


def _having(split: Split, trait: int) -> Mask:
    return split.kept & (split.summary.traits & trait > 0)


def _check_labels(split: Split, needs: Needs, report: Report, training: bool) -> None:
    names = classes_of(split.name)
    least, most = split.summary.label_range.T
    limits: list[tuple[int, str, str]] = []
    if names is not None:
        remedy = "Number the classes from 0, in the order of thing_classes."
        limits.append((len(names), f"the dataset has {len(names):,} classes", remedy))
    if training and needs.classes is not None:
        remedy = f"Set it to {max(int(most.max()) + 1, len(names or ())):,}."
        if names and least.min() > 0:
            remedy += f" The class {quoted(names[0])} has no object, but still has its number."
        limits.append((needs.classes, f"{needs.classes_key} is {needs.classes:,}", remedy))
    for limit, reason, remedy in limits:
        beyond = np.flatnonzero(split.kept & ((least < 0) | (most >= limit)))
        if len(beyond):
            first = int(beyond[0])
            label = int(least[first] if least[first] < 0 else most[first])
            finding = LABEL_CLASS(
                place=_place(split, first),
                problem=f"It has the label {label}, but {reason}. "
                f"Images with such a label: {len(beyond):,}.",
                remedy=remedy,
                value=label,
            )
            report.add(finding)
            return


def _check_for_scoring(split: Split, report: Report) -> None:
    """Evaluators match predictions to images by id, and LVIS's groups its classes by frequency."""
    if split.summary.annotated:
        _check_image_ids(split, report)
    for found in split.store.metadata.get("report", {}).get("findings", ()):
        # Training does without a frequency, so the file's reader has only warned of it.
        if found["code"] == codes.LVIS_FREQUENCY.name:
            finding = codes.COCO_FIELD(
                place=found["place"], problem=found["problem"], remedy=found["remedy"]
            )
            report.add(finding)


def _check_image_ids(split: Split, report: Report) -> None:
    [(image_id, count)] = Counter(split.summary.image_ids).most_common(1)
    if count > 1 or image_id is None:
        shared = "no image_id" if image_id is None else f"the image_id {image_id}"
        finding = codes.BAD_RECORD(
            place=split.name,
            problem=f"{count:,} of its records have {shared}, so they cannot be scored.",
            remedy="Give each its own.",
            value=image_id,
        )
        report.add(finding)
