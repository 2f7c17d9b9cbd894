import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkrail.core import CheckrailError, checked_cast, checked_index, checked_product, partition
from checkrail.core.integers import checked_offset
from helpers import refused

INTEGER_TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize(
    ("index", "expected"),
    [(0, 0), (4, 4), (-1, 4), (-5, 0), (np.uint8(3), 3), (np.int64(-2), 3), (np.array(1), 1)],
)
def test_an_index_comes_back_as_a_plain_int(index, expected):
    result = checked_index(index, 5)
    assert (result, type(result)) == (expected, int)


@pytest.mark.parametrize("index", [True, np.True_, 1.0, np.float32(1), "1", None, np.array([1, 2])])
def test_what_is_no_integer_is_no_index(index):
    with refused("index-type", "length 5") as caught:
        checked_index(index, 5)
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize("index", [205996, -205997, 1412515039, 2**70])
def test_a_wild_index_is_quoted_with_the_length(index):
    with refused("index-range", str(index), "205996") as caught:
        checked_index(index, 205996)
    assert isinstance(caught.value, IndexError)


def test_a_refusal_survives_pickle_and_being_rebuilt_from_its_text():
    with pytest.raises(CheckrailError) as caught:
        checked_index(0, 0)
    assert pickle.loads(pickle.dumps(caught.value)).findings == caught.value.findings
    assert str(type(caught.value)(str(caught.value))) == str(caught.value)


def test_products_and_offsets_are_exact_up_to_the_signed_limit():
    assert checked_product(np.int32(35_322_835), np.int32(48), np.int32(4)) == 6_781_984_320
    assert checked_product(2**31 - 1, 1, bits=32) == checked_offset(2**31 - 2, 1, bits=32)
    with refused("too-large", "65536 x 32768", "2147483647"):
        checked_product(65536, 32768, bits=32)
    with refused("too-large", "64-bit"):
        checked_offset(2**63 - 1, 1)


@pytest.mark.parametrize("factor", [-1, 2.0, True, None])
def test_a_factor_must_be_a_size(factor):
    with refused("bad-count"):
        checked_product(3, factor)


@given(st.integers(-(2**63), 2**64 - 1), st.sampled_from(INTEGER_TYPES))
def test_an_integer_is_cast_exactly_or_refused(value, dtype):
    if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        assert checked_cast(np.array([value]), dtype).tolist() == [value]
    else:
        with refused("cast-loses-value", str(value)):
            checked_cast(np.array([value]), dtype)


@given(st.floats() | st.integers(-300, 2**33).map(float), st.sampled_from(INTEGER_TYPES))
def test_a_float_is_cast_exactly_or_refused(value, dtype):
    limits = np.iinfo(dtype)
    if math.isfinite(value) and value.is_integer() and limits.min <= value <= limits.max:
        assert checked_cast([value], dtype).tolist() == [value]
    else:
        with refused("cast-loses-value"):
            checked_cast([value], dtype)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([2.0**63], "int64"),
        ([2**24 + 1], "float32"),
        ([2**63 - 1], "float64"),
        ([1e39], "float32"),
        ([70000], "float16"),
        ([2**80], "int64"),
        ([None], "float64"),
        ([2], "bool"),
    ],
)
def test_casts_at_the_edges_are_refused(values, dtype):
    with refused("cast-loses-value"):
        checked_cast(values, dtype)


def test_casts_that_lose_nothing_go_through():
    assert checked_cast([0.1, math.inf], "float32").tolist() == [np.float32(0.1), math.inf]
    assert checked_cast([2**53 + 1, 1.0], "int64").tolist() == [2**53 + 1, 1]
    assert checked_cast(np.empty((0, 5)), "uint8").shape == (0, 5)


def test_a_refused_cast_names_the_entry():
    with refused("cast-loses-value", "labels[1, 0]", "299", "uint8"):
        checked_cast([[1, 2], [299, 3]], np.uint8, what="labels")
    with refused("cast-type"):
        checked_cast(["1"], int)


def test_seven_items_over_four_parts():
    assert partition(7, 4) == [range(2), range(2, 4), range(4, 6), range(6, 7)]


@given(st.integers(0, 300), st.integers(1, 40))
def test_a_partition_covers_every_item_once(n, parts):
    ranges = partition(n, parts)
    assert len(ranges) == parts
    assert [item for part in ranges for item in part] == list(range(n))
    assert max(map(len, ranges)) - min(map(len, ranges)) <= 1


def test_no_parts_is_an_error():
    with refused("bad-count", "parts", "at least 1"):
        partition(7, 0)


@pytest.mark.parametrize(
    "values",
    [[2**53 + 1, 0.5], (0.5, -(2**53) - 1), [[0.5], [np.int64(2**53 + 1)]], [2**63 + 1, -1]],
)
def test_an_integer_among_floats_is_not_rounded(values):
    with refused("cast-loses-value"):
        checked_cast(values, np.float64)


def test_a_mixed_list_that_fits_is_cast():
    assert checked_cast([2**53, 0.1], np.float64).tolist() == [2**53, 0.1]
    assert checked_cast([2**53 + 1, 2.0], np.int64).tolist() == [2**53 + 1, 2]
    assert checked_cast([2**24, 0.1], np.float32).dtype == np.float32
    assert checked_cast([], np.uint8).shape == (0,)
    with refused("cast-loses-value", "16777217"):
        checked_cast([2**24 + 1, 0.5], np.float32)
