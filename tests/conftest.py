import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import launch

# Set before any test module imports a framework.
_SCRATCH = Path(tempfile.mkdtemp(prefix="checkrail-tests-"))
os.environ.update(launch.offline(_SCRATCH))
# SuperGradients replaces sys.stdout, and loses what a pipe still buffers at exit.
os.environ["PYTHONUNBUFFERED"] = "1"
# Idle OpenMP threads spin by default, which makes two test processes ten times slower than one.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["MKL_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(_SCRATCH, ignore_errors=True)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHECKRAIL_CACHE", str(tmp_path / "cache"))
