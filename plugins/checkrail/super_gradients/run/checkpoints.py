"""Open SuperGradients' checkpoints, and give a resumed run its best score."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from super_gradients.training.utils.utils import fuzzy_str

if TYPE_CHECKING:
    from super_gradients import Trainer


def allow_numpy_values() -> None:
    """Let `torch.load` read the NumPy numbers and class names that the trainer saves.

    Since torch 2.6 it refuses them, so stock can neither resume nor average its own checkpoints.
    https://github.com/Deci-AI/super-gradients/blob/3.7.1/src/super_gradients/training/utils/checkpoint_utils.py
    """
    if not hasattr(torch.serialization, "safe_globals"):
        return
    types = [type(np.dtype(kind)) for kind in (np.float64, np.float32, np.int64, np.str_)]
    allowed: list[Any] = [np.ndarray, np.dtype, *types]
    for value in (np.zeros(0), np.float64(0)):
        rebuild: Any = value.__reduce__()[0]
        allowed.append(rebuild)
        if torch.__version__ >= "2.6":
            # NumPy 2 renamed the module, and a checkpoint may come from either side of that.
            modules = ("numpy.core.multiarray", "numpy._core.multiarray")
            allowed += [(rebuild, f"{module}.{rebuild.__name__}") for module in modules]
    torch.serialization.add_safe_globals(allowed)


def is_resumed(trainer: Trainer) -> bool:
    return bool(trainer.load_checkpoint) and not trainer.load_weights_only


def restore_best_score(trainer: Trainer) -> None:
    """Set a resumed run's `Trainer.best_metric` to the score of the best checkpoint so far.

    3.7.1 looks for that score before it knows `metric_to_watch`, and so leaves infinity. Then no
    mAP ever replaces `ckpt_best.pth`, and a loss replaces it at once, however bad.
    The look-up came with https://github.com/Deci-AI/super-gradients/pull/1932
    """
    if trainer.ddp_silent_mode:
        return
    trainer.best_metric = -math.inf if trainer.greater_metric_to_watch_is_better else math.inf
    name = trainer.ckpt_best_name.removesuffix(".pth")
    path = Path(trainer.checkpoints_dir_path, f"{name}.pth")
    if not path.exists():
        return
    best = torch.load(path, map_location="cpu")
    metrics = best.get("metrics", {})
    # "acc" is the score that was watched then, which need not be the one that is watched now.
    scores = dict(metrics.get("valid", {}))
    scores[metrics.get("tracked_metric_name", trainer.metric_to_watch)] = best["acc"]
    for title, score in scores.items():
        # The trainer matches this name loosely too.
        if fuzzy_str(title) == fuzzy_str(trainer.metric_to_watch):
            trainer.best_metric = score
