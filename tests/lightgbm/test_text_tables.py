"""A text table gives the clean file's values, or a refusal that names the cause."""

import csv
import gzip
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkrail.core import CheckrailError
from checkrail.lightgbm.runner.datasets import read_dataset
from checkrail.lightgbm.runner.schema import Schema
from helpers import refused

CLEAN = "y,größe,b\n1,0.5,12\n0,-1.25,\n1,3,7\n"
BARE = CLEAN.split("\n", 1)[1]


def read(content, **params):
    Path("my table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dataset(Path("my table.csv"), params)


def values(data):
    return np.column_stack([data.label, np.concatenate(data.data)])


SAVED = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,\n,\n",
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas, no header": BARE.replace(",", ";").replace(".", ",").replace("3", "3,0"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Sales 2024\n\n" + CLEAN,
    "padded title": "Sales 2024,,\n,,\n" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "spaces": CLEAN.replace(",", ", ").replace(", \n", ", NA\n"),
    "space as delimiter": BARE.replace(",\n", ",nan\n").replace(",", " "),
    "all quoted": '"y","größe","b"\n"1","0,5","12"\n"0","-1,25",""\n"1","3","7"',
    "no header": "\ufeff" + BARE,
    "numbered names": "y,0,1\n" + BARE,
    "old Mac": CLEAN.replace("\n", "\r") + " \t",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter, no header": BARE.replace("\n", ",\n"),
    "trailing delimiter in the rows": "y,a,b\n" + BARE.replace("\n", ",\n"),
    "trailing delimiter in the header": "y,a,b,\n" + BARE,
    "line break in a name": 'y,"size\nin cm",b\n' + BARE,
}


@pytest.mark.parametrize("kind", SAVED)
def test_tables_as_people_save_them(kind):
    expected = [[1, 0.5, 12], [0, -1.25, np.nan], [1, 3, 7]]
    np.testing.assert_array_equal(values(read(SAVED[kind])), expected)


@pytest.mark.parametrize(
    ("content", "params", "words"),
    [
        (CLEAN + "1,abc,2\n", {}, "line 5, column 1 (größe): 'abc' is no number"),
        (CLEAN + "\n \n1,abc,2\n", {}, "line 7, column 1"),
        (CLEAN + "1,2\n", {}, "line 5: ['1', '2'] has 2 cells, not 3"),
        (CLEAN + "1,2,3,4\n", {}, "line 5"),
        ("1,2\n" + BARE, {"header": False}, "line 1"),
        (CLEAN + "\n,2,2\n", {}, "line 6, column 0 (y): Its value is missing"),
        (CLEAN + '1,"2,5",2\n', {}, "'2,5' is no number where '.' marks decimals"),
        (CLEAN.replace("y,", ","), {}, "index=False"),
        (CLEAN, {"label_column": "name:grösse"}, "Did you mean 'größe'"),
        (CLEAN.encode("latin-1"), {}, "UTF-8"),
        ((BARE * 10**5 + "1,é,2\n").encode("latin-1"), {}, "UTF-8"),
        ("y,a\n", {}, "no rows"),
        ("y,a", {}, "no rows"),
        ("", {}, "is empty"),
        ("exported,today\n" + CLEAN, {}, "title above the table"),
        ("exported,today,by me\n" + CLEAN, {}, "delete any title"),
        ("Sales 2024,,\n" + BARE, {}, "title above the table"),
        ("y,a,\n" + "1,2,\n" * 300 + "1,2,3\n", {}, "line 302: '3' is in a column with no name"),
        ("y,y\n1,2\n", {}, "2 columns are called 'y'"),
        (CLEAN + "1," * 2**23, {}, "line 5: It is longer than"),
        ("y,a\n" + "2,1.5\n" * 20 + "40,30\n", {}, "row of totals"),
        ("# y a\n1 2\n3 5\n", {}, "no # before the first"),
        (b"PK\x03\x04", {}, "zip archive or a workbook"),
        ("y,w,a\n1,1,2\n0,-1,3\n", {"weight_column": "name:w"}, "weight -1.0 is negative"),
    ],
    ids=range(24),
)
def test_a_bad_table_is_refused_with_its_cause(content, params, words):
    with pytest.raises(CheckrailError) as caught:
        read(content, **params)
    assert words in str(caught.value)


NOTE = {"ignore_column": "name:note"}


@pytest.mark.parametrize(
    ("content", "key", "readings"),
    [
        ("y;a\n950;1\n1.200;2\n", "decimal_point", {".": [950, 1.2], ",": [950, 1200]}),
        ("y;a\n950;1\n1,200;2\n", "decimal_point", {".": [950, 1200], ",": [950, 1.2]}),
        ("y\ta\n1,234\t1\n7\t2\n", "decimal_point", {".": [1234, 7], ",": [1.234, 7]}),
        ("0,1,2\n5,6.5,7\n", "header", {True: [5], False: [0, 5]}),
        ("2019,2020\n5,6.5\n", "header", {True: [5], False: [2019, 5]}),
        ("1,#DIV/0!,12\n5,6.5,7\n", "header", {True: [5]}),
        ("1,5;2\n3,5;4\n".replace("5;", "5;x"), "delimiter", {}),
        ('y,note\n1,"Best\n2,fine\n3,27"\n', "quote", {"double": [1], "none": [1, 2, 3]}),
    ],
    ids=range(8),
)
def test_two_readings_are_refused_and_the_named_key_settles_them(content, key, readings):
    params = NOTE if "note" in content else {}
    with refused("unclear-table", f"Set {key}"):
        read(content, **params)
    for value, labels in readings.items():
        assert read(content, **params, **{key: value}).label.tolist() == labels


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("y;a\n1.200;2\n950;0,5\n", [1200, 950]),
        ("y;a\n1.200;2\n950;0.5\n", [1.2, 950]),
        ("y,a\n1.200,2\n950,5\n", [1.2, 950]),
        ('y,a\n"1,200",2\n"1,000,000.5",5\n', [1200, 1000000.5]),
        ("y;a\n" + "1.200;2\n" * 600_000 + "3;0,5\n", [1200] * 600_000 + [3]),
    ],
    ids=range(5),
)
def test_one_number_proves_the_decimal_mark_for_all(content, labels):
    assert read(content).label.tolist() == labels


@pytest.mark.parametrize(
    "note", ["2024-01-01 00:30:00", "a;b;c;d", "a|b\tc", "1,5", "'tis", "#7", 'a 5" disk', "1:2"]
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_text_cell_decides_nothing(note, delimiter):
    text = io.StringIO()
    rows = [["note", "y", "a"], *([note, n, n + 0.5] for n in range(5))]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    found = values(read(text.getvalue(), label_column="name:y", **NOTE))
    assert found[:, [0, 2]].tolist() == [row[1:] for row in rows[1:]]


@pytest.mark.parametrize("end", ["fine", 'a 27" screen', '"quoted"'])
def test_stray_quotes_swallow_no_rows(end):
    content = f'y\tx\tnote\n1\t2\ta 5" disk\n0\t3\t"Best buy\n1\t4\tc\n0\t5\t{end}\n'
    with refused("bad-table", "line 3", "quote=none"):
        read(content, **NOTE)
    assert read(content, quote="none", **NOTE).label.tolist() == [1, 0, 1, 0]


def test_quoted_line_breaks_survive_the_cuts_between_blocks():
    rows = "".join(f'1,"two\nlines",{n}\n' for n in range(300_000))
    blocks = read("y,note,x\n" + rows, **NOTE).data
    assert len(blocks) > 1
    np.testing.assert_array_equal(np.concatenate(blocks)[:, 1], np.arange(300_000))


def test_a_row_in_a_later_block_is_named_by_its_line():
    with refused("bad-table", "line 300002", "'z'"):
        read("y,x\n" + "1,2.500000000000\n" * 300_000 + "1,z\n")


def test_a_last_column_that_is_seldom_filled_is_a_feature():
    assert values(read("1,5,\n" * 300 + "0,5,7\n"))[-1].tolist() == [0, 5, 7]


def test_the_limit_on_a_row_holds_inside_gzip():
    Path("t.csv.gz").write_bytes(gzip.compress(CLEAN.encode() + b"1," * 2**24, 1))
    with refused("bad-table", "line 5: It is longer than"):
        read_dataset(Path("t.csv.gz"), {})


@settings(max_examples=150)
@given(
    st.lists(
        st.lists(st.integers(-(10**7), 10**7), min_size=3, max_size=3), min_size=1, max_size=6
    ),
    st.sampled_from([1, 10, 1000]),
    st.sampled_from(",;\t|"),
    st.sampled_from([",.", ".,"]),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_any_dialect_gives_its_numbers_or_asks(rows, scale, delimiter, marks, switches):
    header, grouped, trailing, empty_row = switches
    expected = np.array(rows) / scale
    digits, spelling = len(str(scale)) - 1, str.maketrans(",.", marks)
    form = f"{',' if grouped else ''}.{digits}f"
    lines = [[format(number, form).translate(spelling) for number in row] for row in expected]
    lines = [["y", "a", "b"]] * header + lines + [["", "", ""]] * empty_row
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(line + [""] * trailing for line in lines)
    stated = {"header": header, "delimiter": delimiter, "decimal_point": marks[1]}
    np.testing.assert_array_equal(values(read(text.getvalue(), **stated)), expected)
    try:
        outcome = np.array_equal(values(read(text.getvalue())), expected)
    except CheckrailError as refusal:
        outcome = refusal.findings[0].code == "unclear-table"
    assert outcome


@given(st.integers(0, len(CLEAN)), st.integers(0, 3), st.binary(max_size=3))
def test_damage_anywhere_gives_a_table_or_a_refusal(at, removed, inserted):
    try:
        data = read(CLEAN.encode()[:at] + inserted + CLEAN.encode()[at + removed :])
    except CheckrailError as refusal:
        outcome = refusal.findings
    else:
        outcome = np.isfinite(data.label).all()
    assert outcome


def test_validation_columns_are_matched_by_name():
    Path("t.csv").write_text(CLEAN)
    schema = Schema()
    first = read_dataset(Path("t.csv"), {}, None, schema)
    Path("v.csv").write_text("y,b,größe\n1,2,3\n")
    assert read_dataset(Path("v.csv"), {}, first, schema).data[0].tolist() == [[3, 2]]
    Path("v.csv").write_text("y,b,c\n1,2,3\n")
    with refused("bad-table", "'c'"):
        read_dataset(Path("v.csv"), {}, first, schema)


@pytest.mark.parametrize("weights", ["1.250\n2\n3\n", "weight\n1,250\n2\n3\n\n"])
def test_a_companion_has_one_number_a_row(weights):
    Path("my table.csv.weight").write_text(weights)
    assert read(CLEAN).weight.tolist() == [1.25, 2, 3]
    with refused("bad-table", ".weight: It covers 3 rows, but the data has 4"):
        read(CLEAN + "1,2,3\n")
