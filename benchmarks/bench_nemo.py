"""Padding and drops on batches from NeMo's own sampler; the estimator's and the filter's cost."""

from __future__ import annotations

import argparse
import json
import random
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import measuring
import numpy as np
import soundfile
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from nemo.collections.common.tokenizers import CanaryTokenizer, SentencePieceTokenizer
from nemo.utils import logging

import checkrail
import sample_data
from checkrail.core.io.cache_folders import own_folder
from checkrail.core.report import Report
from checkrail.nemo.data.corpus import Corpus
from checkrail.nemo.buckets.costs import DEFAULT_BUDGET, CostModel, forecast
from checkrail.nemo.buckets.plans import Plan, Planner
from checkrail.nemo.data.tokens import model_files

FOLDER = measuring.SCRATCH / "nemo"


def lengths_of(manifest: Path, tokenizer: Path) -> Any:
    return Corpus((str(manifest),), model_files(tokenizer)).lengths(Report())


def batches(manifest: Path, tokenizer: Path, plan: Plan, size: int | None, **options: Any) -> Any:
    sizes = [size] * len(plan.bins) if size else CostModel().batch_sizes(plan.bins, DEFAULT_BUDGET)
    sources = [{"type": "nemo", "manifest_filepath": str(manifest)}]
    if options.pop("filtered", False):
        sources = [{"type": "checkrail_2d_filter", "input_cfg": sources, "report_dir": str(FOLDER)}]
    config = {"input_cfg": sources, "metadata_only": True, "shuffle": True, "shard_seed": 0}
    config |= {"bucket_duration_bins": plan.bins, "bucket_batch_size": sizes, **options}
    model = SentencePieceTokenizer(str(tokenizer / "tokenizer.model"))
    if "prompt_format" in options:
        special = CanaryTokenizer.build_special_tokenizer(["transcribe", "en"], FOLDER / "special")
        model = CanaryTokenizer({"spl_tokens": special, "en": model})
    return list(get_lhotse_dataloader_from_config(config, 0, 1, {}, model).sampler)


def padding_rows(fit: Path, unseen: Path, tokenizer: Path) -> Iterator[list[str]]:
    lengths, total = lengths_of(fit, tokenizer), lengths_of(unseen, tokenizer).count
    planners = {
        f"equal occupancy, {60 // m} x {m}": Planner(60, "equal-occupancy", m) for m in (2, 4, 6)
    }
    for size in (32, None):
        means = []
        for name, planner in {**planners, "checkrail, 60": Planner(60)}.items():
            plan = planner.plan(lengths)
            drawn = [
                np.array([(cut.duration, len(cut.supervisions[0].tokens)) for cut in cuts])
                for cuts in batches(unseen, tokenizer, plan, size, concurrent_bucketing=False)
            ]
            shares = 1 - sum(b.sum(0) for b in drawn) / sum(b.max(0) * len(b) for b in drawn)
            means.append(shares.mean())
            gains = (
                ""
                if name in planners
                else f"{1 - means[-1] / means[0]:.1%}, {1 - means[-1] / min(means[:-1]):.1%}"
            )
            dropped = 1 - sum(map(len, drawn)) / total
            yield [
                name,
                size or "by cost",
                *(f"{x:.2%}" for x in (means[-1], *shares, dropped)),
                gains,
            ]


def small_sample_rows(fit: Path, unseen: Path, tokenizer: Path) -> Iterator[list[str]]:
    lines, lengths = fit.read_text(encoding="utf-8").splitlines(), lengths_of(unseen, tokenizer)
    for rows in (100, 500):
        drops = []
        for seed in range(10):
            chosen = np.random.default_rng(seed).choice(len(lines), rows, replace=False)
            (FOLDER / "sample.json").write_text(
                "\n".join(lines[n] for n in chosen), encoding="utf-8"
            )
            plan = Planner(60).plan(lengths_of(FOLDER / "sample.json", tokenizer))
            drops.append(forecast(lengths, plan.buckets, [1] * len(plan.bins)).dropped)
        yield [rows, f"{np.mean(drops):.2%}", f"{max(drops):.2%}"]


def enlarged(fit: Path, rows: int) -> Path:
    """The manifest repeated, with durations moved by up to 5% so that rows stay distinct."""
    source = [json.loads(line) for line in fit.read_text(encoding="utf-8").splitlines()]
    path, factors = FOLDER / f"rows_{rows}.json", np.random.default_rng(0).uniform(0.95, 1.05, rows)
    with path.open("w") as file:
        for number, factor in enumerate(factors.tolist()):
            row = source[number % len(source)]
            file.write(json.dumps(row | {"duration": round(row["duration"] * factor, 3)}) + "\n")
    return path


def estimator_rows(fit: Path, tokenizer: Path, script: Path | None) -> Iterator[list[str]]:
    for rows in (200_000, 2_000_000):
        inputs = [enlarged(fit, rows), "--tokenizer", tokenizer / "tokenizer.model", "--buckets"]
        commands = {"checkrail": ["-m", "checkrail", "nemo", "estimate", *inputs, 60]}
        if script and rows == 200_000:
            commands["NeMo's script"] = [script, *inputs, 30]
        for name, got in measuring.alternate(commands, 3, measuring.whole_process).items():
            yield [name, f"{rows:,}", f"{got['wall']:.1f} s", f"{got['peak']:.0f} MB"]


def with_audio(manifest: Path, name: str, **more: object) -> Path:
    """Silence for each row, to a tenth of a second, and words that hardly ever come twice."""
    rng = random.Random(0)
    rows = [json.loads(line) for line in manifest.read_text(encoding="utf-8").splitlines()]
    for row in rows:
        row["duration"] = round(row["duration"], 1)
        row["audio_filepath"] = path = str(FOLDER / f"{row['duration']}.flac")
        letters = row["text"].replace(" ", "")
        words = ("".join(rng.choices(letters, k=6)) for _ in range(len(letters) // 6 + 1))
        row.update(text=" ".join(words), **more)
        if not Path(path).exists():
            soundfile.write(path, np.zeros(round(row["duration"] * 16_000)), 16_000)
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return FOLDER / name


def filter_rows(fit: Path, tokenizer: Path) -> Iterator[list[str]]:
    """From the config to an epoch's last batch, so the check of the manifest is included."""
    rows = enlarged(fit, 20_000)
    plain = with_audio(rows, "plain.json")
    slots = {"source_lang": "en", "target_lang": "en", "taskname": "asr", "pnc": "no", "lang": "en"}
    plan = Planner(60).plan(lengths_of(plain, tokenizer))
    cases = {
        "Audio files": (plain, {"metadata_only": False}),
        "`metadata_only`": (plain, {}),
        "Rows that state `sampling_rate`": (
            with_audio(rows, "rates.json", sampling_rate=16_000),
            {"metadata_only": False},
        ),
        "Canary's prompt, audio files": (
            with_audio(rows, "canary.json", **slots),
            {"metadata_only": False, "prompt_format": "canary"},
        ),
    }

    def first_time(work: Any) -> None:
        shutil.rmtree(own_folder(), ignore_errors=True)
        work()

    for name, (manifest, options) in cases.items():
        work = partial(batches, manifest, tokenizer, plan, None, **options)
        works = {
            "default": work,
            "no thread": partial(work, concurrent_bucketing=False),
            "first time": partial(first_time, partial(work, filtered=True)),
            "cached": partial(work, filtered=True),
        }
        times = [got["wall"] for got in measuring.alternate(works, 5).values()]
        rates = (f"{20_000 / seconds:,.0f}" for seconds in times)
        yield [name, *rates, ", ".join(f"{times[0] / seconds - 1:+.0%}" for seconds in times[2:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, nargs="?", help="a folder of NAME_fit.json and NAME_eval.json"
    )
    parser.add_argument("--nemo-script", type=Path, help="NeMo's estimate_duration_bins_2d.py")
    parser.add_argument("--only", choices=["padding", "estimator", "filter"])
    arguments = parser.parse_args()
    fits = sorted(arguments.data.glob("*_fit.json")) if arguments.data else []
    if not fits:
        return print("Give a folder of manifests: nox -s benchmarks -- nemo FOLDER")
    logging.setLevel(logging.ERROR)
    checkrail.register("nemo")
    for fit in fits:
        texts = [json.loads(line)["text"] for line in fit.read_text(encoding="utf-8").splitlines()]
        tokenizer = sample_data.tokenizer(FOLDER / fit.stem, texts, 1024)
        inputs = fit, fit.with_name(fit.name.replace("_fit", "_eval")), tokenizer
        if arguments.only in (None, "padding"):
            header = [
                fit.stem,
                "Batch",
                "Padding",
                "Audio",
                "Tokens",
                "Dropped",
                "Less than 30 x 2, best",
            ]
            measuring.table(header, padding_rows(*inputs))
            measuring.table(
                ["Rows fitted", "Dropped, mean of 10", "Worst"], small_sample_rows(*inputs)
            )
    if arguments.only in (None, "estimator"):
        measuring.table(
            ["Estimator", "Rows", "Time", "Peak"],
            estimator_rows(fit, tokenizer, arguments.nemo_script),
        )
    if arguments.only in (None, "filter"):
        measuring.table(
            ["Rows a second", "NeMo", "No thread", "Filter, first time", "Cached", "Against NeMo"],
            filter_rows(fit, tokenizer),
        )


if __name__ == "__main__":
    main()
