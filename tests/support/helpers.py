"""What the test folders share."""

import json
import os
import pickle
import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from checkrail.cli import main
from checkrail.core import CheckrailError

ROOT = Path(__file__).resolve().parents[2]
RELEASED = ROOT / "tests/released"
FRAMEWORK_MODULES = {"super_gradients", "detectron2", "lightgbm", "nemo", "torch", "lhotse"}


@contextmanager
def refused(code, *fragments):
    """Expect a CheckrailError with a finding of this code, and these words in its text."""
    with pytest.raises(CheckrailError) as caught:
        yield caught
    assert code in [finding.code for finding in caught.value.findings], str(caught.value)
    for fragment in fragments:
        assert fragment in str(caught.value)


def unpickled(name):
    return pickle.loads((RELEASED / name).read_bytes())


def cli(*arguments):
    return CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )


def check(*arguments):
    """The JSON of a checking command, after making sure that its exit status agrees with it."""
    result = cli(*arguments, "--json")
    document = json.loads(result.stdout)
    assert result.exit_code == (1 if document["errors"] else 0)
    return document


def run(arguments, variables=None, *, status=0, timeout=400):
    """Run a command to its end, and return all that it printed."""
    done = subprocess.run(
        [str(argument) for argument in arguments],
        env={**os.environ, **(variables or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == status, done.stdout[-6000:]
    return done.stdout


def python(code, *arguments, **options):
    Path("script.py").write_text(textwrap.dedent(code))
    return run([sys.executable, "script.py", *arguments], **options)


def ranks(code, *arguments, count=2):
    """Run a script once for each rank, with `rank` set and a gloo group on loopback."""
    start = (
        "import os, sys, torch.distributed as dist\n"
        "rank = int(os.environ['RANK'])\n"
        f"dist.init_process_group('gloo', 'file://{Path.cwd()}/group', "
        f"rank=rank, world_size={count})\n"
    )
    Path("rank.py").write_text(start + textwrap.dedent(code))
    processes = []
    try:
        for rank in range(count):
            variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
            with open(f"rank{rank}.log", "w") as log:
                command = [sys.executable, "rank.py", *map(str, arguments)]
                environment = {**os.environ, **variables, "OMP_NUM_THREADS": "1"}
                processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        statuses = [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    logs = [Path(f"rank{rank}.log").read_text() for rank in range(count)]
    assert statuses == [0] * count, "\n".join(log[-3000:] for log in logs)
    return logs


def third_party(folder, entry_points, **modules):
    """Lay out an installed distribution, and return the variables that make Python find it."""
    info = folder / "site" / "stranger-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: stranger\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(textwrap.dedent(entry_points))
    for name, code in modules.items():
        (info.parent / f"{name}.py").write_text(textwrap.dedent(code))
    return {"PYTHONPATH": str(info.parent)}


def examples(page, language):
    """The code blocks of one language on a page of the manual."""
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks
