"""What `checkrail nemo batch-sizes` does: measure a model's step, and size each bin's batch."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from nemo.collections.asr.models import ASRModel

from checkrail.core.codes import BAD_CONFIG, BAD_OPTION
from checkrail.core.report import Report
from checkrail.nemo import codes
from checkrail.nemo.buckets.known_batches import KnownBatches
from checkrail.nemo.buckets.measured import Shape, batch_sizes
from checkrail.nemo.buckets.plans import Plan
from checkrail.nemo.buckets.rules import is_catch_all
from checkrail.nemo.configs.model_tokenizer import tokenizer_files
from checkrail.nemo.configs.training_config import TrainingConfig
from checkrail.nemo.data.nemo_archive import is_archive
from checkrail.nemo.model import building
from checkrail.nemo.model.step import TrainingStep, card_memory, with_training_step

MARGIN = 0.1

_LOADERS = ("train_ds", "validation_ds", "test_ds")
_ADAMW = {"name": "adamw", "lr": 1e-4}
# Fast speech, for bins that have no cap on tokens.
_PIECES_A_SECOND = 8
_CHARACTERS_A_SECOND = 20


@dataclass(frozen=True)
class Sizing:
    plan: Plan
    batch_sizes: list[int]
    memory: int
    held: dict[str, int]
    """The bytes that do not depend on the batch."""

    measured_bins: int
    on_gpu: bool
    settings: str

    def summary(self) -> dict[str, object]:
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


def measure(config: TrainingConfig, plan: Plan, memory: int | None, report: Report) -> Sizing:
    card = card_memory()
    total = memory or card
    if total is None:
        raise BAD_OPTION.refusal(
            place="--memory",
            problem="It is needed where there is no GPU.",
            remedy="Give the card's, as in 40GiB.",
        )
    usable = total * (1 - MARGIN)
    fits_here = card is None or usable <= card
    if plan.in_tokens or _loader_key(config, "use_multimodal_sampling"):
        raise BAD_OPTION.refusal(
            place="--bins",
            problem="The bins are in tokens, and only ASR models are measured.",
            remedy="Use `estimate`.",
        )
    optimizer = config.model_key("optim") or _ADAMW
    precision = config.get("trainer", "precision") or 32

    with building.explained(config.path, problem="It gives no model."):
        model = _model(config)
    shapes = _shapes(config, plan, hasattr(model, "tokenizer"), report)
    decoder = getattr(model, "transf_decoder", None)
    if decoder is not None:
        # A row's last token is only ever a target, so it needs no position in the decoder.
        most = decoder.max_sequence_length + 1
        plan = _within(most, plan, report)
        shapes = [(seconds, min(tokens, most)) for seconds, tokens in shapes]
    if is_catch_all(plan.bins):
        shapes = shapes[:-1]

    def work(step: TrainingStep) -> Sizing:
        held = step.warm_up(*max(shapes))
        held |= _copies(config, held)
        room = usable - sum(held.values())
        needed = sum(held.values()) + step.update_peak()
        if needed > usable:
            raise codes.MODEL_MEMORY.refusal(
                place="--memory",
                problem=f"{_size(total)} cannot hold the model and its update, "
                f"which take {_size(needed)}.",
                remedy="Use a smaller model or optimiser.",
                value=_size(total),
            )
        sizes, measured = batch_sizes(step, shapes, room, fits_here=fits_here)
        too_large = [shape for shape, size in zip(shapes, sizes, strict=True) if size < 1]
        if too_large:
            raise codes.MODEL_MEMORY.refusal(
                place="--memory",
                problem=f"{_size(total)} cannot hold one row of the bin {list(min(too_large))}.",
                remedy="Estimate bins with a lower --max-duration, or train in mixed precision.",
                value=_size(total),
            )
        if len(shapes) < len(plan.bins):
            sizes.append(KnownBatches(plan.bins[:-1], sizes).rows_of(plan.bins[-1]))
        settings = f"precision {precision} and {optimizer.get('name')}"
        return Sizing(plan, sizes, total, held, measured, step.on_gpu, settings)

    sizing = with_training_step(model, optimizer, precision, work)
    if card is not None and not fits_here:
        finding = codes.SIZES_EXTRAPOLATED(
            place="the batch sizes",
            problem=f"This card has {_size(card)}, so they are extrapolated from small batches.",
            remedy="Run this on the larger card to confirm them.",
        )
        report.add(finding)
    if not sizing.on_gpu:
        finding = codes.SIZES_FROM_CPU(
            place="the batch sizes",
            problem="They were measured on a CPU. "
            "A card's kernels and allocator differ, by an unmeasured amount.",
            remedy="Run this on the card to confirm them.",
        )
        report.add(finding)
    return sizing


def _model(config: TrainingConfig) -> ASRModel:
    keys = config.content.get("model", config.content)
    settings = {key: config.get(*config.model_keys, key) for key in keys if key not in _LOADERS}
    if is_archive(config.path):
        return building.from_archive(config.path, settings)
    pretrained = config.pretrained()
    if pretrained is not None:
        return building.for_fine_tuning(pretrained, settings)
    if "encoder" not in settings:
        raise BAD_CONFIG.refusal(
            place=config.path,
            problem="It has no model.",
            remedy="Give a config with model.encoder or init_from_nemo_model, or a .nemo file.",
        )
    with ExitStack() as stack:
        tokenizer = settings.get("tokenizer")
        if tokenizer:
            files = stack.enter_context(tokenizer_files(config))
            if not files:
                raise BAD_CONFIG.refusal(
                    place=config.path,
                    problem="It names no tokenizer.",
                    remedy="Add model.tokenizer.dir=PATH to the command.",
                )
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
        finding = codes.BINS_1D(
            place="the bins",
            problem=f"They have no cap on tokens, so {rate} a second are assumed.",
            remedy="Give 2D bins, or under Lhotse model.train_ds.max_tps=N, for another rate.",
            value=rate,
        )
        report.add(finding)
    return [(seconds, max(2, math.ceil(seconds * rate))) for seconds, _ in plan.bins]


def _within(most: int, plan: Plan, report: Report) -> Plan:
    """A bin's headroom may pass the decoder's positions, and a row that used it would crash."""
    if not plan.buckets.is_2d:
        return plan
    for seconds, tokens in plan.bins:
        if tokens > most:
            finding = codes.BIN_PAST_DECODER(
                place=f"the bin {[seconds, int(tokens)]}",
                problem=f"The decoder takes only {most:,} tokens, so that is its cap now.",
                remedy="The filter lists any longer row.",
                value=most,
            )
            report.add(finding)
    return replace(plan, bins=[(seconds, min(tokens, most)) for seconds, tokens in plan.bins])


def _copies(config: TrainingConfig, held: dict[str, int]) -> dict[str, int]:
    """The copies of weights and gradients that training holds, and the measured step does not."""
    strategy = config.get("trainer", "strategy")
    shares = isinstance(strategy, dict) and strategy.get("gradient_as_bucket_view")
    is_parallel = config.ranks() != 1 or "ddp" in str(strategy).lower()
    copies = {}
    if is_parallel and not shares:
        copies["DDP's buffers"] = held["gradients"]
    if config.get("exp_manager", "ema", "enable"):
        copies["EMA's weights"] = held["parameters"]
    return copies


def _size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.3g} GiB"
    return f"{size / 2**20:.4g} MiB"
