"""Find plugins through entry points, and hand them to their framework.

Frameworks are declared in the group `checkrail.frameworks`, and plugins in
`checkrail.<framework>.<kind>`. Any distribution can add to either.
"""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import Any

import lazy_loader

from checkrail.core import codes
from checkrail.core.errors import CheckrailError
from checkrail.core.findings import Finding, quoted
from checkrail.core.options import suggest

FRAMEWORKS = "checkrail.frameworks"

logger = logging.getLogger("checkrail")

_registered: set[EntryPoint] = set()
_reported: set[EntryPoint] = set()


@dataclass(frozen=True)
class Kind:
    """One of a framework's extension points."""

    config_line: str
    """How a config names such a plugin; `{name}` and `{target}` are filled in."""

    registrar: str | None = None
    """`module:function`, called with a plugin's name and object. None: there is no registry."""


@dataclass(frozen=True)
class Framework:
    """What checkrail knows of a framework without importing it."""

    module: str
    install_hint: str
    kinds: Mapping[str, Kind]

    @property
    def installed(self) -> bool:
        # A plain folder of the same name in the working directory has no origin.
        spec = find_spec(self.module)
        return spec is not None and spec.origin is not None

    def group(self, kind: str) -> str:
        return f"checkrail.{self.module}.{kind}"

    def require(self) -> None:
        """Import the framework, or say how to install it."""
        if not self.installed:
            raise codes.MISSING_PACKAGE.refusal(
                place=self.module, problem="It is not installed.", remedy=self.install_hint
            )
        import_module(self.module)

    def lazy_exports(
        self, package: str, file: str, torch_only: Collection[str] = ()
    ) -> tuple[Callable[[str], object], list[str]]:
        """A package's `__getattr__` and `__all__`, for the names in the stub beside `file`.

        A name is imported on first use, after the framework. Those in `torch_only` need only torch.
        """
        import_name, _, names = lazy_loader.attach_stub(package, file)

        def export(name: str) -> object:
            if name in torch_only:
                require_package("torch", extra=self.module)
            elif name in names:
                self.require()
            return import_name(name)

        return export, names


def register(framework: str) -> None:
    """Make every installed plugin known to a framework by name. Safe to call twice.

    A program that composes a Hydra config need not call this.

    Args:
        framework: "super_gradients", "detectron2", "lightgbm" or "nemo".

    Examples:
        >>> import checkrail
        >>> checkrail.register("lightgbm")
    """
    found = load(FRAMEWORKS, str(framework).lower().replace("-", "_"), what="framework")
    found.require()
    for kind, entry in _unregistered(found):
        # A refusal from one of checkrail's own plugins is about the user's files: it must be seen.
        with reporting_failure(entry, raise_refusals=is_own(entry)):
            _register(kind, entry)


def register_own(framework: Framework) -> None:
    """Register checkrail's own plugins while the framework is still being imported.

    Third-party code is not run against a half-imported framework. Whatever cannot be
    imported yet is left to the next `register`, which reports it if it still fails.
    """
    for kind, entry in _unregistered(framework):
        if is_own(entry):
            try:
                _register(kind, entry)
            except (ImportError, AttributeError):
                continue


def require_package(name: str, *, extra: str) -> None:
    """Call this before importing a package that only one of checkrail's extras installs."""
    try:
        import_module(name)
    except ImportError as cause:
        raise codes.MISSING_PACKAGE.refusal(
            place=name,
            problem=f"It cannot be imported ({cause}).",
            remedy=f"Install checkrail with the extra [{extra}].",
            value=str(cause),
        ) from cause


def declared(group: str) -> dict[str, EntryPoint]:
    """A group's entry points by name. Where two share a name, checkrail's own wins."""
    chosen: dict[str, EntryPoint] = {}
    own_first = sorted(entry_points(group=group), key=lambda e: (not is_own(e), e.name, e.value))
    for entry in own_first:
        winner = chosen.setdefault(entry.name, entry)
        if winner != entry:
            _report(entry, f"its name is taken by {winner.value}")
    return chosen


def load(group: str, name: object, *, what: str) -> Any:
    """The object declared under `name`. An unknown name is refused with the known ones."""
    entries = declared(group)
    if not isinstance(name, str) or name not in entries:
        raise codes.UNKNOWN_NAME.refusal(
            place=what,
            problem=f"{quoted(name)} is not a known name.",
            remedy=suggest(name, entries),
            value=name,
        )
    try:
        return entries[name].load()
    except Exception as cause:
        raise CheckrailError(
            broken(entries[name], _describe(cause), codes.BROKEN_PLUGIN)
        ) from cause


def is_own(entry: EntryPoint) -> bool:
    return entry.dist is not None and entry.dist.name == "checkrail"


def broken(entry: EntryPoint, reason: str, code: codes.Code = codes.PLUGIN_SKIPPED) -> Finding:
    owner = entry.dist.name if entry.dist else "its package"
    return code(
        place=f"entry point {entry.name} = {entry.value} in {entry.group}",
        problem=f"It is unusable ({reason}).",
        remedy=f"Repair or uninstall {owner}.",
        value=reason,
    )


@contextmanager
def reporting_failure(entry: EntryPoint, *, raise_refusals: bool = False) -> Iterator[None]:
    """Log a plugin's failure once, and let the other plugins go on."""
    try:
        yield
    except (Exception, SystemExit) as cause:
        if raise_refusals and isinstance(cause, CheckrailError):
            raise
        _report(entry, _describe(cause))


def _unregistered(framework: Framework) -> Iterator[tuple[Kind, EntryPoint]]:
    for name, kind in framework.kinds.items():
        for entry in declared(framework.group(name)).values():
            if entry not in _registered:
                yield kind, entry


def _register(kind: Kind, entry: EntryPoint) -> None:
    if kind.registrar is not None:
        plugin = entry.load()
        # Loading may have imported the framework, whose hook registers plugins too.
        if entry not in _registered:
            pkgutil.resolve_name(kind.registrar)(entry.name, plugin)
    _registered.add(entry)


def _report(entry: EntryPoint, reason: str) -> None:
    if entry not in _reported:
        _reported.add(entry)
        logger.warning("%s", broken(entry, reason))


def _describe(cause: BaseException) -> str:
    return f"{type(cause).__name__}: {cause}"
