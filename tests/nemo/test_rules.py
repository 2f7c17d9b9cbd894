import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse.testing.dummies import dummy_cut
from nemo.collections.common.data.lhotse.sampling import FixedBucketBatchSizeConstraint2D

from checkrail.core.options import Options
from checkrail.nemo.buckets.config import read_rules
from checkrail.nemo.buckets.costs import bucket_numbers
from checkrail.nemo.buckets.rules import Buckets
from checkrail.nemo.data.lengths import Lengths
from helpers import refused

SECONDS = st.integers(1, 12).map(lambda n: n / 2)
TOKENS = st.integers(0, 12)


@given(
    st.lists(st.tuples(SECONDS, TOKENS), min_size=1).map(sorted),
    st.lists(st.tuples(SECONDS, TOKENS), min_size=1),
    st.booleans(),
    st.data(),
)
def test_a_forecast_puts_rows_in_the_samplers_buckets(bins, rows, strict, data):
    listed = st.lists(st.integers(0, 6), min_size=len(bins), max_size=len(bins))
    buckets = Buckets(bins, strict, data.draw(st.just([]) | listed))
    lengths = Lengths.of([zip(*rows, strict=True)])
    one_by_one = map(buckets.select_bucket, lengths.seconds, lengths.tokens)
    expected = [-1 if isinstance(bucket, str) else bucket for bucket in one_by_one]
    assert bucket_numbers(lengths, buckets).tolist() == expected


@settings(max_examples=500)
@given(
    st.lists(st.tuples(SECONDS, TOKENS), min_size=1).map(sorted),
    SECONDS,
    TOKENS,
    st.booleans(),
    st.data(),
)
def test_decisions_equal_nemos(bins, seconds, tokens, strict, data):
    listed = st.lists(st.integers(0, 6), min_size=len(bins), max_size=len(bins))
    ratios = data.draw(st.none() | listed) if strict else None
    stock = FixedBucketBatchSizeConstraint2D(
        bins, [1] * len(bins), strict_2d=strict, max_ratio=ratios
    )
    ours = Buckets(bins, strict, ratios or ()).select_bucket(seconds, tokens)
    assert (None if isinstance(ours, str) else ours) == stock.select_bucket(
        None, example_len=(seconds, tokens)
    )


@given(st.lists(SECONDS, min_size=1).map(sorted), SECONDS)
def test_1d_decisions_equal_nemos(bins, seconds):
    stock = FixedBucketBatchSizeConstraint2D(bins, [1] * len(bins)).select_bucket(
        None, example_len=seconds
    )
    assert Buckets([(cap, math.inf) for cap in bins]).select_bucket(seconds, 5) == (
        "too-long" if stock is None else stock
    )


@given(st.integers(100, 10**6), st.sampled_from([0.9, 1.1]))
def test_perturbed_durations_equal_lhotses(samples, speed):
    rules = rules_of({"bins": [1]}, {})
    cut = dummy_cut(0, duration=samples / 16000, recording_duration=70).drop_features()
    assert rules.seconds(cut.duration, speed) == [cut.perturb_speed(speed).duration]


@given(
    st.integers(100, 10**5),
    st.integers(3, 30),
    st.none() | st.integers(3, 40),
    st.sampled_from([1, 0.9]),
)
def test_window_durations_equal_lhotses(samples, tenths, hop_tenths, speed):
    width, hop = tenths / 10, hop_tenths and hop_tenths / 10
    rules = rules_of({}, {"cut_into_windows_duration": width, "cut_into_windows_hop": hop})
    cut = dummy_cut(0, duration=samples / 16000, recording_duration=70).drop_features()
    windows = (cut if speed == 1 else cut.perturb_speed(speed)).cut_into_windows(width, hop)
    assert rules.seconds(cut.duration, speed) == [window.duration for window in windows]


def rules_of(own, loader):
    with Options("filter") as options:
        return read_rules(own, loader, options)


@pytest.mark.parametrize("own", [{"bins": [[2, 50], [4, 50]], "strict": False}, {"bins": [2, 4]}])
def test_a_list_of_rates_applies_where_nemo_ignores_it(own):
    stock = FixedBucketBatchSizeConstraint2D(own["bins"], [1, 1], strict_2d=False, max_ratio=[5, 9])
    assert (
        stock.select_bucket(None, example_len=(2.0, 12) if np.ndim(own["bins"]) == 2 else 2.0) == 0
    )
    rules = rules_of(own | {"max_tps": [5, 9]}, {})
    assert (rules.drop_reason(2, 12), rules.drop_reason(2.1, 13)) == ("token-rate", None)


BINS = {"bucket_duration_bins": [[1, 5], [2, 9]]}


@pytest.mark.parametrize(
    ("own", "loader", "words"),
    [
        ({}, BINS | {"bucket_batch_size": [4]}, "1 entries for 2 buckets"),
        ({}, BINS | {"bucket_batch_size": [4, 0]}, "bucket_batch_size[1]"),
        ({}, BINS | {"batch_duration": 60}, "cannot size the batches of 2D bins"),
        (
            {"bins": [[1, 5], [2, 8]]},
            BINS | {"bucket_batch_size": [4, 4]},
            "differ from bucket_duration_bins",
        ),
        ({"strict": False}, BINS | {"bucket_batch_size": [4, 4]}, "bucketing_2d_strict_mode"),
        ({"bins": [[2, 5], [1, 9]]}, {}, "Sort the bins"),
        ({"bins": [[2, 5], [3]]}, {}, "bins[1]: [3] is not a pair"),
        ({"bins": [1], "max_tps": [1, 2]}, {}, "max_tps"),
        ({"bins": [1], "max_tpt": [1]}, {}, "NeMo would ignore"),
        ({"max_tps": [5]}, {}, "1 entries for 0 buckets"),
    ],
)
def test_conflicts_are_found_up_front(own, loader, words):
    with refused("bad-option", words):
        rules_of(own, loader)
