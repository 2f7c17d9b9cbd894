"""Measured batch sizes against real steps, the forecast for a mix, and training throughput."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

import measuring
import numpy as np
import torch
import yaml
from lightning.pytorch import Trainer
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.tokenizers import SentencePieceTokenizer
from nemo.utils import logging

import sample_data
from speech_models import QUIET, built, config, real_peak, written

FOLDER = measuring.SCRATCH / "nemo_training"
ENCODER = {"subsampling": "dw_striding", "subsampling_factor": 8, "n_layers": 4, "d_model": 96}
# Each epoch is trained in this many parts, so that all three meet the same load on the machine.
TURNS = 5
SAMPLER = {"shuffle": True, "shard_seed": 0, "concurrent_bucketing": False}


def mebibytes(model: dict[str, Any]) -> int:
    return 512 if "joint" in model["model"] else 1024


def command(*arguments: object) -> dict[str, Any]:
    whole = [sys.executable, "-m", "checkrail", "nemo", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(whole, capture_output=True, check=True).stdout)["summary"]


def plan_for(model: dict[str, Any], manifest: Path, *options: str) -> tuple[dict[str, Any], float]:
    """Sixty bins with measured sizes, and the seconds that measuring took."""
    command("estimate", manifest, "--tokenizer=tokenizer", "--buckets=60", "-oplan.yaml", *options)
    return measured(model, "plan.yaml")


def measured(model: dict[str, Any], plan: str) -> tuple[dict[str, Any], float]:
    start, memory = time.perf_counter(), f"--memory={mebibytes(model)}MiB"
    command("batch-sizes", written(model), "--bins", plan, memory, "-o", plan)
    return yaml.safe_load(Path(plan).read_text()), time.perf_counter() - start


def size_rows(manifest: Path) -> Iterator[list[str]]:
    for kind in ("ctc", "attention", "rnnt"):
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


def seconds_to_train(model: dict[str, Any], drawn: list[Any]) -> float:
    def noise(batch: Any) -> Any:
        samples, tokens = torch.tensor(batch * [16000, 1]).long().T
        audio, text = torch.rand(len(batch), samples.max()), (len(batch), tokens.max())
        return audio, samples, torch.randint(3, 999, text), tokens

    network, trainer = built("ctc", model), Trainer(max_epochs=1, log_every_n_steps=10**9, **QUIET)
    network.set_trainer(trainer)
    start = time.perf_counter()
    trainer.fit(network, torch.utils.data.DataLoader(drawn, None, collate_fn=noise))
    return time.perf_counter() - start


def throughput_rows(manifest: Path) -> Iterator[list[str]]:
    model = config("ctc", FOLDER / "tokenizer", **ENCODER)
    nemos = plan_for(model, manifest, "--method=equal-occupancy")[0]
    plans = {"NeMo's 30 x 2": nemos, "checkrail's 60": plan_for(model, manifest)[0]}
    data = {"manifest_filepath": trusted(rows_of(manifest), "all.json")}
    # All three train on the rows that both plans keep.
    kept = [{tuple(row) for b in batches(data | plan) for row in b} for plan in plans.values()]
    tokenizer = SentencePieceTokenizer("tokenizer/tokenizer.model")
    lengths = {
        n: (r["duration"], len(tokenizer.text_to_ids(r["text"])))
        for n, r in enumerate(rows_of(manifest))
    }
    rows = [r for n, r in enumerate(rows_of(manifest)) if all(lengths[n] in each for each in kept)]
    data = {"manifest_filepath": trusted(rows, "kept.json")}
    longest = np.concatenate(batches(data | nemos)).max(0).tolist()
    (size,) = measured(model, written({"bucket_duration_bins": [longest]}, "one.yaml"))[0][
        "bucket_batch_size"
    ]
    plans = {f"One batch size, {size}": {"batch_size": size}, **plans}
    drawn = {name: batches(data | plan) for name, plan in plans.items()}
    walls = dict.fromkeys(drawn, 0.0)
    seconds_to_train(model, next(iter(drawn.values()))[:2])
    for turn, name in product(range(TURNS), drawn):
        walls[name] += seconds_to_train(model, drawn[name][turn::TURNS])
    unbucketed = next(iter(walls.values()))
    for name, epoch in drawn.items():
        seconds = sum(b[:, 0].sum() for b in epoch)
        largest = max(epoch, key=lambda b: len(b) * b[:, 0].max())
        peak = real_peak("ctc", model, len(largest), largest[:, 0].max(), int(largest[:, 1].max()))
        yield [
            name,
            f"{sum(map(len, epoch)):,} in {len(epoch)}",
            f"{1 - seconds / sum(len(b) * b[:, 0].max() for b in epoch):.1%}",
            f"{peak / 2**20:,.0f} MiB",
            f"{seconds / walls[name]:,.0f}",
            f"{unbucketed / walls[name]:.2f}x",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifests", type=Path, nargs="*", help="two manifests; no audio is read")
    parser.add_argument("--only", choices=["sizes", "mix", "throughput"])
    arguments = parser.parse_args()
    if len(manifests := [path.resolve() for path in arguments.manifests]) != 2:
        return print("Give two manifests: nox -s benchmarks -- nemo_training FIRST SECOND")
    logging.setLevel(logging.ERROR)
    texts = [row["text"] for path in manifests for row in rows_of(path)]
    sample_data.tokenizer(FOLDER / "tokenizer", texts, 1024)
    os.chdir(FOLDER)
    if arguments.only in (None, "mix"):
        measuring.table(["Mix", "Forecast: audio, tokens", "NeMo's sampler"], mix_rows(manifests))
    if arguments.only in (None, "sizes"):
        header = ["Model", "The command", "Bins tried", "Real peak, of the usable memory"]
        measuring.table(header, size_rows(manifests[0]))
    for manifest in manifests if arguments.only in (None, "throughput") else ():
        header = [
            manifest.stem,
            "Rows, batches",
            "Padding",
            "Peak",
            "Audio seconds a second",
            "Ratio",
        ]
        measuring.table(header, throughput_rows(manifest))


if __name__ == "__main__":
    main()
