import ast
import pkgutil
import re
from importlib import import_module
from importlib.metadata import distribution

import click
import pytest

from checkrail.cli import main
from helpers import ROOT, unpickled
from promised import FLAGS, NAMES, PATHS, PLUGINS


def test_public_names():
    for module, names in NAMES.items():
        assert set(import_module(module).__all__) == set(names.split())


@pytest.mark.parametrize("path", PATHS["core"].split())
def test_released_module_paths(path):
    assert pkgutil.resolve_name(f"checkrail.{path}") is not None


def test_a_released_pickle_of_a_schedule():
    schedule = unpickled("core/schedule.pickle")
    assert [schedule(step) for step in (0, 5, 20, 99)] == pytest.approx([0.1, 0.55, 0.75, 0.5])


def test_plugin_names():
    entries = distribution("checkrail").entry_points
    for framework, names in PLUGINS.items():
        found = {e.name for e in entries if e.group.startswith(f"checkrail.{framework}.")}
        assert found == set(names.split())


def test_commands_and_flags():
    context = click.Context(main)
    for words, flags in FLAGS.items():
        command = main
        for word in words.split():
            command = command.get_command(context, word)
        options = [p for p in command.params if isinstance(p, click.Option)]
        assert {flag for option in options for flag in option.opts} == set(flags.split())


def test_the_manual_and_the_source_have_the_same_finding_codes():
    makers = {"error", "warning", "info", "level", "likely", "bad", "warn", "_BadLineError"}
    strings, made = set(), set()
    for path in (ROOT / "plugins").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Constant):
                strings.add(node.value)
            elif isinstance(node, ast.Call) and len(node.args) > 2:
                name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                first = getattr(node.args[0], "value", None)
                if name in makers and isinstance(first, str) and re.fullmatch(r"[a-z-]+", first):
                    made.add(first)
    preflight = (ROOT / "docs/lightgbm.md").read_text(encoding="utf-8").split("## Preflight")[1]
    tables = (ROOT / "docs/findings.md").read_text(encoding="utf-8") + preflight
    cells = " ".join(re.findall(r"^\| (`.*?) \|", tables, re.MULTILINE))
    documented = set(re.findall(r"`(.*?)`", cells))
    assert len(made) > 80
    assert made <= documented <= strings
