"""Open SuperGradients' checkpoints, and give a resumed run its best score."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from super_gradients.training.utils.utils import fuzzy_str


def allow_numpy_values() -> None:
    """Let `torch.load` read the NumPy numbers and class names that the trainer saves.

    Since torch 2.6 it refuses them, so stock can neither resume nor average its own checkpoints.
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


def is_resumed(trainer: Any) -> bool:
    return bool(trainer.load_checkpoint) and not trainer.load_weights_only


def restore_best_score(trainer: Any) -> None:
    """Set `Trainer.best_metric` to the score of the best checkpoint so far.

    3.7.1 looks for that score before it knows `metric_to_watch`, and so leaves infinity. Then no
    mAP ever replaces `ckpt_best.pth`, and a loss replaces it at once, however bad.
    """
    if not is_resumed(trainer) or trainer.ddp_silent_mode:
        return
    trainer.best_metric = -math.inf if trainer.greater_metric_to_watch_is_better else math.inf
    name = trainer.ckpt_best_name.removesuffix(".pth")
    path = Path(trainer.checkpoints_dir_path, f"{name}.pth")
    if path.exists():
        best = torch.load(path, map_location="cpu")
        metrics = best.get("metrics", {})
        watched = metrics.get("tracked_metric_name", trainer.metric_to_watch)
        for title, score in {**metrics.get("valid", {}), watched: best["acc"]}.items():
            # The trainer matches this name loosely too.
            if fuzzy_str(title) == fuzzy_str(trainer.metric_to_watch):
                trainer.best_metric = score
