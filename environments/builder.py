"""Build an environment from its recipe, or reuse the one that is there."""

from __future__ import annotations

import asyncio
import hashlib
import os
import shutil
from pathlib import Path

import nox
from rattler import VirtualPackage, install, solve

from recipes import RECIPES, TESTING

ROOT = Path(__file__).resolve().parent.parent


class Environment:
    def __init__(self, session: nox.Session, name: str) -> None:
        self._session, self._recipe = session, RECIPES[name]
        self._prefix = ROOT / ".nox" / "envs" / name
        self._python = self._prefix / "bin" / "python"
        path = f"{self._python.parent}{os.pathsep}{os.environ['PATH']}"
        # Many images forbid writing bytecode, and some conda packages bring none. Each process
        # would then compile 1,500 modules of torch again.
        self._variables = {"PATH": path, "PYTHONNOUSERSITE": "1", "PYTHONDONTWRITEBYTECODE": ""}
        constraints = ROOT / "environments" / self._recipe.constraints
        if self._is_stale("conda", f"{self._prefix} {self._recipe.conda}"):
            session.log(f"Building {self._prefix} from conda-forge")
            shutil.rmtree(self._prefix, ignore_errors=True)
            asyncio.run(self._create())
            self._stamp()
        project = (ROOT / "pyproject.toml").read_text() + constraints.read_text()
        if self._is_stale("pip", f"{self._recipe} {TESTING} {project}"):
            wanted = ["-e", f".[{self._recipe.extras}]", *self._recipe.pip, *TESTING]
            pip = ["-m", "pip", "install", "-c", str(constraints), *wanted]
            # Unlike `run`, this is not skipped under --install-only.
            session.run_install(self._python, *pip, env=self._variables, silent=True)
            if self._recipe.without_dependencies:
                pip = ["-m", "pip", "install", "--no-deps", *self._recipe.without_dependencies]
                session.run_install(self._python, *pip, env=self._variables, silent=True)
            self._stamp()

    def python(self, *arguments: str) -> None:
        self._session.run(self._python, *arguments, env=self._variables)

    async def _create(self) -> None:
        specs = [*self._recipe.conda, "pip"]
        records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
        await install(records, target_prefix=self._prefix, show_progress=False)

    def _is_stale(self, step: str, inputs: str) -> bool:
        """A step is stamped only once it has finished, so an interrupted one runs again."""
        self._pending = self._prefix / f".{step}-stamp", hashlib.sha256(inputs.encode()).hexdigest()
        stamp, digest = self._pending
        return not stamp.exists() or stamp.read_text() != digest

    def _stamp(self) -> None:
        stamp, digest = self._pending
        stamp.write_text(digest)
