import ast
import re
from collections import Counter
from functools import cache

import pytest

import findings_page
from checkrail.core import codes
from checkrail.core.errors import CheckrailError
from checkrail.core.options import Options
from checkrail.core.report import Report
from findings_page import SECTIONS, SOURCE, declared
from helpers import refused

each_package = pytest.mark.parametrize("package", SECTIONS)


@cache
def calls(package):
    """Each call in a package's source, with its place."""
    return [
        (f"{path.relative_to(SOURCE)}:{node.lineno}", node)
        for path in (SOURCE / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
    ]


def called(node):
    return getattr(node.func, "id", None) or getattr(node.func, "attr", "")


def bad_line(line):
    return codes.BAD_CONFIG(place=f"line {line}", problem="It is bad.", remedy="Mend it.")


def test_the_manual_lists_the_declared_codes():
    assert findings_page.PAGE.read_text(encoding="utf-8") == findings_page.text()


def test_each_code_is_declared_once():
    names = Counter(code.name for package in SECTIONS for code in declared(package))
    assert [name for name, count in names.items() if count > 1] == []
    assert [name for name in names if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name)] == []


@each_package
def test_each_declared_code_is_used(package):
    source = " ".join(path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    words = Counter(re.findall(r"\b[A-Z][A-Z0-9_]+\b", source))
    constants = [code.name.upper().replace("-", "_") for code in declared(package)]
    assert constants
    assert [name for name in constants if words[name] < 2] == []


@each_package
def test_findings_come_only_from_declarations(package):
    for place, node in calls(package):
        if called(node).endswith("Code") or (called(node) == "Finding" and node.args):
            assert "codes.py" in place


@each_package
def test_each_problem_is_a_whole_sentence(package):
    sentences = {}
    for place, node in calls(package):
        for keyword in node.keywords:
            if keyword.arg == "problem" and isinstance(keyword.value, ast.Constant | ast.JoinedStr):
                parts = getattr(keyword.value, "values", [keyword.value])
                sentences[place] = "".join(
                    p.value if type(p) is ast.Constant else "…" for p in parts
                )
    fragment = re.compile(r"(is|are|has|have|was|does|holds|cannot|needs|names)\b")
    assert sentences
    assert [
        place
        for place, text in sentences.items()
        if fragment.match(text) or not text.endswith((".", "?", "…"))
    ] == []


def test_a_finding_prints_as_the_manual_shows_and_keeps_its_json_fields():
    with refused("bad-option") as caught, Options("here") as options:
        options.number("gamma", -1, minimum=0)
    (finding,) = caught.value.findings
    assert f"\n{finding}\n" in findings_page.INTRODUCTION
    assert finding.to_json() == {
        "severity": "error",
        "code": "bad-option",
        "place": "here, gamma",
        "value": "-1",
        "problem": "-1 is not in range.",
        "remedy": "Give a finite number, at least 0.",
    }


def test_many_findings_make_a_short_report_with_full_counts():
    report = Report()
    for line in range(5000):
        report.add(bad_line(line))
    with pytest.raises(CheckrailError, match="and 4,990 more") as caught:
        report.raise_errors()
    assert len(str(caught.value).splitlines()) == 12
    merged = Report()
    merged.merge(Report.from_plain(report.to_plain()))
    assert merged.total("error") == 5000
    assert merged.findings == report.findings


def test_text_from_a_file_cannot_drive_the_terminal():
    text = str(bad_line("a\x1b[2J\n\x1b[31mɛ"))
    assert text.isprintable()
    assert "ɛ" in text


@pytest.mark.parametrize("check", ["integer", "number", "path", "flag", "sequence", "mapping"])
@pytest.mark.parametrize(
    "value", [10**400, -(10**5000), float("inf"), 1j, None, "\0"], ids=range(6)
)
def test_an_absurd_value_gets_a_finding(check, value):
    with refused("bad-option", "here, size"), Options("here") as options:
        getattr(options, check)("size", value)
