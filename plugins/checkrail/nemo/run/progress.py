"""How far a run is, in the batches and steps of the stock loader."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

from checkrail.core.codes import READ_FAILED

_FORMAT = 1


@dataclass
class Progress:
    epoch: int = 0
    batches: float = 0
    """Within that epoch."""

    batches_before: int = 0
    steps_before: int = 0

    def enter(self, epoch: int, accumulation: int) -> None:
        if epoch != self.epoch:
            whole = math.ceil(self.batches - 1e-6)
            self.batches_before += whole
            self.steps_before += math.ceil(whole / accumulation)
            self.epoch, self.batches = epoch, 0

    def reset(self, steps: int) -> None:
        """For a run that counts only its steps."""
        self.epoch, self.batches, self.batches_before, self.steps_before = 0, 0, 0, steps

    def steps(self, accumulation: int) -> int:
        return self.steps_before + math.floor(self.batches / accumulation + 1e-6)

    def to_state(self) -> dict[str, object]:
        return {"format": _FORMAT, **asdict(self)}

    @classmethod
    def of_checkpoint(cls, checkpoint: dict[str, Any], key: str, accumulation: int) -> Progress:
        """From the callback's state under `key`, or for a stock run from Lightning's own counts."""
        state = dict(checkpoint.get("callbacks", {}).get(key) or {})
        if state:
            found = state.pop("format")
            if found != _FORMAT:
                raise READ_FAILED.refusal(
                    place="the checkpoint",
                    problem=f"Its place in the data is in format {found}, of a later checkrail.",
                    remedy="Upgrade checkrail.",
                    value=found,
                )
            return cls(**state)
        if "loops" not in checkpoint:
            return cls()
        loop = checkpoint["loops"]["fit_loop"]
        total = loop["epoch_loop.batch_progress"]["total"]["ready"]
        current = loop["epoch_loop.batch_progress"]["current"]["ready"]
        epoch = max(loop["epoch_progress"]["current"]["started"] - 1, 0)
        steps = max(checkpoint["global_step"] - math.ceil(current / accumulation), 0)
        return cls(epoch, current, total - current, steps)


def reopen_epoch(checkpoint: dict[str, Any]) -> None:
    """Mark an epoch that was left unfinished as not done, in the checkpoint that is being loaded.

    Lightning counts an epoch as processed even if the run stopped within it, so it would resume
    with the next one.
    https://github.com/Lightning-AI/lightning/blob/2.4.0/src/lightning/pytorch/loops/fit_loop.py#L370-L395
    """
    if "loops" not in checkpoint:
        return
    loop = checkpoint["loops"]["fit_loop"]
    if not loop["epoch_loop.batch_progress"]["is_last_batch"]:
        epochs = loop["epoch_progress"]["current"]
        epochs["processed"] = epochs["completed"] = max(epochs["started"] - 1, 0)
