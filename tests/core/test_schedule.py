import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkrail.core import PiecewiseLinear
from helpers import refused


@given(st.dictionaries(st.integers(0, 1000), st.floats(0, 10), min_size=1), st.floats(-10, 1100))
def test_it_equals_numpy_interpolation(points, position):
    knots, values = zip(*sorted(points.items()), strict=True)
    expected = np.interp(position, knots, values)
    assert PiecewiseLinear(knots, values)(position) == pytest.approx(expected, abs=1e-12)


def test_it_pickles_and_takes_arrays():
    schedule = PiecewiseLinear(np.array([0, 10]), np.array([1, 0], np.float32))
    assert pickle.loads(pickle.dumps(schedule))(2.5) == 0.75


@pytest.mark.parametrize(
    ("knots", "values", "words"),
    [
        ([0, 10], [1, None], "values[1]: It is not set"),
        ([0, math.nan], [1, 0], "knots[1]: nan is not finite"),
        ([0, 10, 5], [1, 1, 0], "knots[2]: 5 is not above knots[1] = 10"),
        ([0, 0], [1, 0], "knots[1]"),
        ([0, 10], [1], "1 entries for 2 knots"),
        ([0], ["1e-3"], "1.0e-3"),
        ([0], [-0.1], "values[0]"),
        ([0], [True], "values[0]"),
        ([], [], "is empty"),
        (None, [1], "knots: It is not set. Give a list"),
    ],
)
def test_bad_entries_are_named(knots, values, words):
    with refused("bad-option", words):
        PiecewiseLinear(knots, values)


def test_all_problems_come_together():
    with refused("bad-option") as caught:
        PiecewiseLinear([5, 1, None], [math.nan, 1])
    assert len(caught.value.findings) == 4


def test_a_missing_position_is_refused():
    with refused("bad-position"):
        PiecewiseLinear([0], [1])(math.nan)
