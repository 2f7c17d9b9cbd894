"""Settings in steps that cannot keep their place when the batches change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from checkrail.core.findings import Finding, quoted
from checkrail.nemo import codes

CHECKPOINTS = "exp_manager.checkpoint_callback_params.every_n_train_steps"
SCHEDULES_WITHOUT_END = (
    *("NoamAnnealing", "T5InverseSquareRootAnnealing", "PiecewiseLinear"),
    *("StepLR", "ExponentialLR", "ReduceLROnPlateau", "CyclicLR"),
)


def of_model(model: Mapping[str, Any]) -> dict[str, Any]:
    freezing, noise = model.get("freeze_updates") or {}, model.get("variational_noise") or {}
    modules = (freezing.get("modules") or {}) if freezing.get("enabled") else {}
    return {
        # -1 freezes a module for the whole run.
        "model.freeze_updates": {name: steps for name, steps in modules.items() if steps != -1},
        "model.variational_noise.start_step": noise.get("std") and noise.get("start_step"),
    }


def refusals(counts: Mapping[str, Any]) -> list[Finding]:
    return [
        codes.STEPS_KEPT(
            place=key,
            problem=f"It counts in steps ({quoted(value)}), which now hold other amounts of data.",
            remedy=(
                "Set it to null. Checkpoints then follow each validation, whose score they carry."
                if key == CHECKPOINTS
                else "Take it out, or train this config without adopting it."
            ),
            value=value,
        )
        for key, value in counts.items()
        if value
    ]


def endless_schedule(name: object) -> Finding:
    return codes.NO_END(
        place="model.optim.sched",
        problem=f"{quoted(name)} needs the length of the run, and this run has no end.",
        remedy="Set trainer.max_steps.",
        value=name,
    )
