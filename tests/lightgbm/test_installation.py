"""Install outside the checkout, beside this environment's packages, and train."""

import shutil
import sys
from pathlib import Path

import pytest

import sample_data
from helpers import ROOT, run


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_finds_its_configs_and_trains(tmp_path, source):
    unwanted = shutil.ignore_patterns(".*", "output", "tests", "__pycache__")
    project = shutil.copytree(ROOT, tmp_path / "project", ignore=unwanted)
    if source == "wheel":
        # This builds the wheel from the sdist, and so tries both.
        run([sys.executable, "-m", "build", project, "--outdir", "dist"])
        (requirement,) = Path("dist").glob("*.whl")
    else:
        identity = ["-c", "user.name=checkrail", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
            run(["git", "-C", project, *command])
        requirement = f"git+{project.as_uri()}"
    run([sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", "env"])
    run(["env/bin/python", "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement])
    shutil.rmtree(project)

    config = Path(run(["env/bin/checkrail", "configs", "checkrail_focal"]).strip())
    assert config.is_relative_to(tmp_path / "env")
    for name in ("checkrail/py.typed", "hydra_plugins/checkrail_hook.py"):
        assert (config.parents[1] / name).exists()
    assert not (config.parents[1] / "hydra_plugins/__init__.py").exists()
    sample_data.digits(tmp_path)
    assert "Wrote model.txt: 5 rounds" in run(
        ["env/bin/checkrail", "lightgbm", "train", config, "num_trees=5"]
    )
