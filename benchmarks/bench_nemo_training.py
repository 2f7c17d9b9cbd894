"""Measured batch sizes against real steps, the forecast for a mix, and training throughput."""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import measuring
import numpy as np
import torch
import yaml
from lightning.pytorch import Callback, Trainer
from nemo.collections.asr.parts.numba.rnnt_loss import rnnt_pytorch
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.tokenizers import SentencePieceTokenizer
from nemo.utils import logging

import sample_data
from checkrail.nemo.model.step import _LatticeMemory
from speech_models import QUIET, as_batch, built, config, real_peak, written

FOLDER = measuring.SCRATCH / "nemo_training"
ENCODER = {"subsampling": "dw_striding", "subsampling_factor": 8, "n_layers": 4, "d_model": 96}
# Of a longer manifest, every n-th row is trained on.
MOST_SECONDS = 6 * 3600
SAMPLER = {"shuffle": True, "shard_seed": 0, "concurrent_bucketing": False}
WEIGHTS, TIMED_STEPS = (0.5, 0.65, 0.8, 0.9), 40


def mebibytes(model: dict[str, Any]) -> int:
    return 512 if "joint" in model["model"] else 1024


def command(*arguments: object) -> dict[str, Any]:
    whole = [sys.executable, "-m", "checkrail", "nemo", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(whole, capture_output=True, check=True).stdout)["summary"]


def plan_for(model: dict[str, Any], manifest: Path, *options: str) -> tuple[dict[str, Any], float]:
    """Sixty bins with measured sizes, and the seconds that measuring took."""
    # The made-up batches have no prompt, so neither have the bins.
    plain = {"model": {key: model["model"].get(key) for key in ("decoder", "transf_decoder")}}
    given = "--config", written(plain, "head.yaml"), "--tokenizer=tokenizer", "--buckets=60"
    command("estimate", manifest, *given, "-oplan.yaml", *options)
    return measured(model, "plan.yaml")


def measured(model: dict[str, Any], plan: str) -> tuple[dict[str, Any], float]:
    start, memory = time.perf_counter(), f"--memory={mebibytes(model)}MiB"
    command("batch-sizes", written(model), "--bins", plan, memory, "-osized.yaml")
    return yaml.safe_load(Path("sized.yaml").read_text()), time.perf_counter() - start


def size_rows(manifest: Path) -> Iterator[list[str]]:
    for kind in ("ctc", "attention", "rnnt", "fused"):
        model = config(kind, FOLDER / "tokenizer", **ENCODER)
        # A transducer's real loss is a Python loop on a CPU, and its profile takes gigabytes.
        limit = ["--max-duration=8"] if "joint" in model["model"] else []
        plan, seconds = plan_for(model, manifest, *limit)
        pairs = zip(plan["bucket_batch_size"], plan["bucket_duration_bins"], strict=True)
        chosen = [(size, *caps) for size, caps in pairs if size >= 10]
        usable = 0.9 * mebibytes(model) * 2**20
        shares = [real_peak(kind, model, *each) / usable for each in chosen]
        yield [kind, f"{seconds:.0f} s", len(shares), f"{min(shares):.1%} to {max(shares):.1%}"]


def batches(settings: dict[str, Any], most: int | None = None) -> list[Any]:
    """The seconds and tokens of each row of each batch that NeMo's sampler gives."""
    tokenizer = SentencePieceTokenizer("tokenizer/tokenizer.model")
    sampler = get_lhotse_dataloader_from_config(settings | SAMPLER, 0, 1, {}, tokenizer).sampler
    return [
        np.array([(cut.duration, len(cut.supervisions[0].tokens)) for cut in cuts])
        for cuts in islice(sampler, most)
    ]


def rows_of(manifest: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in manifest.read_text(encoding="utf-8").splitlines()]


def trusted(rows: list[dict[str, Any]], path: str) -> str:
    """NeMo opens no audio for a row that states its rate."""
    Path(path).write_text("".join(json.dumps(r | {"sampling_rate": 16000}) + "\n" for r in rows))
    return path


def mix_rows(manifests: list[Path]) -> Iterator[list[str]]:
    for weights in ((9, 1), (1, 9)):
        sources = [
            {"type": "nemo", "manifest_filepath": trusted(rows_of(path), path.name), "weight": w}
            for path, w in zip(manifests, weights, strict=True)
        ]
        given = "--config", written(sources, "mix.yaml"), "--tokenizer=tokenizer", "--buckets=60"
        expected = command("estimate", *given, "-oplan.yaml")["least-padding"]
        drawn = batches(
            {"input_cfg": sources, **yaml.safe_load(Path("plan.yaml").read_text())}, 4000
        )
        found = 1 - sum(b.sum(0) for b in drawn) / sum(b.max(0) * len(b) for b in drawn)
        yield [
            " and ".join(f"{w} {path.stem}" for path, w in zip(manifests, weights, strict=True)),
            f"{expected['audio_padding']:.2%}, {expected['token_padding']:.2%}",
            f"{found[0]:.2%}, {found[1]:.2%}",
        ]


def seconds_of_steps(kind: str, model: dict[str, Any], steps: list[Any]) -> np.ndarray:
    """Each step is a name and a batch. Three more warm up."""
    steps = steps[:3] + steps
    spent = np.zeros(len(steps))

    def noise(step: Any) -> Any:
        samples, tokens = torch.tensor(step[1] * [16000, 1]).long().T
        audio = torch.rand(len(samples), samples.max()), samples
        return as_batch(kind, audio, (torch.randint(3, 99, (len(tokens), tokens.max())), tokens))

    class Clock(Callback):
        def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
            spent[trainer.global_step] -= time.process_time()

        def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
            spent[trainer.global_step - 1] += time.process_time()

    network = built(kind, model)
    trainer = Trainer(max_epochs=1, log_every_n_steps=10**9, callbacks=[Clock()], **QUIET)
    network.set_trainer(trainer)
    trainer.fit(network, torch.utils.data.DataLoader(steps, None, collate_fn=noise))
    return spent[3:]


def seconds_to_train(kind: str, model: dict[str, Any], epochs: dict[str, Any]) -> dict[str, float]:
    """One run takes the steps of all epochs in a random order, so that all meet the same load."""
    steps = [(name, batch) for name, epoch in epochs.items() for batch in epoch]
    random.Random(0).shuffle(steps)
    spent = seconds_of_steps(kind, model, steps)
    return {name: spent[[owner == name for owner, _ in steps]].sum() for name in epochs}


def kept_by_all(rows: list[dict[str, Any]], plans: dict[str, Any]) -> tuple[list[Any], set[Any]]:
    """The rows that no plan drops, and their seconds and tokens."""
    data = {"manifest_filepath": trusted(rows, "rows.json")}
    kept = [{tuple(row) for b in batches(data | plan) for row in b} for plan in plans.values()]
    common, ids = set.intersection(*kept), SentencePieceTokenizer("tokenizer/tokenizer.model")
    return [r for r in rows if (r["duration"], len(ids.text_to_ids(r["text"]))) in common], common


def epochs_for(model: dict[str, Any], manifest: Path, with_one_size: bool) -> dict[str, Any]:
    """The same rows, in the batches of each contender."""
    nemos = plan_for(model, manifest, "--method=equal-occupancy")[0]
    plans = {"NeMo's 30 x 2": nemos, "checkrail's 60": plan_for(model, manifest)[0]}
    rows = rows_of(manifest)
    rows = rows[:: math.ceil(sum(row["duration"] for row in rows) / MOST_SECONDS)]
    rows, both = kept_by_all(rows, plans)
    data = {"manifest_filepath": trusted(rows, "rows.json")}
    if with_one_size:
        longest = {"bucket_duration_bins": [np.max(list(both), axis=0).tolist()]}
        (size,) = measured(model, written(longest, "one.yaml"))[0]["bucket_batch_size"]
        plans[f"One size, {size}"] = {"batch_size": size}
    return {name: batches(data | plan) for name, plan in plans.items()}


def throughput_rows(kind: str, manifest: Path) -> Iterator[list[str]]:
    model = config(kind, FOLDER / "tokenizer", **ENCODER)
    # Batches of one size take as long as both other contenders together.
    epochs = epochs_for(model, manifest, with_one_size=kind == "ctc")
    spent = seconds_to_train(kind, model, epochs)
    for name, epoch in epochs.items():
        real, padded = sum(b.sum(0) for b in epoch), sum(len(b) * b.max(0) for b in epoch)
        largest = max(epoch, key=lambda b: len(b) * b[:, 0].max())
        peak = real_peak(kind, model, len(largest), largest[:, 0].max(), int(largest[:, 1].max()))
        yield [
            name,
            f"{sum(map(len, epoch)):,} in {len(epoch)}",
            ", ".join(f"{share:.1%}" for share in 1 - real / padded),
            f"{peak / 2**20:,.0f} MiB",
            f"{real[0] / spent[name]:,.1f}",
            f"{spent[next(iter(epochs))] / spent[name]:.2f}x",
        ]


def transducer(kind: str) -> dict[str, Any]:
    """NeMo's example FastConformer, with all 17 layers and an eighth of each width.

    The outputs are an eighth too, 128, so encoder and joint keep their shares of work and memory.
    """
    encoder = {"n_layers": 17, "d_model": 64, "n_heads": 1, "subsampling_conv_channels": 32}
    whole = config(kind, FOLDER / "outputs", **ENCODER | encoder, feat_in=80)
    model = whole["model"]
    model["preprocessor"]["features"] = 80
    model["model_defaults"]["pred_hidden"] = model["decoder"]["prednet"]["pred_hidden"] = 80
    model["joint"]["jointnet"] |= {"joint_hidden": 80, "dropout": 0.2}
    # As on a GPU, only the loss takes a softmax.
    model["joint"] |= {"log_softmax": False} | ({"fused_batch_size": 4} if kind == "fused" else {})
    return whole


def contenders(manifest: Path) -> dict[str, Any]:
    """Plans from the fitting file, with a tokenizer of its own in a folder named after the data."""
    fit = manifest.with_name(manifest.name.replace("_eval", "_fit"))
    texts = [row["text"] for row in rows_of(fit)]
    sample_data.tokenizer(FOLDER / manifest.stem / "tokenizer", texts, 1024)
    os.chdir(FOLDER / manifest.stem)
    options = {"NeMo's 30 x 2": "--method=equal-occupancy"}
    # The example's batch sizes assume rows of up to 20 s.
    plans, given = {}, (fit, "--tokenizer=tokenizer", "--buckets=60", "--max-duration=20")
    for name, option in (options | {f"Weight {w}": f"--audio-weight={w}" for w in WEIGHTS}).items():
        command("estimate", *given, option, "-oplan.yaml")
        plans[name] = yaml.safe_load(Path("plan.yaml").read_text())
    return plans


def typical(epoch: list[Any]) -> list[Any]:
    """Batches that each stand for as much audio, from the cheapest a second to the dearest."""
    # In the example, a frame costs the encoder as much as 165 tokens cost the joint.
    epoch = sorted(epoch, key=lambda b: b[:, 0].max() / b[:, 0].mean() * (165 + b[:, 1].max()))
    audio = np.cumsum([b[:, 0].sum() for b in epoch])
    middles = (np.arange(TIMED_STEPS) + 0.5) / TIMED_STEPS
    return [epoch[n] for n in np.searchsorted(audio, middles * audio[-1])]


def weight_rows(kind: str, manifest: Path, plans: dict[str, Any]) -> Iterator[list[str]]:
    os.chdir(FOLDER / manifest.stem)
    rows = kept_by_all(rows_of(manifest), plans)[0]
    # Repeated, so that the short last batch of each bin counts for little.
    data = {"manifest_filepath": trusted(rows * math.ceil(20_000 / len(rows)), "rows.json")}
    epochs = [batches(data | plan) for plan in plans.values()]
    chosen, rng = [typical(epoch) for epoch in epochs], np.random.default_rng(0)
    # In a turn, each contender takes its batch of the same rank.
    turns = [
        (n, turn) for turn in rng.permutation(TIMED_STEPS) for n in rng.permutation(len(plans))
    ]
    steps, costs = [(n, chosen[n][turn]) for n, turn in turns], np.zeros((len(plans), TIMED_STEPS))
    spent = seconds_of_steps(kind, transducer(kind), steps)
    costs[tuple(np.transpose(turns))] = spent / [b[:, 0].sum() for _, b in steps]
    resampled = costs[:, rng.integers(TIMED_STEPS, size=(10_000, TIMED_STEPS))].mean(2)
    for name, epoch, cost, again in zip(plans, epochs, costs.mean(1), resampled, strict=True):
        real, padded = sum(b.sum(0) for b in epoch), sum(len(b) * b.max(0) for b in epoch)
        bounds = [np.quantile(base / again, [0.025, 0.975]) for base in resampled[:2]]
        ratios = zip(costs.mean(1)[:2] / cost, bounds, strict=True)
        yield [
            name,
            f"{real[0] / len(epoch):.0f} s",
            ", ".join(f"{share:.1%}" for share in 1 - real / padded),
            f"{1 / cost:.1f}",
            *(f"{ratio:.3f} ({low:.3f} to {high:.3f})" for ratio, (low, high) in ratios),
        ]


def weight_tables(kind: str, manifests: list[Path]) -> None:
    """A transducer's throughput by `audio_weight`, with a loss that only takes its memory."""
    sample_data.tokenizer(FOLDER / "outputs", [row["text"] for row in rows_of(manifests[0])], 128)
    plans = {path: contenders(path) for path in manifests}
    every = [plan for own in plans.values() for plan in own.values()]
    # One measurement sizes all bins, so that its error favours no contender.
    bins = sorted({tuple(caps) for plan in every for caps in plan["bucket_duration_bins"]})
    sized = measured(transducer(kind), written({"bucket_duration_bins": bins}, "all.yaml"))[0]
    sizes = dict(zip(bins, sized["bucket_batch_size"], strict=True))
    for plan in every:
        plan["bucket_batch_size"] = [sizes[tuple(caps)] for caps in plan["bucket_duration_bins"]]
    header = ["Audio a step", "Padding: audio, tokens", "Audio a second"]
    header += ["Against NeMo's (95%)", f"Against {WEIGHTS[0]} (95%)"]
    with patch.object(rnnt_pytorch, "_RNNTNumba", _LatticeMemory):
        for path, own in plans.items():
            measuring.table([f"{kind}, {path.stem}", *header], weight_rows(kind, path, own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", type=Path, nargs="*", help="two manifests; no audio is read")
    parser.add_argument("--only", choices=["sizes", "mix", "throughput"])
    parser.add_argument(
        "--weights",
        choices=["fused", "rnnt"],
        help="compare audio weights on this transducer instead; NAME_eval.json needs NAME_fit.json",
    )
    arguments = parser.parse_args()
    if len(manifests := [path.resolve() for path in arguments.manifests]) != 2:
        return print("Give two manifests: nox -s benchmarks -- nemo_training FIRST SECOND")
    logging.setLevel(logging.ERROR)
    torch.set_num_threads(1)
    if arguments.weights:
        return weight_tables(arguments.weights, manifests)
    texts = [row["text"] for path in manifests for row in rows_of(path)]
    sample_data.tokenizer(FOLDER / "tokenizer", texts, 1024)
    os.chdir(FOLDER)
    if arguments.only in (None, "mix"):
        measuring.table(["Mix", "Forecast: audio, tokens", "NeMo's sampler"], mix_rows(manifests))
    if arguments.only in (None, "sizes"):
        header = ["Model", "The command", "Bins tried", "Real peak, of the usable memory"]
        measuring.table(header, size_rows(manifests[0]))
    if arguments.only in (None, "throughput"):
        header = ["Rows, steps", "Padding: audio, tokens", "Peak", "Audio a second", "Ratio"]
        for kind, path in product(("ctc", "attention"), manifests):
            measuring.table([f"{kind}, {path.stem}", *header], throughput_rows(kind, path))


if __name__ == "__main__":
    main()
