"""Check and time on a GPU what only a GPU can show, and print tables for docs/benchmarks.md.

Needs this checkout, torch and checkrail's base dependencies; nothing has to be installed.
Ends with status 1 if a result of checkrail's is wrong.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

import measuring

sys.path.insert(0, str(measuring.ROOT / "plugins"))

from checkrail.lightgbm import formula
from checkrail.lightgbm.chunked import ChunkedObjective
from checkrail.lightgbm.losses import Focal
from dense_loss import dense_loss, sparse_loss
from detection_batches import items_and_gradients, predictions, targets
from formulas import focal

WRONG, SOUND, CURE = "WRONG", "as on the CPU", -1
# Preflight cases that have not started by then are reported as not run.
LAST_START, LONGEST_CASE = 400, 60
Row = list[str]


def timed(work: Callable[[], object], device: torch.device) -> dict[str, float]:
    if device.type != "cuda":
        return measuring.measure(work)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    work()
    torch.cuda.synchronize()
    peak = (torch.cuda.max_memory_allocated() - before) / 1e6
    return {"wall": time.perf_counter() - start, "peak": peak}


def verdict(gap: float, allowed: float) -> str:
    return f"{gap:.0e}" if gap <= allowed else f"{WRONG}: {gap:.0e}"


def loss_rows(device: torch.device, small: bool) -> Iterator[Row]:
    images, size = (2, (160, 160)) if small else (16, (640, 640))
    half = torch.float16 if device.type == "cuda" else torch.bfloat16
    for static, boxes, mixed in product((False, True), (8, 20, 100), (False, True)):
        logits, bins, priors, points, counts, strides = predictions(images, 80, size)
        heads = [t.detach().to(device, half if mixed else None) for t in (logits, bins)]
        anchors = priors.to(device), points.to(device), counts, strides.to(device)
        outputs = (*(head.requires_grad_() for head in heads), *anchors)
        rows = targets(images, boxes, 80, size, (8, size[0] / 2)).to(device)

        def step(loss: Any, outputs: Any, rows: Any, static: bool, mixed: bool) -> Any:
            def forward(*inputs: Any) -> Any:
                with torch.autocast(device.type, half, enabled=mixed):
                    return loss(*inputs, static)

            return items_and_gradients(forward, outputs, rows)

        works = {
            loss.__name__: partial(step, loss, outputs, rows, static, mixed)
            for loss in (dense_loss, sparse_loss)
        }
        pairs = zip(*(work() for work in works.values()), strict=True)
        gaps = [(a.float() - b.float()).abs().max() / a.float().abs().max() for a, b in pairs]
        got = measuring.alternate(works, 1 if small else 21, partial(timed, device=device))
        yield [
            f"{'ATSS' if static else 'Task-aligned'}, {boxes} boxes",
            "mixed" if mixed else "float32",
            *(f"{f['wall'] * 1000:.1f} ms, {f['peak']:,.0f} MB" for f in got.values()),
            f"{got['dense_loss']['wall'] / got['sparse_loss']['wall']:.2f}x",
            # Gradients come back in the heads' own type.
            verdict(float(torch.stack(gaps).max()), torch.finfo(half).eps if mixed else 1e-4),
        ]


def focal_by_autograd(scores: Any, labels: Any) -> Any:
    log_p = scores.log_softmax(1).gather(1, labels[:, None])[:, 0]
    return -(log_p.expm1() ** 2) * log_p


def objective_rows(device: torch.device, small: bool) -> Iterator[Row]:
    rows, rng = 200_000 if small else 10_000_000, np.random.default_rng(0)
    scores, labels = rng.normal(size=(4, rows)).T, rng.integers(4, size=rows).astype(np.float32)
    from_loss = partial(ChunkedObjective.from_loss, focal_by_autograd)
    from_formula = partial(ChunkedObjective.from_formula, focal)
    pairs = {
        "`focal`": (ChunkedObjective(Focal()), ChunkedObjective(Focal(), device=str(device))),
        "`from_loss`": (from_loss(), from_loss(device=str(device))),
        "`from_formula`": (from_formula(), from_formula(device=str(device))),
    }
    for name, pair in pairs.items():
        works = dict(enumerate(partial(each.derivatives, scores, labels) for each in pair))
        # A copy that overtakes its arithmetic need not show in the first call.
        expected = np.array(works[0]())
        gap = max(np.abs(np.array(works[1]()) - expected).max() for _ in range(3))
        host, there = measuring.alternate(works, 3, partial(timed, device=device)).values()
        yield [
            f"{name}, {rows:,} x 4",
            f"{host['wall']:.3f} s",
            f"{there['wall']:.3f} s, {there['peak']:,.0f} MB",
            f"{host['wall'] / there['wall']:.2f}x",
            verdict(gap, 1e-4),
        ]
    # A failure to compile falls back to torch's own steps, with the same results.
    if formula.failed_programs:
        yield ["The formula's kernel", "", "", "", f"{WRONG}: Triton did not compile it"]


def train_case(name: str, number: int, device: str) -> None:
    """Train a case's trigger (0), a control or its cure (-1), and compare that with the CPU."""
    import lightgbm as lgb

    from checkrail.lightgbm import train
    from cuda_cases import CASES, cures_on_any_device

    case, figures = CASES[name], []
    for where in ("cpu", device):
        params, dataset, X, y = [case.trigger, *case.controls][max(number, 0)]()
        metrics: dict[str, Any] = {}
        with cures_on_any_device():
            booster = (train if number == CURE else lgb.train)(
                # CUDA never reads min_data_per_group, so the CPU is given none either.
                params | {"device_type": where, "min_data_per_group": 1},
                dataset,
                valid_sets=[lgb.Dataset(X, y, reference=dataset)],
                callbacks=[lgb.record_evaluation(metrics)],
            )
        (reported,) = metrics["valid_0"].values()
        figures.append([np.mean((booster.predict(X) - y) ** 2), reported[-1]])
    (loss, metric), (own_loss, own_metric) = figures
    result = f"L2 {own_loss:.3g}, not {loss:.3g}; metric {own_metric:.3g}, not {metric:.3g}"
    print("RESULT", SOUND if np.allclose(*figures, rtol=1e-2) else result)


def outcome(name: str, number: int, device: str, deadline: float) -> str:
    if time.monotonic() > deadline:
        return "not run: out of time"
    command = [sys.executable, __file__, "--case", json.dumps([name, number, device])]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=LONGEST_CASE)
    except subprocess.TimeoutExpired:
        return f"hung for {LONGEST_CASE} s"
    if "RESULT " in done.stdout:
        return done.stdout.rsplit("RESULT ", 1)[1].splitlines()[0]
    if done.returncode < 0:
        return f"killed by signal {-done.returncode}"
    if "not enabled in this build" in done.stdout + done.stderr:
        return "not run: this LightGBM has no CUDA"
    return f"failed: {done.stderr.strip().rpartition(chr(10))[2][:120]}"


def preflight_rows(device: torch.device, small: bool, deadline: float) -> Iterator[Row]:
    if find_spec("lightgbm") is None:
        yield ["All", "", "not run: LightGBM is not installed", "", ""]
        return
    from cuda_cases import CASES

    run = partial(outcome, device=device.type, deadline=deadline)
    if "no CUDA" in (first := run("257 bins", 1)):
        yield ["All", "", first, "", ""]
        return

    def must_work(name: str, number: int) -> str:
        """The preflight lets these through, so their failure is checkrail's."""
        found = run(name, number)
        return found if found == SOUND or found.startswith("not run") else f"{WRONG}: {found}"

    def row(name: str) -> Row:
        case = CASES[name]
        controls = (must_work(name, number + 1) for number in range(len(case.controls)))
        cure = must_work(name, CURE) if case.is_cured else ""
        return [name, f"`{case.code}`", run(name, 0), "; ".join(controls), cure]

    with ThreadPoolExecutor(4) as pool:
        yield from pool.map(row, ["257 bins", "400 categories"] if small else CASES)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs small")
    parser.add_argument("--output", type=Path, default=measuring.SCRATCH / "on_gpu.md")
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    arguments, deadline = parser.parse_args(), time.monotonic() + LAST_START
    if arguments.case:
        train_case(*arguments.case)
        return 0
    device, small = torch.device(arguments.device), arguments.device == "cpu"
    if not small and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Install a CUDA build of it, or pass --device cpu.")
    tables = {
        "Loss | Precision | Dense | checkrail | Faster by | Largest gap": loss_rows(device, small),
        "Objective | Host | Device | Faster by | Largest gap": objective_rows(device, small),
        "Case | Preflight | Trigger | Controls | Cure": preflight_rows(device, small, deadline),
    }
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with arguments.output.open("w", encoding="utf-8") as file:

        def write(line: str) -> None:
            for target in (sys.stdout, file):
                print(line, file=target, flush=True)

        name = "A CPU, at small sizes" if small else torch.cuda.get_device_name()
        fast = "with" if find_spec("numba") else "without"
        write(f"{name}; torch {torch.__version__}; {fast} numba.")
        for header, rows in tables.items():
            write(f"\n| {header} |\n|" + "---|" * (header.count("|") + 1))
            for cells in rows:
                write(f"| {' | '.join(cells)} |")
    return int(WRONG in arguments.output.read_text(encoding="utf-8"))


if __name__ == "__main__":
    sys.exit(main())
