"""Settings in steps that cannot keep their place when the batches change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from checkrail.core.errors import BadValueError
from checkrail.core.findings import Finding, quoted
from checkrail.nemo import codes

CHECKPOINTS = "exp_manager.checkpoint_callback_params.every_n_train_steps"
SCHEDULES_WITHOUT_END = (
    *("NoamAnnealing", "T5InverseSquareRootAnnealing", "PiecewiseLinear"),
    *("StepLR", "ExponentialLR", "ReduceLROnPlateau", "CyclicLR"),
)


def of_model(model: Mapping[str, Any]) -> dict[str, object]:
    """The model's settings that count steps and are in force, by their key."""
    counts: dict[str, object] = {}
    freezing = model.get("freeze_updates") or {}
    if freezing.get("enabled"):
        modules = freezing.get("modules") or {}
        # -1 freezes a module for the whole run.
        counts["model.freeze_updates"] = {
            name: steps for name, steps in modules.items() if steps != -1
        }
    noise = model.get("variational_noise") or {}
    if noise.get("std"):
        counts["model.variational_noise.start_step"] = noise.get("start_step")
    return counts


def refuse_any(counts: Mapping[str, object]) -> None:
    """Refuse each of these settings that is set."""
    findings = []
    for key, value in counts.items():
        if not value:
            continue
        remedy = "Take it out, or train this config without adopting it."
        if key == CHECKPOINTS:
            remedy = (
                "Set it to null. Checkpoints then follow each validation, whose score they carry."
            )
        problem = f"It counts in steps ({quoted(value)}), which now hold other amounts of data."
        findings.append(codes.STEPS_KEPT(place=key, problem=problem, remedy=remedy, value=value))
    if findings:
        raise BadValueError(*findings)


def endless_schedule(name: object) -> Finding:
    return codes.NO_END(
        place="model.optim.sched",
        problem=f"{quoted(name)} needs the length of the run, and this run has no end.",
        remedy="Set trainer.max_steps.",
        value=name,
    )
