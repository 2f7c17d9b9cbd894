import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import yaml
from hypothesis import given
from hypothesis import strategies as st
from lhotse import MonoCut, SupervisionSegment
from nemo.collections.common.tokenizers import SentencePieceTokenizer
from omegaconf import OmegaConf
from PIL import Image

from checkrail.nemo.buckets.costs import CostModel, forecast
from checkrail.nemo.buckets.plans import METHODS, Planner
from checkrail.nemo.buckets.rules import Buckets
from checkrail.nemo.data.lengths import Lengths
from checkrail.nemo.data.manifest import Row
from checkrail.nemo.data.nemo_tokens import TokenCounter
from checkrail.nemo.data.tokens import Tokenizers, WordCounts, model_files
from helpers import check, cli, examples, python, refused
from speech_files import delivered, manifest


def lengths_of(pairs):
    return Lengths.of([tuple(zip(*pairs, strict=True))])


def talk(rows, seed):
    rng = np.random.default_rng(seed)
    seconds = rng.lognormal(1.7, 0.6, rows)
    return Lengths.of([(seconds, rng.poisson(seconds * rng.normal(4, 0.6, rows).clip(1)))])


@given(
    st.lists(
        st.tuples(st.floats(0.001, 100) | st.just(6.0004), st.integers(0, 300)),
        min_size=1,
        max_size=16,
    ),
    st.integers(1, 6),
    st.sampled_from(METHODS),
    st.integers(1, 9),
)
def test_bins_are_sorted_distinct_and_hold_every_row_that_is_no_outlier(
    pairs, groups, method, copies
):
    # Among 16 values, none can lie four deviations from the mean.
    plan = Planner(2 * groups, method).plan(lengths_of(pairs * copies))
    assert plan.bins == sorted(set(plan.bins))
    assert 1 <= len(plan.bins) <= 2 * groups
    assert [
        pair for pair in pairs if isinstance(Buckets(plan.bins).select_bucket(*pair), str)
    ] == []


def test_the_search_finds_the_best_of_all_duration_edges():
    rng = np.random.default_rng(0)
    values = np.arange(1, 13)
    lengths = lengths_of(
        [(seconds, 5) for seconds in rng.choice(values, 600, p=rng.dirichlet([2] * 12))]
    )

    def padding(bins):
        return forecast(lengths, Buckets(bins), [32] * len(bins)).padding

    best = min(
        padding([(edge, 5) for edge in (*edges, 12)]) for edges in combinations(values[:-1], 3)
    )
    assert padding(Planner(4).plan(lengths).bins) == pytest.approx(best)


def test_rows_of_one_length_get_one_duration_group():
    bins = Planner(8).plan(lengths_of([(10.0, tokens) for tokens in range(20, 220)])).bins
    assert (len(bins), len({seconds for seconds, _ in bins})) == (8, 1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model_type": "unigram"},
        {"byte_fallback": True},
        {"split_by_whitespace": False},
        {"add_dummy_prefix": False},
        {"remove_extra_whitespaces": False},
        {"treat_whitespace_as_suffix": True},
        {"user_defined_symbols": ["on\u2581the"]},
    ],
    ids=str,
)
def test_token_counts_equal_sentencepieces_own(settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a bat on the hat"] * 20),
        model_prefix="tokenizer",
        **{"model_type": "bpe", "vocab_size": 300, "hard_vocab_limit": False, **settings},
    )
    pieces = Tokenizers(model_files("."))
    variants = [{}, {"legacy": True, "special_tokens": ["on the"]}]
    nemos = [SentencePieceTokenizer("tokenizer.model", **options) for options in variants]
    counters = [TokenCounter(tokenizer, None) for tokenizer in nemos]
    words = st.sampled_from(["on", "the", "cat", "", "\t", "\u0301", "\u2581"]) | st.text(
        max_size=3
    )

    @given(st.lists(st.lists(words).map(" ".join)))
    def compare(texts):
        rows = [Row("m", 1, {"text": text}) for text in texts]
        expected = [len(pieces.models[""].encode(text)) for text in texts]
        assert pieces.count(rows, "text", "lang") == expected
        for text in texts:
            cut = MonoCut("c", 0, 1, 0, [SupervisionSegment("s", "r", 0, 1, text=text)])
            assert [count(cut) for count in counters] == [len(t.text_to_ids(text)) for t in nemos]

    compare()


def test_remembered_words_are_bounded(speech):
    model = Tokenizers(model_files(speech / "tokenizer")).models[""]
    words, text = WordCounts(model), " ".join(map(str, range(120_000)))
    assert words.of(text) == len(model.encode(text))
    assert len(words) <= 100_000


def test_it_pads_less_than_equal_occupancy_on_unseen_rows():
    def outcome(**options):
        plan = Planner(30, **options).plan(talk(3000, 0))
        return forecast(talk(3000, 1), plan.buckets, [32] * len(plan.bins))

    ours, baseline = outcome(), outcome(method="equal-occupancy")
    assert ours.padding < 0.9 * baseline.padding
    assert ours.dropped <= baseline.dropped
    assert (
        outcome(audio_weight=0.9).audio_padding
        < ours.audio_padding
        < outcome(audio_weight=0.1).audio_padding
    )


@pytest.mark.parametrize(("rows", "limit"), [(100, 0.03), (500, 0.005)])
def test_a_small_sample_leaves_room_for_unseen_rows(rows, limit):
    plans = [Planner(60).plan(talk(rows, seed)) for seed in range(3)]
    assert (
        np.mean([forecast(talk(5000, 9), p.buckets, [1] * len(p.bins)).dropped for p in plans])
        < limit
    )


def test_an_outlier_is_left_out_and_tied_durations_split_by_tokens():
    plan = Planner(8).plan(lengths_of([(30, 50 + n % 40) for n in range(400)] + [(30, 900)]))
    assert len(plan.bins) == 8
    assert plan.buckets.select_bucket(30, 900) == "too-many-tokens"


def test_memory_is_bounded_by_coarser_cells():
    rng = np.random.default_rng(0)
    lengths = Lengths.of(
        (rng.uniform(1, 30, 10_000), rng.integers(60, size=10_000)) for _ in range(60)
    )
    assert (lengths.count, lengths.step, lengths.seconds.max()) == (600_000, 0.01, 30)
    assert len(lengths.rows) <= 200_000


def test_batch_sizes_follow_the_cost_model():
    assert CostModel(20, 0.1, 0.01).batch_sizes([(10, 20), (20, 50)], 190) == [10, 3]
    with refused("bad-option", "[400, 10]", "Raise it to 401"):
        CostModel().batch_sizes([(400, 10)], 360)


@pytest.mark.parametrize("options", [[], ["--method", "equal-occupancy"], ["--perturb-speed"]])
def test_stock_nemo_takes_the_written_plan(loader, rows, speech, options):
    arguments = [
        manifest(rows[:-1]),
        "--tokenizer",
        speech / "tokenizer",
        "--buckets",
        4,
        "--output",
        "plan.yaml",
    ]
    printed = cli("nemo", "estimate", *arguments, *options, "--plot", "p.png").stdout
    assert "equal-occupancy" in printed
    assert Image.open("p.png").format == "PNG"
    plan, perturbed = yaml.safe_load(Path("plan.yaml").read_text()), "--perturb-speed" in options
    assert ("max_tps" in plan) == ("--method" in options)
    stock = loader("m.json", None, **plan, perturb_speed=perturbed, concurrent_bucketing=False)
    assert len(delivered(stock)) == (117 if perturbed else 39)


def test_the_baseline_is_nemos_best_split(speech):
    rng = np.random.default_rng(0)
    rows = [
        {"audio_filepath": "a.wav", "duration": seconds, "text": " ".join(["a"] * words)}
        for seconds, words in zip(rng.uniform(4, 8, 900), rng.integers(1, 60, 900), strict=True)
    ]
    command = ["nemo", "estimate", manifest(rows), "--tokenizer", speech / "tokenizer"]

    def padding(outcome):
        return outcome["audio_padding"] + outcome["token_padding"]

    by_split = {}
    for sub_buckets in (1, 2, 3, 4, 6):
        options = ["--method=equal-occupancy", "--buckets=12", f"--sub-buckets={sub_buckets}"]
        by_split[sub_buckets] = padding(check(*command, *options)["summary"]["equal-occupancy"])
    best = check(*command, "--buckets=12")["summary"]["equal-occupancy-best-split"]
    assert padding(best) == by_split[best["sub_buckets"]] == min(by_split.values()) < by_split[2]
    printed = cli(*command, "--buckets=12").stdout
    assert "equal-occupancy 6 x 2 " in printed
    assert f"equal-occupancy {best['groups']} x {best['sub_buckets']}, its best" in printed


def test_a_size_known_to_fit_sets_the_budget(rows, speech):
    arguments = [
        "nemo",
        "estimate",
        manifest(rows[:-1]),
        "--tokenizer",
        speech / "tokenizer",
        "--buckets",
        1,
    ]
    (caps,) = check(*arguments)["summary"]["bucket_duration_bins"]
    assert check(*arguments, "--fits", 24, *caps)["summary"]["bucket_batch_size"] == [24]


def test_resolvers_equal_the_command_cache_by_content_and_import_no_nemo(rows, speech):
    tokenizer = speech / "tokenizer"
    expected = check(
        "nemo", "estimate", manifest(rows), "--tokenizer", tokenizer, "--buckets", 4, "--budget", 99
    )["summary"]
    config = {
        "bins": f"${{checkrail.bins:m.json,{tokenizer},4}}",
        "sizes": "${checkrail.batch_sizes:${bins},99}",
    }
    Path("c.yaml").write_text(json.dumps(config))
    printed = python("""
        import json, sys, hydra, omegaconf

        @hydra.main(".", "c", version_base=None)
        def main(config):
            resolved = omegaconf.OmegaConf.to_container(config, resolve=True)
            print(json.dumps([resolved, "nemo" in sys.modules]))

        main()
    """)
    assert json.loads(printed) == [
        {"bins": expected["bucket_duration_bins"], "sizes": expected["bucket_batch_size"]},
        False,
    ]
    (cached,) = Path("cache").rglob("bins.json")
    cached.write_text("[[7, 7]]".ljust(cached.stat().st_size))
    assert OmegaConf.create(config).bins == [[7, 7]]
    manifest(rows[1:])
    assert len(OmegaConf.create(config).bins) == 4


def test_the_manuals_resolvers(rows, speech):
    text = examples("docs/nemo.md", "yaml")[-1]
    inputs = {"manifest": manifest(rows), "tokenizer_dir": str(speech / "tokenizer")}
    config = OmegaConf.merge(OmegaConf.create(text), inputs)
    assert len(config.bucket_duration_bins) == len(config.bucket_batch_size) > 1
