import sys
from pathlib import Path

import pytest

from helpers import ROOT, python, run


@pytest.mark.slow
def test_it_runs_small_on_a_cpu():
    run([sys.executable, ROOT / "benchmarks/on_gpu.py", "--device", "cpu", "--output", "out.md"])
    written = Path("out.md").read_text()
    assert (written.count("| mixed |"), written.count(" x 4 |")) == (6, 3)
    assert "| 257 bins | `cuda-too-many-bins` | as on the CPU | as on the CPU |" in written
    assert "| 400 categories | `cuda-too-many-bins` |" + " as on the CPU |" * 3 in written


@pytest.mark.slow
def test_it_tells_a_lightgbm_without_cuda():
    code = """
        import math, on_gpu, torch
        print(*on_gpu.preflight_rows(torch.device("cuda"), True, math.inf))
    """
    assert "has no CUDA" in python(code, variables={"PYTHONPATH": str(ROOT / "benchmarks")})
