import json
import sys

import pytest

import checkrail
from checkrail.core.discovery import load
from helpers import cli, refused, run, third_party


def test_list_shows_name_framework_installation_and_config_line():
    rows = [line.split(maxsplit=3) for line in cli("list").stdout.splitlines()]
    assert ["CheckedPPYoloELoss", "super_gradients", "no", "loss: CheckedPPYoloELoss"] in rows
    assert ["focal", "lightgbm", "no", "objective: focal"] in rows
    assert {row[1] for row in rows[1:]} == {"super_gradients", "detectron2", "lightgbm", "nemo"}


def test_list_narrows_to_a_name_or_a_framework():
    assert [p["name"] for p in json.loads(cli("list", "focal", "--json").stdout)] == ["focal"]
    found = json.loads(cli("list", "super-gradients", "--json").stdout)
    assert {plugin["framework"] for plugin in found} == {"super_gradients"}


@pytest.mark.parametrize(
    ("arguments", "known"),
    [
        (["list", "focl"], "cross_entropy"),
        (["nem"], "lightgbm"),
        (["configs", "x"], "checkrail_focal"),
    ],
)
def test_an_unknown_name_lists_the_known_ones(arguments, known):
    result = cli(*arguments)
    assert result.exit_code == 2
    assert known in result.stderr


def test_unknown_names_in_python():
    with refused("unknown-name", "Did you mean 'focal'?", "cross_entropy"):
        load("checkrail.lightgbm.objectives", "focl", what="objective")
    with refused("unknown-name", "detectron2, lightgbm, nemo, super_gradients"):
        checkrail.register("keras")


def test_a_missing_framework_names_its_extra():
    with refused("missing-package", "[super-gradients]"):
        checkrail.register("super-gradients")
    with refused("missing-package", "[lightgbm]"):
        from checkrail.lightgbm import train  # noqa: F401
    result = cli("lightgbm", "train", "data=x.csv")
    assert (result.exit_code, "[lightgbm]" in result.stderr) == (1, True)


def test_broken_entry_points_are_reported_and_the_rest_go_on(tmp_path):
    variables = third_party(
        tmp_path,
        """
        [checkrail.lightgbm.objectives]
        absent = no_such_module:loss
        raising = raises:loss
        sound = sound:loss
        waiting = waits:loss
        focal = sound:loss
        [checkrail.frameworks]
        exiting = exits:FRAMEWORK
        [checkrail.commands]
        bad = raises:command
        """,
        raises="raise RuntimeError('out of order')",
        exits="raise SystemExit(3)",
        sound="loss = 1",
        waits="import lightgbm",
    )
    lines = run([sys.executable, "-m", "checkrail", "list"], variables).splitlines()
    broken = {line.split()[2]: line for line in lines if "[plugin-skipped]" in line}
    assert set(broken) == {"absent", "raising", "focal", "exiting"}
    assert "out of order" in broken["raising"]
    assert "uninstall stranger" in broken["raising"]
    assert {"sound", "waiting", "focal", "RepeatFactorSampler"} <= {
        line.split()[0] for line in lines
    }

    shown = run([sys.executable, "-m", "checkrail", "--help"], variables)
    assert "bad = raises:command" in shown
    assert "detectron2" in shown
