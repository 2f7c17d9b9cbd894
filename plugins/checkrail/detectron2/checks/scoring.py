"""Hold a test set, and the model's keypoints, against what the evaluators will score."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import TYPE_CHECKING

from checkrail.core.codes import BAD_CONFIG
from checkrail.core.findings import quoted
from checkrail.core.report import Report
from checkrail.detectron2.callers import frames
from checkrail.detectron2.checks.needs import Needs, Scorer

if TYPE_CHECKING:
    from detectron2.evaluation import DatasetEvaluator

# pycocotools has sigmas of its own for so many keypoints.
_COCO_KEYPOINTS = 17


def known_scorers(test_set: str, needs: Needs) -> Sequence[Scorer] | None:
    """None unless every evaluator of the test set is known, and is COCO's or LVIS's."""
    from detectron2.evaluation import COCOEvaluator, LVISEvaluator

    evaluator = frames.trainers_evaluator(test_set)
    if evaluator is None:
        return needs.scorers
    scorers = []
    for each in _flattened(evaluator):
        if not isinstance(each, (COCOEvaluator, LVISEvaluator)) or not hasattr(each, "_tasks"):
            return None
        tasks = tuple(each._tasks or ())
        if isinstance(each, LVISEvaluator) and not tasks:
            tasks = ("bbox", "segm")
        if getattr(each, "_do_evaluation", True):
            scorers.append(Scorer(tasks, getattr(each, "_kpt_oks_sigmas", ())))
    return scorers


def check_sigmas(test_set: str, needs: Needs, report: Report, *, before_training: bool) -> None:
    """`COCOEvaluator` counts its sigmas only when it scores, which is after training.

    https://github.com/facebookresearch/detectron2/blob/v0.6/detectron2/evaluation/coco_evaluation.py
    """
    keypoints = needs.keypoints
    if keypoints is None:
        return
    if keypoints == _COCO_KEYPOINTS and not needs.sigmas and not needs.scorers:
        # The usual run is spared the building of an evaluator.
        return
    scorers = known_scorers(test_set, needs)
    if scorers is not None:
        place = f"the evaluator of {test_set}, kpt_oks_sigmas"
        given = [scorer.sigmas for scorer in scorers if scorer.scores("keypoints")]
    elif before_training and needs.sigmas is not None:
        place, given = "TEST.KEYPOINT_OKS_SIGMAS", [needs.sigmas]
    else:
        return
    for sigmas in given:
        if not _sigmas_fit(sigmas, keypoints):
            finding = BAD_CONFIG(
                place=place,
                problem=f"It is {quoted(sigmas)}, but scoring the model's {keypoints:,} keypoints "
                f"takes {keypoints:,} positive numbers.",
                remedy="Set TEST.KEYPOINT_OKS_SIGMAS, and give it to COCOEvaluator as "
                "kpt_oks_sigmas. In a LazyConfig, set the evaluator's kpt_oks_sigmas.",
                value=sigmas,
            )
            report.add(finding)


def _sigmas_fit(sigmas: Sequence[object] | None, keypoints: int) -> bool:
    if sigmas is None or len(sigmas) == 0:
        return keypoints == _COCO_KEYPOINTS
    are_positive = all(isinstance(sigma, Real) and 0 < float(sigma) < math.inf for sigma in sigmas)
    return are_positive and len(sigmas) == keypoints


def _flattened(evaluator: DatasetEvaluator) -> Iterator[DatasetEvaluator]:
    from detectron2.evaluation import DatasetEvaluators

    if isinstance(evaluator, DatasetEvaluators):
        evaluator = evaluator._evaluators
    if isinstance(evaluator, (list, tuple)):
        for each in evaluator:
            yield from _flattened(each)
    else:
        yield evaluator
