import sys
from pathlib import Path

import pytest

from helpers import ROOT, run


@pytest.mark.slow
def test_it_runs_small_on_a_cpu():
    run([sys.executable, ROOT / "benchmarks/on_gpu.py", "--device", "cpu", "--output", "out.md"])
    written = Path("out.md").read_text()
    assert (written.count("| mixed |"), written.count(" x 4 |")) == (6, 2)
    assert "| 257 bins | `cuda-too-many-bins` | as on the CPU | as on the CPU |" in written
