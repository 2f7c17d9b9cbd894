import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkrail.core.io.json_stream import MAX_VALUE_CHARS, JsonStream
from checkrail.core.io.yaml_files import parse_yaml, read_yaml_mapping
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


def test_names_stay_as_typed_and_other_values_are_read():
    text = """
    no: &shared [yes, 010, 1.10, null, 1e3, 2024-01-01, 1:30]
    1.10: {names: *shared, on: off, 010: 3, 7: 1.10}
    unset: {names: null}
    merged: {<<: {names: {0: off}}}
    """
    typed = ["yes", "010", "1.10", "null", "1e3", "2024-01-01", "1:30"]
    content = parse_yaml(text, "here", as_text=["names"])
    assert content["1.10"] == {"names": typed, "on": False, "010": 3, 7: 1.1}
    assert content["no"][:4] == [True, 8, 1.1, None]
    assert content["unset"] == {"names": None}
    assert content["merged"] == {"names": {0: "off"}}


def test_a_mapping_with_a_merge_can_be_used_twice():
    content = parse_yaml("a: &a {x: 1}\nb: &b {<<: *a, x: 2}\nc: {<<: *b}\nd: *b", "here")
    assert [content[key]["x"] for key in "abcd"] == [1, 2, 2, 2]
