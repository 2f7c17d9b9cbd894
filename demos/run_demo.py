"""Generate a small dataset and train on it with a shipped config: run_demo.py FRAMEWORK FOLDER."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path

import launch
import sample_data


def prepare(framework: str, folder: Path) -> launch.Command:
    data = folder / "data"
    if framework == "super_gradients":
        small = ["image_size=128", "batch_size=8", "epochs=2", f"ckpt_root_dir='{folder}'"]
        return launch.super_gradients(sample_data.shapes(data), *small)
    if framework == "detectron2":
        sizes = ["INPUT.MIN_SIZE_TRAIN", "(128,)", "INPUT.MIN_SIZE_TEST", "128"]
        solver = ["SOLVER.MAX_ITER", "60", "SOLVER.WARMUP_ITERS", "10", "SOLVER.STEPS", "(50,)"]
        return launch.detectron2(
            sample_data.shapes(data), *sizes, *solver, "OUTPUT_DIR", str(folder)
        )
    if framework == "lightgbm":
        return launch.lightgbm(sample_data.digits(data), "verbosity=-1")
    return launch.nemo(sample_data.speech(data), "batch_seconds=30")


def main(framework: str, folder: Path) -> int:
    arguments, variables = prepare(framework, folder)
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    print("$", *assignments, shlex.join(arguments), flush=True)
    environment = {**os.environ, **launch.offline(folder), **variables}
    return subprocess.run(arguments, cwd=folder, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]).resolve()))
