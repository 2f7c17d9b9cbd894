# /// script
# dependencies = ["nox>=2025.2.9", "py-rattler>=0.30,<0.31"]
# ///
"""Every session builds the environment that it needs under .nox/envs, and reuses it afterwards."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "environments"))

from builder import Environment

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "none"

FRAMEWORKS = ("lightgbm", "detectron2", "super_gradients", "nemo")
# Only two test processes, as each has to import the framework.
PYTEST = ("-m", "pytest", "--numprocesses=2", "--dist=worksteal")


def _add_tests(environment: str, folder: str, *, opt_in: bool = False) -> None:
    def tests(session: nox.Session) -> None:
        Environment(session, environment).python(*PYTEST, folder, *session.posargs)

    tests.__doc__ = f"Run {folder}."
    nox.session(name=environment, tags=[] if opt_in else ["tests"], default=not opt_in)(tests)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, mypy and the layer check on the source, and build the site."""
    core = Environment(session, "core")
    core.python("-m", "ruff", "check", ".")
    core.python("-m", "ruff", "format", "--check", ".")
    core.python("-m", "mypy")
    core.python(".nox/envs/core/bin/lint-imports", "--no-cache")
    core.python("-m", "mkdocs", "build", "--strict")


@nox.session(default=False)
def docs(session: nox.Session) -> None:
    """Serve the manual on this machine, and build it again at each change."""
    Environment(session, "core").python("-m", "mkdocs", "serve", *session.posargs)


@nox.session(default=False)
def wheel(session: nox.Session) -> None:
    """Build the sdist and the wheel into dist, and try the wheel in an empty environment."""
    core = Environment(session, "core")
    shutil.rmtree("dist", ignore_errors=True)
    core.python("-m", "build")
    core.python("-m", "twine", "check", "--strict", "dist/*")
    (built,) = Path("dist").glob("*.whl")
    with tempfile.TemporaryDirectory() as empty:
        core.python("-m", "venv", empty)
        session.run(f"{empty}/bin/pip", "install", "--quiet", built)
        for command in ("--version", "list", "configs"):
            session.run(f"{empty}/bin/checkrail", command)


for _name in ("core", *FRAMEWORKS):
    _add_tests(_name, f"tests/{_name}")
_add_tests("detectron2_torch1", "tests/detectron2", opt_in=True)
_add_tests("lightgbm_oldest", "tests/lightgbm", opt_in=True)
_add_tests("super_gradients_oldest", "tests/super_gradients", opt_in=True)
_add_tests("nemo_oldest", "tests/nemo", opt_in=True)


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """Run the tests that are not marked slow: of everything, or of the plugins named after --."""
    for name in _chosen(session, session.posargs, ("core", *FRAMEWORKS)):
        # A plugin's tests that need no framework are in a folder of tests/core.
        folders = [
            folder for folder in (f"tests/{name}", f"tests/core/{name}") if Path(folder).is_dir()
        ]
        Environment(session, name).python(*PYTEST, "-m", "not slow", *folders)


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Train in each framework, or in those named after --, on small generated data."""
    for name in _chosen(session, session.posargs, FRAMEWORKS):
        Environment(session, name).python("demos/run_demo.py", name, f"output/demo/{name}")


@nox.session(default=False)
def benchmarks(session: nox.Session) -> None:
    """Run every benchmark, or one: -- NAME [its options]."""
    environments = {
        "super_gradients": "super_gradients",
        "augmentation": "super_gradients",
        "small_objects": "super_gradients",
        "detectron2": "detectron2",
        "lightgbm": "lightgbm",
        "formulas": "lightgbm",
        "cures": "lightgbm",
        "own_losses": "lightgbm",
        "readers": "lightgbm",
        "nemo": "nemo",
        "nemo_adopt": "nemo",
        "nemo_training": "nemo",
    }
    for name in _chosen(session, session.posargs[:1], environments):
        script = f"benchmarks/bench_{name}.py"
        Environment(session, environments[name]).python(script, *session.posargs[1:])


@nox.session(default=False)
def race(session: nox.Session) -> None:
    """Show torch 1.13's index race without PlainIndexSampler, and none with it."""
    Environment(session, "detectron2_torch1").python("benchmarks/index_race.py", *session.posargs)


def _chosen(session: nox.Session, given: list[str], known: Collection[str]) -> list[str]:
    names = [name.replace("-", "_") for name in given]
    for name in names:
        if name not in known:
            session.error(f"Nothing is called {name!r}. Known: {', '.join(known)}.")
    return names or list(known)
