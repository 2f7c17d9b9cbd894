import re

import pytest

import docstrings
from helpers import ROOT, examples

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_cores_example():
    (code,) = examples("docs/core.md", "python")
    assert "assert" in code
    exec(code, {})


def test_help_describes_each_argument_and_its_example_runs():
    assert docstrings.faults("core") == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_ci_runs_the_readmes_test_command():
    for file in ("README.md", ".ci/run"):
        assert "python -m nox -t tests" in (ROOT / file).read_text(encoding="utf-8")
