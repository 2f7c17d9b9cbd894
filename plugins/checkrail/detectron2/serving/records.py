"""The function that `DatasetCatalog` has for each `checkrail/` name.

`get_detection_dataset_dicts` skips its filters for a torch Dataset, and does not tell the catalog
which filters it was given. So checkrail reads them from the call, and applies them itself.
https://github.com/facebookresearch/detectron2/blob/v0.6/detectron2/data/build.py
"""

from __future__ import annotations

from collections.abc import Sequence

from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.detectron2 import codes
from checkrail.detectron2.checks.classes import MODEL_CLASSES, TO_RENUMBER, check_same_order
from checkrail.detectron2.checks.needs import Needs
from checkrail.detectron2.checks.records import Split, checked_split
from checkrail.detectron2.checks.whole import check_test, check_training, conclude, trained_on
from checkrail.detectron2.codes import logger
from checkrail.detectron2.datasets.datasets_file import Mix, Wrapped
from checkrail.detectron2.datasets.sources import (
    SOURCES,
    Record,
    data,
    has_own_loader,
    open_store,
    require,
    skips_bad,
)
from checkrail.detectron2.serialized_list import view_of
from checkrail.detectron2.serving.loader_calls import LoaderCall, loader_call
from checkrail.detectron2.serving.mixing import MixedRecords
from checkrail.detectron2.serving.views import kept_records, mixed

# detectron2 asks for a loader's names in turn. All are checked when it asks for the first of ours.
_checked: dict[str, Split] = {}
# A test set that is asked for without a config is held against this training set.
_last_training_set: str | None = None


def follow_metadata(name: str) -> None:
    # That module needs detectron2, whose import may be what is importing this one.
    from checkrail.detectron2.serving.metadata import follow

    follow(name)


def records_of(name: str) -> Sequence[Record] | MixedRecords:
    """The shared copy for detectron2's own loaders, and a plain list for all other callers."""
    follow_metadata(name)
    is_mix, call = isinstance(SOURCES[name], Mix), loader_call()
    if is_mix and (call is None or call.has_proposals):
        raise codes.MIX_USE.refusal(
            place=name,
            problem="It is a way of drawing, and cannot be a list of records.",
            remedy="Train on it with build_detection_train_loader and no proposal files, "
            "or give a loader of your own checkrail.detectron2.open_dataset.",
        )
    if call is None:
        return _for_other_code(name, Needs())
    if is_mix or call.only_reads or call.needs.reads_images:
        return _for_loader(name, call)
    return _for_other_code(name, call.needs)


def _for_loader(name: str, call: LoaderCall) -> Sequence[Record] | MixedRecords:
    source = SOURCES[name]
    ours = [each for each in call.names if each in SOURCES]
    others = [each for each in call.names if each not in SOURCES]
    if name == ours[0]:
        _checked.clear()
        _checked.update(_check(ours, call))
    try:
        if isinstance(source, Mix):
            return mixed(name, source, _checked, call.needs)
        records = kept_records(_checked[name])
    finally:
        if name == ours[-1]:
            _checked.clear()
    if others or call.has_proposals:
        merged = quoted(others) if others else "its proposals"
        logger.warning(
            codes.DATASET_NOT_SHARED(
                place=name,
                problem=f"It is held as a plain list, as detectron2 must merge it with {merged}.",
                remedy="Records are the same as stock's, but no memory is saved.",
            )
        )
        return list(records)
    return records if call.only_reads else list(records)


def _check(names: list[str], call: LoaderCall) -> dict[str, Split]:
    global _last_training_set
    report = Report()
    if call.is_test:
        train = trained_on(call.needs)
        found = [check_test(name, train, call.needs, report) for name in names]
        splits = {split.name: split for split in found if split is not None}
    else:
        splits = check_training(call.needs, report)
        _last_training_set = next(iter(splits), None)
    conclude(report)
    return splits


def _for_other_code(name: str, needs: Needs) -> Sequence[Record]:
    global _last_training_set
    logger.info(
        codes.DATASET_AS_LIST(
            place=name,
            problem="It is given as a plain list, as its caller may edit it.",
            remedy="To share one copy between workers, call checkrail.detectron2.open_dataset.",
        )
    )
    records = _as_list(name, needs)
    # With no config, only the filter tells a training set from a test set.
    if needs.filter_empty:
        _last_training_set = name
    elif _last_training_set is not None and name not in MODEL_CLASSES:
        report = Report()
        check_same_order(name, _last_training_set, "thing_classes", TO_RENUMBER, report)
        conclude(report)
    return records


def _as_list(name: str, needs: Needs) -> Sequence[Record]:
    if skips_bad(name) or needs.may_read_images:
        report = Report()
        # The caller applies the filters itself.
        split = checked_split(name, Needs(may_read_images=True), report, training=True)
        conclude(report)
        return list(kept_records(split))
    source = SOURCES[name]
    if isinstance(source, Wrapped) and has_own_loader(name):
        require(source.dataset)
        return data().DatasetCatalog.get(source.dataset)
    return list(view_of(open_store(name)))
