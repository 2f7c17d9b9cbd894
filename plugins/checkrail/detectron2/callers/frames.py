"""Every question that the plugin answers from the calling frames.

detectron2 calls a dataset's function with no arguments, so its config and its user show only there.
Each function says what happens when the frame that it looks for is missing, as it may be in a fork.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from checkrail.core.callers import callers

if TYPE_CHECKING:
    from detectron2.evaluation import DatasetEvaluator

_TRAINER_INIT = "detectron2.engine.defaults.__init__"
_TRAINER_TEST = "detectron2.engine.defaults.test"


def trainers_evaluator(test_set: str) -> DatasetEvaluator | None:
    """The evaluator that the calling `DefaultTrainer` will use for a test set.

    None if no trainer is calling, or it has none. The check then goes by the config and the data.
    """
    for name, frame in callers():
        if name not in (_TRAINER_INIT, _TRAINER_TEST):
            continue
        variables = frame.f_locals
        if name == _TRAINER_TEST and variables.get("evaluators") is not None:
            return variables["evaluators"][variables["idx"]]
        trainer = variables["cls" if name == _TRAINER_TEST else "self"]
        try:
            return trainer.build_evaluator(variables["cfg"], test_set)
        except Exception:
            # DefaultTrainer's own raises NotImplementedError, and a user's may need a later state.
            return None
    return None
