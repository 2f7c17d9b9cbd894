import pkgutil
from importlib import import_module
from importlib.metadata import distribution

import click
import pytest

from checkrail.cli import main
from helpers import unpickled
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
