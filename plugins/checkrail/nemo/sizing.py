"""What `checkrail nemo batch-sizes` does: measure a model's step, and size each bin's batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from checkrail.core.errors import BadValueError
from checkrail.core.findings import NO_VALUE, VALUE, error, info, warning
from checkrail.core.report import Report
from checkrail.nemo.buckets.measured import Shape, batch_sizes
from checkrail.nemo.buckets.plans import Plan
from checkrail.nemo.configs import overrides
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.training_config import TrainingConfig
from checkrail.nemo.data.nemo_archive import config_in, is_archive
from checkrail.nemo.model import building
from checkrail.nemo.model.step import TrainingStep, card_memory, with_training_step

MARGIN = 0.1

_LOADERS = ("train_ds", "validation_ds", "test_ds")
_ADAMW = {"name": "adamw", "lr": 1e-4}
# Fast speech, for bins that have no cap on tokens.
_PIECES_A_SECOND, _CHARACTERS_A_SECOND = 8, 20


@dataclass(frozen=True)
class Sizing:
    batch_sizes: list[int]
    memory: int
    held: dict[str, int]
    """The bytes that do not depend on the batch."""

    measured_bins: int
    on_gpu: bool
    settings: str

    def summary(self) -> dict[str, Any]:
        return {
            "bucket_batch_size": self.batch_sizes,
            "bytes": {"memory": self.memory, "margin": round(self.memory * MARGIN), **self.held},
            "measured_bins": self.measured_bins,
            "device": "gpu" if self.on_gpu else "cpu",
        }

    def comment(self) -> str:
        where = "a GPU" if self.on_gpu else "a CPU"
        return (
            f"Sizes for {_size(self.memory)} less {MARGIN:.0%}, with {self.settings}. "
            f"{self.measured_bins} of {len(self.batch_sizes)} bins were measured, on {where}."
        )

    def table(self) -> list[str]:
        held = ", ".join(f"{name} {_size(size)}" for name, size in self.held.items())
        sizes = f"Batches of {min(self.batch_sizes):,} to {max(self.batch_sizes):,} rows."
        return [self.comment(), f"Held throughout: {held}.", sizes]


def measure(
    path: Path, given: Sequence[str], plan: Plan, memory: int | None, report: Report
) -> Sizing:
    if (total := memory or card_memory()) is None:
        problem, remedy = "is needed where there is no GPU", "Give the card's, as in 40GiB."
        raise BadValueError(error("bad-option", "--memory", NO_VALUE, problem, remedy))
    config = _config(path, given)
    if plan.in_tokens or _loader_key(config, "use_multimodal_sampling"):
        problem, remedy = "has bins in tokens, and only ASR models are measured", "Use `estimate`."
        raise BadValueError(error("bad-option", "--bins", NO_VALUE, problem, remedy))
    optimizer = config.model_key("optim") or _ADAMW
    precision = config.get("trainer", "precision") or 32

    def work(step: TrainingStep) -> Sizing:
        held = step.warm_up(*max(shapes))
        held |= _copies(config, held)
        room = total * (1 - MARGIN) - sum(held.values())
        if (needed := total * (1 - MARGIN) - room + step.update_peak()) > total * (1 - MARGIN):
            problem = f"of {VALUE} cannot hold the model and its update, which take {_size(needed)}"
            remedy = "Use a smaller model or optimiser."
            raise BadValueError(error("model-memory", "--memory", _size(total), problem, remedy))
        sizes, measured = batch_sizes(step, shapes, room)
        if too_large := [shape for shape, size in zip(shapes, sizes, strict=True) if size < 1]:
            problem = f"of {VALUE} cannot hold one row of the bin {list(min(too_large))}"
            remedy = "Estimate the bins with a lower --max-duration, or train in mixed precision."
            raise BadValueError(error("model-memory", "--memory", _size(total), problem, remedy))
        settings = f"precision {precision} and {optimizer.get('name')}"
        return Sizing(sizes, total, held, measured, step.on_gpu, settings)

    with building.explained(path, "gives no model"):
        model = _model(config)
    shapes = _shapes(config, plan, hasattr(model, "tokenizer"), report)
    if decoder := getattr(model, "transf_decoder", None):
        # A row's last token is only ever a target.
        shapes = _within(decoder.max_sequence_length + 1, shapes, report)
    sizing = with_training_step(model, optimizer, precision, work)
    if not sizing.on_gpu:
        problem = (
            "were measured on a CPU; a card's kernels and allocator differ, by an unmeasured amount"
        )
        remedy = "Run this on the card to confirm them."
        report.add(warning("sizes-from-cpu", "the batch sizes", NO_VALUE, problem, remedy))
    return sizing


def _config(path: Path, given: Sequence[str]) -> TrainingConfig:
    if not is_archive(path):
        return overrides.compose(path, given)
    with building.explained(path, "cannot take these overrides"):
        changes = OmegaConf.from_dotlist([each.lstrip("+") for each in given])
        content: Any = OmegaConf.to_container(OmegaConf.merge({"model": config_in(path)}, changes))
    for key in content.keys() - {"model", "trainer", "exp_manager"}:
        remedy = "Write it as for a training config, as in trainer.precision=bf16-mixed."
        raise BadValueError(error("bad-option", key, NO_VALUE, "would be ignored", remedy))
    return TrainingConfig(path, content)


def _model(config: TrainingConfig) -> Any:
    keys = config.content.get("model", config.content)
    settings = {key: config.get(*config.model_keys, key) for key in keys if key not in _LOADERS}
    if is_archive(config.path):
        return building.from_archive(config.path, settings)
    if (pretrained := config.pretrained()) is not None:
        return building.for_fine_tuning(pretrained, settings)
    if "encoder" not in settings:
        remedy = "Give a config with model.encoder or init_from_nemo_model, or a .nemo file."
        raise BadValueError(error("bad-config", config.path, NO_VALUE, "has no model", remedy))
    with ExitStack() as stack:
        if tokenizer := settings.get("tokenizer"):
            if not (files := stack.enter_context(tokenizer_files(config))):
                remedy = "Add model.tokenizer.dir=PATH to the command."
                found = config.path, NO_VALUE, "names no tokenizer", remedy
                raise BadValueError(error("bad-config", *found))
            # Canary's special tokens may only just have been built.
            for language, part in (tokenizer.get("langs") or {}).items():
                part["dir"] = str(files[language].parent)
        return building.from_config(settings)


def _loader_key(config: TrainingConfig, key: str) -> Any:
    return config.get(*config.model_keys, "train_ds", key)


def _shapes(config: TrainingConfig, plan: Plan, has_pieces: bool, report: Report) -> list[Shape]:
    if plan.buckets.is_2d:
        return [(seconds, max(2, int(tokens))) for seconds, tokens in plan.bins]
    rate = _loader_key(config, "max_tps")
    if not isinstance(rate, (int, float)) or rate == math.inf:
        rate = _PIECES_A_SECOND if has_pieces else _CHARACTERS_A_SECOND
        problem = f"have no cap on tokens, so {VALUE} a second are assumed"
        remedy = "Add model.train_ds.max_tps=N for another rate."
        report.add(info("bins-1d", "the bins", rate, problem, remedy))
    return [(seconds, max(2, math.ceil(seconds * rate))) for seconds, _ in plan.bins]


def _within(most: int, shapes: list[Shape], report: Report) -> list[Shape]:
    """A bin's headroom may pass the decoder's positions though no row does."""
    for shape in (shape for shape in shapes if shape[1] > most):
        problem = f"is sized for {VALUE} tokens, and a longer row would crash the decoder"
        remedy = "If you have such rows, lower the bin's cap to that."
        report.add(warning("bin-past-decoder", f"the bin {list(shape)}", most, problem, remedy))
    return [(seconds, min(tokens, most)) for seconds, tokens in shapes]


def _copies(config: TrainingConfig, held: dict[str, int]) -> dict[str, int]:
    """What a trainer on one device does not hold."""
    strategy = config.get("trainer", "strategy")
    shares = isinstance(strategy, dict) and strategy.get("gradient_as_bucket_view")
    is_parallel = config.ranks() != 1 or "ddp" in str(strategy).lower()
    copies = {"DDP's buffers": held["gradients"]} if is_parallel and not shares else {}
    if config.get("exp_manager", "ema", "enable"):
        copies["EMA's weights"] = held["parameters"]
    return copies


def _size(size: float) -> str:
    return f"{size / 2**30:.3g} GiB" if size >= 2**30 else f"{size / 2**20:.4g} MiB"
