"""The one check: of all the datasets that a config names, before the first step."""

from __future__ import annotations

from contextlib import suppress

from checkrail.core.codes import BAD_CONFIG, MISSING_IMAGE, UNREADABLE_IMAGE
from checkrail.core.errors import BadValueError
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.checks import classes
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.checks.records import TO_SKIP, Split, checked_split
from checkrail.detectron2.checks.scoring import check_sigmas
from checkrail.detectron2.codes import logger
from checkrail.detectron2.datasets.datasets_file import Mix, Wrapped
from checkrail.detectron2.datasets.sources import (
    SOURCES,
    data,
    has_own_loader,
    open_store,
    part_names,
    source_of,
)

_OF_ONE_IMAGE = (MISSING_IMAGE, UNREADABLE_IMAGE, codes.IMAGE_SIZE, codes.COCO_NO_MASK)

# By a dataset's name, its function, once that has given the same images twice.
_repeatable: dict[str, object] = {}


def check_training(needs: Needs, report: Report, *, every_name: bool = False) -> dict[str, Split]:
    """Each training set by name, with the parts of a mix in its place.

    Unless `every_name`, a test set without the prefix is only held to the model's classes.
    """
    for name in needs.train:
        _check_use_of_mix(name, needs, report)
    parts = [part for name in needs.train for part in part_names(name)]
    if needs.reads_images:
        # A set that was tested before is now trained on, so it has its own classes again.
        for part in parts:
            classes.MODEL_CLASSES.pop(part, None)
    splits = {part: _split(part, needs, report, training=True) for part in parts}
    train = parts[0] if parts else None
    if train is not None and (splits[train].summary.annotated or needs.semantic is not None):
        classes.check_same_classes(parts, report)
    for name in needs.test:
        if name in SOURCES or every_name:
            check_test(name, train, needs, report, before_training=True)
        elif train is not None:
            # It is not checkrail's, and its files need not be on this machine.
            with suppress(Exception):
                classes.check_against_model(name, open_store(name), train, needs, report)
    return splits


def check_test(
    name: str, train: str | None, needs: Needs, report: Report, *, before_training: bool = False
) -> Split | None:
    if isinstance(source_of(name), Mix):
        finding = codes.MIX_USE(
            place=name,
            problem="It is drawn from without end, so it is no test set.",
            remedy="Name its parts in its place.",
        )
        report.add(finding)
        return None
    split = _split(name, needs, report, training=False)
    if split.summary.annotated:
        classes.check_against_model(name, split.store, train or name, needs, report)
        if (split.summary.keypoint_range[:, 1] > 0).any():
            check_sigmas(name, needs, report, before_training=before_training)
        _check_repeatable(split, report)
    remedy = "Label both in one order."
    if train is not None and needs.semantic:
        classes.check_same_order(name, train, "stuff_classes", remedy, report)
    if train is not None and needs.keypoints:
        classes.check_same_order(name, train, "keypoint_names", remedy, report)
    return split


def _check_repeatable(split: Split, report: Report) -> None:
    """The loader and the evaluator each call a dataset's function, and must get the same images.

    That takes a second call, so a function that has passed is not tried again.
    """
    source = source_of(split.name)
    if not isinstance(source, Wrapped) or not has_own_loader(split.name):
        return
    function = data().DatasetCatalog[source.dataset]
    if _repeatable.get(source.dataset) is function:
        return
    again = open_store(split.name).metadata
    pairs = set(zip(again["files"], again["image_ids"], strict=True))
    if pairs == set(zip(split.summary.files, split.summary.image_ids, strict=True)):
        _repeatable[source.dataset] = function
    else:
        finding = codes.BAD_RECORD(
            place=split.name,
            problem="Its function gives other images or ids in each call, so it cannot be scored.",
            remedy="Sort its files, and seed whatever it draws.",
        )
        report.add(finding)


def trained_on(needs: Needs) -> str | None:
    """For a run that only tests, the dataset whose classes the model has, if that is certain."""
    if not needs.train:
        return None
    name, is_served = part_names(needs.train[0])[0], needs.train[0] in SOURCES
    if needs.semantic is not None and is_served:
        return name
    if classes.classes_of(name) is None:
        # Loading sets the classes, but a machine that only tests need not have the training data.
        with suppress(Exception):
            open_store(name)
    names = classes.classes_of(name)
    # A config for testing often still names the COCO of its base.
    if names is not None and (is_served or len(names) == needs.classes):
        return name
    return None


def conclude(report: Report) -> None:
    """Log the warnings, and raise the errors."""
    report.log(logger)
    if not report.total("error"):
        return
    lines = report.digest("error")
    if any(report.counts["error", code.name] for code in _OF_ONE_IMAGE):
        lines.append(TO_SKIP)
    raise BadValueError(*lines)


def _split(name: str, needs: Needs, report: Report, *, training: bool) -> Split:
    split = checked_split(name, needs, report, training=training)
    classes.check_against_file(name, split.store, report)
    return split


def _check_use_of_mix(name: str, needs: Needs, report: Report) -> None:
    mix = source_of(name)
    if not isinstance(mix, Mix):
        return
    # A mix takes over the repeat factors if it knows their threshold, as from a YAML config.
    takes_over = (
        needs.sampler == "RepeatFactorTrainingSampler" and needs.repeat_threshold is not None
    )
    if needs.sampler != "TrainingSampler" and not takes_over:
        finding = BAD_CONFIG(
            place=name,
            problem=f"A mix draws its own images, so {needs.sampler} would have no effect.",
            remedy="Use TrainingSampler, and repeat_threshold in the mix.",
            value=needs.sampler,
        )
        report.add(finding)
    others = [other for other in needs.train if other != name]
    if others and (mix.batch_by_source or not set(others) <= set(SOURCES)):
        finding = codes.MIX_USE(
            place=name,
            problem=f"Beside {others[0]}, it cannot keep its ratios and batches.",
            remedy="Name one mix of them all in its place.",
        )
        report.add(finding)
