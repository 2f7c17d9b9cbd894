import io
import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkrail.core.errors import CheckrailError
from checkrail.core.findings import VALUE, error, info
from checkrail.core.io.files import atomic_write
from checkrail.core.io.json_stream import MAX_VALUE_CHARS, JsonStream
from checkrail.core.io.yaml_files import parse_yaml, read_yaml_mapping
from checkrail.core.report import Report
from helpers import refused

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


class Trickle(io.BytesIO):
    """Gives a few bytes at a time, so that every token is cut somewhere."""

    def read(self, size):
        return super().read(5)


@given(st.lists(JSON, max_size=6), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans())
def test_streamed_json_equals_json_loads(values, encoding, plain):
    stream = JsonStream(Trickle(json.dumps(values, ensure_ascii=plain).encode(encoding)), "file")
    assert [stream.value() for _ in stream.entries()] == values


@given(st.lists(st.dictionaries(st.text(), JSON), max_size=6), st.sampled_from([None, 1]))
def test_batches_equal_json_loads_whatever_looks_like_a_boundary(values, indent):
    values = [*values, {"a": "}, {"}, {"b": [{}, {"c": float("inf")}]}, *values]
    text = json.dumps({"first": values, "second": [{}, {}]}, indent=indent)
    for file in (io.BytesIO, Trickle):
        stream = JsonStream(file(text.encode()), "file")
        keys = stream.keys()
        read = {key: [value for batch in stream.batches() for value in batch] for key in keys}
        assert read == json.loads(text)


def test_bad_json_is_placed_on_its_line():
    stream = JsonStream(Trickle(b'[\n{"a": 1},\n{"a": oops}\n]' + b" " * 99), "file")
    with refused("bad-json", "file, line 3", "oops"):
        [stream.value() for _ in stream.entries()]


@pytest.mark.parametrize(
    ("start", "repeated", "times", "words"),
    [(b"", b"[", 10**6, "nested too deeply"), (b'"', b"a", 3 * MAX_VALUE_CHARS, "longer than")],
)
def test_json_past_the_limits_is_refused(start, repeated, times, words):
    with refused("bad-json", words):
        JsonStream(io.BytesIO(start + repeated * times), "file").value()


def test_yaml_reads_exponents_as_numbers():
    assert parse_yaml("[1e-3, 2E5, '1e-3']", "here") == [0.001, 200000.0, "1e-3"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\na: 2", "line 2"),
        ("a: !!python/name:os.getcwd", "line 1"),
        ("a: [", "not valid YAML"),
        ("a: " + "[" * 3000, "not valid YAML"),
        ("- 1", "no keys"),
        ("", "no keys"),
        ("a:\xa01\nb: 2", "no-break spaces"),
        ("a: &a [*a]", "aliases written out"),
        (
            "k0: &k0 {a: 1}\n"
            + "".join(f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}\n" for n in range(60)),
            "aliases written out",
        ),
    ],
    ids=range(9),
)
def test_bad_yaml_is_refused(text, words):
    Path("a.yaml").write_text(text)
    with refused("bad-yaml", "a.yaml", words):
        read_yaml_mapping(Path("a.yaml"))


def test_a_failed_write_leaves_the_old_file_and_no_draft():
    def write():
        with atomic_write(Path("model")) as file:
            file.write(b"new")
            raise OSError("No space left on device")

    Path("model").write_text("old")
    with refused("write-failed", "No space"):
        write()
    assert (os.listdir(), Path("model").read_text()) == (["model"], "old")


def test_many_findings_make_a_short_report_with_full_counts():
    report = Report()
    for line in range(5000):
        report.add(error("bad", f"line {line}", line, "is bad", "Mend it."))
    with pytest.raises(CheckrailError, match="and 4,990 more") as caught:
        report.raise_errors()
    assert len(str(caught.value).splitlines()) == 12
    merged = Report()
    merged.merge(Report.from_plain(report.to_plain()))
    assert merged.total("error") == 5000


def test_a_value_can_stand_inside_the_sentence_and_keeps_its_json_field():
    report = Report()
    report.add(info("memory", "the GPU", 3.2, f"needs at least {VALUE} GiB", "An estimate."))
    (finding,) = Report.from_plain(report.to_plain()).findings
    assert str(finding) == "The GPU needs at least 3.2 GiB. An estimate. [memory]"
    assert finding.to_json() == {
        "severity": "info",
        "code": "memory",
        "place": "the GPU",
        "value": "3.2",
        "problem": "needs at least 3.2 GiB",
        "remedy": "An estimate.",
    }
    assert "has 12,000 rows." in str(error("bad", "a.csv", 12000, f"has {VALUE} rows", "Mend it."))


def test_text_from_a_file_cannot_drive_the_terminal():
    text = str(error("bad", "a\x1b[2J\n.txt", "\x1b[31mɛ", "is bad", "Mend it."))
    assert text.isprintable()
    assert "ɛ" in text
